"""The memory in which a source's pairs are solved, and the interface of the kernels that work in it.

A *slot* holds one pair. A workspace has one slot or several, whose pairs iterate together. `b`, `t` and `v` have the
slots' numbers for one target bin side by side, and then those for the next.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np

from dsink.solvers.base import CheckCancelled
from dsink.solvers.cpu.loops.anderson import new_states
from dsink.solvers.cpu.loops.arguments import RowArrays
from dsink.solvers.cpu.loops.cancellation import Cancellation
from dsink.solvers.cpu.loops.convergence import SLOT
from dsink.solvers.cpu.loops.jit import compiled, dynamic_methods, inlined
from dsink.solvers.cpu.loops.laplacian import Laplacian
from dsink.solvers.cpu.loops.modes import Modes
from dsink.solvers.cpu.loops.simd import (
    LANES,
    Vector,
    aligned_zeros,
    at_least,
    exp,
    load,
    log,
    padded,
    splat,
    store,
    widen,
)
from dsink.solvers.rule import Rule


class Workspace(NamedTuple):
    slots: np.ndarray
    states: np.ndarray  # This and the next are those of `anderson.py`, with a row for each slot.
    scalars: np.ndarray
    source_bins: np.ndarray  # For each place in a field of `states`, its bin in the batch's block of the cost.
    absorbed: np.ndarray  # The part of f that is already in the kernel.
    source_term: np.ndarray  # The source's part of a warm start.
    b: np.ndarray
    t: np.ndarray
    v: np.ndarray
    lanes: np.ndarray  # Room for one vector in float64.
    modes: Modes
    laplacian: Laplacian
    cancellation: Cancellation

    @classmethod
    def allocate(
        cls, n_slots: int, n: int, m: int, dtype: Any, max_depth: int, check_cancelled: CheckCancelled
    ) -> "Workspace":
        """Room for `n` source bins and `m` target bins."""
        states, scalars = new_states(n_slots, n, dtype, max_depth)
        b, t, v = aligned_zeros((3, n_slots * padded(m) + 2 * LANES), dtype)
        return cls(
            slots=np.zeros(n_slots, SLOT),
            states=states,
            scalars=scalars,
            source_bins=np.zeros(padded(n), np.int64),
            absorbed=aligned_zeros((padded(n),), dtype),
            source_term=aligned_zeros((padded(n),), dtype),
            b=b,
            t=t,
            v=v,
            lanes=np.zeros(LANES),
            modes=Modes.allocate(padded(n), dtype),
            laplacian=Laplacian.allocate(n, dtype),
            cancellation=Cancellation.of(check_cancelled),
        )


@dynamic_methods
class BasicKernel(Protocol):
    """The methods that every kernel has. `n` and `m` are the two sides' padded lengths. The padding has no mass."""

    def place_source(self, work: Workspace, sources: RowArrays, source: int) -> int:
        """Set `source_bins`, and the field A of the first slot. Returns n."""

    def fill(self, work: Workspace, n: int, targets: RowArrays, target: np.ndarray, scale: float) -> None:
        """Become the kernel of the cost `scale * C - absorbed`, at least for the targets that `target` lists."""

    def place_targets(self, work: Workspace, n: int, targets: RowArrays, rule: Rule) -> int:
        """Set `b`, and each slot's shift and cost range, for the slots' targets. Returns m."""

    def iterate(self, work: Workspace, n: int, m: int, rule: Rule) -> int:
        """From each slot's u, compute t, v and s. Returns about how many multiplications that took."""

    def transport_costs(self, work: Workspace, n: int, m: int) -> None:
        """Set each slot's cost, from its u and v."""


@dynamic_methods
class LoopKernel(BasicKernel, Protocol):
    """K, as the loops use it. A kernel that lacks one of these methods gets the one here."""

    def place_of(self, number: int, source_bin: int) -> int:
        """Where a field has this bin, which has this number in the source's support."""
        return number

    def absorb_start(self, work: Workspace, n: int, position: int, rule: Rule) -> None:
        """If the kernel knows a start for the pair at this position of the batch, put it in `absorbed`."""

    def adjust_step(self, work: Workspace, n: int, rule: Rule) -> None:
        """If the kernel knows a better step than the plain one, set s so that it becomes the plain one."""

    def bound_flushed_mass(self, work: Workspace, n: int, rule: Rule) -> float:
        """A bound on the mass that u and v would move by the entries of K that were flushed. It may be infinite."""
        return np.inf


@inlined
def fit_targets(work: Workspace, at: int, t: Vector, rule: Rule) -> None:
    """Store one vector of t, and the v that is best for it."""
    t = at_least(t, rule.precision.tiny)
    received = load(work.b, at)
    if rule.is_unbalanced:
        received = received * exp(log(t) * (1 / (rule.penalty.rho_over_reg + 1)))
    store(work.t, at, t)
    store(work.v, at, received / t)


@compiled
def sum_targets(work: Workspace, m: int, rule: Rule) -> None:
    """After an iteration, set each slot's sum of v, and its b.g or, if it is unbalanced, its plan's mass."""
    v_total = splat(work.v, 0.0)
    other_total = widen(v_total)
    for j in range(0, m * len(work.slots), LANES):
        v_total = v_total + load(work.v, j)
        if rule.is_unbalanced:
            other_total = other_total + widen(load(work.v, j) * load(work.t, j))
        else:
            other_total = other_total - widen(load(work.b, j) * log(load(work.t, j)))
    for number in range(len(work.slots)):
        slot = work.slots[number]
        slot.v_total = slot_total(work, widen(v_total), number)
        slot.b_dot_g = slot_total(work, other_total, number)
        slot.plan_total = slot.b_dot_g if rule.is_unbalanced else 1.0


@inlined
def slot_total(work: Workspace, sums: Vector, number: int) -> float:
    """The total of those lanes of a float64 vector that belong to one slot."""
    store(work.lanes, 0, sums)
    result = 0.0
    lane = number
    while lane < LANES:  # A range would divide by its step.
        result += work.lanes[lane]
        lane += len(work.slots)
    return result
