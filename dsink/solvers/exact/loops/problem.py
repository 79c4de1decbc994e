"""Putting a pair's masses and costs into the workspace, and the dual objective of what is there."""

import math

import numpy as np

from dsink.solvers.cpu.loops.cancellation import Cancellation, count_work
from dsink.solvers.cpu.loops.jit import compiled
from dsink.solvers.cpu.loops.simd import LANES, at_least, at_most, largest, load, padded, smallest, splat, store, total
from dsink.solvers.exact.loops.arguments import CLOSED, Pairs, Side, Workspace
from dsink.solvers.exact.loops.intrinsics import floor

NO_BIN = 2**62
WORK_PER_COST = 32


@compiled
def load_masses(
    work: Workspace, sources: Side, targets: Side, k: int, pairs: Pairs, is_metric: bool
) -> tuple[int, int]:
    """Give pair k's bins their nodes, and return n and m. If nothing has to move, m is 0.

    Under a metric, mass that both rows have in a bin may stay there, and is left out. Under any cost, so is all the
    mass of two equal rows whose bins have a zero diagonal, which makes their value exactly 0.
    """
    mass = work.mass
    offset = work.offset
    p = sources.indptr[sources.rows[k]]
    q = targets.indptr[targets.rows[k]]
    p_end = sources.indptr[sources.rows[k] + 1]
    q_end = targets.indptr[targets.rows[k] + 1]
    # The two sides are first gathered beyond the nodes, since it is not yet known which has fewer bins.
    sent_from = p_end - p + q_end - q
    received_from = sent_from + p_end - p + 1
    sent = 0
    received = 0
    stays_for_free = True
    while p < p_end or q < q_end:
        i = sources.bins[p] if p < p_end else NO_BIN
        j = targets.bins[q] if q < q_end else NO_BIN
        a = sources.masses[p] if i <= j else 0.0
        b = targets.masses[q] if j <= i else 0.0
        place = i if i < j else j
        if stays_for_free:
            stays_for_free = i == j and a == b and pairs.cost[sources.offsets[i] + targets.offsets[i]] == 0
        common = (a if a < b else b) * is_metric
        mass[sent_from + sent] = a - common
        mass[received_from + received] = b - common
        offset[sent_from + sent] = sources.offsets[place]
        offset[received_from + received] = targets.offsets[place]
        sent += a > common
        received += b > common
        p += i <= j
        q += j <= i

    m = sent if sent < received else received
    columns_from = sent_from if sent < received else received_from
    rows_from = sent_from + received_from - columns_from
    for node in range(sent + received):
        gathered = columns_from + node if node < m else rows_from + node - m
        mass[node] = mass[gathered]
        offset[node] = offset[gathered]
    return sent + received - m, 0 if stays_for_free else m


@compiled
def load_costs(
    work: Workspace, n: int, m: int, pairs: Pairs, cap: float, cancellation: Cancellation
) -> tuple[float, float, float]:
    """Reduce the pair's costs, cap them, and round them down to whole quanta. f and g are set to 0.

    A cost is *reduced* by its row's least, and then by its column's. That takes the same from every plan, and so a far
    bin costs no precision. The quantum is the least power of two at which float64 holds every potential exactly. So
    the simplex needs no tolerance, and whatever bounds these costs' optimum from below also bounds the true one.

    Returns what was taken from every plan, the quantum, and the mean cost in quanta.
    """
    costs = work.costs
    row_least = work.row_least
    column_least = work.column_least
    width = padded(m)
    for j in range(width):
        work.g[j] = 0.0 if j < m else CLOSED
        column_least[j] = np.inf
    for i in range(n):
        count_work(cancellation, WORK_PER_COST * width)
        store(costs, (i + 1) * width - LANES, 0.0)
        start = work.offset[m + i]
        for j in range(m):
            costs[i * width + j] = pairs.cost[start + work.offset[j]]

    # The least cost of a row or a column with no allowed move counts as 0.
    dual_objective(work, n, m)
    taken = 0.0
    for i in range(n):
        row_least[i] = work.f[i] if work.f[i] < -CLOSED else 0.0
        work.f[i] = 0.0
        taken += work.mass[m + i] * row_least[i]
        for j in range(0, width, LANES):
            store(column_least, j, at_most(load(column_least, j), load(costs, i * width + j) - row_least[i]))
    for j in range(width):
        column_least[j] = (column_least[j] if column_least[j] < np.inf else 0.0) - work.g[j]
        taken += work.mass[j] * column_least[j] if j < m else 0.0

    highest = splat(costs, 2.0**-500)
    for i in range(n):
        for j in range(0, width, LANES):
            reduced = at_most(at_least(load(costs, i * width + j) - row_least[i] - load(column_least, j), 0.0), cap)
            store(costs, i * width + j, reduced)
            highest = at_least(highest, reduced)
    quantum = math.ldexp(1.0, math.frexp(2 * m * largest(highest))[1] - 53)
    sums = splat(costs, 0.0)
    for at in range(0, n * width, LANES):
        store(costs, at, floor(load(costs, at) * (1 / quantum)))
        sums = sums + load(costs, at)
    return taken, quantum, total(sums) / (n * m)


@compiled
def dual_objective(work: Workspace, n: int, m: int) -> float:
    """Set f as high as g allows, and return their dual objective, in quanta."""
    width = padded(m)
    dual = 0.0
    for i in range(n):
        least = splat(work.g, np.inf)
        for j in range(0, width, LANES):
            least = at_most(least, load(work.costs, i * width + j) - load(work.g, j))
        work.f[i] = smallest(least)
        dual += work.mass[m + i] * work.f[i]
    for j in range(m):
        dual += work.mass[j] * work.g[j]
    return dual
