"""The tiles of a neighbour store: each holds the nearest rows for a band of queries."""

from typing import Any, NamedTuple

import numpy as np

from dsink.storage.records import Layout, Record, Tiles, TileStats
from dsink.tiling import Tile

FAILURES = "work/failures"


class Found(NamedTuple):
    indices: np.ndarray  # -1 where fewer than k could be solved
    distances: np.ndarray  # NaN there
    failures: np.ndarray  # the row within the tile, the column and the flag of each pair that could not be solved
    solved: int
    marginal_errors: np.ndarray  # For each row of `failures`, how far the pair was from converging, or NaN.


class NeighborTiles(Tiles):
    dimensions = ("row", "neighbor")

    @property
    def layouts(self) -> dict[str, Layout]:
        return super().layouts | {"indices": Layout(np.dtype("<i8"), -1)}

    @property
    def array_shape(self) -> tuple[int, int]:
        return self.manifest.shape[0], self.chunk_shape[1]

    @property
    def chunk_shape(self) -> tuple[int, int]:
        assert self.manifest.k is not None
        return self.tiling.size, self.manifest.k

    def write(self, tile: Tile, contents: Any, device: str, path: str, max_iter: int) -> Record:
        """A row's `flags` hold the highest flag among its failed pairs, any of which might belong in it."""
        self.revoke(tile)
        flags, failures = np.zeros(contents.indices.shape, np.uint8), contents.failures
        np.maximum.at(flags, failures[:, 0], failures[:, 2:].astype(np.uint8))
        checksums: dict[str, int] = {}
        for name, values in (("distances", contents.distances), ("indices", contents.indices), ("flags", flags)):
            checksums |= self._write_chunk(name, tile, values)
        checksums |= self._write_checked(f"{FAILURES}/{tile.row}", failures.astype("<i8").tobytes() or None)
        findings = TileStats.of(contents.distances, failures[:, 2], max_iter, contents.solved)
        return self._write_record(tile, checksums, findings, device, path)

    def failed(self, tile: Tile) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        record, key = self._require_record(tile), f"{FAILURES}/{tile.row}"
        data = self._read_checked(key, record.checksums.get(key)) if record.findings.flagged else b""
        rows, columns, flags = np.frombuffer(data, "<i8").reshape(-1, 3).T
        return rows + self.tiling.extent(tile)[0].start, columns, flags

    def entries(self, tile: Tile) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        indices = self.read("indices", tile)
        rows = np.nonzero(indices >= 0)[0] + self.tiling.extent(tile)[0].start
        return rows, indices[indices >= 0], self.read("distances", tile)[indices >= 0]

    def check(self, tile: Tile) -> None:
        super().check(tile)
        self.failed(tile)
