"""The files that a stopped store should have and lacks, as when only a part of it was copied.

This lists files and reads no tile, so that `status` and `resume` can afford it. Only `verify` finds a changed bit.
"""

import math
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from dsink.errors import DamagedStoreError
from dsink.labels import counted, listed
from dsink.storage.inputs import AXES, COST_ARRAYS, Inputs
from dsink.storage.metadata import Metadata, damaged_metadata, read_metadata
from dsink.storage.records import TileStats
from dsink.storage.tiles import Tiles
from dsink.tiling import Tile


class Losses(NamedTuple):
    """What is missing or cut short. `resume` mends all of it but the inputs."""

    tiles: np.ndarray  # A mask of the tiles that have a record, and lack a file that it lists.
    metadata: list[str]
    inputs: DamagedStoreError | None

    @classmethod
    def of(cls, tiles: Tiles, done: np.ndarray, stats: dict[Tile, TileStats]) -> "Losses":
        """`done` and `stats` are those of the records."""
        lost = done & ~tiles.with_all_files(stats)
        metadata = lost_metadata(tiles, is_finished=done.sum() == tiles.tiling.tile_count)
        inputs = Inputs(tiles.files, tiles.manifest, tiles.extra_inputs)
        try:
            if _may_lack_files(inputs):
                inputs.check()
        except DamagedStoreError as error:
            return cls(lost, metadata, error)
        return cls(lost, metadata, None)

    def describe(self) -> str | None:
        """What is lost and how to mend it, or None if nothing is."""
        if self.inputs:
            return str(self.inputs)
        parts = [f"files of {counted(self.tiles.sum(), 'finished tile')}"] if self.tiles.any() else []
        if self.metadata:
            parts.append(listed(self.metadata))
        if not parts:
            return None
        return f"the store has lost {' and '.join(parts)}; finish copying it, or mend it with `dsink resume`"


def lost_metadata(tiles: Tiles, is_finished: bool) -> list[str]:
    """What only other readers of the store would miss: arrays' metadata, and the positions that stand in for ids."""
    axes = Inputs(tiles.files, tiles.manifest, tiles.extra_inputs).sides_with_damaged_positions()
    return [*damaged_metadata(tiles, is_finished), *(AXES[side] for side in axes)]


def _may_lack_files(inputs: Inputs) -> bool:
    """Whether an array has fewer chunks than its shape needs. That is no proof, as Zarr stores no chunk of zeros."""
    axes = [AXES[side] for side in AXES if inputs.has_ids(side)]
    keys = {f"{top}/{key}" for top in ("inputs", *axes) for key, size in inputs.files.sizes(top) if size}
    chunks = Counter(key.partition("/c/")[0] for key in keys if "/c/" in key)
    nodes = [*_nodes_of(inputs), *axes]
    return any(_chunk_count(read_metadata(inputs.files, node)) > chunks[node] for node in nodes)


def _nodes_of(inputs: Inputs) -> list[str]:
    """The groups and the arrays that `write_inputs` made in `inputs`."""
    manifest = inputs.manifest
    nodes = ["inputs", "inputs/cost", *(f"inputs/cost/{name}" for name in COST_ARRAYS[manifest.cost["kind"]])]
    places = ["points", "annotations"] if manifest.holds_clouds else ["indices"]
    for side in "x" if manifest.against_itself else "xy":
        nodes += [f"inputs/{side}", *(f"inputs/{side}/{name}" for name in ("indptr", "weights", "totals", *places))]
    paths = [f"inputs/{path}" for paths in inputs.extras.values() for path in paths]
    nodes += [*paths, *{path.rpartition("/")[0] for path in paths} - {"inputs"}]
    bins = read_metadata(inputs.files, "inputs").get("attributes", {})
    if bins.get("bin_names"):
        nodes.append("inputs/bin_names")
    if math.prod(bins.get("bin_shape", [])) > manifest.bins:
        nodes.append("inputs/kept_bins")
    return nodes


def _chunk_count(metadata: Metadata) -> float:
    """How many chunks an array has, or 0 for a group. It is infinite if the metadata is missing or damaged."""
    with suppress(KeyError, TypeError):
        if metadata["node_type"] == "group":
            return 0
        chunk_shape = metadata["chunk_grid"]["configuration"]["chunk_shape"]
        return math.prod(math.ceil(length / side) for length, side in zip(metadata["shape"], chunk_shape, strict=True))
    return math.inf
