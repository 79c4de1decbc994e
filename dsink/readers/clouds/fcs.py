"""A flow cytometer's FCS file, which is one sample with a point for each event."""

import io
import re
import struct
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dsink.errors import InputError, ignoring
from dsink.extras import optional
from dsink.headings import CLOCK
from dsink.labels import listed
from dsink.readers.clouds.table import PointTable
from dsink.readers.files import FAULTS, format_suffix, open_bytes, parsing
from dsink.readers.hints import Hints, SharedDrops
from dsink.readers.raw import Column
from dsink.readers.selection import Axis

FCS_SUFFIXES = (".fcs", ".lmd")
PULSE_SHAPE = ("Center", "Offset", "Width", "Residual")  # A mass cytometer records these beside each event's length.
EXPORT_AGAIN = "export it again from the instrument's software, or with flowCore's write.FCS, as FCS 3.1"


def is_fcs(path: Path) -> bool:
    """Older instruments end a file's name with the number of its tube or well, so the first bytes count too."""
    if format_suffix(path) in FCS_SUFFIXES:
        return True
    with suppress(*FAULTS), open_bytes(path) as file:
        return bool(re.fullmatch(rb"FCS\d\.\d {4}", file.read(10)))
    return False


def read_fcs(path: Path, hints: Hints) -> PointTable:
    """The events on a linear scale, with the file's gains and, unless the user says not, its compensation."""
    flowio = optional("flowio", "fcs")
    faults = (flowio.exceptions.FlowIOException, LookupError, NotImplementedError, TypeError, struct.error)
    with parsing(path, "FCS", *faults), open_bytes(path) as file, ignoring(Warning):
        contents = _without_empty_values(file.read())
        # Where the two records of the data's place differ, or are one too high, the number of events settles it.
        options = {"ignore_offset_error": True, "ignore_offset_discrepancy": True, "nextdata_offset": 0}
        _require_readable(path, flowio.FlowData(io.BytesIO(contents), only_text=True, **options))
        data = flowio.FlowData(io.BytesIO(contents), **options)
        events = _linear_events(path, data)
        spillover = _spillover(path, data) if hints.compensate else None
        if spillover is not None:
            channels, matrix = spillover
            events[:, channels] = np.linalg.solve(matrix.T, events[:, channels].T).T

    detectors = [name.strip() for name in data.pnn_labels]
    markers = [marker.strip() or detector for marker, detector in zip(data.pns_labels, detectors, strict=True)]
    # A marker on two channels is named with its detector, and can be chosen by that name too.
    full_names = {f"{marker} ({detectors[at]})": f"#{at + 1}" for at, marker in enumerate(markers)}
    hints = replace(
        hints, **{name: _by_place(getattr(hints, name), full_names) for name in ("columns", "drop_columns")}
    )
    axis = Axis(path, "column", markers, len(markers), hints, detectors)
    keys = {name: (axis if name in markers else replace(axis, names=detectors)).named(name) for name in hints.keys}
    unused = {*keys.values(), *(_clocks(detectors) if hints.columns is None else ())}
    places = [at for at in axis.chosen() or range(axis.count) if at not in unused]
    return PointTable(
        replace(axis, names=_feature_names(axis, detectors)),
        places,
        events[:, places],
        {name: Column(np.arange(len(events)), events[:, at]) for name, at in keys.items()},
        judged_by="headings" if hints.columns is None else "nothing",
        compensated=(spillover is not None or None) if hints.compensate else False,
    ).take(Axis(path, "row", None, len(events), hints).chosen())


def _by_place(selection: Any, places: dict[str, str]) -> Any:
    """A selection with each of these names replaced by its place."""
    terms = selection.split(",") if isinstance(selection, str) else selection
    if isinstance(terms, list | tuple) and not places.keys().isdisjoint(terms):
        return [places.get(term, term) for term in terms]
    return selection


def _without_empty_values(contents: bytes) -> bytes:
    """The file without the keywords that have no value. FlowIO would take each together with the next for one."""
    start = int(contents[10:18]) + 1
    stop = int(contents[18:26]) + 1
    mark = re.escape(contents[start - 1 : start])
    pair = re.compile(rb"[^%s]+%s((?:[^%s](?:[^%s]|%s%s)*+)?)%s" % ((mark,) * 7), re.DOTALL)
    text = pair.sub(lambda match: match[0] if match[1] else b"", contents[start:stop])
    return contents if len(text) == stop - start else contents[:start] + text.ljust(stop - start) + contents[stop:]


def _require_readable(path: Path, data: Any) -> None:
    """Refuse what FlowIO would misread."""
    text = data.text
    numbers = range(1, data.channel_count + 1)
    types = {text.get(f"p{number}datatype", data.data_type).strip().upper() for number in numbers}
    bits = {text[f"p{number}b"].strip() for number in numbers}
    faults = {
        "has channels of different data types": types != {data.data_type.upper()},
        "holds its numbers as text": not types <= {"I", "F", "D"},
        f"holds integers of {' and '.join(sorted(bits))} bits": types == {"I"} and not bits <= {"8", "16", "32"},
        f"has the byte order {text['byteord']}": text["byteord"] not in ("1,2,3,4", "4,3,2,1", "1,2", "2,1"),
        "holds histograms, and no list of events": text.get("mode", "L").upper() != "L",
        "does not name each of its channels": [*numbers] != sorted(data.channels),
    }
    if fault := next((fault for fault, holds in faults.items() if holds), None):
        raise InputError(f"{path} {fault}, which dsink does not read; {EXPORT_AGAIN}")
    # An .lmd file holds the same events twice: first as they were shown, and then as they were measured.
    if int(text.get("nextdata", 0)) and format_suffix(path) != ".lmd":
        raise InputError(f"{path} holds several data sets, such as the wells of a plate; export each to its own file")


def _linear_events(path: Path, data: Any) -> np.ndarray:
    count = data.event_count * data.channel_count
    if not count <= len(data.events) <= count + 1:
        raise InputError(
            f"{path} announces {data.event_count:,} events, but holds {len(data.events) // data.channel_count:,}; "
            f"copy it again, or {EXPORT_AGAIN}"
        )
    events = np.array(data.events, np.float64)[:count].reshape(-1, data.channel_count)
    for number, channel in data.channels.items():
        decades, lowest = channel["pne"]
        if not decades:
            events[:, number - 1] /= channel["png"] or 1
        elif data.data_type.upper() == "I":  # Floats are always stored on a linear scale.
            events[:, number - 1] = lowest * 10 ** (decades * events[:, number - 1] / channel["pnr"])
    return events


def _spillover(path: Path, data: Any) -> tuple[list[int], np.ndarray] | None:
    """The channels of the file's spillover matrix, and the matrix, unless applying it would change nothing."""
    keyword = next((keyword for keyword in ("spillover", "spill", "comp") if keyword in data.text), None)
    size, *cells = (cell.strip() for cell in data.text.get(keyword, "").rstrip(", ").split(","))
    if not size.isdecimal() or len(cells) <= int(size) or cells == ["1"]:  # Some instruments write no numbers.
        return None
    count = int(size)
    names = cells[: -(count**2)]
    matrix = np.array(cells[-(count**2) :], float).reshape(count, count)
    detectors = [name.strip() for name in data.pnn_labels]
    spellings = (map(str, range(1, len(detectors) + 1)), map(str.strip, data.pns_labels), detectors)
    places = {name: at for spelling in spellings for at, name in enumerate(spelling)}
    # FlowJo keeps the matrix in a file that it has compensated, and renames the channels.
    is_applied = bool(names) and all({f"Comp-{name}", f"FJComp-{name}", f"<{name}>"} & {*places} for name in names)
    if is_applied or np.array_equal(matrix, np.eye(count)):
        return None
    missing = [name for name in names if name not in places]
    if missing or len(names) != count or np.linalg.matrix_rank(matrix) < count:
        fault = f"names {listed(missing)}, which the file lacks" if missing else "is incomplete or has no inverse"
        raise InputError(
            f"the spillover matrix of {path} {fault}; give --no-compensate (compensate=False) to use the values as "
            "they are stored"
        )
    return [places[name] for name in names], matrix


def _clocks(detectors: Sequence[str]) -> list[int]:
    """The channels that describe the acquisition, and not the cell."""
    is_mass_cytometer = any(name.lower().endswith("_length") for name in detectors)
    return [
        at for at, name in enumerate(detectors) if CLOCK.fullmatch(name) or (is_mass_cytometer and name in PULSE_SHAPE)
    ]


def _feature_names(axis: Axis, detectors: Sequence[str]) -> list[str]:
    """Each channel's marker, or its detector if it is chosen by that. A marker on two channels gets both."""
    markers = [*(axis.names or ())]
    by_marker = {*replace(axis, aliases=None).find(axis.wanted or ":", SharedDrops())}
    return [
        detector if at not in by_marker else marker if markers.count(marker) == 1 else f"{marker} ({detector})"
        for at, (marker, detector) in enumerate(zip(markers, detectors, strict=True))
    ]
