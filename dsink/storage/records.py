"""The completion record that proves a tile finished, and what goes into one.

A tile is finished only once its record exists. The record is written last, and holds the checksum of every file of
the tile, so a reader can tell a missing, stale or altered file from data.
"""

from typing import Any, NamedTuple

import msgspec
import numpy as np

from dsink.outcomes import PlacedValues, SolverStats
from dsink.problem.flags import Flag
from dsink.tiling import Tile

RECORDS = "work/tiles"
MARGINAL_ERRORS = "work/marginal_errors"
STAGING = "work/staging"  # While a manifest is `staged`, the keys of its tiles and records are below this folder.
# An entry in a file of marginal errors. The row and the column are counted from the tile's corner.
ERROR_ENTRY = np.dtype([("row", "<u4"), ("column", "<u4"), ("error", "<f8")])


class TileStats(msgspec.Struct, frozen=True, omit_defaults=True):
    """What is unusual about a tile's pairs. Most tiles of a matrix have only the defaults."""

    flagged: dict[int, int] = {}  # The number of pairs with each flag.
    negative: int = 0
    max_iter: int = 0  # The limit under which some pairs did not converge, or 0 if all did.
    solved: int = 0  # In a neighbour search, the number of pairs that no bound ruled out.
    marginal_error_range: tuple[float, float] | None = None  # Over the pairs that did not converge.
    longest: int = 0  # In a search within a radius, the length of the longest list.

    @classmethod
    def of(cls, values: np.ndarray, failed: PlacedValues, max_iter: int, solved: int = 0) -> "TileStats":
        counts = np.bincount(failed.flags, minlength=len(Flag))
        errors = failed.marginal_errors
        finite = errors[np.isfinite(errors)]  # JSON has no infinity.
        return cls(
            flagged={code: int(count) for code, count in enumerate(counts) if count},
            negative=int(np.count_nonzero(values < 0)),
            max_iter=max_iter if counts[Flag.NOT_CONVERGED] else 0,
            solved=solved,
            marginal_error_range=(float(finite.min()), float(finite.max())) if len(finite) else None,
        )

    def worth_retrying(self, max_iter: int) -> bool:
        """Whether some pairs did not converge under a lower limit than `max_iter`."""
        return 0 < self.max_iter < max_iter


class Work(NamedTuple):
    """Who solved a tile, and what it took."""

    device: str
    worker: str | None
    seconds: float
    solvers: dict[str, SolverStats]


class Solved(NamedTuple):
    """A tile that is ready to be written."""

    tile: Tile
    contents: Any  # Of the type that its kind of store takes.
    work: Work


class Record(msgspec.Struct, frozen=True):
    """A tile's completion record. The fields are keys on disk."""

    job_id: str
    extent: tuple[int, int, int, int]  # The first row, the end of the rows, and the same for the columns.
    checksums: dict[str, int]  # Of every file of the tile, by its key.
    stats: TileStats = msgspec.field(name="findings")
    device: str
    worker: str | None = None
    # These two include the work from before the tile was retried or extended.
    seconds: float = 0.0
    solvers: dict[str, SolverStats] = {}

    @property
    def shape(self) -> tuple[int, int]:
        top, bottom, left, right = self.extent
        return bottom - top, right - left
