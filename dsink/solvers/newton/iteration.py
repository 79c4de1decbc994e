"""Sinkhorn iterations on a semi-dual, with the acceleration that `acceleration/anderson.py` describes."""

from typing import Any, NamedTuple

import numpy as np

from dsink.devices import Array, Device
from dsink.solvers.acceleration.anderson import HISTORY, RIDGE
from dsink.solvers.base import CheckCancelled
from dsink.solvers.newton.dual import MAX_MOVE, TINY_MASS, Iterate, SemiDual, take
from dsink.solvers.stopping import MAX_UNDERFLOW_MASS

MIN_STOPPED_SHARE = 1 / 3  # Dropping the pairs that have stopped copies the rest, so it waits for this share of them.


class InnerTolerance(NamedTuple):
    """For each pair, the marginal error and the duality gap at which its iterations may stop."""

    error: Array
    gap: Array

    def is_met(self, iterate: Iterate) -> Array:
        return (iterate.error <= self.error) & (iterate.gap <= self.gap)


class History(NamedTuple):
    """What Anderson acceleration draws on. A pair's history is cleared by setting its changes to 0."""

    weight: Array  # Of each bin in the residual.
    plain_changes: Array  # pairs x HISTORY x n
    residual_changes: Array
    rejections: Array  # The number of steps in a row that did not raise the dual.


def iterate_until(
    problem: SemiDual, inner: InnerTolerance, max_iter: int, device: Device, check_cancelled: CheckCancelled
) -> Iterate:
    """Iterate from f = 0 until each pair meets its tolerance or is stuck. Returns its last iterate."""
    xp = device.xp
    f = xp.zeros_like(problem.u_at_zero)
    iterate = problem.at(f)
    final = Iterate._make(array.copy() for array in iterate)
    active = xp.arange(len(f))
    changes = xp.zeros((2, len(f), HISTORY, f.shape[1]))
    history = History(xp.sqrt(iterate.wanted + iterate.sent), changes[0], changes[1], xp.zeros(len(f)))
    plain, residual = _plain_step(problem, iterate, history)
    for done in range(1, max_iter + 1):
        if done == max_iter or not done % device.iterations_per_read:
            check_cancelled()
            stuck = (history.rejections > 1) | ~_is_in_range(xp, iterate)
            stopped = device.download(inner.is_met(iterate) | stuck) | (done == max_iter)
            if stopped.mean() >= MIN_STOPPED_SHARE:
                for whole, part in zip(final, iterate, strict=True):
                    whole[active] = part
                if stopped.all():
                    break
                remaining = device.upload(np.flatnonzero(~stopped))
                problem = problem.take(remaining)
                iterate = take(iterate, remaining)
                inner = take(inner, remaining)
                history = take(history, remaining)
                active = active[remaining]
                plain = plain[remaining]
                residual = residual[remaining]

        f = _mixed_step(xp, history, plain, residual)
        trial = problem.at(xp.clip(f - (iterate.wanted * f).sum(axis=1, keepdims=True), -MAX_MOVE, MAX_MOVE))
        accepted = (trial.dual >= iterate.dual - problem.rounding(iterate)) & _is_in_range(xp, trial)
        history.rejections[:] = xp.where(accepted, 0.0, history.rejections + 1)
        rejected = device.upload(np.flatnonzero(~device.download(accepted)))
        if len(rejected):
            for new, old in zip(trial, iterate, strict=True):
                new[rejected] = old[rejected]
            history.plain_changes[rejected] = 0.0
            history.residual_changes[rejected] = 0.0
        iterate = trial
        new_plain, new_residual = _plain_step(problem, iterate, history)
        history.plain_changes[:, done % HISTORY] = new_plain - plain
        history.residual_changes[:, done % HISTORY] = new_residual - residual
        plain = new_plain
        residual = new_residual
    return final


def _is_in_range(xp: Any, iterate: Iterate) -> Array:
    return (iterate.underflow < MAX_UNDERFLOW_MASS) & xp.isfinite(iterate.dual + iterate.error)


def _plain_step(problem: SemiDual, iterate: Iterate, history: History) -> tuple[Array, Array]:
    """The best f for the iterate's v, and the weighted move to it."""
    r = problem.rho_over_reg
    move = iterate.log_ratio if r is None else iterate.log_ratio * (r / (r + 1))[:, None]
    return iterate.f + move, move * history.weight


def _mixed_step(xp: Any, history: History, plain: Array, residual: Array) -> Array:
    gram = history.residual_changes @ history.residual_changes.swapaxes(1, 2)
    gram += xp.eye(HISTORY) * (RIDGE * gram + TINY_MASS)
    weights = xp.linalg.solve(gram, history.residual_changes @ residual[:, :, None])
    return plain - (weights.swapaxes(1, 2) @ history.plain_changes)[:, 0]
