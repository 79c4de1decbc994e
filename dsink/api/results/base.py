"""What a matrix and a neighbour graph have in common: a store, its labels and its flags."""

from typing import Any

import numpy as np

from dsink.errors import IncompleteError
from dsink.problem.flags import Flag
from dsink.storage.progress import Status, current_status
from dsink.storage.store import Store


class StoredResult:
    def __init__(self, store: Store, partial: bool = False, keep_alive: Any = None) -> None:
        self._store, self._partial, self._keep_alive = store, partial, keep_alive
        self._tiling = store.manifest.tiling

    def __reduce__(self) -> Any:
        return _restore, (type(self), self._store.files, self._store.manifest, self._partial, self._keep_alive)

    @property
    def path(self) -> str:
        return self._store.files.url

    @property
    def shape(self) -> tuple[int, int]:
        return self._tiling.shape

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self._store.manifest.settings.dtype)

    @property
    def value(self) -> str:
        return self._store.manifest.settings.value

    @property
    def reg(self) -> float | None:
        """The absolute regularisation, however it was given."""
        return self._store.manifest.settings.reg

    @property
    def row_ids(self) -> np.ndarray:
        """The rows' labels, or their positions if none were given."""
        return self._store.inputs.ids("x")

    @property
    def column_ids(self) -> np.ndarray:
        return self._store.inputs.ids("y")

    def status(self) -> Status:
        return current_status(self._store.tiles)

    def failed_pairs(self) -> np.ndarray:
        """The flagged pairs, with the fields `row`, `column` and `reason`. A mirrored pair is listed once."""
        reasons = np.array([flag.reason for flag in Flag])
        parts = [np.empty(0, [("row", np.int64), ("column", np.int64), ("reason", reasons.dtype)])]
        for tile, findings in self._store.tile_progress().findings.items():
            if findings.flagged:
                rows, columns, flags = self._store.tiles.failed(tile)
                parts.append(np.rec.fromarrays([rows, columns, reasons[flags]], parts[0].dtype))
        return np.sort(np.concatenate(parts), order=["row", "column"])

    def _require_complete(self) -> None:
        status = self.status()
        if status.tiles_done < status.tiles_total:
            raise IncompleteError(
                f"{self.path} has {status.tiles_done:,} of {status.tiles_total:,} tiles; "
                "finish the job with `dsink resume`, or open it with partial=True to read NaN in the rest"
            )


def _restore(kind: type[StoredResult], files: Any, manifest: Any, partial: bool, keep_alive: Any) -> StoredResult:
    return kind(Store(files, manifest), partial, keep_alive)
