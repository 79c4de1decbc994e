"""The values of a rectangle of pairs. Its first solver takes it whole if it can, and what is left becomes a list."""

import time
from typing import NamedTuple

import numpy as np

from dsink.problem.flags import Flag
from dsink.problem.solver_stats import SolverStats, total_stats
from dsink.solvers.base import CheckCancelled, Solver
from dsink.solvers.rectangle import Places, Rectangle, RectangleBatch, RectangleSolution, Started
from dsink.solvers.rows import has_empty_rows
from dsink.solvers.selection import rectangle_solver
from dsink.solvers.stopping import ABSOLUTE_TOLERANCE
from dsink.solvers.values import Evaluator, SelfTerms

MAX_LIST_PAIRS = 2**20  # A pair in a list takes about 100 bytes, so a large rectangle is listed a band at a time.


class RectangleValues(NamedTuple):
    """The outcome of a rectangle. The entries of the pairs that were not wanted mean nothing."""

    values: np.ndarray  # In the job's precision and in the cost's units. A flagged pair has NaN.
    flags: np.ndarray
    flagged: Places
    marginal_errors: np.ndarray  # Of the flagged pairs.
    solvers: dict[str, SolverStats]


class StartedRectangle:
    """Making one begins the work, which a GPU does while the caller does something else.

    The caller must then `finish` or `abandon` it. A divergence must be given its `self_terms`.
    """

    def __init__(
        self, evaluator: Evaluator, rectangle: Rectangle, self_terms: SelfTerms | None, check_cancelled: CheckCancelled
    ) -> None:
        began = time.perf_counter()
        if evaluator.spec.is_between_clouds and not evaluator.device.is_host:
            rectangle, self_terms = _cropped(rectangle, self_terms)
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
        is_whole = is_whole and not (has_empty_rows(sources) or has_empty_rows(targets))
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
            return self._solve_rest(values, None, None)

        began = time.perf_counter()
        solver, started = self._launched
        solution = started.finish(self._check_cancelled)
        values = self._values_of(solution)
        is_left = np.isnan(values)
        left = int(np.count_nonzero(is_left))
        iterations = 0
        if solution.n_iter is not None:
            iterations = int(solution.n_iter.sum(dtype=np.int64)) - int(solution.n_iter[is_left].sum() if left else 0)
        seconds = self._seconds + time.perf_counter() - began
        work = {solver.name: SolverStats(pairs=rectangle.size - left, iterations=iterations, seconds=seconds)}
        if not left:
            nowhere = np.zeros(0, np.int64)
            return RectangleValues(values, np.zeros(values.shape, np.uint8), (nowhere, nowhere), np.zeros(0), work)
        found = self._solve_rest(values, is_left, solver)
        return found._replace(solvers=total_stats([work, found.solvers]))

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

    def _solve_rest(self, values: np.ndarray, among: np.ndarray | None, failed: Solver | None) -> RectangleValues:
        """Fill in `values` from lists of the wanted pairs, or of those `among` them on which a solver has `failed`."""
        rectangle = self._rectangle
        flags = np.zeros(values.shape, np.uint8)
        errors = [np.zeros(0)]
        work = []
        height, width = rectangle.shape
        step = max(MAX_LIST_PAIRS // width, 1)
        for top in range(0, height, step):
            places = rectangle.wanted(among, slice(top, top + step))
            if not len(places[0]):
                continue
            pairs = rectangle.sources, rectangle.targets, *self._rows_at(places)
            solved = self._evaluator.solve(*pairs, self._check_cancelled, self._self_terms, failed)
            values[places] = solved.values
            flags[places] = solved.flags
            errors.append(solved.marginal_errors[solved.flags != Flag.OK])
            work.append(solved.solvers)
        flagged = rectangle.wanted(flags != Flag.OK)
        return RectangleValues(values, flags, flagged, np.concatenate(errors), total_stats(work))

    def _rows_at(self, places: Places) -> tuple[np.ndarray, np.ndarray]:
        return places[0] + self._rectangle.rows.start, places[1] + self._rectangle.columns.start


def _cropped(rectangle: Rectangle, self_terms: SelfTerms | None) -> tuple[Rectangle, SelfTerms | None]:
    """Without the rows that lie outside it. Clouds are prepared and uploaded for each strip, unlike histograms."""
    sources, targets, rows, columns, *_ = rectangle
    height, width = rectangle.shape
    cropped = rectangle._replace(
        sources=sources[rows], targets=targets[columns], rows=slice(0, height), columns=slice(0, width)
    )
    return cropped, self_terms and (self_terms[0].take(rows), self_terms[1].take(columns))
