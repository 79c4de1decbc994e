"""The fallback chain: each solver gets the pairs that those before it could not finish. No other module falls back."""

import logging
import time
from collections.abc import Sequence

import numpy as np

from dsink.outcomes import SolverStats, total_stats
from dsink.problem.flags import Flag
from dsink.solvers.base import CheckCancelled, PairBatch, Solution, Solver
from dsink.solvers.selection import Attempt
from dsink.solvers.stopping import StoppingRule

logger = logging.getLogger(__name__)


def run_chain(
    attempts: Sequence[Attempt],
    batch: PairBatch,
    stop: StoppingRule,
    check_cancelled: CheckCancelled,
    failed: Solver | None = None,
    potentials: bool = False,
) -> tuple[Solution, dict[str, SolverStats]]:
    """Each pair's value or flag, and the work that each solver did. A solver that has `failed` already is skipped.

    A pair that is left at the end has the last solver's flag. If that solver does not accept it, it is TOO_LARGE,
    unless its last try ran out of iterations. It is then NOT_CONVERGED, so that a larger `max_iter` retries it.
    """
    solution = Solution.unsolved(batch, potentials)
    stats: dict[str, SolverStats] = {}
    is_finished = np.zeros(batch.size, bool)
    was_tried = np.full(batch.size, failed is not None)
    for number, attempt in enumerate(attempts, start=1):
        is_last = number == len(attempts)
        attempt_stop = stop if is_last else stop.shortened()  # A slow pair is solved sooner by the next solver.
        waiting = np.flatnonzero(~is_finished)
        solvers = iter(attempt)
        while len(waiting) and (solver := next(solvers, None)) and (is_last or solver != failed):
            accepted = solver.accepts(batch.take(waiting), attempt_stop)
            which = waiting[accepted]
            waiting = waiting[~accepted]
            if not len(which):
                continue

            began = time.perf_counter()
            with np.errstate(all="ignore"):  # Every solver checks its own results.
                part = solver.solve(batch.take(which), attempt_stop, check_cancelled, potentials=potentials)
            if part.potentials is not None:
                solution.set_potentials(which, part.potentials.data)
            solution.values[which] = part.values
            solution.flags[which] = part.flags
            solution.n_iter[which] = part.n_iter
            solution.marginal_errors[which] = part.marginal_errors

            finished = (part.flags == Flag.OK) | (part.flags == Flag.INFEASIBLE) | is_last
            work = SolverStats(
                pairs=int(np.count_nonzero(finished)),
                iterations=int(part.n_iter.sum(where=finished, dtype=np.int64)),
                fallbacks=int(np.count_nonzero(finished & was_tried[which])),
                seconds=time.perf_counter() - began,
            )
            stats = total_stats([stats, {solver.name: work}])
            _log(solver.name, len(which), work)
            is_finished[which] = finished
            was_tried[which] = True
    ran_out = (solution.n_iter >= stop.shortened().max_iter) & (not stop.fixed_iterations)
    solution.flags[~is_finished & ~ran_out] = Flag.TOO_LARGE
    return solution, stats


def _log(name: str, given: int, stats: SolverStats) -> None:
    logger.debug(
        "%s finished %d of %d pairs in %.3f s, with %.1f iterations a pair",
        name,
        stats.pairs,
        given,
        stats.seconds,
        stats.iterations / max(stats.pairs, 1),
    )
