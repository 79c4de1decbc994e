"""The fast solver for unbalanced transport: many pairs at once, as matrix products with one kernel.

It iterates on the semi-dual of `newton/dual.py`, and `newton/unbalanced_value.py` turns the result into a value.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dsink.devices import Array, Device
from dsink.problem.formulation import Unbalanced
from dsink.problem.settings import Dtype
from dsink.solvers.base import CheckCancelled, PairBatch, PairGroup, Solution
from dsink.solvers.kernels import DenseKernel
from dsink.solvers.newton.dual import SemiDual, take
from dsink.solvers.newton.iteration import iterate_until
from dsink.solvers.newton.unbalanced_value import PairTerms, Penalty, normalised, value_of
from dsink.solvers.rows import Row
from dsink.solvers.stopping import Precision, StoppingRule

MAX_ITER = 300  # A pair that needs more iterations is solved sooner by Newton's method.
MAX_TIGHTENINGS = 3  # A pair that meets its inner tolerance and is not yet accurate goes on, this many times in all.
MAX_FLOAT32_RHO_OVER_REG = 3e3  # Above this, float32's rounding alone would exceed the duality gap that is needed.
HOST_BATCH_PAIRS = 192  # So many pairs make the products fast, and still fit in the cache.
BYTES_PER_PAIR_BIN = 400


class SharedKernel(NamedTuple):
    """One kernel for pairs that are each on their own support. Its last row and column are zeros, for the padding."""

    xp: Any
    powers: tuple[Array, ...]  # K, K * C and K * C ** 2.
    source_positions: Array  # pairs x n
    target_positions: Array  # pairs x m

    @property
    def precision(self) -> Precision:
        return Precision.of(self.powers[0].dtype)

    def take(self, which: Array) -> "SharedKernel":
        return self._replace(
            source_positions=self.source_positions[which], target_positions=self.target_positions[which]
        )

    def to_targets(self, u: Array) -> Array:
        return self._product(u, self.source_positions, self.powers[0], self.target_positions)

    def to_sources(self, v: Array) -> Array:
        return self._product(v, self.target_positions, self.powers[0].T, self.source_positions)

    def moment(self, u: Array, v: Array, power: int) -> Array:
        return (self._product(u, self.source_positions, self.powers[power], self.target_positions) * v).sum(axis=1)

    def _product(self, rows: Array, positions: Array, matrix: Array, wanted: Array) -> Array:
        """Scatter the rows to their `positions`, multiply by the matrix, and gather the `wanted` positions."""
        pair = self.xp.arange(len(rows))[:, None]
        height, width = matrix.shape
        dense = self.xp.zeros(len(rows) * height, dtype=matrix.dtype)
        dense[pair * height + positions] = rows.astype(matrix.dtype)
        return (dense.reshape(-1, height) @ matrix).ravel()[pair * width + wanted].astype("float64")


@dataclass(frozen=True)
class UnbalancedSolver:
    """Only the products are in `dtype`. All else is in float64."""

    dtype: Dtype
    device: Device

    @property
    def name(self) -> str:
        return f"array.unbalanced/{self.dtype}"

    def accepts(self, batch: PairBatch, stop: StoppingRule) -> np.ndarray:
        if not isinstance(batch.formulation, Unbalanced):
            return np.zeros(batch.size, bool)
        return np.full(
            batch.size, self.dtype == "float64" or Penalty.of(batch).rho_over_reg <= MAX_FLOAT32_RHO_OVER_REG
        )

    def solve(
        self, batch: PairBatch, stop: StoppingRule, check_cancelled: CheckCancelled, *, potentials: bool = False
    ) -> Solution:
        solution = Solution.unsolved(batch)
        for group in batch.compact_groups():
            self._solve_group(batch, group, stop, check_cancelled, solution)
        return solution.flagged_where_nan()

    def _solve_group(
        self,
        batch: PairBatch,
        group: PairGroup,
        stop: StoppingRule,
        check_cancelled: CheckCancelled,
        solution: Solution,
    ) -> None:
        device = self.device
        xp = device.xp
        penalty = Penalty.of(batch)
        cost = xp.full((len(group.source_bins) + 1, len(group.target_bins) + 1), np.inf)
        cost[:-1, :-1] = batch.geometry.block_on(device, group.source_bins, group.target_bins)
        dense = DenseKernel.of(cost, self.dtype, device)
        cost = xp.where(xp.isfinite(cost), cost, 0.0)
        powers = [dense.entries]
        if stop.transport:
            powers += [dense.weighted, (dense.weighted * cost).astype(self.dtype)]
        highest_costs = xp.max(cost, axis=0)

        max_pairs = HOST_BATCH_PAIRS if device.is_host else device.batch_bytes // (BYTES_PER_PAIR_BIN * max(cost.shape))
        for which in np.array_split(group.which, -(-len(group.which) // max(max_pairs, 1))):
            source_rows = Row.padded(batch.sources, batch.source[which])
            target_rows = Row.padded(batch.targets, batch.target[which])
            # These pairs have few sources, so most of the kernel's rows can go.
            positions = _positions(source_rows, group.source_bins)
            used = np.union1d(positions, [len(group.source_bins)])
            kernel = SharedKernel(
                xp,
                tuple(powers if len(used) == len(cost) else [power[device.upload(used)] for power in powers]),
                device.upload(np.searchsorted(used, positions)),
                device.upload(_positions(target_rows, group.target_bins)),
            )
            a, source_total = normalised(device.upload(source_rows.masses))
            b, target_total = normalised(device.upload(target_rows.masses))
            column_logs = -dense.shifts[kernel.target_positions]
            rho_over_reg = xp.full(len(which), penalty.rho_over_reg)
            problem = SemiDual.of(xp, kernel, a, a, b, xp.zeros_like(a), column_logs, rho_over_reg)
            max_cost = xp.max(highest_costs[kernel.target_positions], axis=1)
            terms = PairTerms(source_total, target_total, max_cost, device.upload(batch.offset[which]))
            values, n_iter = self._converge(problem, terms, penalty, stop, check_cancelled)
            solution.values[which] = device.download(values)
            solution.n_iter[which] = device.download(n_iter)

    def _converge(
        self, problem: SemiDual, terms: PairTerms, penalty: Penalty, stop: StoppingRule, check_cancelled: CheckCancelled
    ) -> tuple[Array, Array]:
        """Each pair's value, or NaN, and its number of iterations."""
        device = self.device
        xp = device.xp
        iterations_left = min(stop.max_iter, MAX_ITER)
        f = xp.zeros_like(problem.u_at_zero)
        inner = terms.first_tolerance(xp, stop, penalty)
        values = xp.full(len(f), xp.nan)
        n_iter = xp.zeros(len(f), dtype="int32")
        active = xp.arange(len(f))
        for _ in range(MAX_TIGHTENINGS):
            iterate, spent = iterate_until(problem, f, inner, iterations_left, device, check_cancelled)
            value, accurate, tighter = value_of(problem, iterate, terms, penalty, stop)
            values[active] = xp.where(accurate, value, xp.nan)
            n_iter[active] += spent
            iterations_left -= int(spent.max())
            remaining = device.upload(np.flatnonzero(device.download(~accurate & inner.is_met(iterate))))
            if not len(remaining) or not iterations_left:
                break
            problem = problem.take(remaining)
            terms = take(terms, remaining)
            inner = take(tighter, remaining)
            f = iterate.f[remaining]
            active = active[remaining]
        return values, n_iter


def _positions(rows: Row, bins: np.ndarray) -> np.ndarray:
    """Where the rows' bins are among `bins`. Padding is placed one past the end."""
    return np.where(rows.masses > 0, np.searchsorted(bins, rows.bins), len(bins))
