"""Which places of two groups of rows make up their mean divergence, and where those places go."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dsink.costs.coordinates import Coordinates
from dsink.devices.cores import run_on_idle_cores
from dsink.errors import ConvergenceError
from dsink.problem.flags import Flag
from dsink.samples.rows import Rows
from dsink.solvers.base import never_cancelled
from dsink.solvers.evaluator import Evaluator

MARGINAL_ERROR = 1e-6  # A place's potential needs a far smaller error than the value does. `tol` may lower it.
PAIRS_AT_ONCE = 16


class Places(NamedTuple):
    """Something for each filled bin, or each point, of one row."""

    amounts: np.ndarray  # A potential or a share, in the cost's units.
    shifts: np.ndarray  # Places x coordinates. There are no coordinates if the cost has none.


class _Pair(NamedTuple):
    """A pair's objective, with the potential of each place and the mean move that the plan gives it."""

    objective: float
    source: Places
    target: Places


def explain(evaluator: Evaluator, sources: Sequence[Rows], targets: Sequence[Rows]) -> list[Places]:
    """For each of these single rows, its places' shares of the mean divergence over all the pairs, and their shifts.

    A row's plan against itself also moves mass, so both are taken relative to that plan.
    """
    rows = [*sources, *targets]
    own = _solve_pairs(evaluator, [(row, row) for row in rows])
    totals = [Places(0 * pair.source.amounts, 0 * pair.source.shifts) for pair in own]
    pairs = [(i, len(sources) + j) for i in range(len(sources)) for j in range(len(targets))]
    pairs = [(i, j) for i, j in pairs if not _are_equal(rows[i], rows[j])]
    for start in range(0, len(pairs), PAIRS_AT_ONCE):
        some = pairs[start : start + PAIRS_AT_ONCE]
        for (i, j), pair in zip(some, _solve_pairs(evaluator, [(rows[i], rows[j]) for i, j in some]), strict=True):
            divergence = pair.objective - (own[i].objective + own[j].objective) / 2
            sides = (i, pair.source, own[i].source, len(targets)), (j, pair.target, own[j].target, len(sources))
            for at, found, alone, partners in sides:
                masses = rows[at].weights.data
                excess = found.amounts - alone.amounts
                shares = masses * (excess - masses @ excess + divergence / 2)  # Each side then holds half.
                totals[at].amounts[:] += shares / (len(sources) * len(targets))
                totals[at].shifts[:] += (found.shifts - alone.shifts) / partners
    return totals


def _are_equal(first: Rows, second: Rows) -> bool:
    return np.array_equal(first.weights.data, second.weights.data) and np.array_equal(first.places, second.places)


def _solve_pairs(evaluator: Evaluator, pairs: list[tuple[Rows, Rows]]) -> list[_Pair]:
    return run_on_idle_cores(lambda at: _solve(evaluator, *pairs[at]), len(pairs), never_cancelled)


def _solve(evaluator: Evaluator, x: Rows, y: Rows) -> _Pair:
    spec = evaluator.spec
    plan, flag = evaluator.entropic_plan(x, y, min(spec.settings.tol or np.inf, MARGINAL_ERROR))
    if flag != Flag.OK:
        raise ConvergenceError(f"a pair has no plan ({flag.reason}): {flag.advice}")
    cost = plan.geometry.cost
    here, periods = Coordinates.of(cost, plan.a.bins)
    there, _ = Coordinates.of(cost, plan.b.bins)
    g = np.empty(len(there))
    moved = np.zeros(len(here))
    source_moves = np.zeros(here.shape)
    target_moves = np.empty(there.shape)
    for columns, g[columns], band in plan.bands():
        row_sums = band.sum(axis=1)
        moved += row_sums
        moves = band @ there[columns] - row_sums[:, None] * here
        target_moves[columns] = band.T @ here - plan.b.masses[columns, None] * there[columns]
        for axis, period in periods.items():
            flows = band * _around(there[columns, axis] - here[:, axis, None], period)
            moves[:, axis] = flows.sum(axis=1)
            target_moves[columns, axis] = -flows.sum(axis=0)
        source_moves += moves
    # A marginal error says little of a place with little mass, so each f is fitted to g once more.
    has_moved = moved > 0
    f = plan.f - np.log(moved / plan.a.masses, where=has_moved, out=np.zeros(len(moved)))
    objective = spec.reg * float(plan.a.masses @ plan.f + plan.b.masses @ g)
    if x is y and cost.symmetric:
        # Where clusters exchange almost no mass, f may gain in one what g loses. Their mean is free of that.
        f = g = (f + g) / 2
    source = Places(spec.reg * f, source_moves / np.where(has_moved, moved, 1)[:, None])
    return _Pair(objective, source, Places(spec.reg * g, target_moves / plan.b.masses[:, None]))


def _around(differences: np.ndarray, period: float) -> np.ndarray:
    """The shorter way round a circle. Half of it has no direction, and counts as 0."""
    shorter = differences - period * np.round(differences / period)
    return np.where(np.isclose(np.abs(shorter), period / 2), 0, shorter)
