"""From arrays, a long table or some files to a checked collection of clouds."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dsink.errors import InputError, warn
from dsink.labels import as_text, key, natural_order, numbered, shortened
from dsink.readers.clouds.formats import SAMPLE_SUFFIXES, read_file, read_points
from dsink.readers.clouds.frames import from_frame
from dsink.readers.clouds.review import (
    MIN_REPEATS,
    describing_samples,
    warn_of_labels,
    warn_of_near_misses,
    warn_of_totals,
    without_ids,
)
from dsink.readers.clouds.table import Column, PointTable, find_column
from dsink.readers.dispatch import is_path
from dsink.readers.files import files_below, format_suffix, note_left_out
from dsink.readers.hints import Hints
from dsink.readers.text.notation import number
from dsink.samples.annotations import Annotation, Preparation
from dsink.samples.base import checked_ids
from dsink.samples.clouds import (
    Cloud,
    CloudCollection,
    FeatureSet,
    on_common_features,
    require_coordinates,
)


def from_samples(
    samples: Sequence[Any], weights: Sequence[Any], ids: Sequence[str] | None, preparation: Preparation
) -> CloudCollection:
    """One sample for each array or DataFrame."""
    clouds = []
    features = []
    left_out: dict[str, None] = {}
    for position, (sample, masses) in enumerate(zip(samples, weights, strict=True)):
        name = numbered("sample", position, ids)
        names = None
        if hasattr(sample, "obs") or (isinstance(sample, tuple) and len(sample) == 2 and hasattr(sample[1], "columns")):
            raise InputError(f"{name} is not an array or a DataFrame; for groups of a table, use Clouds.from_table")
        if hasattr(sample, "columns"):
            table = from_frame(sample, name, (), Hints(role="clouds"))
            sample = table.points
            names = table.names
            left_out |= dict.fromkeys(table.others)
        cloud = Cloud.checked(sample, masses, name, names)
        clouds.append(_prepared(cloud, preparation))
        features.append(FeatureSet.of(cloud.points.shape[1], names, name))
    note_left_out("Clouds", "columns that do not hold numbers", left_out)
    return CloudCollection(*on_common_features(clouds, features), [Annotation(preparation)] * len(clouds), ids)


def from_table(
    source: Any, by: Any, rep: str | None, weights: Any, hints: Hints, preparation: Preparation
) -> CloudCollection:
    """One sample for each value of the column `by`."""
    keys = _column_names(by=by) + ([] if weights is None else _column_names(weights=weights))
    table = read_points(source, rep, keys, hints)
    if not len(table.points):
        raise InputError(f"{table.origin} has no rows")
    sample_of_row, first_rows, ids = _groups(table, keys[0])
    masses = _masses(table, keys[1:])
    first_of_row = first_rows[sample_of_row]

    table = without_ids(table)
    if table.may_hold_labels and table.names:
        constant = [
            name for name, values in zip(table.names, table.points.T, strict=True) if _is_constant(values, first_of_row)
        ]
        unwanted = describing_samples(table.origin, constant, table.names, len(sample_of_row) - len(ids))
        table = table.without([at for at, name in enumerate(table.names) if name in unwanted])
        warn_of_labels(table, skipped=constant)

    warn_of_totals(table)
    names = FeatureSet.of(table.points.shape[1], table.names, "").names
    clouds = []
    members = np.split(np.argsort(sample_of_row, kind="stable"), np.cumsum(np.bincount(sample_of_row))[:-1])
    for position, rows in enumerate(members):
        sample = f"{numbered('sample', position, ids)} of {table.origin}"
        lines = None if table.lines is None else table.lines[rows]
        cloud = Cloud.checked(table.points[rows], None if masses is None else masses[rows], sample, names, lines)
        clouds.append(_prepared(cloud, preparation))
    columns = _constant_columns(table, first_rows, first_of_row, keys[1:])
    return CloudCollection(clouds, names, _annotations(columns, len(ids), preparation), ids)


class _File(NamedTuple):
    """What is kept of one file."""

    cloud: Cloud
    names: Sequence[str] | None
    repeats: int  # How many points it has after its first.
    constant_features: dict[str, Any]
    constant_columns: dict[str, Any]
    other_columns: Sequence[str]


def from_files(given: Any, weights: Any, hints: Hints, preparation: Preparation) -> CloudCollection:
    """One sample for each file."""
    paths, ids = _sample_files(given)
    keys = [] if weights is None else _column_names(weights=weights)
    files = [_read_sample(path, keys, hints, preparation, reports=path is paths[0]) for path in paths]

    constant = [name for name in files[0].constant_features if all(name in file.constant_features for file in files)]
    unwanted = describing_samples("the files", constant, files[0].names or (), sum(file.repeats for file in files))
    clouds = []
    features = []
    for path, file in zip(paths, files, strict=True):
        names = file.names and [name for name in file.names if name not in unwanted]
        points = (
            file.cloud.points[:, [name not in unwanted for name in file.names]] if file.names else file.cloud.points
        )
        clouds.append(_prepared(Cloud.checked(points, file.cloud.masses, str(path), names), preparation))
        features.append(FeatureSet.of(points.shape[1], names, str(path)))

    varying = {name for file in files for name in file.other_columns if name not in file.constant_columns}
    described = dict.fromkeys(name for file in files for name in file.constant_columns if name not in varying)
    columns = {name: [file.constant_columns.get(name) for file in files] for name in described}
    columns |= {name: [file.constant_features[name] for file in files] for name in unwanted}
    return CloudCollection(*on_common_features(clouds, features), _annotations(columns, len(ids), preparation), ids)


def _read_sample(path: Path, keys: Sequence[str], hints: Hints, preparation: Preparation, reports: bool) -> _File:
    """Read, check and subsample one file. Only the first `reports` on its columns, since all have the same."""
    table = without_ids(read_file(path, None, keys, hints), reports)
    points = table.points
    if points.ndim != 2 or not len(points):
        Cloud.checked(points, None, str(path))  # It raises the error that names the fault.
    first_row = np.zeros(1, int)
    first_of_row = np.zeros(len(points), int)
    constant = {}
    if table.may_hold_labels and table.names:
        for name, values in zip(table.names, points.T, strict=True):
            if _is_constant(values, first_of_row):
                (constant[name],) = Column.of_numbers(values[:1]).at(first_row)
        if reports:
            warn_of_labels(table, skipped=[*constant])
    # A gap in a constant column is refused later, if that column turns out to be a feature.
    is_constant = [name in constant for name in table.names] if table.names else False
    require_coordinates(np.where(is_constant, 0, points), str(path), table.names, table.lines)
    warn_of_totals(table)
    masses = Cloud.checked(first_of_row, _masses(table, keys), str(path)).masses
    cloud = Cloud(points, masses).subsample(preparation.max_points, preparation.seed)
    cloud = cloud._replace(points=cloud.points.copy())  # A mapped file would stay open.
    columns = {name: values[0] for name, values in _constant_columns(table, first_row, first_of_row, keys).items()}
    return _File(cloud, table.names, len(points) - 1, constant, columns, [*table.others])


def _sample_files(given: Any) -> tuple[list[Path], list[str]]:
    """The files, and an id for each: its path below the folder that they share, without its ending."""
    named = [*given] if isinstance(given, Iterable) and not is_path(given) else [given]
    if not named or not all(map(is_path, named)):
        raise InputError("from_files takes a folder, or one or more paths; for arrays, use Clouds(samples)")
    paths = [Path(path).expanduser() for path in named]
    if missing := [path for path in paths if not path.exists()]:
        raise InputError(f"{shortened(str(missing[0]), 300)} does not exist")
    if is_path(given) and paths[0].is_dir():
        paths = _files_in(paths[0])
    shared = os.path.commonpath([path.absolute().parent for path in paths])
    relative = [path.absolute().relative_to(shared) for path in paths]
    ids = [_without_ending(path) for path in relative]
    if len({*ids}) < len(ids):
        ids = [path.as_posix() for path in relative]
    return paths, checked_ids(ids, len(ids), "the files")


def _without_ending(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() == ".gz" else path).with_suffix("").as_posix()


def _files_in(folder: Path) -> list[Path]:
    """The samples in a folder. Beside FCS files, a table is a list of the samples or of the panel, and not a sample."""
    files = sorted(files_below(folder), key=natural_order)
    suffixes = (".fcs",) if any(format_suffix(Path(file)) == ".fcs" for file in files) else SAMPLE_SUFFIXES
    samples = [file for file in files if format_suffix(Path(file)) in suffixes]
    if not samples:
        raise InputError(f"{folder} holds no {', '.join(SAMPLE_SUFFIXES)} file")
    note_left_out(folder, "files of other kinds", [file for file in files if format_suffix(Path(file)) not in suffixes])
    return [folder / file for file in samples]


def _column_names(**given: Any) -> list[str]:
    for option, name in given.items():
        if isinstance(name, bool) or not isinstance(name, str | int):
            raise InputError(f"{option} must be the name of one column, not {shortened(repr(name))}")
    return as_text(given.values())


def _other_column(table: PointTable, name: str) -> Column:
    return [*table.others.values()][find_column(name, [*table.others], table.origin)]


def _groups(table: PointTable, by: str) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """The sample of each row, and the first row and the id of each sample, in the order in which they appear."""
    column = _other_column(table, by)
    _, first_rows, group_of_row = np.unique(column.codes, return_index=True, return_inverse=True)
    labels = column.at(first_rows)
    is_missing = np.array([label is None or not str(label).strip() for label in labels])[group_of_row]
    if is_missing.any():
        others = f", like {is_missing.sum() - 1:,} more" if is_missing.sum() > 1 else ""
        raise InputError(
            f'{table.describe_row(int(is_missing.argmax()))} has no "{shortened(by)}"{others}; '
            "name the sample in every row, or drop the rows that have none"
        )
    if len(labels) == len(group_of_row) > MIN_REPEATS:
        warn(f'every row of {table.origin} has its own "{shortened(by)}", so each sample is a single point')
    order = np.argsort(first_rows)
    ids = checked_ids([labels[at] for at in order], len(order), str(table.origin))
    warn_of_near_misses(ids, table.origin)
    return np.argsort(order)[group_of_row], first_rows[order], ids


def _masses(table: PointTable, names: Sequence[str]) -> np.ndarray | None:
    """The column of weights, if `names` has one. A gap is NaN, which is refused with its sample."""
    if not names:
        return None
    column = _other_column(table, names[0])
    values = column.values
    if values.dtype.kind not in "biuf":
        cells = as_text(values)
        mark = "," if any("," in cell for cell in cells) and not any("." in cell for cell in cells) else "."
        values = np.array([number(cell, mark) for cell in cells], float)
    return np.append(values.astype(np.float64), np.nan)[column.codes]


def _prepared(cloud: Cloud, preparation: Preparation) -> Cloud:
    cloud = cloud.subsample(preparation.max_points, preparation.seed)
    if preparation.asinh is None:
        return cloud
    return cloud._replace(points=np.arcsinh(cloud.points.astype(np.float64) / preparation.asinh))


def _annotations(columns: dict[str, list[Any]], count: int, preparation: Preparation) -> list[Annotation]:
    return [Annotation(preparation, {name: values[at] for name, values in columns.items()}) for at in range(count)]


def _is_constant(values: np.ndarray, first_of_row: np.ndarray) -> bool:
    """Whether each row has the value of the first row of its sample."""
    return np.array_equal(values, values[first_of_row], equal_nan=True)


def _constant_columns(
    table: PointTable, first_rows: np.ndarray, first_of_row: np.ndarray, skipped: Sequence[str]
) -> dict[str, list[Any]]:
    return {
        name: column.at(first_rows)
        for name, column in table.others.items()
        if key(name) not in map(key, skipped) and _is_constant(column.codes, first_of_row)
    }
