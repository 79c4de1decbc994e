"""Matching bins by name."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dsink.errors import InputError
from dsink.labels import BinNames, are_missing, is_positional, key, listed
from dsink.samples.histograms import Histograms, Placement


def align(rows: Histograms, names: Sequence[str] | None, owner: str) -> Histograms:
    """Reorder the bins of `rows` to follow `names`, the bins of `owner`. If only one side has names, it is refused.

    A bin that `rows` lacks is empty. One that `owner` lacks is refused or dropped once it is found to hold mass.
    """
    if rows.bin_names is None or names is None:
        places = None
    else:
        places = match(rows.bin_names, names, rows.name, owner, rows.ignores_unknown)
    if places is None and are_missing(rows.bin_names) != are_missing(names):
        _refuse_position(rows, names, owner)
    if places is None or rows.bin_names is None or names is None:
        return rows
    if rows.ignores_unknown:
        return replace(rows, placement=Placement(places, names, ""))
    unknown = [name for name, place in zip(rows.bin_names, places, strict=True) if place < 0]
    fault = f"{owner} has no bin of that name; drop the bins that it lacks, or add them: {listed(unknown)}"
    return replace(rows, placement=Placement(places, names, fault + _near_miss(unknown, names)))


def _refuse_position(rows: Histograms, names: Sequence[str] | None, owner: str) -> None:
    """Refuse bins that only one side names. Numbers in order from 1, beside no names at all, are positions too."""
    given = (names if are_missing(rows.bin_names) else rows.bin_names) or ()
    if is_positional(["0", *given]) and None in (rows.bin_names, names):
        return
    named, unnamed = (owner, rows.name) if are_missing(rows.bin_names) else (rows.name, owner)
    raise InputError(
        f"the bins of {named} have names ({listed(given)}), but those of {unnamed} have none, so their order is "
        f"unknown; name them too, as with a DataFrame's columns, or to match the bins by position, give "
        f"{named} as a plain array"
    )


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
    # Numbers in order from 0 may be only what pandas writes for no names. They are names if they cover the others.
    for numbers, others in ((ours, theirs), (theirs, ours)):
        if is_positional(numbers.keys) and not others.places.keys() <= numbers.places.keys():
            if (
                not is_positional(others.keys)
                and all(map(str.isdecimal, others.keys))
                and numbers.places.keys() & others.places
            ):
                raise InputError(
                    f"the bins of {name} are {listed(given)}, and those of {owner} {listed(wanted)}, so they could be "
                    "matched by name or by position; give them the same names, or give plain arrays"
                )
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
