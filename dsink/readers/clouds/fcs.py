"""A flow cytometer's FCS file, which is one sample with a point for each event."""

import struct
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from dsink.extras import optional
from dsink.readers.clouds.table import Column, PointTable, feature_places, find_column
from dsink.readers.files import parsing
from dsink.readers.hints import Hints
from dsink.readers.selection import Axis

TIMING_CHANNELS = ("time", "event_length", "cell_length")  # They describe the acquisition, and not the cell.


def read_fcs(path: Path, keys: Sequence[str], hints: Hints) -> PointTable:
    """The events on a linear scale, with the file's gains applied and without compensation."""
    flowio = optional("flowio", "fcs")
    faults = (flowio.exceptions.FlowIOException, LookupError, NotImplementedError, TypeError, struct.error)
    with parsing(path, "FCS", *faults), path.open("rb") as file:
        data = flowio.FlowData(file)
        events = data.as_array()
    names = _channel_names(data.pnn_labels, data.pns_labels, hints)
    axis = Axis(path, "column", names, len(names), hints)
    is_measured = [hints.columns is not None or name.lower() not in TIMING_CHANNELS for name in data.pnn_labels]
    places = feature_places(axis, is_measured, keys)
    others = {name: Column.of_numbers(events[:, find_column(name, names, path)]) for name in keys}
    return PointTable(path, events[:, places], [names[at] for at in places], others)


def _channel_names(detectors: Sequence[str], markers: Sequence[str], hints: Hints) -> list[str]:
    """Each channel's marker, unless it has none of its own or the user calls the channel by its detector."""
    terms: list[Any] = []
    for selection in (hints.columns, hints.drop_columns):
        for item in selection if isinstance(selection, Iterable) and not isinstance(selection, str) else [selection]:
            terms += [item, *item.replace(":", ",").split(",")] if isinstance(item, str) else [item]

    def is_called(name: str) -> bool:
        return any(
            term.search(name) if hasattr(term, "search") else fnmatchcase(name, str(term).strip()) or name == term
            for term in terms
            if term is not None
        )

    markers = [marker.strip() for marker in markers]
    return [
        marker if marker and markers.count(marker) == 1 and (is_called(marker) or not is_called(detector)) else detector
        for detector, marker in zip(detectors, markers, strict=True)
    ]
