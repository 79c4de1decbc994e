"""What all results have in common: a store, its labels and its flags."""

from typing import Any, NamedTuple

import numpy as np
from numpy.lib.recfunctions import repack_fields

from dsink.analysis.annotated import Samples, sample_table
from dsink.api.results.tile_reader import TileReader
from dsink.errors import IncompleteError
from dsink.kinds import TILES
from dsink.outcomes import PlacedValues
from dsink.problem.flags import Flag
from dsink.problem.settings import Settings
from dsink.storage.files import files_at
from dsink.storage.progress import Status, current_status
from dsink.storage.store import Store
from dsink.storage.temporary import TemporaryFolder

REASONS = np.array([flag.reason for flag in Flag])
FLAGGED_PAIR = np.dtype([("row", "i8"), ("column", "i8"), ("reason", REASONS.dtype), ("marginal_error", "f8")])


class Facts(NamedTuple):
    """What a result says of itself without reading a value."""

    path: str
    shape: tuple[int, int]
    settings: Settings
    samples: Samples


class StoredResult:
    """The members that every kind of result has."""

    def __init__(self, store: Store, partial: bool = False, keep_alive: Any = None) -> None:
        self._store = store
        self._partial = partial
        self._keep_alive = keep_alive  # The temporary folder that holds the store, if it is in one.
        self._tiling = store.tiles.tiling
        self._facts = Facts(store.files.url, store.manifest.shape, store.manifest.settings, store.inputs)

    def __reduce__(self) -> Any:
        return _restore, (type(self), self._store.files, self._store.manifest, self._partial, self._keep_alive)

    @property
    def path(self) -> str:
        """The store's absolute path, or its URL."""
        return self._facts.path

    @property
    def shape(self) -> tuple[int, int]:
        """The number of rows in the first collection and in the second, which may be the same one."""
        return self._facts.shape

    @property
    def dtype(self) -> np.dtype:
        """The type of the stored values: float32 or float64."""
        return np.dtype(self._facts.settings.dtype)

    @property
    def value(self) -> str:
        """What was computed for each pair, such as `sinkhorn` or `divergence`."""
        return self._facts.settings.value

    @property
    def reg(self) -> float | None:
        """The regularisation in the cost's units, even if it was given as `lam`. None if the job has no single one."""
        return self._facts.settings.reg

    @property
    def row_ids(self) -> np.ndarray:
        """The rows' labels, or their positions if none were given."""
        return self._facts.samples.ids("x")

    @property
    def column_ids(self) -> np.ndarray:
        """The columns' labels, or their positions if none were given."""
        return self._facts.samples.ids("y")

    @property
    def obs(self) -> Any:
        """A DataFrame of the rows, by their ids. Clouds have `n_points`, and the columns that describe each sample."""
        return sample_table(self._facts.samples, "x")

    def status(self) -> Status:
        """Say how far the job is, and where its time went.

        Returns
        -------
        Status
            As from `dsink.status`.
        """
        return current_status(self._store.current().tiles)

    def failed_pairs(self) -> np.ndarray:
        """List the flagged pairs, which have no value. In a symmetric matrix, a pair and its mirror are listed once.

        Returns
        -------
        numpy.ndarray
            A structured array with the fields `row`, `column` and `reason`, sorted by row and column.

        Examples
        --------
        >>> import dsink, numpy
        >>> walls = [[0, 1, numpy.inf], [1, 0, 1], [numpy.inf, 1, 0]]
        >>> dsink.pairwise([[1, 0, 0], [0, 0, 1]], cost=walls, workers=1).failed_pairs().tolist()
        [(0, 1, 'infeasible')]
        """
        return np.asarray(repack_fields(self.marginal_errors()[["row", "column", "reason"]]))

    def marginal_errors(self) -> np.ndarray:
        """List the flagged pairs as `failed_pairs` does, each with how far it was from converging.

        The marginal error is the L1 distance between the last plan's marginals and those that it should have. A small
        one suggests that a larger `max_iter` will finish the pair.

        Returns
        -------
        numpy.ndarray
            A structured array with the fields `row`, `column`, `reason` and `marginal_error`. The last is NaN if the
            reason is not `not converged`, or if the store did not record it.

        Examples
        --------
        >>> import dsink
        >>> result = dsink.pairwise([[5, 1, 3]], [[1, 2, 6]], cost=dsink.Grid(3), max_iter=1, workers=1)
        >>> [(reason, error > 0) for _, _, reason, error in result.marginal_errors().tolist()]
        [('not converged', True)]
        """
        rows, columns, _, flags, errors = self._flagged()
        records = np.rec.fromarrays([rows, columns, REASONS[flags], errors], FLAGGED_PAIR)
        return np.sort(np.asarray(records).view(FLAGGED_PAIR), order=["row", "column"])

    def _flagged(self) -> PlacedValues:
        store = self._store.current()
        tiles = [tile for tile, stats in store.tile_progress().stats.items() if stats.flagged]
        return PlacedValues.joined([store.tiles.pairs(tile, flagged=True) for tile in tiles])

    def _column_at(self, array: str, places: slice) -> np.ndarray:
        return TileReader(self._store.tiles, self._partial, array).column(places)

    def _require_readable(self) -> None:
        """Refuse an unfinished job before any of it is read, unless the result is partial."""
        if self._partial:
            return
        status = self._store.current().tile_progress().status(running=False)
        if status.tiles_done < status.tiles_total:
            raise IncompleteError(
                f"{self.path} has {status.tiles_done:,} of {status.tiles_total:,} tiles; "
                "finish the job with `dsink resume`, or open it with partial=True to read NaN in the rest"
            )


def _restore(kind: type[StoredResult], files: Any, manifest: Any, partial: bool, keep_alive: Any) -> StoredResult:
    """Unpickle a result. One in a temporary folder has brought a copy of it."""
    if isinstance(keep_alive, TemporaryFolder):
        files = files_at(keep_alive.path)
    return kind(Store(files, manifest, TILES), partial, keep_alive)
