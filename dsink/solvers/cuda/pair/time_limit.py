"""Keeping the launches of pair.cu short, on a card whose driver kills a kernel after a few seconds.

A block's work is counted in *entries*: one is what a float32 iteration does for one entry of a stored K. The count
assumes that every pair takes all the iterations that it is allowed, so most launches are far shorter than they may be.
"""

from typing import Any

import numpy as np

from dsink.costs import Points
from dsink.solvers.cuda.pair.variants import Variant
from dsink.solvers.geometry import Geometry
from dsink.solvers.point_forms import term_count
from dsink.solvers.stopping import StoppingRule

# What a block may do in one launch. The shortest limit is 2 s. A block of an H100 does about ten times this in a
# second, and the margin is for a small card's slower memory.
BLOCK_ENTRIES = 2**28
ITERATION_ENTRIES = 4096  # An iteration's barriers and sums take as long as this many entries.
SETUP_ITERATIONS = 16  # Filling K and finding the value count as this many iterations.
MIN_ITERATIONS = 32  # A pair that cannot have this many is left to another solver.
TERMS_PER_ENTRY = 8  # Of a cost between two points.
DOUBLE_SLOWDOWN = 8  # The cards that drive displays have few units for float64.
DOUBLE_EXP_SLOWDOWN = 32  # They have none for its exponentials.


def iteration_entries(variant: Variant, geometry: Geometry, n: Any, m: Any) -> Any:
    """The work of one iteration, for a source with `n` bins and a target with `m`."""
    cost = geometry.cost
    entries = n * m
    if variant.is_on_points:
        assert isinstance(cost, Points)
        entries = entries * -(-term_count(cost) // TERMS_PER_ENTRY)
    elif variant.layout != "matrix":
        entries = np.full(np.shape(entries), cost.bins * sum(cost.axis_lengths))
    if variant.dtype == "float64":
        entries = entries * (DOUBLE_EXP_SLOWDOWN if variant.layout in ("points", "log_grid") else DOUBLE_SLOWDOWN)
    return entries + ITERATION_ENTRIES


def allowed_iterations(entries: Any) -> Any:
    """How many iterations of this many entries a pair may take, if it has a block to itself for a whole launch."""
    return BLOCK_ENTRIES // entries - SETUP_ITERATIONS


def has_time(entries: Any, stop: StoppingRule) -> Any:
    """Whether such a pair is worth a launch. A fixed number of iterations cannot be cut short."""
    return allowed_iterations(entries) >= (stop.fixed_iterations or min(MIN_ITERATIONS, stop.max_iter))


def run_lengths(entries: np.ndarray, iterations: int) -> np.ndarray:
    """How many such pairs a block may take in one launch, if each is allowed this many `iterations`."""
    return np.maximum(BLOCK_ENTRIES // entries // (iterations + SETUP_ITERATIONS), 1)
