"""From arrays, a long table or some files to a checked collection of clouds."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dsink.access import Access
from dsink.arrays import real_array
from dsink.errors import InputError
from dsink.labels import listed, loosely, natural_order, numbered, shortened
from dsink.readers.arrays import is_zarr
from dsink.readers.clouds.annotated import from_anndata, read_anndata
from dsink.readers.clouds.fcs import FCS_SUFFIXES, is_fcs, read_fcs
from dsink.readers.clouds.features import TableSamples, collection_of
from dsink.readers.clouds.table import PointTable, from_array, from_raw
from dsink.readers.dispatch import TABLE_READERS, access_of, is_path, open_source, origin_of, split_name
from dsink.readers.files import files_below, format_suffix, note_left_out
from dsink.readers.foreign import BY_SUFFIX
from dsink.readers.hints import Hints
from dsink.readers.raw import RawTable
from dsink.samples.annotations import Annotation, Preparation
from dsink.samples.base import checked_ids
from dsink.samples.clouds import Cloud, CloudCollection, FeatureSet, on_common_features, require_coordinates

SAMPLE_SUFFIXES = (*FCS_SUFFIXES, ".npy", *TABLE_READERS)  # A file in a folder is a sample if it has one of these.


def from_samples(
    samples: Sequence[Any], weights: Sequence[Any], ids: Sequence[str] | None, hints: Hints, preparation: Preparation
) -> CloudCollection:
    """One sample for each array or DataFrame."""
    if hints.chooses_nothing and all(type(sample) is np.ndarray and sample.ndim == 2 for sample in samples):
        return _from_plain_arrays(samples, weights, ids, preparation)
    parts = []
    with hints.for_several_files() as hints:
        for position, (sample, masses) in enumerate(zip(samples, weights, strict=True)):
            name = numbered("sample", position, ids)
            if hasattr(sample, "obs") or (
                isinstance(sample, tuple) and len(sample) == 2 and hasattr(sample[1], "columns")
            ):
                raise InputError(f"{name} is not an array or a DataFrame; for groups of a table, use Clouds.from_table")
            parts.append(_one_sample(_point_table(sample, name, hints), masses, preparation))
    return collection_of(parts, ids, preparation, Access.shared(map(access_of, samples)))


def _from_plain_arrays(
    samples: Sequence[np.ndarray], weights: Sequence[Any], ids: Sequence[str] | None, preparation: Preparation
) -> CloudCollection:
    """There is nothing to choose or to judge here, and leaving that out makes many small samples ten times as quick."""
    clouds = []
    features = []
    for position, (points, masses) in enumerate(zip(samples, weights, strict=True)):
        name = numbered("sample", position, ids)
        cloud = Cloud.of(real_array(points, name).copy(), masses, name)
        require_coordinates(cloud.points, name, None, None)
        clouds.append(cloud.subsample(preparation.max_points, preparation.seed))
        features.append(FeatureSet(points.shape[1], None, name))
    return CloudCollection(*on_common_features(clouds, features), [Annotation(preparation)] * len(clouds), ids)


def from_table(source: Any, rep: str | None, hints: Hints, preparation: Preparation) -> CloudCollection:
    """One sample for each combination of values in the columns `hints.by`."""
    if not (is_path(source) or hasattr(source, "obs") or hasattr(source, "columns")):
        raise InputError(f"the table must be an AnnData, a DataFrame or a path, not a {type(source).__name__}")
    table = _point_table(source, origin_of(source), hints, rep)
    if not len(table.points):
        raise InputError(f"{table.axis.origin} has no rows")
    members, ids = _groups(table, hints.by)
    if len(hints.by) > 1:
        described = {name: table.keys[name] for name in hints.by}
        table = replace(table, labels=described | table.labels, carried=[*dict.fromkeys([*described, *table.carried])])
    masses = _masses(table, hints)
    descriptions = [f"{numbered('sample', position, ids)} of {table.axis.origin}" for position in range(len(ids))]
    weights = [None if masses is None else masses[rows] for rows in members]
    return collection_of(
        [TableSamples.of(table, members, weights, descriptions, preparation)], ids, preparation, access_of(source)
    )


def from_files(given: Any, hints: Hints, preparation: Preparation) -> CloudCollection:
    """One sample for each file. Only one file at a time is held in full."""
    paths, ids = _sample_files(given)
    with hints.for_several_files() as hints:
        tables = (_point_table(path, path, hints) for path in paths)
        parts = [_one_sample(table, _masses(table, hints), preparation) for table in tables]
    access = access_of(given) if is_path(given) else Access.shared(map(access_of, paths))
    return collection_of(parts, ids, preparation, access)


def _point_table(source: Any, origin: object, hints: Hints, rep: str | None = None) -> PointTable:
    if hasattr(source, "obs") and hasattr(source, "obsm"):
        return from_anndata(source, rep, hints)
    if is_path(source):
        path, name = split_name(source)
        if rep is not None and name is not None:
            raise InputError(f"rep and :{name} both choose the coordinates; give only one")
        if format_suffix(path) == ".h5ad" or (is_zarr(path) and hints.by):
            return read_anndata(path, name or rep, hints)
        if path.is_dir() and format_suffix(path) not in TABLE_READERS:
            raise InputError(f"{path} is a folder; give --clouds (Clouds.from_files) for one sample a file")
        if format_suffix(path) not in TABLE_READERS and is_fcs(path):
            return read_fcs(path, hints)
    if rep is not None:
        raise InputError("rep applies only to an AnnData; choose a table's features with columns=")
    opened = open_source(source, hints, origin)
    table = from_raw(opened, hints) if isinstance(opened, RawTable) else from_array(opened, origin, hints)
    for name in {*hints.keys} - table.keys.keys():
        raise InputError(f'{origin} has no column "{shortened(name)}"; its columns have no names')
    return table


def _one_sample(table: PointTable, masses: Any, preparation: Preparation) -> TableSamples:
    sample = str(table.axis.origin)
    if not len(table.points):
        raise InputError(f"{sample} has no points; drop it")
    return TableSamples.of(table, [np.arange(len(table.points))], [masses], [sample], preparation)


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
    """An ending that dsink does not know, as in 0877408774.B08, is what tells one sample from another."""
    if format_suffix(path) not in (*SAMPLE_SUFFIXES, ".npz"):
        return path.as_posix()
    return (path.with_suffix("") if path.suffix.lower() == ".gz" else path).with_suffix("").as_posix()


def _files_in(folder: Path) -> list[Path]:
    """The samples in a folder. Beside FCS files, a table is a list of the samples or of the panel, and not a sample."""
    files = [folder / file for file in sorted(files_below(folder), key=natural_order)]
    samples = [*filter(is_fcs, files)] or [file for file in files if format_suffix(file) in SAMPLE_SUFFIXES]
    others = sorted({*files} - {*samples})
    if foreign := [file for file in others if format_suffix(file) in BY_SUFFIX and not samples]:
        raise InputError(f"{foreign[0]} is {BY_SUFFIX[format_suffix(foreign[0])]}")
    if not samples:
        raise InputError(f"{folder} holds no {', '.join(SAMPLE_SUFFIXES)} file")
    note_left_out(folder, "files of other kinds", [file.relative_to(folder) for file in others])
    return samples


def _groups(table: PointTable, by: Sequence[str]) -> tuple[list[np.ndarray], list[str]]:
    """The rows and the id of each sample, in the order in which the samples appear."""
    origin = table.axis.origin
    group_of_row = np.zeros(len(table.points), np.int64)
    for name in by:
        codes = _checked_codes(table, name)
        combined = group_of_row * (codes.max() + 1) + codes
        _, first_rows, group_of_row = np.unique(combined, return_index=True, return_inverse=True)
    if len(first_rows) == len(group_of_row) > 1:
        raise InputError(
            f"every row of {origin} has its own {listed(by)}, so each sample would be a single point; give by= "
            "(--by) the column that names each point's sample"
        )
    members = np.split(np.argsort(group_of_row, kind="stable"), np.cumsum(np.bincount(group_of_row))[:-1])
    order = np.argsort(first_rows)
    ids = [
        "_".join(map(str, labels))
        for labels in zip(*(table.keys[name].at(first_rows[order]) for name in by), strict=True)
    ]
    if repeated := [label for label, count in Counter(ids).items() if count > 1]:
        raise InputError(f"two samples of {origin} would have the id {listed(repeated)}; give them more distinct names")
    return [members[at] for at in order], ids


def _checked_codes(table: PointTable, by: str) -> np.ndarray:
    """A number from 0 for each row, which tells its value in one of the columns that name the samples."""
    column = table.keys[by]
    _, first_rows, group_of_row = np.unique(column.codes, return_index=True, return_inverse=True)
    labels = column.at(first_rows)
    is_missing = np.array([label is None or not str(label).strip() for label in labels])[group_of_row]
    if is_missing.any():
        others = f", like {is_missing.sum() - 1:,} more" if is_missing.sum() > 1 else ""
        raise InputError(
            f'{table.describe_row(int(is_missing.argmax()))} has no "{shortened(by)}"{others}; '
            "name the sample in every row, or drop the rows that have none"
        )
    _refuse_two_spellings([str(labels[at]) for at in np.argsort(first_rows)], table.axis.origin)
    return group_of_row


def _refuse_two_spellings(ids: Sequence[str], origin: object) -> None:
    """Refuse names that may be one name with a slip."""
    first_spelling: dict[str, int] = {}
    for at, label in enumerate(ids):
        loose = loosely(label)
        if first_spelling.setdefault(loose, at) != at:
            raise InputError(
                f"{origin}: {listed([ids[first_spelling[loose]], label])} could be one sample or two; write its name "
                "in one way, or give the two more distinct names"
            )


def _masses(table: PointTable, hints: Hints) -> np.ndarray | None:
    """The column of weights, if there is one. A gap is NaN, which is refused with its sample."""
    if hints.weights is None:
        return None
    column = table.keys[hints.weights]
    try:
        return np.append(column.values.astype(np.float64), np.nan)[column.codes]
    except (TypeError, ValueError):
        raise InputError(
            f'the weights in "{shortened(hints.weights)}" of {table.axis.origin} are not all numbers'
        ) from None
