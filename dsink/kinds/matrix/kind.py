"""The job that `pairwise` starts."""

from typing import Any

import numpy as np

from dsink.kinds.base import JobKind
from dsink.kinds.matrix.joining import stage_joined_tiles
from dsink.kinds.matrix.tiles import MatrixTiles
from dsink.problem.problem import Problem
from dsink.problem.sizing import row_sizes, tile_for
from dsink.samples.base import Collection
from dsink.storage.manifest import Manifest
from dsink.storage.store import Store
from dsink.tiling import MAX_TILES

QUICKLY_COPIED_PAIRS = 2**28


class WholeMatrix(JobKind):
    """Every pair. If the matrix is symmetric, only those on and above its diagonal are solved."""

    name = "matrix"
    tiles = MatrixTiles
    solver = "dsink.kinds.matrix.solve:MatrixSolver"

    def manifest_fields(self, problem: Problem, tile: int | None) -> dict[str, Any]:
        return {"tile": tile or problem.square_tile, "mirrored": problem.y is None and problem.spec.cost.symmetric}

    @staticmethod
    def extended(store: Store, grown: Manifest, rows: Collection) -> Manifest:
        """The tile becomes its largest multiple within a fresh job's, if that repays copying the old tiles."""
        old = store.manifest
        old_pairs = store.tiles.tiling.pair_count
        tiling = MatrixTiles.tiling_of(grown)
        repays_copying = old_pairs <= max(QUICKLY_COPIED_PAIRS, tiling.pair_count - old_pairs)
        if (old.tile_given or not repays_copying) and tiling.tile_count <= MAX_TILES:
            return grown
        x_sizes = np.concatenate([store.inputs.sizes("x"), row_sizes(rows)])
        y_sizes = x_sizes if old.against_itself else store.inputs.sizes("y")
        multiple = tile_for(store.inputs.spec(), x_sizes, y_sizes) // old.tile
        return grown.replace(tile=multiple * old.tile, tile_given=False, staged=True) if multiple > 1 else grown

    stage = staticmethod(stage_joined_tiles)
