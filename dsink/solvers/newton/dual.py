"""The semi-dual: the dual as a function of f alone, with v always the best for it.

The letters are those of `stopping.py`, and every plan here has mass 1. In an unbalanced problem each marginal may
differ from its row, at a price of r times their KL, where r is rho over reg. The semi-dual is then

    -r log sum(a exp(-f / r)) - (r + 1) log sum(b t ** (1 / (r + 1)))

As r grows it becomes a.f - b.log(t), that of the balanced problem. Its gradient is the source marginal that f asks
for, less that of the plan.
"""

from typing import Any, NamedTuple, TypeVar

import numpy as np

from dsink.devices import Array
from dsink.solvers.stacks import softmax
from dsink.solvers.stopping import Precision, underflow_bound

TINY_MASS = 1e-200  # Two masses below this count as equal.
MAX_MOVE = 100.0  # The furthest that f may move before it is absorbed into a new kernel.
MIN_LOG_ENTRY = -500.0  # No move of f makes a smaller entry of such a kernel count, and this one is not denormal.
FLOAT64 = Precision.of(np.float64)

PerPair = TypeVar("PerPair", bound=tuple[Any, ...])


def take(arrays: PerPair, which: Array) -> PerPair:
    """Some pairs of a named tuple whose arrays have one pair a row."""
    kind: Any = type(arrays)
    return kind._make(None if array is None else array[which] for array in arrays)


class StackedKernels(NamedTuple):
    """A kernel for each pair, which has absorbed the pair's a and f, so that nothing that matters underflows."""

    entries: Array  # pairs x n x m
    cost: Array  # It has 0 for a forbidden move.

    def to_targets(self, u: Array) -> Array:
        return (u[:, None, :] @ self.entries)[:, 0]

    def to_sources(self, v: Array) -> Array:
        return (self.entries @ v[:, :, None])[:, :, 0]

    def moment(self, u: Array, v: Array, power: int) -> Array:
        """<P, C ** power> for each pair."""
        weighted = self.entries * (self.cost if power == 1 else self.cost**power)
        return (u[:, None, :] @ weighted @ v[:, :, None])[:, 0, 0]


class DualTerm(NamedTuple):
    """One side's term of the semi-dual, negated. Its argument is -f for the source, and log t for the target."""

    masses: Array
    log_masses: Array
    absorbed: Array  # The part of the argument that is in the kernel.
    penalty: Array | None  # This is r for the source and r + 1 for the target, or None if the problem is balanced.

    def at(self, xp: Any, argument: Array) -> tuple[Array, Array]:
        """The marginal that this side asks for, and the term's value, given the rest of its argument."""
        if self.penalty is None:
            return self.masses, (self.masses * (self.absorbed + argument)).sum(axis=1)
        marginal, log_sum = softmax(xp, self.log_masses + (self.absorbed + argument) / self.penalty[:, None], axis=1)
        return marginal, self.penalty * log_sum


class Iterate(NamedTuple):
    """The plan u K v of each pair at one f, with v the best for it."""

    f: Array  # This is only the part that the kernel has not absorbed.
    u: Array
    v: Array
    sent: Array  # The plan's source marginal.
    wanted: Array  # The source marginal that f asks for. In a balanced problem it is a.
    received: Array  # The plan's target marginal.
    log_ratio: Array  # log(wanted / sent)
    dual: Array
    error: Array  # The marginal error: the L1 distance between `sent` and `wanted`.
    gap: Array  # A bound on the duality gap, if the problem is unbalanced.
    underflow: Array  # The mass that underflow may hide.


class SemiDual(NamedTuple):
    """The semi-duals of a batch of pairs, on kernels that stay as they are while f moves."""

    xp: Any
    kernel: StackedKernels
    u_at_zero: Array  # u is this times exp(f).
    source: DualTerm
    target: DualTerm

    @classmethod
    def of(
        cls,
        xp: Any,
        kernel: StackedKernels,
        u_at_zero: Array,
        a: Array,
        b: Array,
        absorbed_f: Array,
        column_logs: Array,
        rho_over_reg: Array | None,
    ) -> "SemiDual":
        """The kernel has absorbed `absorbed_f`, and its columns have been divided by exp(`column_logs`)."""
        source = DualTerm(a, xp.log(a), -absorbed_f, rho_over_reg)
        target = DualTerm(b, xp.log(b), column_logs, None if rho_over_reg is None else rho_over_reg + 1)
        return cls(xp, kernel, u_at_zero, source, target)

    @property
    def rho_over_reg(self) -> Array | None:
        return self.source.penalty

    def take(self, which: Array) -> "SemiDual":
        kernel = take(self.kernel, which)
        return SemiDual(self.xp, kernel, self.u_at_zero[which], take(self.source, which), take(self.target, which))

    def at(self, f: Array) -> Iterate:
        """The two products of one iteration, and all that follows from them."""
        xp = self.xp
        u = self.u_at_zero * xp.exp(f)
        t = xp.maximum(self.kernel.to_targets(u), FLOAT64.tiny)
        wanted, source_term = self.source.at(xp, -f)
        received, target_term = self.target.at(xp, xp.log(t))
        v = received / t
        sent = u * self.kernel.to_sources(v)
        shortfall = wanted - sent
        log_ratio = xp.log((wanted + TINY_MASS) / (sent + TINY_MASS))
        gap = xp.zeros(len(f))
        if self.rho_over_reg is not None:
            # The gap is r * KL(sent | wanted). Adding the reverse KL makes it a sum without cancellation.
            gap = self.rho_over_reg * (shortfall * log_ratio).sum(axis=1)
        return Iterate(
            f=f,
            u=u,
            v=v,
            sent=sent,
            wanted=wanted.copy(),
            received=received.copy(),
            log_ratio=log_ratio,
            dual=-source_term - target_term,
            error=xp.abs(shortfall).sum(axis=1),
            gap=gap,
            underflow=underflow_bound(FLOAT64, u.sum(axis=1), v.sum(axis=1)),
        )

    def rounding(self, iterate: Iterate) -> Array:
        """How far rounding may have moved the dual."""
        rounding = FLOAT64.rounding * (1 + self.xp.abs(iterate.dual))
        return rounding if self.rho_over_reg is None else rounding + FLOAT64.rounding * self.rho_over_reg
