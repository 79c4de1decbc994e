"""Checking a store against its own records, and a sample of its values against a fresh solve."""

from dataclasses import dataclass, field, replace

import numpy as np

from dsink.errors import DamagedStoreError, IncompleteError
from dsink.storage.losses import lost_metadata
from dsink.storage.progress import Activity, TileProgress
from dsink.storage.store import Store
from dsink.tiling import Tile, tiles_in

CHECK_TOL = 1e-9  # So that the check's own error is negligible beside the promised accuracy.


@dataclass(frozen=True)
class Verification:
    """What `dsink.verify` found.

    Attributes
    ----------
    tiles_checked : int
        The finished tiles, including the damaged ones.
    tiles_unfinished : int
        The tiles that the job has yet to solve.
    pairs_checked : int
        The pairs that were solved again.
    largest_error : float
        The largest error among those pairs, as a share of what the accuracy promise allows. Above 1 is damage.
    damaged : dict of (int, int) to str
        The fault of each damaged tile, by its row and column in the grid of tiles.
    damaged_metadata : list of str
        What is missing or wrong among the paths that only other readers need, such as `distances/zarr.json`.

    Examples
    --------
    >>> import dsink
    >>> result = dsink.pairwise([[1, 0], [1, 1]], cost=[[0, 1], [1, 0]], workers=1)
    >>> found = dsink.verify(result.path)
    >>> found.tiles_checked, found.damaged
    (1, {})
    """

    tiles_checked: int
    tiles_unfinished: int
    pairs_checked: int
    largest_error: float
    damaged: dict[tuple[int, int], str]
    damaged_metadata: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether nothing is damaged."""
        return not (self.damaged or self.damaged_metadata)


def find_damage(store: Store, sample: int) -> Verification:
    """Check the inputs and every finished tile, and solve `sample` random pairs again. Writes nothing."""
    store.inputs.check()
    tiling = store.tiles.tiling
    sound, damaged = _check_tiles(store)
    checked = int(sound.sum()) + len(damaged)
    errors = _sample_errors(store, sound, sample)
    for (tile, row, column), error in errors.items():
        if error > 1:
            damaged[tile.row, tile.column] = (
                f"the value at [{row}, {column}] is off by {error:.3g} times what is promised"
            )
    metadata = lost_metadata(store.tiles, is_finished=sound.sum() == tiling.tile_count)
    largest_error = max(errors.values(), default=0.0)
    return Verification(checked, tiling.tile_count - checked, len(errors), largest_error, damaged, metadata)


def discard_damage(store: Store, found: Verification) -> None:
    """Make the damaged tiles unfinished, so that the next run solves them. Needs the lease."""
    progress = TileProgress.cached(store.tiles)
    for place in found.damaged:
        store.tiles.discard(Tile(*place))
    progress.activity = Activity()  # The last run's word that the job is complete no longer holds.
    progress.clear()
    progress.reconcile().save()


def _check_tiles(store: Store) -> tuple[np.ndarray, dict[tuple[int, int], str]]:
    """A mask of the finished tiles whose files are intact, and the fault of each damaged one."""
    tiles = store.tiles
    reported_done = TileProgress.cached(tiles).done
    sound = np.zeros_like(reported_done)
    damaged = {}
    for tile in tiles_in(tiles.tiling.tiles_to_solve()):
        if tiles.record(tile, whole=False):
            try:
                tiles.check(tile)
                sound[tile] = tiles.record(tile) is not None
            except (DamagedStoreError, IncompleteError) as fault:
                damaged[tile.row, tile.column] = str(fault).split(";")[0]  # The rest is advice to run this check.
        elif reported_done[tile]:
            damaged[tile.row, tile.column] = "its completion record is missing or unreadable"
    return sound, damaged


def _sample_errors(store: Store, sound: np.ndarray, sample: int) -> dict[tuple[Tile, int, int], float]:
    """For random pairs, spread over the `sound` tiles, the stored value's error as a share of what is allowed."""
    # These are not at the top, because opening a store needs no solver.
    from dsink.solvers.evaluator import Evaluator
    from dsink.solvers.row_cache import RowCache

    spec = store.inputs.spec()
    tol = None if spec.settings.iterations else min(spec.settings.tol or CHECK_TOL, CHECK_TOL)
    precise = replace(spec, settings=replace(spec.settings, dtype="float64", tol=tol))
    evaluator = Evaluator(precise, against_itself=store.manifest.against_itself)
    rows = RowCache(store.inputs, evaluator, block_rows=1)

    rng = np.random.default_rng()
    chosen = [Tile(*place) for place in rng.permutation(np.argwhere(sound))[:sample].tolist()]
    errors = {}
    for turn, tile in enumerate(chosen):
        stored = store.tiles.pairs(tile, flagged=False)
        share = len(range(turn, sample, len(chosen)))
        for pick in rng.choice(len(stored.rows), min(share, len(stored.rows)), replace=False):
            pair = np.array([[stored.rows[pick], stored.columns[pick]]])
            true = rows.solve(pair).values.item()
            if np.isnan(true):  # The pair cannot be solved so precisely.
                continue
            allowed = evaluator.allowed_error(true, rows.get("x", pair[:, 0]), rows.get("y", pair[:, 1]))
            error = abs(float(stored.values[pick]) - true) / allowed
            errors[tile, pair.item(0), pair.item(1)] = float(np.nan_to_num(error, nan=np.inf))
    return errors
