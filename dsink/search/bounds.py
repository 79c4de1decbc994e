"""Lower bounds on the objective, from duality. The letters are those of `solvers/stopping.py`.

For any u on the support of a, let g = -log(K'u) over all bins. Then for every b,

    objective(a, b) >= a.log(u / a) + g.b

The right side is linear in b, so one matrix product bounds every row against every other. The bound is tightest near
a when u is a's scaling against itself. The same holds from the target's side, with the cost transposed.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from scipy import sparse

from dsink.devices import Array, Device
from dsink.problem.formulation import Balanced
from dsink.solvers.base import CheckCancelled, PairBatch
from dsink.solvers.geometry import COST_BLOCK_ENTRIES, WHOLE_BINS, Geometry
from dsink.solvers.kernels import SeparableKernel
from dsink.solvers.rows import used_bins

SELF_ITERATIONS = 2  # More do not tighten the bounds.
TINY_ENTRY = 1e-300  # An entry of K below this may have underflowed.
MAX_POTENTIAL = 200.0  # This limit on f keeps u finite.
SELF_BLOCK_ENTRIES = 2**16  # Rows are solved against themselves in groups whose block of the cost is this small.


class DualBounds(Protocol):
    """What bounds some rows against any others."""

    def __init__(self, rows: sparse.csr_array, geometry: Geometry, device: Device, as_targets: bool) -> None: ...

    def against(self, others: Any, check_cancelled: CheckCancelled) -> np.ndarray:
        """A bound for each of these rows against each of `others`, which are of the same class."""


def dual_bounds_for(geometry: Geometry) -> type[DualBounds]:
    bins = geometry.cost.bins
    is_dense_affordable = bins <= WHOLE_BINS or SeparableKernel.is_faster(geometry.cost, bins, bins)
    return DenseDualBounds if is_dense_affordable else SparseDualBounds


class DenseDualBounds:
    """Each row's g over every bin, kept on the device. It suits few bins, or a separable cost."""

    def __init__(self, rows: sparse.csr_array, geometry: Geometry, device: Device, as_targets: bool) -> None:
        xp = device.xp
        bins = geometry.cost.bins
        if SeparableKernel.is_faster(geometry.cost, bins, bins):
            apply_kernel = SeparableKernel.of(geometry, np.float64, device).to_targets
        else:
            kernel = xp.exp(-device.upload(geometry.block(np.arange(bins), np.arange(bins))))
            apply_kernel = (kernel.T if as_targets else kernel).__rmatmul__
        self.device = device
        self.masses = xp.empty(rows.shape, dtype="float32")
        self.coefficients = xp.empty(rows.shape, dtype="float32")  # These are g + a.f, since every b sums to 1.
        rounding = (bins + 4) * float(np.finfo(np.float32).eps)  # This is the most that a float32 product can add.
        step = max(1, COST_BLOCK_ENTRIES // 8 // bins)
        for start in range(0, rows.shape[0], step):
            a = device.upload(rows[start : start + step].toarray())
            u, a_dot_f = _self_scaling(xp, a, apply_kernel)
            coefficients = a_dot_f + _safe_g(xp, apply_kernel(u), u.sum(axis=1, keepdims=True), bins)
            self.masses[start : start + step] = a
            self.coefficients[start : start + step] = coefficients - rounding * xp.abs(coefficients)

    def against(self, others: "DenseDualBounds", check_cancelled: CheckCancelled) -> np.ndarray:
        check_cancelled()
        return self.device.download(self.coefficients @ others.masses.T)


class SparseDualBounds:
    """Each row's u, on the host. Its g is computed each time, on only the bins that the other rows use."""

    def __init__(self, rows: sparse.csr_array, geometry: Geometry, device: Device, as_targets: bool) -> None:
        each = np.arange(rows.shape[0])
        self.rows = rows
        self.geometry = geometry
        self.as_targets = as_targets
        self.bins = used_bins(rows, each)
        self.a_dot_f = np.empty((len(each), 1))
        u = rows.copy()
        with_themselves = PairBatch(geometry, Balanced("objective"), rows, rows, each, each, np.zeros(len(each)))
        for which, bins, _ in with_themselves.compact_groups(SELF_BLOCK_ENTRIES):
            a = rows[which][:, bins].toarray()
            scaling, self.a_dot_f[which] = _self_scaling(np, a, self._kernel(bins, bins).__rmatmul__)
            u.data[rows.indptr[which[0]] : rows.indptr[which[-1] + 1]] = scaling[a > 0]
        self.u = u[:, self.bins]

    def against(self, others: "SparseDualBounds", check_cancelled: CheckCancelled) -> np.ndarray:
        bounds = np.zeros((others.rows.shape[0], self.rows.shape[0]))
        u_total = self.u.sum(axis=1)[:, None]
        step = max(1, COST_BLOCK_ENTRIES // max(self.u.shape))
        for start in range(0, len(others.bins), step):
            check_cancelled()
            bins = others.bins[start : start + step]
            g = _safe_g(np, self.u @ self._kernel(self.bins, bins), u_total, len(self.bins))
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


def _safe_g(xp: Any, t: Array, u_total: Array, bins: int) -> Array:
    """g from t = K'u. Adding what may have underflowed keeps g finite, and can only lower the bound."""
    return -xp.log(t + TINY_ENTRY * (u_total + bins))


def _self_scaling(xp: Any, a: Array, apply_kernel: Callable[[Array], Array]) -> tuple[Array, Array]:
    """A rough u for each row against itself, by averaged iterations, and a.f. Any u gives a true bound."""
    f = xp.zeros_like(a)
    u = a
    for _ in range(SELF_ITERATIONS):
        f = xp.clip((f - xp.log(apply_kernel(u) + TINY_ENTRY)) / 2, -MAX_POTENTIAL, MAX_POTENTIAL)
        u = a * xp.exp(f)
    return u, (a * f).sum(axis=1, keepdims=True)
