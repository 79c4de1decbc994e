"""The values that are not balanced transport at one reg. Each has a solver, and a stopping rule, of its own.

Their costs and values are in units of `Measure.reg`.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from dsink.devices import Device
from dsink.problem.settings import Settings
from dsink.problem.spec import DistanceSpec
from dsink.solvers.geometry import Geometry
from dsink.solvers.goal import Goal, Pairs
from dsink.solvers.variants.bounded import Bounded
from dsink.solvers.variants.exact import solve_by_simplex, solve_on_line
from dsink.solvers.variants.independence import solve_independent
from dsink.solvers.variants.search import search_pairs
from dsink.solvers.variants.unbalanced import Penalty, solve_unbalanced

# The shares of the tolerance that a search for reg may use, without and with `tol`. A check of a stored value
# sets `tol`, and the two add up to less than 1, so that it cannot fault a right one.
SEARCH_SHARE, CAREFUL_SHARE = 0.8, 0.15


def is_variant(settings: Settings) -> bool:
    return not settings.has_reg or settings.unbalanced is not None


def solve_variant(
    measure: DistanceSpec, pairs: Pairs, geometry: Geometry, goal: Goal, pause: Callable[[], None], device: Device
) -> tuple[np.ndarray, np.ndarray, str]:
    """The pairs' values in the cost's units, their flags, and the name of the path."""
    settings, flags = measure.settings, np.zeros(pairs.size, np.uint8)
    if not pairs.size:
        return np.empty(0), flags, "none"
    with np.errstate(all="ignore"):  # every solver checks its own results
        if settings.value == "emd" and measure.line:
            return solve_on_line(pairs, measure.line, pause), flags, "line"
        if settings.value == "emd":
            measure.require_packages()
            path, (values, flags) = "simplex", solve_by_simplex(pairs, geometry, goal, pause)
        elif settings.value == "independence" or settings.alpha == 0:
            path, (values, flags) = "products", solve_independent(pairs, geometry, pause, device)
        elif settings.alpha is not None:
            start, goal = partial(Bounded, settings.alpha), search_goal(settings, goal)
            path, (values, flags) = "search", search_pairs(start, pairs, geometry, goal, pause, device)
        else:
            dtypes = (np.float32, np.float64) if settings.dtype == "float32" else (np.float64,)
            path, goal = "unbalanced", goal._replace(marginal=settings.tol or np.inf)  # no pair is infeasible
            values, flags = solve_unbalanced(pairs, geometry, goal, pause, device, penalty_of(measure), dtypes)
    return values * measure.reg, flags, path


def search_goal(settings: Settings, goal: Goal) -> Goal:
    share = SEARCH_SHARE if settings.tol is None else CAREFUL_SHARE
    return goal._replace(relative=share * goal.relative, absolute=share * goal.absolute)


def penalty_of(measure: DistanceSpec) -> Penalty:
    assert measure.settings.unbalanced is not None
    return Penalty(measure.settings.unbalanced / measure.reg, whole=measure.settings.value == "objective")
