"""The tiles of a permutation test. The samples' values are a matrix of one column, and so is each statistic."""

from typing import Any

import numpy as np

from dsink.kinds.matrix.tiles import MatrixTiles
from dsink.storage.files import Batch
from dsink.storage.records import TileStats
from dsink.storage.tiles import ArrayFormat
from dsink.tiling import Tile

STATISTICS = ("null_mean", "null_std", "z", "p")


class PermutationTiles(MatrixTiles):
    """Reads and writes runs of consecutive samples."""

    dimensions = ("row",)
    folders = STATISTICS

    @property
    def options(self) -> dict[str, Any]:
        return super().options | {name: self.manifest.option(name, int) for name in ("permutations", "seed")}

    @property
    def layouts(self) -> dict[str, ArrayFormat]:
        return super().layouts | dict.fromkeys(STATISTICS, ArrayFormat(np.dtype("<f8"), np.nan))

    @property
    def subject(self) -> str:
        return f"the test of {self.manifest.shape[0]:,} samples"

    def _write_files(self, batch: Batch, tile: Tile, contents: Any, max_iter: int) -> tuple[dict[str, int], TileStats]:
        """`contents` is the samples' `PairValues`, and an array with a column for each statistic."""
        values, statistics = contents
        checksums, stats = super()._write_files(batch, tile, values, max_iter)
        for name, column in zip(STATISTICS, statistics.T, strict=True):
            checksums |= self._write_chunk(batch, name, tile, column[:, None].copy())
        return checksums, stats
