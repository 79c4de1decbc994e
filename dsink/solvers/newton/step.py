"""One damped Newton step on a semi-dual. It moves mass across the costly gaps at which Sinkhorn's iteration stalls."""

from typing import Any

import numpy as np

from dsink.devices import Array, Device
from dsink.solvers.newton.dual import MAX_MOVE, TINY_MASS, Iterate, SemiDual

STEP_LENGTHS = 2.0 ** np.arange(3, -9, -1)  # The line search tries these multiples of Newton's direction.
MAX_BATCHED_SIZE = 256  # CuPy solves a stack of larger systems one at a time, from Python.


def newton_step(problem: SemiDual, iterate: Iterate, damping: Array, device: Device) -> tuple[Array, Array]:
    """The change in f that raises the dual most along Newton's direction, and the damping for the next step."""
    xp = device.xp
    column_shares = problem.kernel.entries * iterate.u[:, :, None]  # The plan, with each column scaled to sum 1.
    column_shares /= column_shares.sum(axis=1, keepdims=True)
    direction = _direction(device, problem, iterate, column_shares, damping)

    lengths = device.upload(STEP_LENGTHS)
    steps = xp.clip(lengths[:, None] * direction[:, None, :], -MAX_MOVE, MAX_MOVE)
    log_t_changes = _log_mean_exp(xp, steps, column_shares)
    gains = -_term_changes(xp, -steps, iterate.wanted, problem.source.penalty)
    gains -= _term_changes(xp, log_t_changes, iterate.received, problem.target.penalty)
    gains = xp.where(xp.isfinite(gains), gains, 0.0)
    pair = xp.arange(len(gains))
    best = xp.argmax(gains, axis=1)
    has_gain = gains[pair, best] > 0

    # A long step shows that the damping was too strong, and a short one that it was too weak.
    length = xp.where(has_gain, lengths[best], STEP_LENGTHS[-1])
    damping = xp.clip(damping / xp.where(length >= 1, 2 * length, length), 1e-12, 1e6)
    return xp.where(has_gain[:, None], steps[pair, best], 0.0), damping


def _direction(device: Device, problem: SemiDual, iterate: Iterate, column_shares: Array, damping: Array) -> Array:
    """Solve Newton's system, with a ridge in proportion to the marginal error."""
    xp = device.xp
    r = problem.rho_over_reg
    inverse_r = xp.zeros((len(column_shares), 1)) if r is None else 1 / r[:, None]
    # Each bin is scaled by its own curvature, so that the ridge treats small and large masses alike.
    curvature = iterate.sent + inverse_r * iterate.wanted
    root_mass = xp.sqrt(xp.maximum(curvature, iterate.wanted) + TINY_MASS)
    factor = column_shares * xp.sqrt(iterate.received / (1 + inverse_r))[:, None, :] / root_mass[:, :, None]
    factor = xp.where(factor < 1e-100, 0.0, factor)  # Products of smaller entries would be denormal, and slow.
    hessian = -(factor @ factor.swapaxes(1, 2))
    diagonal = xp.arange(root_mass.shape[1])
    hessian[:, diagonal, diagonal] += curvature / root_mass**2 + xp.maximum(damping * iterate.error, 1e-14)[:, None]
    gradient = (iterate.wanted - iterate.sent) / root_mass
    direction = solve_positive_definite(device, hessian, gradient[:, :, None])[:, :, 0] / root_mass
    # A constant changes no plan. The heaviest bin is held still, so that a long move across a gap is clipped only on
    # the far side, and the near side keeps its own part of the direction.
    return direction - direction[xp.arange(len(direction)), xp.argmax(iterate.wanted, axis=1)][:, None]


def solve_positive_definite(device: Device, matrices: Array, right_sides: Array) -> Array:
    """Solve a stack of systems. A GPU eliminates large ones a block at a time, so that each launch serves them all.

    What is left of a positive definite matrix is positive definite too, so the blocks need no pivoting between them.
    """
    xp = device.xp
    size = matrices.shape[1]
    if device.is_host or size <= MAX_BATCHED_SIZE:
        return xp.linalg.solve(matrices, right_sides)
    first = slice(MAX_BATCHED_SIZE)
    rest = slice(MAX_BATCHED_SIZE, size)
    beside = xp.concatenate([matrices[:, first, rest], right_sides[:, first]], axis=2)
    solved = xp.linalg.solve(matrices[:, first, first], beside)
    left = xp.concatenate([matrices[:, rest, rest], right_sides[:, rest]], axis=2)
    left -= matrices[:, rest, first] @ solved
    n_rest = size - MAX_BATCHED_SIZE
    last = solve_positive_definite(device, left[:, :, :n_rest], left[:, :, n_rest:])
    return xp.concatenate([solved[:, :, n_rest:] - solved[:, :, :n_rest] @ last, last], axis=1)


def _log_mean_exp(xp: Any, values: Array, weights: Array) -> Array:
    """log(exp(values) @ weights) for weights that sum to 1. It is accurate even for values far below 1e-16."""
    growth = xp.expm1(values) @ weights
    return xp.where(growth > -0.5, xp.log1p(xp.maximum(growth, -0.5)), xp.log(xp.exp(values) @ weights))


def _term_changes(xp: Any, changes: Array, marginal: Array, penalty: Array | None) -> Array:
    """How a `DualTerm` changes when its argument changes by each row of `changes`.

    Near the answer the gain is far below the dual's rounding, so it cannot be found as a difference of two duals.
    """
    if penalty is None:
        return (changes @ marginal[:, :, None])[:, :, 0]
    return penalty[:, None] * _log_mean_exp(xp, changes / penalty[:, None, None], marginal[:, :, None])[:, :, 0]
