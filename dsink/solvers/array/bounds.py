"""Lower bounds on the objective, from duality, on the host. The letters are those of `stopping.py`.

For any u on the support of a, let g = -log(K'u) over all bins. Then for every b,

    objective(a, b) >= a.log(u / a) + g.b

The right side is linear in b, so one matrix product bounds every row against every other. The bound is tightest near
a when u is a's scaling against itself. The same holds from the target's side, with the cost transposed.
"""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
from scipy import sparse

from dsink.devices import CPU
from dsink.problem.formulation import Balanced
from dsink.solvers.base import CheckCancelled, PairBatch, PairGroup
from dsink.solvers.geometry import COST_BLOCK_ENTRIES, Geometry
from dsink.solvers.kernels import SeparableKernel
from dsink.solvers.rows import used_bins

SELF_ITERATIONS = 2  # More do not tighten the bounds.
TINY_ENTRY = 1e-300  # An entry of K below this may have underflowed.
MAX_POTENTIAL = 200.0  # This limit on f keeps u finite.
SELF_BLOCK_ENTRIES = 2**16  # Rows are solved against themselves in groups whose block of the cost is this small.
BOUND_ROUNDING = 1e-9  # A bound is lowered by this share of its size.


class DenseDualBounds:
    """Each row's g over every bin. It suits few bins, or a separable cost."""

    def __init__(self, rows: sparse.csr_array, geometry: Geometry, as_targets: bool) -> None:
        bins = geometry.cost.bins
        apply_kernel: Callable[[np.ndarray], np.ndarray]
        if SeparableKernel.is_faster(geometry.cost, bins, bins):
            apply_kernel = SeparableKernel.of(geometry, np.float64, CPU).to_targets
        else:
            apply_kernel = whole_kernel(geometry, as_targets).__rmatmul__
        self.masses = np.empty(rows.shape, np.float32)
        self.coefficients = np.empty(rows.shape, np.float32)  # These are g + a.f, since every b sums to 1.
        for part, a in dense_parts(rows):
            u, a_dot_f = _self_scaling(a, apply_kernel)
            coefficients = a_dot_f + _safe_g(apply_kernel(u), u.sum(axis=1, keepdims=True), bins)
            self.masses[part] = a
            self.coefficients[part] = coefficients - product_rounding(bins) * np.abs(coefficients)

    def against(self, others: "DenseDualBounds", check_cancelled: CheckCancelled) -> np.ndarray:
        check_cancelled()
        return self.coefficients @ others.masses.T


class SparseDualBounds:
    """Each row's u. Its g is computed each time, on only the bins that the other rows use."""

    def __init__(self, rows: sparse.csr_array, geometry: Geometry, as_targets: bool) -> None:
        self.rows = rows
        self.geometry = geometry
        self.as_targets = as_targets
        self.bins = used_bins(rows, np.arange(rows.shape[0]))
        self.a_dot_f = np.empty((rows.shape[0], 1))
        u = rows.copy()
        for which, bins, _ in self_groups(rows, geometry, SELF_BLOCK_ENTRIES):
            a = rows[which][:, bins].toarray()
            scaling, self.a_dot_f[which] = _self_scaling(a, self._kernel(bins, bins).__rmatmul__)
            u.data[rows.indptr[which[0]] : rows.indptr[which[-1] + 1]] = scaling[a > 0]
        self.u = u[:, self.bins]

    def against(self, others: "SparseDualBounds", check_cancelled: CheckCancelled) -> np.ndarray:
        bounds = np.zeros((others.rows.shape[0], self.rows.shape[0]))
        u_total = self.u.sum(axis=1)[:, None]
        step = max(1, COST_BLOCK_ENTRIES // max(self.u.shape))
        for start in range(0, len(others.bins), step):
            check_cancelled()
            bins = others.bins[start : start + step]
            g = _safe_g(self.u @ self._kernel(self.bins, bins), u_total, len(self.bins))
            bounds += others._by_bin[:, bins] @ g.T
        return bounds.T + self.a_dot_f

    def _kernel(self, own_bins: np.ndarray, other_bins: np.ndarray) -> np.ndarray:
        if self.as_targets and not self.geometry.cost.symmetric:
            block = self.geometry.block(other_bins, own_bins).T
        else:
            block = self.geometry.block(own_bins, other_bins)
        return np.exp(np.negative(block, out=block), out=block)

    @cached_property
    def _by_bin(self) -> sparse.csc_array:
        return self.rows.tocsc()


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
    every_bin = np.arange(geometry.cost.bins)
    kernel = np.exp(-geometry.block(every_bin, every_bin))
    return kernel.T if as_targets else kernel


def dense_parts(rows: sparse.csr_array) -> Iterator[tuple[slice, np.ndarray]]:
    """The rows as dense arrays, a few at a time."""
    step = max(1, COST_BLOCK_ENTRIES // 8 // rows.shape[1])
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
