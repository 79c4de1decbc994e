"""The primal simplex on a spanning tree: a first basis, and pivots until no arc has a negative reduced cost.

The tree is *strongly feasible*: the arc above a column always carries mass. So degenerate pivots cannot cycle.

A pivot changes the potentials of one subtree, and walking that subtree would take most of its time. Here each arc has
the columns below it as a bit set, which is a mask for the vectors of g. Only the sets on the pivot's cycle change. A
row's potential is not kept at all, since it follows from its parent's.
"""

import numpy as np

from dsink.solvers.cpu.loops.cancellation import Cancellation, count_work
from dsink.solvers.cpu.loops.jit import compiled, inlined
from dsink.solvers.cpu.loops.simd import LANES, at_most, load, padded, smallest, splat, store
from dsink.solvers.exact.loops.arguments import CLOSED, Workspace
from dsink.solvers.exact.loops.intrinsics import (
    SET_CHUNK_BITS,
    SET_CHUNK_BYTES,
    tag_of,
    tagged,
    toggle_chunk,
    where_set,
)

PRICED_ARCS = 640  # The arc that enters is the best of whole rows with about this many.
COLUMN_BITS = 20  # A tag has an arc's column in this many bits, and its row among those priced in the others.
TAG_MARGIN = 2.0**20  # This keeps tags off zeros, where they would be lost on a thread that flushes denormals.
PIVOTS_PER_NODE = 10_000  # No pair comes near this. It would end a cycle that the flows' rounding had made.
WORK_PER_PRICED_ARC = 8


@compiled
def first_basis(work: Workspace, n: int, m: int) -> None:
    """Send each row's mass to its cheapest columns that have room, by the reduced costs under f and g.

    Each step exhausts a row or a column, and hangs it from the other. Afterwards g is the tree's own.
    """
    costs = work.costs
    g = work.g
    parent = work.parent
    flow = work.flow
    below = work.below
    width = padded(m)
    set_bytes = (m + SET_CHUNK_BITS - 1) // SET_CHUNK_BITS * SET_CHUNK_BYTES
    for node in range(n + m):
        flow[node] = work.mass[node]
        work.arc[node] = node
        for byte in range(node * set_bytes, (node + 1) * set_bytes, SET_CHUNK_BYTES):
            toggle_chunk(below, byte, byte)
        if node < m:
            below[node * set_bytes + (node >> 3)] = 1 << (node & 7)

    i = 0
    above = 0
    for step in range(n + m - 1):
        least = splat(g, np.inf)
        for j in range(0, width, LANES):
            least = at_most(least, tagged(load(costs, i * width + j) - load(g, j) - (work.f[i] - TAG_MARGIN), j))
        node = tag_of(smallest(least))
        above = m + i
        # A tie exhausts the column, so that only a row's arc can be empty. The last column takes whatever is left.
        if step - i == m - 1 or (flow[above] < flow[node] and i < n - 1):
            node, above = above, node
            i += 1
        else:
            g[node] = CLOSED
        parent[node] = above
        work.path[step] = node
        flow[above] = flow[above] - flow[node] if flow[above] > flow[node] else 0.0
        for byte in range(0, set_bytes, SET_CHUNK_BYTES):
            toggle_chunk(below, above * set_bytes + byte, node * set_bytes + byte)

    parent[above] = above
    g[above] = 0.0
    for step in range(n + m - 2, -1, -1):
        node = work.path[step]
        if node < m:
            start = (parent[node] - m) * width
            above = parent[parent[node]]
            g[node] = costs[start + node] - (costs[start + above] - g[above])


@compiled
def optimise(work: Workspace, n: int, m: int, cancellation: Cancellation) -> None:
    """Price some rows at a time, in turn, and pivot on their best arc, until a whole round has none."""
    costs = work.costs
    g = work.g
    width = padded(m)
    block = PRICED_ARCS // width + 1 if n * width > PRICED_ARCS else n
    pivots_left = PIVOTS_PER_NODE * (n + m)
    clean_rows = 0
    i = 0
    while clean_rows < n and pivots_left:
        count_work(cancellation, WORK_PER_PRICED_ARC * block * width)
        first = i
        least = splat(g, 1.0)
        for k in range(block):
            above = work.parent[m + i]
            f = costs[i * width + above] - g[above]
            for j in range(0, width, LANES):
                least = at_most(least, tagged(load(costs, i * width + j) - load(g, j) - f, (k << COLUMN_BITS) + j))
            i = i + 1 if i + 1 < n else 0
        best = smallest(least)
        clean_rows += block
        if best < 0:
            row = first + (tag_of(best) >> COLUMN_BITS)
            _pivot(work, n, m, row if row < n else row - n, tag_of(best) & ((1 << COLUMN_BITS) - 1))
            clean_rows = 0
            pivots_left -= 1


@inlined
def _pivot(work: Workspace, n: int, m: int, i: int, column: int) -> None:
    """Bring the arc from row i to `column` into the tree, and send all that can go around the cycle that it closes."""
    g = work.g
    parent = work.parent
    arc = work.arc
    flow = work.flow
    below = work.below
    path = work.path
    width = padded(m)
    set_bytes = (m + SET_CHUNK_BITS - 1) // SET_CHUNK_BITS * SET_CHUNK_BYTES
    row = m + i
    f = work.costs[i * width + parent[row]] - g[parent[row]]
    reduced = work.costs[i * width + column] - g[column] - f

    # The cycle climbs from the row and from the column to their common ancestor. On both sides, every other arc loses
    # mass. Of those that empty first, the last one on the way from the ancestor leaves, which keeps the tree strong.
    moved = np.inf
    leaves_at = 0
    length = 0
    ancestor = row
    while not below[arc[ancestor] * set_bytes + (column >> 3)] & (1 << (column & 7)):
        path[length] = arc[ancestor]
        room = flow[arc[ancestor]] if ancestor >= m else np.inf
        if room < moved:
            moved = room
            leaves_at = length
        ancestor = parent[ancestor]
        length += 1
    row_side = length
    node = column
    while node != ancestor:
        path[length] = arc[node]
        room = flow[arc[node]] if node < m else np.inf
        if room <= moved:
            moved = room
            leaves_at = length
        node = parent[node]
        length += 1

    # The subtree below the leaving arc moves from one side of the cycle to the other. The entering arc takes over the
    # leaving one's number and set, so a spare arc stands in for it here.
    leaving = path[leaves_at]
    path[leaves_at] = n + m
    change = -moved
    for k in range(length):
        change = -moved if k == row_side else change
        flow[path[k]] += change
        change = -change
        for byte in range(0, set_bytes, SET_CHUNK_BYTES):
            toggle_chunk(below, path[k] * set_bytes + byte, leaving * set_bytes + byte)
    flow[leaving] = moved
    shift = -reduced if leaves_at < row_side else reduced
    for j in range(0, width, LANES):
        store(g, j, load(g, j) + where_set(below, leaving * set_bytes + (j >> 3), shift))

    # The subtree now hangs from the entering arc, so the arcs between that and the leaving one turn round.
    node = row if leaves_at < row_side else column
    above = row + column - node
    number = leaving
    while True:
        old_parent = parent[node]
        old_number = arc[node]
        parent[node] = above
        arc[node] = number
        if old_number == leaving:
            break
        above = node
        node = old_parent
        number = old_number
