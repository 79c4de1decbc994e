"""The values of a rectangle of pairs. Its first solver takes it whole if it can, and what is left becomes a list."""

import time
from typing import NamedTuple

import numpy as np

from dsink.problem.solver_stats import SolverStats, total_stats
from dsink.solvers.base import CheckCancelled, Solver
from dsink.solvers.rectangle import Rectangle, RectangleBatch, RectangleSolution, Started
from dsink.solvers.selection import rectangle_solver
from dsink.solvers.stopping import ABSOLUTE_TOLERANCE
from dsink.solvers.values import Evaluator, SelfTerms

Places = tuple[np.ndarray, np.ndarray]  # Rows and columns within a rectangle.


class RectangleValues(NamedTuple):
    """The outcome of a rectangle. The entries of the pairs that were not wanted mean nothing."""

    values: np.ndarray  # In the job's precision and in the cost's units. A flagged pair has NaN.
    flags: np.ndarray
    listed: Places  # Of the pairs that were solved as a list. Every flagged pair is among them.
    marginal_errors: np.ndarray  # Of those pairs.
    solvers: dict[str, SolverStats]


class StartedRectangle:
    """Making one begins the work, which a GPU does while the caller does something else.

    The caller must then `finish` or `abandon` it. A divergence must be given its `self_terms`.
    """

    def __init__(
        self, evaluator: Evaluator, rectangle: Rectangle, self_terms: SelfTerms | None, check_cancelled: CheckCancelled
    ) -> None:
        began = time.perf_counter()
        evaluator, sources, targets = evaluator.on_bins(rectangle.sources, rectangle.targets)
        rectangle = rectangle._replace(sources=sources, targets=targets)
        self._evaluator = evaluator
        self._rectangle = rectangle
        self._self_terms = self_terms
        self._check_cancelled = check_cancelled
        self._offsets = [np.zeros(length) for length in rectangle.shape]  # In the cost's units.
        if self_terms:
            self._offsets = [self_terms[0].values[rectangle.rows] / 2, self_terms[1].values[rectangle.columns] / 2]
        first_pair = np.array([rectangle.rows.start]), np.array([rectangle.columns.start])
        self._corner = evaluator.batch(rectangle.sources, rectangle.targets, *first_pair)
        is_whole = rectangle.only is None and not any(np.isnan(offset).any() for offset in self._offsets)
        self._launched = evaluator.device.run(self._launch, wait=False) if is_whole else None
        self._seconds = time.perf_counter() - began

    def _launch(self) -> tuple[Solver, Started[RectangleSolution]] | None:
        evaluator = self._evaluator
        offsets = (offset / evaluator.spec.reg for offset in self._offsets)
        batch = RectangleBatch(self._corner, self._rectangle, *offsets)
        solver = rectangle_solver(evaluator.spec, evaluator.device, batch, evaluator.pair_stop, evaluator.method)
        if solver is None:
            return None
        return solver, solver.start(batch, evaluator.pair_stop.shortened(), self._check_cancelled)

    def abandon(self) -> None:
        if self._launched:
            self._launched[1].abandon()

    def finish(self) -> RectangleValues:
        rectangle = self._rectangle
        if not self._launched:
            values = np.full(rectangle.shape, np.nan, self._evaluator.spec.settings.dtype)
            return self._solve_list(values, rectangle.wanted(), None)

        began = time.perf_counter()
        solver, started = self._launched
        solution = started.finish(self._check_cancelled)
        values = self._values_of(solution)
        left = rectangle.wanted(np.isnan(values))
        n_iter = solution.n_iter
        work = SolverStats(
            pairs=rectangle.size - len(left[0]),
            iterations=0 if n_iter is None else int(n_iter.sum(dtype=np.int64) - n_iter[left].sum()),
            seconds=self._seconds + time.perf_counter() - began,
        )
        found = self._solve_list(values, left, solver)
        return found._replace(solvers=total_stats([{solver.name: work}, found.solvers]))

    def _values_of(self, solution: RectangleSolution) -> np.ndarray:
        spec = self._evaluator.spec
        if not self._self_terms:
            return self._evaluator.in_cost_units(solution.values, spec.settings.dtype)
        values = self._evaluator.in_cost_units(solution.values, np.float64)
        values -= self._offsets[0][:, None]
        values -= self._offsets[1]
        # The divergence of two equal rows is within its tolerance of 0, so no larger value needs a second look.
        mass = max(spec.masses(rows).max() for rows in (self._rectangle.sources, self._rectangle.targets))
        small = self._rectangle.wanted(values <= 2 * ABSOLUTE_TOLERANCE * spec.median * mass)
        source, target = self._rows_at(small)
        pairs = self._corner._replace(source=source, target=target)
        values[small] = self._evaluator.without_noise(values[small], pairs)
        return values.astype(spec.settings.dtype, copy=False)

    def _solve_list(self, values: np.ndarray, places: Places, failed: Solver | None) -> RectangleValues:
        """Fill in `values` at some places, on which a solver may have `failed`."""
        flags = np.zeros(values.shape, np.uint8)
        if not len(places[0]):
            return RectangleValues(values, flags, places, np.zeros(0), {})
        rows = self._rectangle.sources, self._rectangle.targets
        solved = self._evaluator.solve(*rows, *self._rows_at(places), self._check_cancelled, self._self_terms, failed)
        values[places] = solved.values
        flags[places] = solved.flags
        return RectangleValues(values, flags, places, solved.marginal_errors, solved.solvers)

    def _rows_at(self, places: Places) -> tuple[np.ndarray, np.ndarray]:
        return places[0] + self._rectangle.rows.start, places[1] + self._rectangle.columns.start
