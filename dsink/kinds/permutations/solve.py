"""Solving the tiles of a permutation test. A sample and the control are *pooled*, and then *dealt* again."""

from collections.abc import Generator, Iterator
from dataclasses import replace

import numpy as np
from scipy import sparse

from dsink.costs import Matrix, Points
from dsink.kinds.base import SolvedTile, TileSolver
from dsink.kinds.permutations.tiles import STATISTICS
from dsink.outcomes import PairValues
from dsink.samples.rows import Rows
from dsink.solvers.base import CheckCancelled
from dsink.solvers.dealing import deal, energies
from dsink.solvers.pair_sets import PairList
from dsink.tiling import Tile

DEALT_POINTS = 2**22  # Permutations are dealt and solved so many at a time that they have about this many points.
# Two deals that have the same value may differ by their rounding, which is under this share of the value or the median.
TIE_SHARE = {"energy": 1e-10}
ITERATED_TIE_SHARE = 1e-6


class PermutationSolver(TileSolver):
    """The permutations of a sample share the costs among its pooled points, of which the control's come first."""

    def set_up(self) -> None:
        self._permutations = self.tiles.options["permutations"]
        self._seed = self.tiles.options["seed"]
        self._control = self.inputs.rows("y", slice(0, 1))
        (self._control_points,) = self._control.points or ()
        every_point = np.arange(len(self._control_points))
        self._control_costs = self._cost_on(self._control_points).block(every_point, every_point)

    def solve(self, tiles: dict[Tile, bool], check_cancelled: CheckCancelled) -> Generator[SolvedTile, None, None]:
        """A retry tests the tile's samples afresh."""
        m = len(self._control_points)
        for tile in tiles:
            rows, _ = self.tiles.tiling.extent(tile)
            samples = self.inputs.rows("x", rows)
            costs = np.empty((m + samples.sizes.max(),) * 2)
            costs[:m, :m] = self._control_costs
            found = PairValues.blank((len(samples), 1), self.evaluator.spec.settings.dtype)
            statistics = np.full((len(samples), len(STATISTICS)), np.nan)
            for at, points in enumerate(samples.points or ()):
                self._pool(points, costs)
                values = self._values(costs, len(points), samples.totals[at], rows.start + at, check_cancelled)
                # A sample has no value unless all of its permutations have one.
                first = values.take(np.array([values.flags.argmax()]))
                if not first.flags.any():
                    statistics[at] = self._statistics(values.values[0], values.values[1:])
                    if np.array_equal(points, self._control_points) and self.evaluator.spec.settings.value == "energy":
                        first.values[:] = 0  # This is its value in a matrix.
                found = found.enter(np.s_[at : at + 1, 0], first)
            yield tile, (found, statistics), dict(found.solvers)

    def _cost_on(self, points: np.ndarray) -> Points:
        return Points(points, self.evaluator.spec.cost.description()["metric"])

    def _pool(self, points: np.ndarray, costs: np.ndarray) -> None:
        """Put the costs of a sample's points after those among the control's."""
        m = len(self._control_points)
        pooled = np.arange(m + len(points))
        own = self._cost_on(np.concatenate([self._control_points, points])).block(pooled[m:], pooled)
        costs[m : len(pooled), : len(pooled)] = own
        costs[:m, m : len(pooled)] = own[:, :m].T

    def _deals(self, n: int, row: int) -> Iterator[np.ndarray]:
        """For some deals at a time, the points of the smaller part. The very first deal is the one that was observed.

        They depend only on the seed and the sample's position, so any worker draws the same ones.
        """
        m = len(self._control_points)
        generator = np.random.default_rng([self._seed, row])
        observed = np.arange(m, m + n, dtype=np.int32) if n <= m else np.arange(m, dtype=np.int32)
        step = max(DEALT_POINTS // (n + m), 1)
        for start in range(0, self._permutations, step):
            dealt = deal(generator.random((min(step, self._permutations - start), min(n, m))), n + m)
            yield dealt if start else np.vstack([observed, dealt])

    def _values(self, costs: np.ndarray, n: int, total: float, row: int, check_cancelled: CheckCancelled) -> PairValues:
        """The observed value of a sample of n points with this total mass, and then that of each permutation."""
        evaluator = self.evaluator
        count = n + len(self._control_points)
        found = PairValues.blank(self._permutations + 1)
        is_energy = evaluator.spec.settings.value == "energy"
        if not is_energy:  # Each part of a deal is then a histogram on the pooled points.
            spec = replace(evaluator.spec, cost=Matrix(costs[:count, :count]))
            evaluator = replace(evaluator, spec=spec, keeps_whole_cost=True)
        start = 0
        for parts in self._deals(n, row):
            check_cancelled()
            places = np.arange(start, start + len(parts))
            start += len(parts)
            if is_energy:
                found = found.enter(places, energies(costs, count, parts, evaluator.device))
                continue
            is_dealt = np.zeros((len(parts), count), bool)
            np.put_along_axis(is_dealt, parts, True, axis=1)
            is_sample = is_dealt if parts.shape[1] == n else ~is_dealt
            x = _even_histograms(is_sample, total)
            y = _even_histograms(~is_sample, self._control.totals[0])
            each = np.arange(len(parts))
            found = found.enter(places, evaluator.solve(x, y, PairList(each, each), check_cancelled))
            # An iterated value is not exact, so a deal that repeats the observed one takes that value.
            own_points = is_sample[:, count - n :].sum(axis=1)
            is_exchanged = (own_points == 0) & (2 * n == count) & (total == self._control.totals[0])
            found.values[places[(own_points == n) | is_exchanged]] = found.values[0]
        return found

    def _statistics(self, value: float, null: np.ndarray) -> tuple[float, float, float, float]:
        spec = self.evaluator.spec
        slack = TIE_SHARE.get(spec.settings.value, ITERATED_TIE_SHARE) * max(abs(value), spec.median)
        mean = float(null.mean())
        deviation = float(null.std(ddof=1)) if len(null) > 1 else np.nan
        z = (value - mean) / deviation if deviation > slack else np.nan
        return mean, deviation, z, (1 + np.count_nonzero(null >= value - slack)) / (1 + len(null))


def _even_histograms(is_filled: np.ndarray, total: float) -> Rows:
    """Rows that share their total evenly among the bins in a mask. They all have the same number."""
    count, size = len(is_filled), np.count_nonzero(is_filled[0])
    bins = np.nonzero(is_filled)[1].astype(np.int32)
    ends = size * np.arange(count + 1, dtype=np.int32)
    return Rows(sparse.csr_array((np.full(len(bins), 1 / size), bins, ends), is_filled.shape), np.full(count, total))
