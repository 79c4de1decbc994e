"""The entry to the solvers: rows and a set of their pairs go in, and values in the cost's units come out.

A divergence is a pair's objective, less half of each row's *self term*, which is its objective against itself.
The energy distance is made in the same way. No other module knows of those.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import sparse

from dsink.costs.pooled import PooledPoints
from dsink.devices import CPU, Device
from dsink.devices.cores import run_on_idle_cores
from dsink.outcomes import PairValues, SolverStats, total_stats
from dsink.problem.flags import Flag
from dsink.problem.settings import DEFAULT_MAX_ITER
from dsink.problem.spec import DistanceSpec
from dsink.samples.rows import Rows
from dsink.solvers.base import CheckCancelled, PairBatch, Solver, never_cancelled
from dsink.solvers.dispatch import Dispatcher, FirstTry
from dsink.solvers.geometry import Geometry
from dsink.solvers.pair_sets import PairList, PairRectangle, PairSet
from dsink.solvers.plans import EntropicPlan
from dsink.solvers.rectangle import Finishing, RectangleBatch, Started
from dsink.solvers.rows import Row, are_equal, renumbered
from dsink.solvers.selection import Method, has_rectangle_solvers, last_resort
from dsink.solvers.stopping import ABSOLUTE_TOLERANCE, RELATIVE_TOLERANCE, StoppingRule

SELF_TERM_SHARE = 0.25  # The two self terms of a divergence get this share of its absolute tolerance.
SELF_TERM_ARRAYS = ("self_terms", "self_flags", "self_errors")  # An index stores them under these names.
PLAN_MARGINAL_ERROR = 1e-9  # A plan's entries need a far smaller error than its value does. `tol` overrides it.
MAX_LIST_PAIRS = 2**20  # A pair in a list takes about 100 bytes, so a large rectangle is listed a band at a time.
SOURCES_PER_BATCH = 32  # Of a list, where a CPU computes the cost in blocks.
QUERY_BATCH_COORDINATES = 2**21  # The many targets of a single cloud are cut into batches of about this size.


@dataclass(frozen=True)
class Evaluator:
    """Finds the values of pairs of rows. Threads may share one.

    Its methods call `check_cancelled` often, which may raise to abandon the work.
    """

    spec: DistanceSpec
    device: Device = CPU
    max_iter: int = DEFAULT_MAX_ITER
    method: Method | None = None  # Tests and benchmarks set this. Otherwise it is chosen for each batch.
    against_itself: bool = False  # Whether x and y always come from one collection, and have their `positions`.
    keeps_whole_cost: bool | None = None  # Whether to compute all of the cost once. Unless told, it does a small one.
    geometry: Geometry = field(init=False)
    _unreported: list[dict[str, SolverStats]] = field(default_factory=list)  # The work of preparing rows.

    def __post_init__(self) -> None:
        object.__setattr__(self, "geometry", Geometry(self.spec.cost, self.spec.reg, self.keeps_whole_cost))

    @property
    def stop(self) -> StoppingRule:
        return StoppingRule.of(self.spec, self.max_iter)

    @property
    def pair_stop(self) -> StoppingRule:
        """The rule for the job's pairs, which leaves any self terms their share of the tolerance."""
        share = 1 - SELF_TERM_SHARE if self._is_debiased else 1
        return self.stop._replace(absolute=share * self.stop.absolute)

    def scaled(self, rows: Rows) -> Rows:
        """The rows with the weights that solvers take. They sum to 1, unless the problem keeps the totals."""
        return rows.with_masses_as_weights() if self.spec.formulation.keeps_totals else rows

    def is_prepared(self, rows: Rows) -> bool:
        return not self._is_debiased or rows.prepared.keys() >= {*SELF_TERM_ARRAYS}

    def prepare(self, rows: Rows, check_cancelled: CheckCancelled = never_cancelled) -> Rows:
        """The rows with all that is found once for each. A caller that keeps them saves finding it again.

        The seconds that this takes are reported with the next pairs. If unbalanced, a term that cancels in the
        divergence is left out of the self terms.
        """
        rows = self.scaled(rows)
        if self.is_prepared(rows):
            return rows
        evaluator, on_bins, _ = self._on_bins(rows, rows)
        each = np.arange(len(rows))
        batch = evaluator.batch(on_bins.weights, on_bins.weights, each, each)
        solved = evaluator._dispatcher.solve(batch, self._self_term_stop(rows), check_cancelled)
        if self.spec.settings.value == "energy" and rows.points is not None:
            # A point's cost of 0 to itself would make the term of a small sample too low.
            distinct = 1 - rows.weights.power(2).sum(axis=1)
            solved.values[:] = np.divide(solved.values, distinct, out=np.zeros(len(rows)), where=distinct > 0)
        # These are not pairs of the job, and each process solves its own copy, so only their time is counted.
        self._unreported.append({name: SolverStats(seconds=work.seconds) for name, work in solved.solvers.items()})
        return replace(rows, prepared=dict(zip(SELF_TERM_ARRAYS, solved[:3], strict=True)))

    def start(
        self, x: Rows, y: Rows, pairs: PairSet, check_cancelled: CheckCancelled = never_cancelled
    ) -> Started[PairValues]:
        """Begin the work, which a GPU does while the caller does something else. A CPU does it in `finish`.

        A list's values are in float64, and a pair that its hints put beyond its limit may get infinity. A rectangle's
        are in the job's precision, and mean nothing where a pair is not wanted.
        """
        is_same = y.weights is x.weights
        x = self.prepare(x, check_cancelled)
        y = x if is_same else self.prepare(y, check_cancelled)
        if isinstance(pairs, PairList):
            listed = pairs
            return Started(lambda check: self._reporting(self._solve_list(x, y, listed, check)))

        if self.spec.is_between_clouds and not self.device.is_host:  # A GPU is sent the points of every row.
            x = x.take(pairs.rows)
            y = y.take(pairs.columns)
            pairs = pairs._replace(rows=slice(0, len(x)), columns=slice(0, len(y)))
        evaluator, x, y = self._on_bins(x, y)
        rectangle = pairs
        whole = evaluator._as_whole(x, y, rectangle) if has_rectangle_solvers(self.spec, self.device) else None
        launched = whole and evaluator._dispatcher.start(whole, self.pair_stop, check_cancelled)

        def finish(check: CheckCancelled) -> PairValues:
            first_try = launched.finish(check) if launched else None
            return self._reporting(evaluator._solve_rectangle(x, y, rectangle, first_try, check))

        return Started(finish, launched.abandon) if launched else Started(finish)

    def solve(self, x: Rows, y: Rows, pairs: PairSet, check_cancelled: CheckCancelled = never_cancelled) -> PairValues:
        """As `start`, but it waits for the values."""
        return self.start(x, y, pairs, check_cancelled).finish(check_cancelled)

    def plan(self, x: Rows, y: Rows) -> tuple[np.ndarray, Flag]:
        """The plan between two single rows, on their supports. It means nothing unless the flag is OK."""
        max_error = self.spec.settings.tol or PLAN_MARGINAL_ERROR
        on_supports = np.empty((x.weights.nnz, y.weights.nnz))
        if self.spec.formulation.is_converged_balanced:
            plan, flag = self.entropic_plan(x, y, max_error)
            for columns, _, band in plan.bands() if flag == Flag.OK else ():
                on_supports[:, columns] = band
            return on_supports, flag
        evaluator, pair, stop = self._for_plan(x, y, max_error)
        if not on_supports.size:
            return on_supports, Flag.EMPTY_ROW
        with np.errstate(all="ignore"):
            return last_resort(evaluator.spec, CPU).plan(pair, stop)

    def entropic_plan(self, x: Rows, y: Rows, max_error: float) -> tuple[EntropicPlan, Flag]:
        """As `plan`, for a balanced problem that is run to convergence, and without holding the plan."""
        evaluator, pair, stop = self._for_plan(x, y, max_error)
        f, flag = (
            evaluator._dispatcher.potential(pair, stop) if pair.plan_entries().all() else (np.empty(0), Flag.EMPTY_ROW)
        )
        return EntropicPlan(pair.geometry, Row.of(pair.sources, 0), Row.of(pair.targets, 0), f), flag

    def allowed_error(self, value: float, x: Rows, y: Rows) -> float:
        """How far the accuracy promise lets a value be from the true `value` of two single rows."""
        mass = (self._masses(self.scaled(x).weights) + self._masses(self.scaled(y).weights)).item() / 2
        return RELATIVE_TOLERANCE * abs(value) + ABSOLUTE_TOLERANCE * self.spec.median * mass

    def bound_offsets(self, rows: Rows) -> np.ndarray:
        """What each prepared row takes off a lower bound on its pairs' objectives, to bound their values.

        It is in units of reg. It is infinite for a row whose pairs have no value, so that they are tried and reported.
        """
        offsets = np.where(rows.sizes > 0, 0, np.inf)
        if not self._is_debiased:
            return offsets
        terms = _self_terms(rows).values
        error = SELF_TERM_SHARE * ABSOLUTE_TOLERANCE * self.spec.median  # A self term may be low by its tolerance.
        return offsets + np.where(np.isnan(terms), np.inf, terms + error) / (2 * self.spec.reg)

    def batch(
        self, sources: sparse.csr_array, targets: sparse.csr_array, source: np.ndarray, target: np.ndarray
    ) -> PairBatch:
        """These pairs, which must be sorted by source, as a solver takes them."""
        source = np.ascontiguousarray(source, np.int64)
        target = np.ascontiguousarray(target, np.int64)
        return PairBatch(self.geometry, self.spec.formulation, sources, targets, source, target, np.zeros(len(source)))

    @property
    def _is_debiased(self) -> bool:
        return self.spec.formulation.is_debiased

    @property
    def _dispatcher(self) -> Dispatcher:
        return Dispatcher(self.spec, self.device, self.method)

    def _self_term_stop(self, rows: Rows) -> StoppingRule:
        """Under a symmetric cost, the best f has a range that far bins do not widen, as `self_term_range` derives.

        A cost on the diagonal widens that range by as much as itself.
        """
        cost = self.spec.cost
        stop = self.stop._replace(relative=0.0, absolute=SELF_TERM_SHARE * self.stop.absolute)
        if not (cost.symmetric and self.spec.formulation.is_converged_balanced and rows.weights.nnz):
            return stop
        f_range = np.log(rows.sizes.max()) - np.log(rows.weights.data.min()) + cost.max_diagonal / self.spec.reg
        return stop._replace(max_cost_range=min(stop.max_cost_range, float(f_range)))

    def _masses(self, weights: sparse.csr_array) -> np.ndarray:
        """The total of each scaled row. The absolute tolerance of a pair is multiplied by the mean of its two."""
        return weights.sum(axis=1) if self.spec.formulation.keeps_totals else np.ones(weights.shape[0])

    def _reporting(self, found: PairValues) -> PairValues:
        work = [found.solvers]
        with suppress(IndexError):  # Another thread may take the last one.
            while self._unreported:
                work.append(self._unreported.pop())
        return found._replace(solvers=total_stats(work))

    def _for_plan(self, x: Rows, y: Rows, max_error: float) -> tuple["Evaluator", PairBatch, StoppingRule]:
        evaluator, x, y = self._on_bins(self.scaled(x), self.scaled(y))
        first = np.zeros(1, int)
        stop = self.stop._replace(transport=True, max_marginal_error=min(self.stop.max_marginal_error, max_error))
        return evaluator, evaluator.batch(x.weights, y.weights, first, first), stop

    def _on_bins(self, x: Rows, y: Rows) -> tuple["Evaluator", Rows, Rows]:
        """The rows as histograms, and their evaluator. The bins of clouds are all of their points."""
        if not isinstance(self.spec.cost, PooledPoints):
            return self, x, y
        cost = self.spec.cost.on_points_of([*(x.points or ()), *(() if y is x else y.points or ())])
        sources = cost.rows(x.split_weights())
        targets = sources if y is x else cost.rows(y.split_weights(), first=len(x))
        x = replace(x, weights=sources, points=None)
        y = replace(y, weights=targets, points=None)
        return replace(self, spec=replace(self.spec, cost=cost)), x, y

    # Rectangles.

    def _as_whole(self, x: Rows, y: Rows, rectangle: PairRectangle) -> RectangleBatch | None:
        """The rectangle as a solver takes it. None if not all of it is wanted, or some row cannot be solved."""
        if rectangle.only is not None or not (x.sizes.all() and y.sizes.all()):
            return None
        spec = self.spec
        offsets = [np.zeros(length) for length in rectangle.shape]
        finishing = Finishing(spec.settings.dtype, self._dispatcher.least_value)
        if self._is_debiased:
            terms = _self_terms(x).values[rectangle.rows], _self_terms(y).values[rectangle.columns]
            offsets = [values / 2 / spec.reg for values in terms]
            finishing = finishing._replace(small=self._largest_noise(x, y))
        if any(np.isnan(offset).any() for offset in offsets):
            return None
        corner = self.batch(x.weights, y.weights, np.array([rectangle.rows.start]), np.array([rectangle.columns.start]))
        return RectangleBatch(corner, rectangle, offsets[0], offsets[1], finishing)

    def _solve_rectangle(
        self, x: Rows, y: Rows, rectangle: PairRectangle, first_try: FirstTry | None, check_cancelled: CheckCancelled
    ) -> PairValues:
        """Solve the wanted pairs as lists, or only those that a `first_try` has left."""
        is_left = None
        failed = None
        if first_try is None:
            found = PairValues.unflagged(np.full(rectangle.shape, np.nan, self.spec.settings.dtype))
        else:
            found, solution, failed = first_try
            if solution.doubtful:
                small = rectangle.wanted(found.values <= self._largest_noise(x, y))
                cleaned = self._without_noise(found.values[small], x, y, rectangle.listed(small))
                found = found.enter(small, PairValues.unflagged(cleaned))
            if not solution.unsolved:
                return found
            is_left = np.isnan(found.values)
        height, width = rectangle.shape
        step = max(MAX_LIST_PAIRS // width, 1)
        for top in range(0, height, step):
            places = rectangle.wanted(is_left, slice(top, top + step))
            if len(places[0]):
                found = found.enter(places, self._solve_batch(x, y, rectangle.listed(places), check_cancelled, failed))
        return found

    # Lists.

    def _solve_list(self, x: Rows, y: Rows, pairs: PairList, check_cancelled: CheckCancelled) -> PairValues:
        """After a fixed number of iterations, a value depends on which row is the source.

        In a mirrored matrix that is the earlier row, and any list must agree with the matrix.
        """
        source, target, _ = pairs
        if not (self.against_itself and self.stop.fixed_iterations and self.spec.cost.symmetric):
            return self._solve_in_batches(x, y, pairs, check_cancelled)
        assert x.positions is not None and y.positions is not None
        turned = y.positions[target] < x.positions[source]
        forwards = self._solve_in_batches(x, y, PairList(source[~turned], target[~turned]), check_cancelled)
        backwards = self._solve_in_batches(y, x, PairList(target[turned], source[turned]), check_cancelled)
        return PairValues.blank(len(source)).enter(~turned, forwards).enter(turned, backwards)

    def _solve_in_batches(self, x: Rows, y: Rows, pairs: PairList, check_cancelled: CheckCancelled) -> PairValues:
        """A solver's set-up grows with its rows, so each batch has only those that it uses. Idle cores share them."""
        count = len(pairs.source)
        is_sorted = (pairs.source[1:] >= pairs.source[:-1]).all()
        order = np.arange(count) if is_sorted else np.lexsort((pairs.target, pairs.source))
        batches = self._batches(y, pairs, order) if count else []

        def solve(number: int) -> PairValues:
            which = batches[number]
            used_sources, source = renumbered(pairs.source[which])
            used_targets, target = renumbered(pairs.target[which])
            evaluator, sources, targets = self._on_bins(x.take(used_sources), y.take(used_targets))
            batch = PairList(source, target, pairs.hints and pairs.hints.on_rows(used_sources, used_targets))
            return evaluator._solve_batch(sources, targets, batch, check_cancelled)

        found = PairValues.blank(count)
        for which, solved in zip(batches, run_on_idle_cores(solve, len(batches), check_cancelled), strict=True):
            found = found.enter(which, solved)
        return found

    def _batches(self, y: Rows, pairs: PairList, order: np.ndarray) -> list[np.ndarray]:
        """Cut the `order` of the pairs into batches. A value's bits depend on these, so the cores do not decide them.

        Where the cost is computed in blocks, a CPU sets all of a batch's rows up again for each block. So it is given
        a few sources at a time.
        """
        if self.geometry.keeps_whole or not self.device.is_host:
            return [order]
        starts = np.flatnonzero(np.diff(pairs.source[order], prepend=-1))
        if len(starts) > 1 or y.points is None:
            return np.split(order, starts[SOURCES_PER_BATCH::SOURCES_PER_BATCH])
        coordinates = y.sizes[pairs.target].sum() * y.points[0].shape[1]
        return np.array_split(order, min(-(-coordinates // QUERY_BATCH_COORDINATES), len(order)))

    def _solve_batch(
        self, x: Rows, y: Rows, pairs: PairList, check_cancelled: CheckCancelled, failed: Solver | None = None
    ) -> PairValues:
        """Solve pairs of histograms that are sorted by source."""
        batch = self.batch(x.weights, y.weights, pairs.source, pairs.target)._replace(hints=pairs.hints)
        if not self._is_debiased:
            return self._dispatcher.solve(batch, self.stop, check_cancelled, failed)

        # A pair takes the flag of a self term that has one, and is then not solved.
        first = _self_terms(x).take(batch.source)
        second = _self_terms(y).take(batch.target)
        flags = np.maximum(first.flags, second.flags)
        found = PairValues(np.full(batch.size, np.nan), flags, np.fmax(first.marginal_errors, second.marginal_errors))
        solvable = flags == Flag.OK
        offset = (first.values + second.values) / 2
        batch = batch._replace(offset=offset / self.spec.reg).take(solvable)
        objectives = self._dispatcher.solve(batch, self.pair_stop, check_cancelled, failed)
        values = self._without_noise(objectives.values - offset[solvable], x, y, PairList(batch.source, batch.target))
        return found.enter(solvable, objectives._replace(values=values))

    def _largest_noise(self, x: Rows, y: Rows) -> float:
        """The divergence of two equal rows is within its tolerance of 0, so no larger value needs a second look."""
        mass = max(self._masses(rows.weights).max() for rows in (x, y))
        return float(2 * ABSOLUTE_TOLERANCE * self.spec.median * mass)

    def _without_noise(self, divergences: np.ndarray, x: Rows, y: Rows, pairs: PairList) -> np.ndarray:
        """A divergence can be truly negative. Only what the self terms' error explains becomes 0, as do equal rows."""
        mass = (self._masses(x.weights)[pairs.source] + self._masses(y.weights)[pairs.target]) / 2
        noise = min(SELF_TERM_SHARE * ABSOLUTE_TOLERANCE, self.spec.settings.tol or np.inf) * self.spec.median * mass
        is_noise = (divergences < 0) & (divergences > -noise)
        is_small = divergences <= self._largest_noise(x, y)
        is_noise[is_small] |= are_equal(
            self.spec.cost, x.weights, pairs.source[is_small], y.weights, pairs.target[is_small]
        )
        return np.where(is_noise, 0, divergences)


def _self_terms(rows: Rows) -> PairValues:
    values, flags, marginal_errors = (rows.prepared[name] for name in SELF_TERM_ARRAYS)
    return PairValues(values, flags, marginal_errors)
