"""Matching bins by name."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dsink.errors import InputError
from dsink.labels import is_positional, key, listed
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
    unknown = [name for name, place in zip(rows.bin_names, places, strict=True) if place < 0]
    fault = f"{owner} has no bin of that name; drop the bins that it lacks, or add them: {listed(unknown)}"
    return replace(rows, placement=Placement(places, names, fault + _near_miss(unknown, names)))


def match(
    given: Sequence[str], wanted: Sequence[str], name: str, owner: str, may_share_none: bool = False
) -> np.ndarray | None:
    """Where each of `given` is in `wanted`, or -1. None if the bins are to be taken in the order given."""
    keys = [key(label) for label in given]
    targets = [key(label) for label in wanted]
    if keys == targets:
        return None
    if set(keys) != set(targets) and (is_positional(keys) or is_positional(targets)):
        return None
    shared = set(keys) & set(targets)
    if not shared and not may_share_none:
        raise InputError(
            f"no bin of {name} ({listed(given)}) is a bin of {owner} ({listed(wanted)}){_near_miss(given, wanted)}; "
            "give them the same names, or --transpose if the histograms are columns"
        )
    for side, labels in ((name, keys), (owner, targets)):
        if repeated := [label for label, count in Counter(labels).items() if count > 1 and label in shared]:
            raise InputError(
                f"{side} has more than one bin named {listed(repeated)}, so the bins of {name} cannot be matched "
                f"with those of {owner}; make the names unique"
            )
    places = {label: place for place, label in enumerate(targets)}
    return np.array([places.get(label, -1) for label in keys])


def _near_miss(unknown: Sequence[str], names: Sequence[str]) -> str:
    """A remark for a message, if an unknown name is nearly one of `names`."""

    def loosely(name: str) -> str:
        return "".join(filter(str.isalnum, key(name).casefold()))

    known = {loosely(name): name for name in names} if unknown else {}
    near = next((name for name in unknown if loosely(name) in known), None)
    if near is None:
        return ""
    return f' ("{near}" differs from "{known[loosely(near)]}" only in case or punctuation)'
