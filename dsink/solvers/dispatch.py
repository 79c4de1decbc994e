"""Handing a batch to the solvers that suit it, on its device."""

import time
from typing import NamedTuple

import numpy as np

from dsink.devices import CPU, Device, Gpu
from dsink.outcomes import PairValues, SolverStats
from dsink.problem.flags import Flag
from dsink.problem.spec import DistanceSpec
from dsink.solvers.base import CheckCancelled, PairBatch, Solution, Solver, never_cancelled
from dsink.solvers.chain import run_chain
from dsink.solvers.cuda.finish import FINISH_BUILDS
from dsink.solvers.rectangle import RectangleBatch, RectangleSolution, Started
from dsink.solvers.rows import has_empty_rows
from dsink.solvers.selection import Method, rectangle_solver, select_solvers
from dsink.solvers.selection.cpu import turned_if_faster
from dsink.solvers.stopping import StoppingRule

# Under a time limit, a launch is sized for pairs that all run out of iterations. So a rectangle is allowed only this
# many, and its solver meets the slower pairs again in a list.
BRIEF_ITERATIONS = 128


class FirstTry(NamedTuple):
    """What a solver that took a rectangle whole has made of it. The pairs that it left have NaN, and no flag."""

    found: PairValues
    solution: RectangleSolution
    failed: Solver | None  # The solver, unless those pairs are worth giving to it again.


class Dispatcher(NamedTuple):
    """Chooses the solvers, runs them, and brings their values into the cost's units."""

    spec: DistanceSpec
    device: Device
    method: Method | None

    @property
    def least_value(self) -> float:
        """A solver's value is raised to this. The dual approaches from below, and no balanced objective is negative."""
        return 0.0 if self.spec.formulation.is_converged_balanced else -np.inf

    def solve(
        self, batch: PairBatch, stop: StoppingRule, check_cancelled: CheckCancelled, failed: Solver | None = None
    ) -> PairValues:
        """A value in float64, or a flag, for each pair. A solver that has `failed` on them all is not tried again."""
        if has_empty_rows(batch.sources) or has_empty_rows(batch.targets):  # No solver is shown such a row.
            found = PairValues.blank(batch.size)
            found.flags[:] = Flag.EMPTY_ROW
            solvable = batch.plan_entries() > 0
            pairs = batch.take(solvable).on_own_rows()._replace(hints=None)
            return found.enter(solvable, self.solve(pairs, stop, check_cancelled, failed))
        if self.device.is_host and (turned := turned_if_faster(batch)):
            order = np.argsort(turned.source, kind="stable")
            found = self._run(turned.take(order), stop, check_cancelled, failed)
            return found.take(np.argsort(order, kind="stable"))
        return self._run(batch, stop, check_cancelled, failed)

    def potential(self, pair: PairBatch, stop: StoppingRule) -> tuple[np.ndarray, Flag]:
        """The f of a batch of one balanced pair, on the host. It means nothing unless the flag is OK."""
        attempts = select_solvers(self.spec, CPU, pair, stop, self.method)
        solution, _ = run_chain(attempts, pair, stop, never_cancelled, potentials=True)
        assert solution.potentials is not None
        return solution.potentials.data, Flag(solution.flags[0])

    def start(
        self, batch: RectangleBatch, stop: StoppingRule, check_cancelled: CheckCancelled
    ) -> Started[FirstTry] | None:
        """Begin to solve a rectangle, without waiting for the device. None if its first solver takes only lists."""
        began = time.perf_counter()
        device = self.device
        is_brief = isinstance(device, Gpu) and device.card.has_time_limit
        first_stop = stop.shortened()
        if is_brief:
            first_stop = first_stop._replace(max_iter=min(first_stop.max_iter, BRIEF_ITERATIONS))

        def launch() -> tuple[Solver, Started[RectangleSolution]] | None:
            can_finish = device.is_host or FINISH_BUILDS[batch.finishing.dtype] in device.kernels
            solver = rectangle_solver(self.spec, device, batch, stop, self.method) if can_finish else None
            return None if solver is None else (solver, solver.start(batch, first_stop, check_cancelled))

        if (launched := device.run(launch, wait=False)) is None:
            return None
        solver, started = launched
        launch_seconds = time.perf_counter() - began

        def finish(check_cancelled: CheckCancelled) -> FirstTry:
            began = time.perf_counter()
            solution = started.finish(check_cancelled)
            seconds = launch_seconds + time.perf_counter() - began
            work = SolverStats(batch.rectangle.size - solution.unsolved, solution.iterations, seconds=seconds)
            found = PairValues.unflagged(solution.values)._replace(solvers={solver.name: work}, mirror=solution.mirror)
            return FirstTry(found, solution, None if is_brief else solver)

        return Started(finish, started.abandon)

    def _run(
        self, batch: PairBatch, stop: StoppingRule, check_cancelled: CheckCancelled, failed: Solver | None
    ) -> PairValues:
        def work() -> tuple[Solution, dict[str, SolverStats]]:
            attempts = select_solvers(self.spec, self.device, batch, stop, self.method) if batch.size else []
            return run_chain(attempts, batch, stop, check_cancelled, failed)

        solution, stats = self.device.run(work)
        values = np.maximum(np.multiply(solution.values, self.spec.reg, dtype=np.float64), self.least_value)
        return PairValues(values, solution.flags, solution.marginal_errors, stats)
