"""Matching bins by name."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dsink.errors import InputError
from dsink.labels import BinNames, is_positional, key, listed
from dsink.samples.histograms import Histograms, Placement


def align(rows: Histograms, names: Sequence[str] | None, owner: str) -> Histograms:
    """Reorder the bins of `rows` to follow `names`, the bins of `owner`. Unchanged if either side has no names.

    A bin that `rows` lacks is empty. One that `owner` lacks is refused or dropped once it is found to hold mass.
    """
    if rows.bin_names is None or names is None:
        return rows
    places = match(rows.bin_names, names, rows.name, owner, rows.ignores_unknown)
    if places is None:
        return rows
    if rows.ignores_unknown:
        return replace(rows, placement=Placement(places, names, ""))
    unknown = [name for name, place in zip(rows.bin_names, places, strict=True) if place < 0]
    fault = f"{owner} has no bin of that name; drop the bins that it lacks, or add them: {listed(unknown)}"
    return replace(rows, placement=Placement(places, names, fault + _near_miss(unknown, names)))


def match(
    given: Sequence[str], wanted: Sequence[str], name: str, owner: str, may_share_none: bool = False
) -> np.ndarray | None:
    """Where each of `given` is in `wanted`, or -1. None if the bins are to be taken in the order given."""
    if given == wanted:
        return None
    ours = BinNames(given)
    theirs = wanted if isinstance(wanted, BinNames) else BinNames(wanted)
    if ours.keys == theirs.keys:
        return None
    if (is_positional(ours.keys) or is_positional(theirs.keys)) and ours.places.keys() != theirs.places.keys():
        return None
    places = np.array([theirs.places.get(label, -1) for label in ours.keys])
    if places.max() < 0 and not may_share_none:
        raise InputError(
            f"no bin of {name} ({listed(given)}) is a bin of {owner} ({listed(wanted)}){_near_miss(given, wanted)}; "
            "give them the same names, or --transpose if the histograms are columns"
        )
    for side, names, others in ((name, ours, theirs), (owner, theirs, ours)):
        if repeated := [label for label in names.repeated if label in others.places]:
            raise InputError(
                f"{side} has more than one bin named {listed(repeated)}, so the bins of {name} cannot be matched "
                f"with those of {owner}; make the names unique"
            )
    return places


def _near_miss(unknown: Sequence[str], names: Sequence[str]) -> str:
    """A remark for a message, if an unknown name is nearly one of `names`."""

    def loosely(name: str) -> str:
        return "".join(filter(str.isalnum, key(name).casefold()))

    known = {loosely(name): name for name in names} if unknown else {}
    near = next((name for name in unknown if loosely(name) in known), None)
    if near is None:
        return ""
    return f" ({listed([near])} differs from {listed([known[loosely(near)]])} only in case or punctuation)"
