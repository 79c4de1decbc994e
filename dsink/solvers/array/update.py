"""The update: all that the batched solver does to its pairs between two matrix products."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, NamedTuple

from dsink.devices import Array, Device
from dsink.solvers.acceleration.anderson import HISTORY, RIDGE
from dsink.solvers.stopping import (
    COST_TO_DUAL_RATIO,
    FAILED,
    MAX_UNDERFLOW_MASS,
    READY,
    RUNNING,
    Precision,
    StoppingRule,
    potential_range,
    tolerance,
    underflow_bound,
    value_error,
)


class DenseBatch(NamedTuple):
    """Pairs on a device. Pair k moves row `source[k]` of a to row `target[k]` of b, which are dense and in float64."""

    a: Array
    b: Array
    source: Array
    target: Array
    shift: Array  # The part of each pair's dual that was taken out of the kernel.
    cost_range: Array
    offset: Array


class Update(ABC):
    """The state of a batch while it iterates. It is written in array operations here, and for Numba and for CUDA.

    A pair that is no longer RUNNING keeps its u, so the solver need look at `status` only every few iterations.
    """

    ARRAYS_PER_PAIR: ClassVar[int]  # The memory of a pair, temporaries included, in arrays of one histogram's length.
    PER_PAIR: ClassVar[tuple[str, ...]] = ("u", "shift", "cost_range", "offset", "ratio", "status", "dual", "bound")

    def __init__(self, device: Device, batch: DenseBatch, dtype: Any, stop: StoppingRule) -> None:
        xp = device.xp
        count = len(batch.source)
        self.device = device
        self.stop = stop
        self.precision = Precision.of(dtype)
        self.u = batch.a.astype(dtype)[batch.source]
        self.v: Array = None
        self.shift = batch.shift
        self.cost_range = batch.cost_range
        self.offset = batch.offset
        self.ratio = xp.full(count, COST_TO_DUAL_RATIO if stop.transport else 1.0)  # The value over the dual.
        self.status = xp.zeros(count, dtype="int32")
        self.dual = xp.zeros(count)
        self.bound = xp.zeros(count)  # On the value's error.

    @staticmethod
    def arithmetic_mode() -> AbstractContextManager[None]:
        """The mode of the processor in which a batch iterates."""
        return nullcontext()

    def keep(self, which: Array) -> None:
        """Drop all other pairs from the attributes that `PER_PAIR` names."""
        for name in self.PER_PAIR:
            setattr(self, name, getattr(self, name)[which])

    @abstractmethod
    def fit_targets(self, t: Array) -> Array:
        """Set and return v = b / t. It may take the memory of `t`."""

    @abstractmethod
    def advance(self, s: Array) -> None:
        """Apply the stopping rule to the plan that gave `s`, and move u for the pairs that must go on."""

    @abstractmethod
    def potentials(self, which: Array) -> Array:
        """The f of some pairs."""


class ArrayUpdate(Update):
    """The update in array operations. A GPU uses it if its `CudaUpdate` fails the self-test."""

    ARRAYS_PER_PAIR = 2 * HISTORY + 14
    PER_PAIR = (
        *Update.PER_PAIR,
        *("a", "b", "root_a", "f", "plain", "residual", "plain_changes", "residual_changes"),
        *("gram", "accepted", "best_dual"),
    )

    def __init__(self, device: Device, batch: DenseBatch, dtype: Any, stop: StoppingRule) -> None:
        super().__init__(device, batch, dtype, stop)
        xp = device.xp
        count, n = self.u.shape
        self.n_iter = 0
        self.a = self.u
        self.b = batch.b.astype(dtype)[batch.target]
        self.root_a = xp.sqrt(self.a)
        self.f = xp.zeros_like(self.a)
        self.plain = self.f
        self.residual = self.f
        self.plain_changes = xp.zeros((count, HISTORY, n), dtype=dtype)
        self.residual_changes = xp.zeros_like(self.plain_changes)
        self.gram = xp.zeros((count, HISTORY, HISTORY))
        self.accepted = xp.zeros(count, dtype="int32")  # The iterations since the history was cleared.
        self.best_dual = xp.zeros(count)

    def fit_targets(self, t: Array) -> Array:
        xp = self.device.xp
        t = xp.maximum(t, self.precision.tiny)
        self.v = self.b / t
        self.b_dot_g = -_row_sums(self.b * xp.log(t))
        return self.v

    def advance(self, s: Array) -> None:
        xp = self.device.xp
        status, dual_decreased = self._check_convergence(s)
        self.status = xp.where(self.status == RUNNING, status, self.status).astype("int32")
        running = self.status == RUNNING
        f = self._mixed_step(s, accept=running & ~dual_decreased)
        limit = self.precision.max_potential
        f = xp.clip(f - (self.a * f).sum(axis=1, keepdims=True), -limit, limit)
        self.f = xp.where(running[:, None], f, self.f)
        self.u = self.a * xp.exp(self.f)

    def potentials(self, which: Array) -> Array:
        return self.f[which]

    def _check_convergence(self, s: Array) -> tuple[Array, Array]:
        """Set `dual` and `bound`. Returns each pair's status, and whether its last step was mixed and did harm."""
        xp = self.device.xp
        precision = self.precision
        error = _row_sums(xp.abs(self.u * s - self.a))
        # Each term of a product may be flushed to zero too, which loses as much as a scaling of 1 would.
        underflow = underflow_bound(precision, _row_sums(self.u) + self.u.shape[1], _row_sums(self.v) + self.v.shape[1])
        widest = self.cost_range
        if not self.stop.transport:
            widest = xp.maximum(widest, potential_range(xp, self.a, self.f))
        self.dual = _row_sums(self.a * self.f) + self.b_dot_g + self.shift
        self.bound = value_error(self.stop, precision, error + underflow, widest, self.dual)

        in_range = (underflow < MAX_UNDERFLOW_MASS) & xp.isfinite(error) & xp.isfinite(self.dual)
        rose = self.dual >= self.best_dual - precision.rounding * (1 + xp.abs(self.best_dual))
        dual_decreased = (self.accepted > 1) & ~(in_range & rose)
        ready = in_range & (error + underflow + precision.rounding <= self.stop.max_marginal_error)
        ready &= self.bound <= tolerance(self.stop, self.ratio * self.dual, self.offset)
        failed = (~in_range & ~dual_decreased) | (error < precision.rounding / 2)
        return xp.where(ready, READY, xp.where(failed, FAILED, RUNNING)), dual_decreased

    def _mixed_step(self, s: Array, accept: Array) -> Array:
        """The next f. A pair that is not accepted clears its history, and takes its last accepted plain step."""
        xp = self.device.xp
        newest = self.n_iter % HISTORY
        self.n_iter += 1
        plain = xp.where(accept[:, None], -xp.log(xp.maximum(s, self.precision.tiny)), self.plain)
        residual = (plain - self.f) * self.root_a
        change = residual - self.residual
        self.plain_changes[:, newest] = plain - self.plain
        self.residual_changes[:, newest] = change
        self.plain = plain
        self.residual = residual
        self.accepted = xp.where(accept, self.accepted + 1, 0).astype("int32")
        self.best_dual = xp.where(accept, self.dual, self.best_dual)

        with_newest = (self.residual_changes @ change[:, :, None])[:, :, 0]
        self.gram[:, newest, :] = with_newest
        self.gram[:, :, newest] = with_newest
        usable = (newest - xp.arange(HISTORY)) % HISTORY < self.accepted[:, None] - 1
        gram = xp.where(usable[:, :, None] & usable[:, None, :], self.gram, 0.0)
        gram += xp.eye(HISTORY) * (RIDGE * gram + 1e-300)
        right_side = xp.where(usable[:, :, None], self.residual_changes @ residual[:, :, None], 0.0)
        weights = xp.linalg.solve(gram, right_side.astype("float64")).astype(plain.dtype)
        return plain - (weights.swapaxes(1, 2) @ self.plain_changes)[:, 0]


def _row_sums(rows: Array) -> Array:
    return rows.sum(axis=1, dtype="float64")
