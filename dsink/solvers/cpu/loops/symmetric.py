"""A sample against itself, as in a self term. Its potentials f and g end equal, which saves most of its iterations."""

import numpy as np

from dsink.solvers.cpu.loops.anderson import WORK, A, F, S
from dsink.solvers.cpu.loops.arguments import RowArrays, entries_of
from dsink.solvers.cpu.loops.jit import inlined
from dsink.solvers.cpu.loops.point_costs import Space
from dsink.solvers.cpu.loops.simd import LANES, at_most, exp, fma, load, log, splat, store, total
from dsink.solvers.cpu.loops.workspace import Workspace
from dsink.solvers.point_forms import PRODUCTS, SQUARES
from dsink.solvers.rule import Rule


@inlined
def are_same(points: np.ndarray, sources: RowArrays, source: int, targets: RowArrays, target: int) -> bool:
    """Whether two rows have the same masses on the same points, in the same order."""
    first = sources.indptr[source]
    second = targets.indptr[target]
    support = sources.indptr[source + 1] - first
    if support != targets.indptr[target + 1] - second:
        return False
    for i in range(support):
        if sources.masses[first + i] != targets.masses[second + i]:
            return False
        for k in range(points.shape[1]):
            if points[sources.bins[first + i], k] != points[targets.bins[second + i], k]:
                return False
    return True


@inlined
def self_term_range(space: Space, rows: RowArrays, row: int) -> float:
    """What stands for the cost range in the bound on a self term's error, which outliers then do not widen.

    The dual is concave, so its error is bounded by the range of the best f. No entry of the plan's diagonal exceeds its
    a, which puts that f between -log(n) / 2 and -log(a) / 2. The second term allows for the rounding of the costs.
    """
    masses = rows.masses[entries_of(rows, row)]
    least = 1.0
    for mass in masses:
        least = min(least, mass)
    return np.log(len(masses) / least) + 2 * _spread(space, rows, row)


@inlined
def step_to_mean(work: Workspace, shifts: np.ndarray, source_shifts: np.ndarray, n: int, rule: Rule) -> None:
    """Set s so that the plain step goes to the mean of f and g. That at least halves the error in every mode."""
    for i in range(n):
        work.states[0, WORK * n + i] = shifts[i] - source_shifts[i]
    weighted = splat(work.states, 0.0)
    for i in range(0, n, LANES):
        g = load(work.states, WORK * n + i) - log(load(work.t, i))
        store(work.states, WORK * n + i, g)
        weighted = fma(g, load(work.states, A * n + i), weighted)
    centre = total(weighted)  # f is centred, so a constant in g would be a residual that no step removes.
    for i in range(0, n, LANES):
        g = load(work.states, WORK * n + i) - centre
        mean = fma(load(work.states, F * n + i), 1 / rule.exponent, g) * 0.5
        store(work.states, S * n + i, exp(at_most(0.0 - mean, rule.precision.max_potential)))


@inlined
def _spread(space: Space, rows: RowArrays, row: int) -> float:
    """About the mean cost from a row's points to the centre, or more."""
    mean = 0.0
    for index in range(rows.indptr[row], rows.indptr[row + 1]):
        point = space.points[rows.bins[index]]
        for k in range(len(point)):
            mean += rows.masses[index] * ((point[k] - space.centre[k]) * space.factor) ** 2
    return mean if space.form in (SQUARES, PRODUCTS) else np.sqrt(mean * len(space.centre))
