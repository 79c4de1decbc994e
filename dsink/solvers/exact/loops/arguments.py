"""What the compiled loop takes: a batch as plain arrays, and the memory in which one pair after another is solved."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from dsink.solvers.cpu.loops.simd import LANES, aligned
from dsink.solvers.exact.loops.intrinsics import SET_CHUNK_BITS

# A column with this potential is never the cheapest. The padding has it, and so does a column that is full.
CLOSED = -1e200


class Side(NamedTuple):
    """The sources or the targets of some pairs."""

    rows: np.ndarray  # Each pair's row. The next three are those of a CSR matrix.
    indptr: np.ndarray
    bins: np.ndarray
    masses: np.ndarray
    offsets: np.ndarray  # By bin. A source's and a target's add up to their place in the block of the cost.

    @classmethod
    def of(cls, rows: sparse.csr_array, which: np.ndarray) -> "Side":
        """The offsets are left to be filled in. The types are always the same, so that the loop is compiled once."""
        which, indptr, bins = (part.astype(np.int64) for part in (which, rows.indptr, rows.indices))
        return cls(which, indptr, bins, rows.data.astype(np.float64), np.zeros(rows.shape[1], np.int64))


class Pairs(NamedTuple):
    """The block of the cost, and a number for each pair in every other field."""

    cost: np.ndarray
    cap: np.ndarray  # The simplex takes a higher reduced cost, or a forbidden move, to cost this.
    limit: np.ndarray  # A pair is not solved once its start has a dual above this.
    primal: np.ndarray  # The cost of the plan's allowed moves, with no cap. It is infinite if the pair was not solved.
    dual: np.ndarray  # No plan costs less.
    forbidden: np.ndarray  # The mass that the plan sends along forbidden moves.


class Workspace(NamedTuple):
    """A pair's problem and its *basis*: a spanning tree of the nodes, whose arcs carry all the mass."""

    mass: np.ndarray  # Of each node.
    offset: np.ndarray  # The offsets of a row's node and a column's add up to their place in the block of the cost.
    costs: np.ndarray  # Whole numbers, with each row padded to whole vectors.
    row_least: np.ndarray  # This and the next are what was taken off the costs.
    column_least: np.ndarray
    f: np.ndarray
    g: np.ndarray

    parent: np.ndarray  # Of each node. The root is a column, and is its own parent.
    arc: np.ndarray  # The number of the arc between each node and its parent.
    flow: np.ndarray  # On each arc.
    below: np.ndarray  # For each arc, a bit set of the columns that it parts from the root.
    path: np.ndarray  # Room for a list of nodes or arcs.

    kernel: np.ndarray  # This and the rest serve the entropic start.
    u: np.ndarray
    b: np.ndarray
    v: np.ndarray
    t: np.ndarray

    @classmethod
    def of(cls, source_sizes: np.ndarray, target_sizes: np.ndarray) -> "Workspace":
        """Room for any of the pairs whose supports have these sizes."""
        heights = np.maximum(source_sizes, target_sizes).astype(np.int64)
        widths = np.minimum(source_sizes, target_sizes).astype(np.int64) + LANES
        nodes = heights + widths
        entries = int((heights * widths).max())
        length = 2 * int(nodes.max())
        return cls(
            mass=np.empty(length),
            offset=np.empty(length, np.int64),
            costs=aligned(entries, np.float64),
            row_least=np.empty(length),
            column_least=aligned(length, np.float64),
            f=np.empty(length),
            g=aligned(length, np.float64),
            parent=np.empty(length, np.int64),
            arc=np.empty(length, np.int64),
            flow=np.zeros(length),
            below=aligned(int((nodes * (widths + SET_CHUNK_BITS)).max()) // 64, np.uint64).view(np.uint8),
            path=np.empty(length, np.int64),
            kernel=aligned(entries, np.float32),
            u=np.empty(length),
            b=aligned(length, np.float32),
            v=aligned(length, np.float32),
            t=aligned(length, np.float32),
        )
