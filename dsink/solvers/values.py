"""What callers use: rows in, and values in the cost's units out."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dsink.devices import CPU, Device
from dsink.problem.flags import Flag
from dsink.problem.settings import DEFAULT_MAX_ITER
from dsink.problem.solver_stats import SolverStats
from dsink.problem.spec import DistanceSpec
from dsink.solvers import ABSOLUTE, RELATIVE, Solved, Solver
from dsink.solvers.variants.plans import solve_plan
from dsink.solvers.variants.rows import Row


class PairValues(NamedTuple):
    """The outcome of some pairs, in the order in which they were given."""

    values: np.ndarray  # In float64 and in the cost's units. A flagged pair has NaN.
    flags: np.ndarray
    marginal_errors: np.ndarray  # Of a pair that did not converge, its last plan's L1 marginal error. Otherwise NaN.
    solvers: dict[str, SolverStats]  # The work done, by the solver's name.


def never_cancelled() -> None:
    """The `check_cancelled` of work that nobody can cancel."""


@dataclass(frozen=True)
class Evaluator:
    """Finds the values of pairs of rows, as `DistanceSpec.rows` gives them. Threads may share one."""

    spec: DistanceSpec
    device: Device = CPU
    max_iter: int = DEFAULT_MAX_ITER

    @cached_property
    def _solver(self) -> Solver:
        return Solver(self.spec, self.device, self.max_iter)

    @property
    def needs_self_terms(self) -> bool:
        return self._solver.needs_own

    def self_terms(self, rows: sparse.csr_array, check_cancelled: Callable[[], None] = never_cancelled) -> PairValues:
        """Each row's objective against itself, which a divergence subtracts."""
        return _described(self._solver.own(rows, check_cancelled))

    def solve(
        self,
        sources: sparse.csr_array,
        targets: sparse.csr_array,
        source: np.ndarray,
        target: np.ndarray,
        check_cancelled: Callable[[], None] = never_cancelled,
        self_terms: tuple[PairValues, PairValues] | None = None,
    ) -> PairValues:
        """Pair k moves row `source[k]` of `sources` to row `target[k]` of `targets`. They may come in any order."""
        wanted = np.zeros((sources.shape[0], targets.shape[0]), bool)
        wanted[source, target] = True
        own = self_terms and (Solved(*self_terms[0][:2], ""), Solved(*self_terms[1][:2], ""))
        values, flags, path = self._solver.solve(sources, targets, wanted, check_cancelled, own)
        rank = np.argsort(np.lexsort((target, source)))
        return _described(Solved(values[rank], flags[rank], path))

    def plan(self, source: sparse.csr_array, target: sparse.csr_array) -> tuple[np.ndarray, Flag]:
        """The plan between two single rows, on their supports: `source.indices` by `target.indices`."""
        solver = self._solver
        return solve_plan(self.spec, Row.of(source, 0), Row.of(target, 0), solver.geometry, solver._goal())

    def allowed_error(self, value: float, source: sparse.csr_array, target: sparse.csr_array) -> float:
        """How far the accuracy promise lets a value be from the true `value` of two single rows."""
        return RELATIVE * abs(value) + ABSOLUTE * self.spec.median * self.spec.mass(source, target).item()


def _described(solved: Solved) -> PairValues:
    errors = np.where(solved.flags == Flag.NOT_CONVERGED, 1.0, np.nan)
    count = len(solved.values)
    return PairValues(solved.values, solved.flags, errors, {solved.path: SolverStats(count, count)})
