"""Proofs that a pair has no plan, where the cost forbids some moves. The arrays are those of a `Stack`."""

from typing import Any

from dsink.devices import Array

MAX_UNPLACED_MASS = 1e-12  # Rounding cannot explain more mass than this having nowhere to go.


def has_isolated_bin(a: Array, b: Array, allowed: Array) -> Array:
    """For each pair, whether some bin with mass has no allowed move at all."""
    isolated_source = (a > 0) & ~allowed.any(axis=2)
    isolated_target = (b > 0) & ~allowed.any(axis=1)
    return isolated_source.any(axis=1) | isolated_target.any(axis=1)


def violates_hall_condition(xp: Any, a: Array, b: Array, allowed: Array, f: Array) -> Array:
    """For each pair, whether some source bins hold more mass than all the target bins that they may reach.

    Iterating raises f without end on such source bins, so only the sets of bins with the highest f are tried.
    """
    f = xp.where(a > 0, f, -xp.inf)
    highest_f_reaching = xp.max(xp.where(allowed, f[:, :, None], -xp.inf), axis=1)
    supply = (f[:, None, :] >= f[:, :, None]).astype("float64") @ a[:, :, None]
    demand = (highest_f_reaching[:, None, :] >= f[:, :, None]).astype("float64") @ b[:, :, None]
    return xp.max(supply - demand, axis=(1, 2)) > MAX_UNPLACED_MASS
