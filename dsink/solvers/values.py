"""What callers use: rows in, and values in the cost's units out."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dsink.costs.pooled import PooledPoints
from dsink.devices import CPU, Device
from dsink.problem.flags import Flag
from dsink.problem.settings import DEFAULT_MAX_ITER
from dsink.problem.solver_stats import SolverStats, total_stats
from dsink.problem.spec import DistanceSpec
from dsink.samples.clouds import Rows
from dsink.solvers.base import CheckCancelled, PairBatch, SearchHints, Solution, Solver, never_cancelled
from dsink.solvers.chain import run_chain
from dsink.solvers.geometry import Geometry
from dsink.solvers.rows import are_equal, has_empty_rows, renumbered
from dsink.solvers.selection import Method, last_resort, select_solvers
from dsink.solvers.selection.cpu import turned_if_faster
from dsink.solvers.stopping import ABSOLUTE_TOLERANCE, RELATIVE_TOLERANCE, StoppingRule

SELF_TERM_SHARE = 0.25  # The two self terms of a divergence get this share of its absolute tolerance.
PLAN_MARGINAL_ERROR = 1e-9  # A plan's entries need a far smaller error than its value does. `tol` overrides it.


class PairValues(NamedTuple):
    """The outcome of some pairs, in the order in which they were given."""

    values: np.ndarray  # In float64 and in the cost's units. A flagged pair has NaN.
    flags: np.ndarray
    marginal_errors: np.ndarray  # Of a pair that did not converge, its last plan's L1 marginal error. Otherwise NaN.
    solvers: dict[str, SolverStats]  # The work that was done, by the solver's name.

    @classmethod
    def joined(cls, parts: Sequence["PairValues"]) -> "PairValues":
        """The pairs of `parts`, one after another."""
        values, flags, marginal_errors, work = zip(*parts, strict=True)
        return cls(np.concatenate(values), np.concatenate(flags), np.concatenate(marginal_errors), total_stats(work))

    def take(self, which: np.ndarray | slice) -> "PairValues":
        """The outcome of some of the pairs. The work stays that of them all."""
        return PairValues(self.values[which], self.flags[which], self.marginal_errors[which], self.solvers)


SelfTerms = tuple[PairValues, PairValues]  # Of all the sources, and of all the targets.


@dataclass(frozen=True)
class Evaluator:
    """Finds the values of pairs of rows, as `DistanceSpec.rows` gives them. Threads may share one.

    Its methods call `check_cancelled` often, which may raise to abandon the work.
    """

    spec: DistanceSpec
    device: Device = CPU
    max_iter: int = DEFAULT_MAX_ITER
    method: Method | None = None  # Tests and benchmarks set this. Otherwise it is chosen for each batch.
    is_for_one_pair: bool = False  # It then does not pay to compute all of a small cost.
    geometry: Geometry = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "geometry", Geometry(self.spec.cost, self.spec.reg, not self.is_for_one_pair))

    @property
    def stop(self) -> StoppingRule:
        return StoppingRule.of(self.spec, self.max_iter)

    @property
    def pair_stop(self) -> StoppingRule:
        """The rule for the job's pairs, which leaves any self terms their share of the tolerance."""
        share = 1 - SELF_TERM_SHARE if self.needs_self_terms else 1
        return self.stop._replace(absolute=share * self.stop.absolute)

    @property
    def least_value(self) -> float:
        """A solver's value is raised to this. The dual approaches from below, and no balanced objective is negative."""
        return 0.0 if self.spec.formulation.is_converged_balanced else -np.inf

    @property
    def needs_self_terms(self) -> bool:
        """A divergence is the pair's objective, less half of each row's *self term*: its objective against itself."""
        return self.spec.settings.value == "divergence"

    def batch(
        self, sources: sparse.csr_array, targets: sparse.csr_array, source: np.ndarray, target: np.ndarray
    ) -> PairBatch:
        """These pairs, which must be sorted by source, as a solver takes them."""
        source = np.ascontiguousarray(source, np.int64)
        target = np.ascontiguousarray(target, np.int64)
        return PairBatch(self.geometry, self.spec.formulation, sources, targets, source, target, np.zeros(len(source)))

    def on_bins(self, sources: Rows, targets: Rows) -> tuple["Evaluator", sparse.csr_array, sparse.csr_array]:
        """The rows as solvers take them, and their evaluator. Clouds become rows whose bins are all of their points."""
        if not isinstance(self.spec.cost, PooledPoints):
            return self, sources, targets
        clouds = [*sources.clouds, *(() if targets is sources else targets.clouds)]
        cost = self.spec.cost.on_points_of([cloud.points for cloud in clouds])
        rows = cost.rows([cloud.weights for cloud in clouds])
        return replace(self, spec=replace(self.spec, cost=cost)), rows[: sources.shape[0]], rows[-targets.shape[0] :]

    def solve(
        self,
        sources: Rows,
        targets: Rows,
        source: np.ndarray,
        target: np.ndarray,
        check_cancelled: CheckCancelled = never_cancelled,
        self_terms: SelfTerms | None = None,
        failed: Solver | None = None,
        hints: SearchHints | None = None,
    ) -> PairValues:
        """Pair k moves row `source[k]` of `sources` to row `target[k]` of `targets`. They may come in any order.

        A caller that has the `self_terms` of both sets of rows can save solving them again. If a solver has `failed`
        on all these pairs, it is not tried again. A pair that `hints` put beyond its limit may get an infinite value.
        """
        options = check_cancelled, self_terms, failed, hints
        if self.spec.is_between_clouds:
            evaluator, sources, targets = self.on_bins(sources, targets)
            return evaluator.solve(sources, targets, source, target, *options)
        if (source[1:] < source[:-1]).any():
            order = np.lexsort((target, source))
            return self.solve(sources, targets, source[order], target[order], *options).take(np.argsort(order))
        batch = self.batch(sources, targets, source, target)._replace(hints=hints)
        if not self.needs_self_terms:
            return self._run(batch, self.stop, check_cancelled, failed)
        if self_terms is None:
            self_terms = self.self_terms(sources, check_cancelled), self.self_terms(targets, check_cancelled)
        return self._divergences(batch, *self_terms, check_cancelled, failed)

    def self_terms(self, rows: Rows, check_cancelled: CheckCancelled = never_cancelled) -> PairValues:
        """Each row's objective against itself. If unbalanced, a term that cancels in the divergence is left out.

        Of the work, only the seconds are counted. These are not pairs of the job, and each process solves its own copy.
        """
        evaluator, rows, _ = self.on_bins(rows, rows)
        each = np.arange(rows.shape[0])
        stop = self.stop._replace(relative=0.0, absolute=SELF_TERM_SHARE * self.stop.absolute)
        solved = evaluator._run(evaluator.batch(rows, rows, each, each), stop, check_cancelled)
        return solved._replace(
            solvers={name: SolverStats(seconds=work.seconds) for name, work in solved.solvers.items()}
        )

    def plan(self, source: Rows, target: Rows) -> tuple[np.ndarray, Flag]:
        """The plan between two single rows, on their supports. It means nothing unless the flag is OK."""
        evaluator, source, target = self.on_bins(source, target)
        if has_empty_rows(source) or has_empty_rows(target):
            return np.empty((source.nnz, target.nnz)), Flag.EMPTY_ROW
        first = np.zeros(1, int)
        max_error = min(self.stop.max_marginal_error, self.spec.settings.tol or PLAN_MARGINAL_ERROR)
        stop = self.stop._replace(transport=True, max_marginal_error=max_error)
        with np.errstate(all="ignore"):
            return last_resort(evaluator.spec, CPU).plan(evaluator.batch(source, target, first, first), stop)

    def allowed_error(self, value: float, source: Rows, target: Rows) -> float:
        """How far the accuracy promise lets a value be from the true `value` of two single rows."""
        mass = (self.spec.masses(source) + self.spec.masses(target)).item() / 2
        return RELATIVE_TOLERANCE * abs(value) + ABSOLUTE_TOLERANCE * self.spec.median * mass

    def without_noise(self, divergences: np.ndarray, batch: PairBatch) -> np.ndarray:
        """A divergence can be truly negative. Only what the self terms' error explains becomes 0, as do equal rows."""
        mass = (self.spec.masses(batch.sources)[batch.source] + self.spec.masses(batch.targets)[batch.target]) / 2
        noise = min(SELF_TERM_SHARE * ABSOLUTE_TOLERANCE, self.spec.settings.tol or np.inf) * self.spec.median * mass
        is_noise = (divergences < 0) & (divergences > -noise)
        is_equal = are_equal(self.spec.cost, batch.sources, batch.source, batch.targets, batch.target)
        return np.where(is_noise | (is_equal & ~np.isnan(divergences)), 0, divergences)

    def _run(
        self, batch: PairBatch, stop: StoppingRule, check_cancelled: CheckCancelled, failed: Solver | None = None
    ) -> PairValues:
        """Choose the solvers, run them, and bring the values into the cost's units."""
        if has_empty_rows(batch.sources) or has_empty_rows(batch.targets):
            return self._run_without_empty_rows(batch, stop, check_cancelled, failed)
        given_order: np.ndarray | slice = slice(None)
        if self.device.is_host and (turned := turned_if_faster(batch)):
            order = np.argsort(turned.source, kind="stable")
            batch = turned.take(order)
            given_order = np.argsort(order, kind="stable")

        def work() -> tuple[Solution, dict[str, SolverStats]]:
            attempts = select_solvers(self.spec, self.device, batch, stop, self.method) if batch.size else []
            return run_chain(attempts, batch, stop, check_cancelled, failed)

        solution, stats = self.device.run(work)
        values = np.maximum(np.multiply(solution.values, self.spec.reg, dtype=np.float64), self.least_value)
        return PairValues(values, solution.flags, solution.marginal_errors, stats).take(given_order)

    def _run_without_empty_rows(
        self, batch: PairBatch, stop: StoppingRule, check_cancelled: CheckCancelled, failed: Solver | None
    ) -> PairValues:
        """No solver is shown a row with no mass. The pairs of such a row are flagged."""
        solvable = batch.plan_entries() > 0
        pairs = batch.take(solvable)
        used_sources, source = renumbered(pairs.source)
        used_targets, target = renumbered(pairs.target)
        sources = batch.sources[used_sources]
        targets = batch.targets[used_targets]
        pairs = pairs._replace(sources=sources, targets=targets, source=source, target=target, hints=None)
        solved = self._run(pairs, stop, check_cancelled, failed)
        values = np.full(batch.size, np.nan)
        flags = np.full(batch.size, Flag.EMPTY_ROW, np.uint8)
        marginal_errors = np.full(batch.size, np.nan)
        values[solvable], flags[solvable], marginal_errors[solvable], _ = solved
        return PairValues(values, flags, marginal_errors, solved.solvers)

    def _divergences(
        self,
        batch: PairBatch,
        source_terms: PairValues,
        target_terms: PairValues,
        check_cancelled: CheckCancelled,
        failed: Solver | None,
    ) -> PairValues:
        # A pair takes the flag of a self term that has one, and is then not solved.
        first = source_terms.take(batch.source)
        second = target_terms.take(batch.target)
        flags = np.maximum(first.flags, second.flags)
        marginal_errors = np.fmax(first.marginal_errors, second.marginal_errors)
        offset = (first.values + second.values) / 2
        solvable = flags == Flag.OK

        to_solve = batch._replace(offset=offset / self.spec.reg).take(solvable)
        objectives = self._run(to_solve, self.pair_stop, check_cancelled, failed)
        values = np.full(batch.size, np.nan)
        values[solvable] = self.without_noise(objectives.values - offset[solvable], to_solve)
        flags[solvable] = objectives.flags
        marginal_errors[solvable] = objectives.marginal_errors
        return PairValues(values, flags, marginal_errors, objectives.solvers)
