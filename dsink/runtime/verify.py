"""Checking a store against its own records, and a sample of its values against a fresh solve."""

from dataclasses import dataclass, replace

import numpy as np

from dsink.errors import DamagedStoreError, IncompleteError
from dsink.solvers.values import Evaluator
from dsink.storage.progress import TileProgress
from dsink.storage.store import Store
from dsink.tiling import Tile

CHECK_TOL = 1e-9  # so that the check's own error is negligible beside the promise


@dataclass(frozen=True)
class Verification:
    """What `verify` found. `damaged` gives the fault of each bad tile, by its place in the grid of tiles."""

    tiles_checked: int
    tiles_unfinished: int
    pairs_checked: int
    largest_error: float  # among the sampled pairs, as a share of what the promise allows
    damaged: dict[tuple[int, int], str]

    @property
    def ok(self) -> bool:
        return not self.damaged


def audit(store: Store, sample: int) -> tuple[Verification, TileProgress]:
    """The findings, and a ledger of only the sound tiles. Writes nothing."""
    store.inputs.check()
    tiles, tiling = store.tiles, store.manifest.tiling
    claimed, ledger = TileProgress.cached(tiles), TileProgress(tiles)
    damaged: dict[Tile, str] = {}
    for row, wanted in enumerate(tiling.solved_tiles()):
        for tile in (Tile(row, column) for column in np.flatnonzero(wanted).tolist()):
            if tiles.record(tile, whole=False):
                try:
                    tiles.check(tile)
                    if record := tiles.record(tile):
                        ledger.enter(tile, record.findings)
                except (DamagedStoreError, IncompleteError) as fault:
                    damaged[tile] = str(fault).split(";")[0]
            elif claimed.done[tile]:
                damaged[tile] = "its completion record is missing or unreadable"
    checked = int(ledger.done.sum()) + len(damaged)
    errors = _resolve_sample(store, ledger, sample)
    for (row, column), error in errors.items():
        if error > 1:
            tile = Tile(row // tiling.size, column // tiling.sides[1])
            damaged[tile] = f"the value at [{row}, {column}] is off by {error:.3g} times what is promised"
            ledger.enter(tile, None)
    places = {(tile.row, tile.column): fault for tile, fault in damaged.items()}
    largest = max(errors.values(), default=0.0)
    return Verification(checked, tiling.tile_count - checked, len(errors), largest, places), ledger


def _resolve_sample(store: Store, ledger: TileProgress, sample: int) -> dict[tuple[int, int], float]:
    """For random finished pairs, the stored value's error as a share of the promise."""
    spec, rng = store.inputs.spec(), np.random.default_rng()
    either_way = store.manifest.against_itself and spec.cost.symmetric
    settings = spec.settings
    tol = None if settings.iterations else min(settings.tol or CHECK_TOL, CHECK_TOL)
    evaluator = Evaluator(replace(spec, settings=replace(settings, dtype="float64", tol=tol)))
    finished, errors = np.argwhere(ledger.done), {}
    chosen = rng.permutation(finished)[:sample].tolist()
    for turn, tile in enumerate(Tile(*place) for place in chosen):
        entries = store.tiles.entries(tile)
        count = min(len(range(turn, sample, len(chosen))), len(entries[0]))
        for pick in rng.choice(len(entries[0]), count, replace=False):
            row, column, stored = (part[pick].item() for part in entries)
            i, j = sorted((row, column)) if either_way else (row, column)  # the paper's mode starts from the lower
            source, target = (
                spec.rows(store.inputs.rows(side, slice(at, at + 1))) for side, at in (("x", i), ("y", j))
            )
            (true,) = evaluator.solve(source, target, np.zeros(1, np.intp), np.zeros(1, np.intp)).values
            if not np.isnan(true):
                allowed = evaluator.allowed_error(true, source, target)
                errors[row, column] = float(np.nan_to_num(abs(stored - true) / allowed, nan=np.inf))
    return errors
