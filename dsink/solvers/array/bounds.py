"""Lower bounds on the objective, from duality, on the host. The letters are those of `stopping.py`.

For any u on the support of a, let g = -log(K'u) over all bins. Then for every b,

    objective(a, b) >= a.log(u / a) + g.b

The right side is linear in b, so one matrix product bounds every row against every other. The bound is tightest near
a when u is a's scaling against itself. The same holds from the target's side, with the cost transposed. A row's
*plane* is g + a.log(u / a), whose product with b is the bound, since b sums to 1.

No plan at all costs less than g.b if g is the cost from the nearest bin of a. That bounds a transport cost.
"""

from collections.abc import Callable, Iterator
from copy import copy
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy import sparse

from dsink.devices import CPU
from dsink.problem.formulation import Balanced
from dsink.solvers.base import CheckCancelled, PairBatch, PairGroup
from dsink.solvers.geometry import COST_BLOCK_ENTRIES, Geometry
from dsink.solvers.kernels import SeparableKernel
from dsink.solvers.rows import renumbered

SELF_ITERATIONS = 2  # More do not tighten the bounds.
TINY_ENTRY = 1e-300  # An entry of K below this may have underflowed.
MAX_POTENTIAL = 200.0  # This limit on f keeps u finite.
SELF_BLOCK_ENTRIES = 2**16  # Rows are solved against themselves in groups whose block of the cost is this small.
BOUND_ROUNDING = 1e-9  # A bound is lowered by this share of its size.
MAX_BOUND = 1e30  # It stands for infinity in a float32 product, where that would give NaN.
# What a bin that cannot be reached adds to a bound, for each unit of its mass. It is not infinite, because the solvers
# take a trace of mass that cannot move for rounding, and give its pair a value.
FORBIDDEN_COST = 100.0


class DenseDualBounds:
    """Each row's plane over every bin. It suits few bins, or a separable cost."""

    def __init__(
        self, rows: sparse.csr_array, geometry: Geometry, as_targets: bool, planes: np.ndarray | None = None
    ) -> None:
        self.rows = rows
        self.planes = dense_planes(rows, geometry, as_targets) if planes is None else planes

    @cached_property
    def masses(self) -> np.ndarray:
        return self.rows.astype(np.float32).toarray()

    def __getitem__(self, part: slice) -> "DenseDualBounds":
        """The bounds of some consecutive rows."""
        some = copy(self)
        some.rows = self.rows[part]
        some.planes = self.planes[part]
        vars(some).pop("masses", None)
        return some

    def against(self, others: "DenseDualBounds", check_cancelled: CheckCancelled) -> np.ndarray:
        check_cancelled()
        return self.planes @ others.masses.T


class SparseDualBounds:
    """Each row's u. Its plane is computed each time, on only the bins that the other rows use."""

    def __init__(self, rows: sparse.csr_array, geometry: Geometry, as_targets: bool) -> None:
        self.rows = rows
        self.geometry = geometry
        self.as_targets = as_targets

    def __getitem__(self, part: slice) -> "SparseDualBounds":
        some = type(self)(self.rows[part], self.geometry, self.as_targets)
        u, a_dot_f = self._scalings
        some._scalings = u[part], a_dot_f[part]
        return some

    def against(self, others: "SparseDualBounds", check_cancelled: CheckCancelled) -> np.ndarray:
        bins, masses = others._by_bin
        bounds = np.zeros((others.rows.shape[0], self.rows.shape[0]))
        for part, planes in self._planes_on(bins, check_cancelled):
            bounds += masses[:, part] @ planes.T
        return bounds.T

    def planes(self, cost: np.ndarray) -> np.ndarray:
        """The planes on some bins, as `DenseDualBounds` takes them. `cost` is C from the rows' own bins to those."""
        return _lowered(self._planes_of(self._on_own_bins[1], cost), max(cost.shape)).astype(np.float32)

    @property
    def own_bins(self) -> np.ndarray:
        """The bins in which any of the rows has mass."""
        return self._on_own_bins[0]

    def cost_to(self, bins: np.ndarray) -> np.ndarray:
        return self._cost(self.own_bins, bins)

    @cached_property
    def _on_own_bins(self) -> tuple[np.ndarray, sparse.csr_array]:
        return on_used_bins(self._scalings[0])

    def _planes_on(self, bins: np.ndarray, check_cancelled: CheckCancelled) -> Iterator[tuple[slice, np.ndarray]]:
        own_bins, u = self._on_own_bins
        step = max(1, COST_BLOCK_ENTRIES // max(u.shape))
        for start in range(0, len(bins) if len(own_bins) else 0, step):
            check_cancelled()
            part = slice(start, start + step)
            yield part, self._planes_of(u, self.cost_to(bins[part]))

    def _planes_of(self, u: sparse.csr_array, cost: np.ndarray) -> np.ndarray:
        return self._scalings[1] + _safe_g(u @ _kernel_of(cost), u.sum(axis=1)[:, None], len(cost))

    @cached_property
    def _scalings(self) -> tuple[sparse.csr_array, np.ndarray]:
        """Each row's u, and its a.f."""
        rows = self.rows
        u = rows.copy()
        a_dot_f = np.empty((rows.shape[0], 1))
        for which, bins, _ in self_groups(rows, self.geometry, SELF_BLOCK_ENTRIES):
            a = rows[which][:, bins].toarray()
            scaling, a_dot_f[which] = _self_scaling(a, _kernel_of(self._cost(bins, bins)).__rmatmul__)
            u.data[rows.indptr[which[0]] : rows.indptr[which[-1] + 1]] = scaling[a > 0]
        return u, a_dot_f

    def _cost(self, own_bins: np.ndarray, other_bins: np.ndarray) -> np.ndarray:
        if self.as_targets and not self.geometry.cost.symmetric:
            return self.geometry.block(other_bins, own_bins).T
        return self.geometry.block(own_bins, other_bins)

    @cached_property
    def _by_bin(self) -> tuple[np.ndarray, sparse.csc_array]:
        bins, rows = on_used_bins(self.rows)
        return bins, rows.tocsc()


class NearestBinBounds(SparseDualBounds):
    """Bounds on a transport cost: the relaxed distance of Kusner, Sun, Kolkin and Weinberger (2015)."""

    def _planes_of(self, u: sparse.csr_array, cost: np.ndarray) -> np.ndarray:
        supports = (u.indices[start:stop] for start, stop in pairwise(u.indptr))
        nearest = np.array([cost[support].min(axis=0, initial=np.inf) for support in supports])
        return np.where(nearest < MAX_BOUND, nearest, FORBIDDEN_COST)

    @cached_property
    def _scalings(self) -> tuple[sparse.csr_array, np.ndarray]:
        return self.rows, np.zeros((self.rows.shape[0], 1))


def dense_planes(rows: sparse.csr_array, geometry: Geometry, as_targets: bool) -> np.ndarray:
    bins = geometry.cost.bins
    to_own_bins: Callable[[np.ndarray], np.ndarray]
    if SeparableKernel.is_faster(geometry.cost, bins, bins):
        to_own_bins = to_every_bin = SeparableKernel.of(geometry, np.float64, CPU).to_targets
    else:
        own_bins, rows = on_used_bins(rows)
        kernel = whole_kernel(geometry, as_targets)[own_bins]
        to_own_bins = kernel.take(own_bins, axis=1).__rmatmul__
        to_every_bin = kernel.__rmatmul__
    planes = np.empty((rows.shape[0], bins), np.float32)
    for part, a in dense_parts(rows):
        u, a_dot_f = _self_scaling(a, to_own_bins)
        planes[part] = _lowered(a_dot_f + _safe_g(to_every_bin(u), u.sum(axis=1, keepdims=True), bins), bins)
    return planes


def on_used_bins(rows: sparse.csr_array) -> tuple[np.ndarray, sparse.csr_array]:
    """The bins in which any row has mass, and the rows with a column for only those."""
    bins, indices = renumbered(rows.indices)
    return bins, sparse.csr_array((rows.data, indices, rows.indptr), (rows.shape[0], len(bins)))


def combined_bounds(
    from_sources: np.ndarray,
    from_targets: np.ndarray,
    source_offsets: np.ndarray,
    target_offsets: np.ndarray,
    skipped: np.ndarray,
) -> np.ndarray:
    """The larger of each pair's two bounds, less rounding and an offset for each of its rows.

    Each source may name one target to be `skipped`, whose bound becomes infinite. A number out of range names none.
    """
    bounds = np.maximum(from_sources, from_targets.T).astype(np.float64, copy=False)
    bounds -= BOUND_ROUNDING * (np.abs(bounds) + 1)
    bounds -= source_offsets[:, None]
    bounds -= target_offsets
    source = np.flatnonzero((skipped >= 0) & (skipped < len(target_offsets)))
    bounds[source, skipped[source]] = np.inf
    return bounds


def whole_kernel(geometry: Geometry, as_targets: bool) -> np.ndarray:
    """All of K, with the bins of the rows that are to be bounded on its rows."""
    return geometry.whole_kernel.T if as_targets else geometry.whole_kernel


def dense_parts(rows: sparse.csr_array) -> Iterator[tuple[slice, np.ndarray]]:
    """The rows as dense arrays, a few at a time."""
    step = max(1, COST_BLOCK_ENTRIES // 8 // max(rows.shape[1], 1))
    for start in range(0, rows.shape[0], step):
        part = slice(start, start + step)
        yield part, rows[part].toarray()


def self_groups(rows: sparse.csr_array, geometry: Geometry, max_entries: int) -> Iterator[PairGroup]:
    """Runs of rows, each with a block of the cost that holds every one of them against itself."""
    each = np.arange(rows.shape[0])
    with_themselves = PairBatch(geometry, Balanced("objective"), rows, rows, each, each, np.zeros(len(each)))
    return with_themselves.compact_groups(max_entries)


def product_rounding(bins: int) -> float:
    """The most that a float32 product over this many bins can add, as a share of its terms."""
    return (bins + 4) * float(np.finfo(np.float32).eps)


def _lowered(planes: np.ndarray, bins: int) -> np.ndarray:
    return planes - product_rounding(bins) * np.abs(planes)


def _kernel_of(cost: np.ndarray) -> np.ndarray:
    """K, in the memory of this block of C."""
    return np.exp(np.negative(cost, out=cost), out=cost)


def _safe_g(t: np.ndarray, u_total: np.ndarray, bins: int) -> np.ndarray:
    """g from t = K'u. Adding what may have underflowed keeps g finite, and can only lower the bound."""
    return -np.log(t + TINY_ENTRY * (u_total + bins))


def _self_scaling(a: np.ndarray, apply_kernel: Callable[[np.ndarray], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """A rough u for each row against itself, by averaged iterations, and a.f. Any u gives a true bound."""
    f = np.zeros_like(a)
    u = a
    for _ in range(SELF_ITERATIONS):
        f = np.clip((f - np.log(apply_kernel(u) + TINY_ENTRY)) / 2, -MAX_POTENTIAL, MAX_POTENTIAL)
        u = a * np.exp(f)
    return u, (a * f).sum(axis=1, keepdims=True)
