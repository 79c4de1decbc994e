"""Reading and checking a store's copy of its job's inputs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import zarr
from scipy import sparse

from dsink.arrays import BLOCK_ENTRIES, row_blocks, rows_per_block
from dsink.costs import restore_cost
from dsink.costs.pooled import PooledPoints
from dsink.errors import DamagedStoreError
from dsink.labels import shortened
from dsink.problem.labeled_cost import LabeledCost
from dsink.problem.labeled_metric import LabeledMetric
from dsink.problem.spec import DistanceSpec
from dsink.samples.annotations import Annotation
from dsink.samples.base import stats_of_blocks
from dsink.samples.rows import Rows
from dsink.storage.files import Files
from dsink.storage.manifest import INDEX, Manifest, ids_digest, integers_digest
from dsink.storage.zarr_store import ZarrStore

AXES = {"x": "row", "y": "column"}
COST_ARRAYS = {"matrix": ["values"], "grid": [], "points": ["coordinates"], "clouds": ["coordinates"]}  # By its kind.


class Inputs:
    """The `JobInputs` that `write_inputs` wrote. Zarr reads a missing chunk as zeros, so all of it is checked."""

    def __init__(self, files: Files, manifest: Manifest, extras: Mapping[str, Sequence[str]] = {}) -> None:
        """`extras` has the paths of the arrays behind each hash that the job's kind may add."""
        self.files = files
        self.manifest = manifest
        self.extras = {name: paths for name, paths in extras.items() if name in manifest.hashes}
        self.shape = manifest.shape
        self.against_itself = manifest.against_itself
        self._nodes: dict[str, Any] = {}
        self._checked: set[str] = set()

    @cached_property
    def _root(self) -> Any:
        return zarr.open_group(ZarrStore(self.files), mode="r", use_consolidated=False)

    def node(self, path: str) -> Any:
        """An array or a group of the store. Use it within `checking`."""
        if path not in self._nodes:
            self._nodes[path] = self._root[path]
        return self._nodes[path]

    @contextmanager
    def checking(self, what: str) -> Iterator[None]:
        """Report any fault in reading or checking `what` as damage to the store."""
        try:
            with self.files.reporting("read"):
                yield
        except (ValueError, KeyError, TypeError, IndexError, RuntimeError) as error:
            fault = f"{error} is missing" if isinstance(error, KeyError) else shortened(str(error), 200)
            raise DamagedStoreError(
                f"the copy of {what} in {self.files.url} is damaged ({fault}); {self._how_to_restore}"
            ) from None

    @property
    def _how_to_restore(self) -> str:
        if self.manifest.kind == INDEX:
            return "build the index again, with --overwrite (overwrite=True)"
        extensions = " and then each `dsink extend` in its order" if self.manifest.extensions else ""
        return f"repeat the original run{extensions}, which restores it and keeps the finished tiles"

    def _side(self, side: str) -> str:
        """The name under which `side` is stored. A collection against itself is stored once, as x."""
        return "x" if self.manifest.against_itself else side

    def _row_count(self, side: str) -> int:
        return self.manifest.shape[0 if side == "x" else 1]

    def rows(self, side: str, which: slice) -> Rows:
        group = f"inputs/{self._side(side)}"
        with self.checking(self._side(side)):
            indptr = self.node(f"{group}/indptr")[which.start : which.stop + 1]
            entries = slice(int(indptr[0]), int(indptr[-1]))
            ends = indptr - indptr[0]
            weights = self.node(f"{group}/weights")[entries]
            totals = self.node(f"{group}/totals")[which]
            if self.manifest.holds_clouds:
                points = self.node(f"{group}/points")[entries]
                if not np.isfinite(points).all():
                    raise ValueError("a chunk is missing")
                block = Rows.of_clouds(points, weights, ends, totals)
            else:
                indices = self.node(f"{group}/indices")[entries]
                block = Rows(sparse.csr_array((weights, indices, ends), (len(ends) - 1, self.manifest.bins)), totals)
            _require_whole(block, self.manifest.has_empty_rows)
        return block

    def integers(self, path: str, which: slice) -> np.ndarray:
        name = path.partition("/")[0]
        with self.checking(f"the {name}"):
            array = self.node(f"inputs/{path}")
            if array.fill_value >= 0 and name not in self._checked:  # In format 2, a lost chunk may read as zeros.
                self._check_extra(name)
            found = array[which]
            if len(found) != which.stop - which.start or (found < 0).any():
                raise ValueError("a chunk is missing")
        return found

    def sizes(self, side: str) -> np.ndarray:
        """The number of filled bins, or of points, in each row of `x` or `y`."""
        with self.checking(self._side(side)):
            sizes = np.diff(self.node(f"inputs/{self._side(side)}/indptr")[: self._row_count(side) + 1])
            if (sizes < 0).any() or not (sizes.all() or self.manifest.has_empty_rows):
                raise ValueError("a chunk is missing")
        return sizes

    def annotations(self, side: str) -> list[Annotation] | None:
        """What is known about each cloud of `x` or `y`. Histograms have nothing of the kind."""
        if not self.manifest.holds_clouds:
            return None
        with self.checking("the samples' columns"):
            texts = self.node(f"inputs/{self._side(side)}/annotations")[: self._row_count(side)]
            return [msgspec.json.decode(text, type=Annotation) for text in texts.tolist()]

    def spec(self) -> DistanceSpec:
        """The job's cost and settings."""
        with self.checking("the cost"):
            group = self._root["inputs/cost"]
            arrays = {name: group[name][...] for name in COST_ARRAYS[self.manifest.cost["kind"]]}
            cost = restore_cost(self.manifest.cost, arrays)
            _require_hash(cost.digest(), self.manifest.hashes["cost"])
            cost.coordinate_names = group.attrs.get("coordinate_names")
        return DistanceSpec(cost, self.manifest.median, self.manifest.settings)

    def bin_names(self) -> list[str] | None:
        """The names of the job's bins, or of the features of its clouds."""
        with self.checking("the bins"):
            group = self._root["inputs"]
            if not (digest := group.attrs.get("bin_names")):
                return None
            names: list[str] = group["bin_names"][...].tolist()
            _require_hash(ids_digest(names), digest)
        return names

    def labeled_cost(self) -> LabeledCost:
        """The job's cost and bins, on which to place new rows."""
        cost = self.spec().cost
        names = self.bin_names()
        with self.checking("the bins"):
            group = self._root["inputs"]
            kept = group["kept_bins"][...] if "kept_bins" in group else None
            if kept is not None and (np.diff(kept) <= 0).any():
                raise ValueError("a chunk is missing")
            shape = group.attrs.get("bin_shape", [cost.bins if kept is None else int(kept[-1]) + 1])
            if kept is None and not self.manifest.holds_clouds and math.prod(shape) != cost.bins:
                raise KeyError("kept_bins")
        median = self.manifest.median
        if isinstance(cost, PooledPoints) and (annotations := self.annotations("x")):
            return LabeledMetric(
                cost, tuple(shape), names, None, "the store", median, annotations=annotations, prepares=True
            )
        return LabeledCost(cost, tuple(shape), names, kept, "the store", median)

    def ids(self, side: str) -> np.ndarray:
        """The labels given for `x` or `y`, or else the positions."""
        count = self._row_count(side)
        digest = self.manifest.hashes.get(f"{self._side(side)}_ids")
        if digest is None:
            return np.arange(count)
        with self.checking("the ids"):
            labels = self.node(AXES[side])[:count].tolist()
            _require_hash(ids_digest(labels), digest)
        return np.array(labels, object)

    def entries_per_row(self, side: str) -> float:
        places = "points" if self.manifest.holds_clouds else "indices"
        with self.checking(self._side(side)):
            return max(int(self.node(f"inputs/{self._side(side)}/{places}").size) / self._row_count(side), 1)

    def blocks(self, side: str, count: int | None = None) -> Iterator[Rows]:
        """Every row of `x` or `y`, or the first `count`."""
        count = count or self._row_count(side)
        step = max(1, int(BLOCK_ENTRIES / self.entries_per_row(side)))
        return (self.rows(side, slice(start, min(start + step, count))) for start in range(0, count, step))

    def digest(self, side: str, count: int | None = None) -> str:
        """The hash of the rows of `x` or `y`, or of the first `count`."""
        return stats_of_blocks(self.blocks(side, count)).digest

    def check(self) -> None:
        """Read everything, and compare it with the manifest's hashes."""
        self.labeled_cost()
        for side in AXES:
            self._check_rows(side)
        for name in self.extras:
            self._check_extra(name)

    def _check_extra(self, name: str) -> None:
        with self.checking(f"the {name}"):
            arrays = [self.node(f"inputs/{path}") for path in self.extras[name]]
            blocks = (block for array in arrays for _, block in row_blocks(array, rows_per_block(array) // 2))
            _require_hash(integers_digest(blocks), self.manifest.hashes[name])
        self._checked.add(name)

    def _check_rows(self, side: str) -> None:
        self.ids(side)
        self.annotations(side)
        if side in self.manifest.hashes:
            digest = self.digest(side)
            with self.checking(side):
                self.node(f"inputs/{side}")
                _require_hash(digest, self.manifest.hashes[side])

    def is_sound(self) -> bool:
        with suppress(DamagedStoreError):
            self.check()
            return True
        return False

    def has_sound_rows(self) -> bool:
        """Whether all that an extension adds to is sound."""
        with suppress(DamagedStoreError):
            for side in AXES if self.manifest.against_itself else ["x"]:
                self._check_rows(side)
            return True
        return False

    def has_ids(self, side: str) -> bool:
        return f"{self._side(side)}_ids" in self.manifest.hashes

    def sides_with_damaged_positions(self) -> list[str]:
        """Those of `x` and `y` that have no ids, and whose axis does not hold the positions in their place."""
        return [side for side in AXES if not self.has_ids(side) and not self._holds_positions(side)]

    def _holds_positions(self, side: str) -> bool:
        count = self._row_count(side)
        with suppress(DamagedStoreError), self.checking("the positions"):
            return np.array_equal(self._root[AXES[side]][:count], np.arange(count))
        return False


def _require_whole(block: Rows, may_be_empty: bool) -> None:
    weights = block.weights
    weights.check_format()
    has_totals = (may_be_empty or block.totals.all()) and np.allclose(weights.sum(axis=1), block.totals > 0)
    if not (weights.has_canonical_format and has_totals and weights.data.all()):
        raise ValueError("a chunk is missing")


def _require_hash(found: str, recorded: str) -> None:
    if found != recorded:
        raise ValueError("its hash differs")
