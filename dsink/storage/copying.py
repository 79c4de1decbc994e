"""Copying a job's inputs into its store, which makes the store self-contained."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import zarr
from zarr.codecs import Crc32cCodec, ZstdCodec

from dsink.access import PUBLIC, Access
from dsink.errors import InputError
from dsink.problem.problem import Problem
from dsink.samples.annotations import Annotation
from dsink.samples.base import Collection, stats_of_blocks
from dsink.samples.rows import Rows
from dsink.storage.inputs import AXES
from dsink.storage.manifest import ids_digest, integers_digest

CHUNK_ENTRIES = 2**17
ANNOTATIONS_PER_CHUNK = 4096


class IntegerArray(NamedTuple):
    """An array of integers from 0 that may be larger than memory. `blocks` gives its rows, some at a time."""

    shape: tuple[int, ...]
    blocks: Callable[[], Iterator[np.ndarray]]


class ExtraInput(NamedTuple):
    """An input that a kind of job adds, such as a list of pairs. `digest` is the `integers_digest` of its arrays."""

    name: str
    arrays: dict[str, IntegerArray]  # By their paths below `inputs`, which begin with the name.
    digest: str
    access: Access = PUBLIC


class NewInputs(NamedTuple):
    """All that a new store copies."""

    problem: Problem
    extras: Sequence[ExtraInput] = ()

    @property
    def access(self) -> Access:
        """Who may read all the files that these came from."""
        of_rows = [rows.access for rows in self.problem.collections]
        return Access.shared([*of_rows, self.problem.spec.cost.access, *(extra.access for extra in self.extras)])

    @property
    def arrays(self) -> dict[str, IntegerArray]:
        return {path: array for extra in self.extras for path, array in extra.arrays.items()}


def write_inputs(root: zarr.Group, new: NewInputs) -> None:
    """Copy the collections, their ids, the bins, the cost and any extra inputs into a new store."""
    problem = new.problem
    names = [*(problem.labeled_cost.names or ())]
    bins = {"bin_shape": [*problem.labeled_cost.shape], "bin_names": ids_digest(names) if names else None}
    inputs = root.create_group("inputs", attributes=bins)
    if names:
        _put(inputs, "bin_names", np.array(names, "T"))
    for side, rows in (("x", problem.x), ("y", problem.y)):
        if rows is not None:
            _write_rows(inputs.create_group(side), rows)
        labelled = problem.x if rows is None else rows
        write_axis(root, side, len(labelled), labelled.ids)
    if problem.labeled_cost.kept is not None:
        _put(inputs, "kept_bins", problem.labeled_cost.kept)
    for extra in new.extras:
        _write_extra(inputs, extra)
    coordinate_names = problem.spec.cost.coordinate_names
    cost = inputs.create_group("cost", attributes={"coordinate_names": coordinate_names} if coordinate_names else {})
    for name, array in problem.spec.cost.arrays().items():
        _put(cost, name, array, compress=False)


def write_axis(root: zarr.Group, side: str, length: int, ids: Sequence[str] | None) -> None:
    """Write the ids of `x` or `y`, or else the positions."""
    _put(root, AXES[side], np.arange(length) if ids is None else np.array(ids, "T"), dimension_names=[AXES[side]])


def input_chunk_count(new: NewInputs) -> int:
    """About how many chunks `write_inputs` writes."""
    problem = new.problem
    lengths = [*problem.shape, *(array.shape[0] for array in new.arrays.values())]
    for rows in problem.collections:
        places = rows.stats.entries * max(math.prod(rows.place_shape) // 8, 1)
        lengths += [len(rows), len(rows), rows.stats.entries, places]
    lengths += [array.size // 8 + 1 for array in problem.spec.cost.arrays().values()]
    return sum(math.ceil(length / CHUNK_ENTRIES) for length in lengths)


def create_array(
    group: zarr.Group, name: str, shape: tuple[int, ...], dtype: Any, compress: bool = True, **options: Any
) -> Any:
    """A new array whose chunks hold whole rows and carry a checksum."""
    chunks = CHUNK_ENTRIES
    if len(shape) > 1:
        chunks = min(shape[0], max(1, 8 * CHUNK_ENTRIES // int(np.prod(shape[1:]))))
    codecs: list[Any] = [ZstdCodec(level=1), Crc32cCodec()] if compress else [Crc32cCodec()]
    options.setdefault("chunks", (chunks, *shape[1:]))
    return group.create_array(name, shape=shape, dtype=dtype, compressors=codecs, **options)


def _put(group: zarr.Group, name: str, values: np.ndarray, **options: Any) -> None:
    dtype = str if values.dtype.kind == "T" else values.dtype
    create_array(group, name, values.shape, dtype, **options)[...] = values


def _write_extra(group: zarr.Group, extra: ExtraInput) -> None:
    def write_blocks() -> Iterator[np.ndarray]:
        """Write each block and pass it on, so that what was written can be hashed."""
        for path, (shape, blocks) in extra.arrays.items():
            chunks = min(shape[0], CHUNK_ENTRIES), *shape[1:]
            array = create_array(group, path, shape, "int64", chunks=chunks, fill_value=-1)
            start = 0
            for block in blocks():
                array[start : start + len(block)] = block[: max(shape[0] - start, 0)]
                start += len(block)
                yield block

    if integers_digest(write_blocks()) != extra.digest:
        raise InputError(f"the {extra.name} changed while they were being read; run again once they are stable")


def _write_rows(group: zarr.Group, rows: Collection) -> None:
    entries = rows.stats.entries
    create_array(group, "indptr", (len(rows) + 1,), "int64")
    create_array(group, "weights", (entries,), "float64")
    create_array(group, "totals", (len(rows),), "float64")
    if rows.place_shape:
        (features,) = rows.place_shape
        chunks = max(1, CHUNK_ENTRIES // features), features
        create_array(group, "points", (entries, features), "float64", chunks=chunks, fill_value=np.nan)
        create_array(group, "annotations", (1,), str, chunks=(ANNOTATIONS_PER_CHUNK,))
    else:
        create_array(group, "indices", (entries,), "int32")
    append_rows(group, 0, rows)


def append_rows(group: Any, before: int, rows: Collection) -> None:
    """Write `rows` after the first `before` rows of a collection's group.

    The group holds the arrays of a CSR matrix. Clouds have their `points` in place of its `indices`.
    """
    indptr, weights, totals = (group[name] for name in ("indptr", "weights", "totals"))
    places = group["points" if rows.place_shape else "indices"]
    row_ends = [indptr[before : before + 1]]
    row_totals = []
    entries = int(row_ends[0][0]) + rows.stats.entries
    count = before + len(rows)
    for array, length in (indptr, count + 1), (places, entries), (weights, entries), (totals, count):
        if array.shape[0] != length:
            array.resize((length, *array.shape[1:]))

    def write_blocks() -> Iterator[Rows]:
        """Write each block and pass it on, so that what was written can be hashed."""
        for block in rows.blocks():
            start = int(row_ends[-1][-1])
            stop = start + block.weights.nnz
            if stop > entries:
                return
            places[start:stop] = block.places
            weights[start:stop] = block.weights.data
            row_ends.append(start + block.weights.indptr[1:].astype(np.int64))
            row_totals.append(block.totals)
            yield block

    if stats_of_blocks(write_blocks()) != rows.stats:
        raise InputError(f"{rows.name} changed while it was being read; run again once it is stable")
    indptr[before:] = np.concatenate(row_ends)
    totals[before:] = np.concatenate(row_totals)
    if rows.annotations is not None:
        write_annotations(group, before, rows.annotations)


def write_annotations(group: Any, before: int, annotations: Sequence[Annotation]) -> None:
    """Write each as JSON, after those of the first `before` rows of a collection's group."""
    array = group["annotations"]
    array.resize((before + len(annotations),))
    array[before:] = np.array([msgspec.json.encode(annotation).decode() for annotation in annotations], "T")
