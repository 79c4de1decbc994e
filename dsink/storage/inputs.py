"""The copy of a job's inputs that makes its store self-contained."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import zarr
from scipy import sparse
from zarr.codecs import Crc32cCodec, ZstdCodec

from dsink.arrays import BLOCK_ENTRIES
from dsink.costs import restore_cost
from dsink.errors import DamagedStoreError, InputError
from dsink.problem.labeled_cost import LabeledCost
from dsink.problem.matrix import Problem
from dsink.problem.spec import DistanceSpec
from dsink.samples.histograms import Block, Histograms, stats_of_blocks
from dsink.storage.files import Files
from dsink.storage.manifest import Manifest, ids_digest

CHUNK_ENTRIES = 2**17
AXES = {"x": "row", "y": "column"}


def write_inputs(root: zarr.Group, problem: Problem) -> None:
    """Copy the collections, their ids, the bins and the cost into a new store."""
    names = [*(problem.labeled_cost.names or ())]
    bins = {"bin_shape": [*problem.labeled_cost.shape], "bin_names": ids_digest(names) if names else None}
    inputs = root.create_group("inputs", attributes=bins)
    if names:
        _put(inputs, "bin_names", np.array(names, "T"))
    for side, rows in (("x", problem.x), ("y", problem.y)):
        if rows is not None:
            _write_rows(inputs.create_group(side), rows)
        labelled = problem.x if rows is None else rows
        labels = np.arange(len(labelled)) if labelled.ids is None else np.array(labelled.ids, "T")
        _put(root, AXES[side], labels, dimension_names=[AXES[side]])
    if problem.x.kept is not None:
        _put(inputs, "kept_bins", problem.x.kept)
    cost = inputs.create_group("cost")
    for name, array in problem.spec.cost.arrays().items():
        _put(cost, name, array, compress=False)


def _create(
    group: zarr.Group, name: str, shape: tuple[int, ...], dtype: Any, compress: bool = True, **options: Any
) -> Any:
    """A new array whose chunks hold whole rows and carry a checksum."""
    chunks = CHUNK_ENTRIES
    if len(shape) > 1:
        chunks = min(shape[0], max(1, 8 * CHUNK_ENTRIES // int(np.prod(shape[1:]))))
    codecs: list[Any] = [ZstdCodec(level=1), Crc32cCodec()] if compress else [Crc32cCodec()]
    return group.create_array(
        name, shape=shape, chunks=(chunks, *shape[1:]), dtype=dtype, compressors=codecs, **options
    )


def _put(group: zarr.Group, name: str, values: np.ndarray, **options: Any) -> None:
    dtype = str if values.dtype.kind == "T" else values.dtype
    _create(group, name, values.shape, dtype, **options)[...] = values


def _write_rows(group: zarr.Group, rows: Histograms) -> None:
    for name, dtype in (("indptr", "int64"), ("indices", "int32"), ("weights", "float64"), ("totals", "float64")):
        _create(group, name, (1,), dtype)
    append_rows(group, 0, rows)


def append_rows(group: Any, before: int, rows: Histograms) -> None:
    """Write `rows` after the first `before` rows of a collection's group, which holds the arrays of a CSR matrix."""
    indptr, indices, weights, totals = (group[name] for name in ("indptr", "indices", "weights", "totals"))
    row_ends = [indptr[before : before + 1]]
    row_totals = []
    entries = int(row_ends[0][0]) + rows.stats.entries
    indptr.resize((before + len(rows) + 1,))
    indices.resize((entries,))
    weights.resize((entries,))
    totals.resize((before + len(rows),))

    def write_blocks() -> Iterator[Block]:
        """Write each block and pass it on, so that what was written can be hashed."""
        for block in rows.blocks():
            start = int(row_ends[-1][-1])
            stop = start + block.weights.nnz
            if stop > entries:
                return
            indices[start:stop] = block.weights.indices
            weights[start:stop] = block.weights.data
            row_ends.append(start + block.weights.indptr[1:].astype(np.int64))
            row_totals.append(block.totals)
            yield block

    if stats_of_blocks(write_blocks()) != rows.stats:
        raise InputError(f"{rows.name} changed while it was being read; run again once it is stable")
    indptr[before:] = np.concatenate(row_ends)
    totals[before:] = np.concatenate(row_totals)


class Inputs:
    """Reads what `write_inputs` wrote. Zarr reads a missing chunk as zeros, so all of it is checked."""

    def __init__(self, files: Files, manifest: Manifest) -> None:
        self.files = files
        self.manifest = manifest
        self._arrays: dict[str, Any] = {}

    @cached_property
    def _root(self) -> Any:
        return zarr.open_group(self.files.zarr_store(read_only=True), mode="r")

    def _array(self, path: str) -> Any:
        if path not in self._arrays:
            self._arrays[path] = self._root[path]
        return self._arrays[path]

    @contextmanager
    def _checking(self, what: str) -> Iterator[None]:
        """Report any fault in reading or checking `what` as damage to the store."""
        try:
            with self.files.reporting("read"):
                yield
        except (ValueError, KeyError, TypeError, IndexError, RuntimeError) as error:
            raise DamagedStoreError(
                f"the copy of {what} in {self.files.url} is damaged ({error}); "
                "repeat the original run, which restores it and keeps the finished tiles"
            ) from None

    def _side(self, side: str) -> str:
        """The name under which `side` is stored. A collection against itself is stored once, as x."""
        return "x" if self.manifest.against_itself else side

    def _row_count(self, side: str) -> int:
        return self.manifest.shape[0 if side == "x" else 1]

    def rows(self, side: str, which: slice) -> Block:
        """Consecutive rows of `x` or `y`."""
        group = f"inputs/{self._side(side)}"
        with self._checking(self._side(side)):
            indptr = self._array(f"{group}/indptr")[which.start : which.stop + 1]
            entries = slice(int(indptr[0]), int(indptr[-1]))
            parts = (self._array(f"{group}/{name}")[entries] for name in ("weights", "indices"))
            weights = sparse.csr_array((*parts, indptr - indptr[0]), (len(indptr) - 1, self.manifest.bins))
            weights.check_format()
            totals = self._array(f"{group}/totals")[which]
            if not (
                weights.has_canonical_format
                and weights.data.all()
                and totals.all()
                and np.allclose(weights.sum(axis=1), 1)
            ):
                raise ValueError("a chunk is missing")
        return Block(weights, totals)

    def spec(self) -> DistanceSpec:
        """The job's cost and settings."""
        with self._checking("the cost"):
            arrays = {name: array[...] for name, array in self._root["inputs/cost"].arrays()}
            cost = restore_cost(self.manifest.cost, arrays)
            _require_hash(cost.digest(), self.manifest.hashes["cost"])
        return DistanceSpec(cost, self.manifest.median, self.manifest.settings)

    def labeled_cost(self) -> LabeledCost:
        """The job's cost and bins, on which to place new rows."""
        cost = self.spec().cost
        with self._checking("the bins"):
            group = self._root["inputs"]
            names = None
            if digest := group.attrs.get("bin_names"):
                names = group["bin_names"][...].tolist()
                _require_hash(ids_digest(names), digest)
            kept = group["kept_bins"][...] if "kept_bins" in group else None
            if kept is not None and (np.diff(kept) <= 0).any():
                raise ValueError("a chunk is missing")
            shape = group.attrs.get("bin_shape", [cost.bins if kept is None else int(kept[-1]) + 1])
        return LabeledCost(cost, tuple(shape), names, kept, "the store")

    def ids(self, side: str) -> np.ndarray:
        """The labels given for `x` or `y`, or else the positions."""
        count = self._row_count(side)
        digest = self.manifest.hashes.get(f"{self._side(side)}_ids")
        if digest is None:
            return np.arange(count)
        with self._checking("the ids"):
            labels = self._array(AXES[side])[:count].tolist()
            _require_hash(ids_digest(labels), digest)
        return np.array(labels, object)

    def entries_per_row(self, side: str) -> float:
        with self._checking(self._side(side)):
            return int(self._array(f"inputs/{self._side(side)}/weights").shape[0]) / self._row_count(side)

    def blocks(self, side: str) -> Iterator[Block]:
        """Every row of `x` or `y`."""
        count = self._row_count(side)
        step = max(1, int(BLOCK_ENTRIES / self.entries_per_row(side)))
        return (self.rows(side, slice(start, min(start + step, count))) for start in range(0, count, step))

    def check(self) -> None:
        """Read everything, and compare it with the manifest's hashes."""
        self.labeled_cost()
        for side in AXES:
            self.ids(side)
            if side in self.manifest.hashes:
                digest = stats_of_blocks(self.blocks(side)).digest
                with self._checking(side):
                    _require_hash(digest, self.manifest.hashes[side])


def _require_hash(found: str, recorded: str) -> None:
    if found != recorded:
        raise ValueError("its hash differs")
