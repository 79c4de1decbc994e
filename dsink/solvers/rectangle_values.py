"""The values of a rectangle of pairs. Its first solver takes it whole if it can, and what is left becomes a list."""

import time
from typing import NamedTuple

import numpy as np

from dsink.devices import Gpu
from dsink.problem.flags import Flag
from dsink.problem.solver_stats import SolverStats, total_stats
from dsink.solvers.base import CheckCancelled, Solver
from dsink.solvers.cuda.finish import FINISH_BUILDS
from dsink.solvers.rectangle import Finishing, Places, Rectangle, RectangleBatch, RectangleSolution, Started
from dsink.solvers.rows import has_empty_rows
from dsink.solvers.selection import rectangle_solver
from dsink.solvers.stopping import ABSOLUTE_TOLERANCE
from dsink.solvers.values import Evaluator, SelfTerms

MAX_LIST_PAIRS = 2**20  # A pair in a list takes about 100 bytes, so a large rectangle is listed a band at a time.
# Under a time limit, a launch is sized for pairs that all run out of iterations. So a rectangle is allowed only this
# many, and its solver meets the slower pairs again in the list.
BRIEF_ITERATIONS = 128


class RectangleValues(NamedTuple):
    """The outcome of a rectangle. The entries of the pairs that were not wanted mean nothing."""

    values: np.ndarray  # In the job's precision and in the cost's units. A flagged pair has NaN.
    flags: np.ndarray
    flagged: Places
    marginal_errors: np.ndarray  # Of the flagged pairs.
    solvers: dict[str, SolverStats]
    mirror: np.ndarray | None = None  # A contiguous copy of the values' transpose, if the device has made one.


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
        spec = evaluator.spec
        self._finishing = Finishing(spec.settings.dtype, evaluator.least_value)
        if self_terms:
            self._offsets = [self_terms[0].values[rectangle.rows] / 2, self_terms[1].values[rectangle.columns] / 2]
            # The divergence of two equal rows is within its tolerance of 0, so no larger value needs a second look.
            mass = float(max(spec.masses(rows).max() for rows in (sources, targets)))
            self._finishing = self._finishing._replace(small=2 * ABSOLUTE_TOLERANCE * spec.median * mass)
        first_pair = np.array([rectangle.rows.start]), np.array([rectangle.columns.start])
        self._corner = evaluator.batch(rectangle.sources, rectangle.targets, *first_pair)
        is_whole = rectangle.only is None and not any(np.isnan(offset).any() for offset in self._offsets)
        is_whole = is_whole and not (has_empty_rows(sources) or has_empty_rows(targets))
        self._is_brief = isinstance(evaluator.device, Gpu) and evaluator.device.card.has_time_limit
        self._launched = evaluator.device.run(self._launch, wait=False) if is_whole else None
        self._seconds = time.perf_counter() - began

    def _launch(self) -> tuple[Solver, Started[RectangleSolution]] | None:
        evaluator = self._evaluator
        device = evaluator.device
        if not (device.is_host or FINISH_BUILDS[self._finishing.dtype] in device.kernels):
            return None
        source_offset, target_offset = (offset / evaluator.spec.reg for offset in self._offsets)
        batch = RectangleBatch(self._corner, self._rectangle, source_offset, target_offset, self._finishing)
        solver = rectangle_solver(evaluator.spec, device, batch, evaluator.pair_stop, evaluator.method)
        if solver is None:
            return None
        stop = evaluator.pair_stop.shortened()
        if self._is_brief:
            stop = stop._replace(max_iter=min(stop.max_iter, BRIEF_ITERATIONS))
        return solver, solver.start(batch, stop, self._check_cancelled)

    def abandon(self) -> None:
        if self._launched:
            self._launched[1].abandon()

    def finish(self) -> RectangleValues:
        rectangle = self._rectangle
        if not self._launched:
            values = np.full(rectangle.shape, np.nan, self._finishing.dtype)
            return self._solve_as_lists(RectangleSolution(values), None, None)

        began = time.perf_counter()
        solver, started = self._launched
        solution = started.finish(self._check_cancelled)
        if solution.doubtful:
            self._remove_noise(solution)
        seconds = self._seconds + time.perf_counter() - began
        work = {solver.name: SolverStats(rectangle.size - solution.unsolved, solution.iterations, seconds=seconds)}
        if not solution.unsolved:
            nowhere = np.zeros(0, np.int64)
            flags = np.zeros(rectangle.shape, np.uint8)
            return RectangleValues(solution.values, flags, (nowhere, nowhere), np.zeros(0), work, solution.mirror)
        found = self._solve_as_lists(solution, np.isnan(solution.values), None if self._is_brief else solver)
        return found._replace(solvers=total_stats([work, found.solvers]))

    def _remove_noise(self, solution: RectangleSolution) -> None:
        small = self._rectangle.wanted(solution.values <= self._finishing.small)
        source, target = self._rows_at(small)
        pairs = self._corner._replace(source=source, target=target)
        solution.enter(small, self._evaluator.without_noise(solution.values[small], pairs))

    def _solve_as_lists(
        self, solution: RectangleSolution, among: np.ndarray | None, failed: Solver | None
    ) -> RectangleValues:
        """Fill in `solution` from lists of the wanted pairs, or of those `among` them that a solver has `failed` on."""
        rectangle = self._rectangle
        flags = np.zeros(rectangle.shape, np.uint8)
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
            solution.enter(places, solved.values)
            flags[places] = solved.flags
            errors.append(solved.marginal_errors[solved.flags != Flag.OK])
            work.append(solved.solvers)
        flagged = rectangle.wanted(flags != Flag.OK)
        all_errors = np.concatenate(errors)
        return RectangleValues(solution.values, flags, flagged, all_errors, total_stats(work), solution.mirror)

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
