"""Compiling the CPU's solvers ahead of any job, by running each on a tiny problem."""

from collections.abc import Iterator
from typing import get_args

import numpy as np
from scipy import sparse

from dsink.costs import Cost, Grid, SamplePoints
from dsink.devices import CPU
from dsink.problem.formulation import Balanced, Exact, Formulation, Independent, KLBounded
from dsink.problem.settings import Dtype
from dsink.search.dual_loop import Strips, dual_bounds
from dsink.solvers.array.bounds import DenseDualBounds
from dsink.solvers.base import PairBatch, Solver, never_cancelled
from dsink.solvers.cpu.batched import BatchedSolver
from dsink.solvers.cpu.bounded import BoundedSolver
from dsink.solvers.cpu.epsilon_scaling import EpsilonScalingSolver, LogGridSolver
from dsink.solvers.cpu.grid import GridSolver
from dsink.solvers.cpu.heavy_tails import HeavyTailSolver
from dsink.solvers.cpu.laplacians import overlaps_of
from dsink.solvers.cpu.loops.late_binding import compile_callees
from dsink.solvers.cpu.mean_costs import MeanCostSolver
from dsink.solvers.cpu.points import PointSolver
from dsink.solvers.cpu.slab import SlabSolver
from dsink.solvers.dealing import deal, energies
from dsink.solvers.exact.simplex import SimplexSolver
from dsink.solvers.geometry import Geometry
from dsink.solvers.stopping import StoppingRule

RULE = StoppingRule(
    transport=True,
    relative=0.0,  # No pair meets this rule, so each solver also runs what it keeps for slow pairs.
    absolute=0.0,
    max_marginal_error=np.inf,
    max_cost_range=np.inf,
    max_iter=10,
    fixed_iterations=0,
)
FORMULATIONS: tuple[Formulation, ...] = (
    Balanced("sinkhorn"),
    Balanced("sinkhorn", 2),
    KLBounded(0.1),
    Exact(),
    Independent(),
)


def compile_solvers() -> None:
    """Compile all that a job on this CPU can need, or load it if it is kept."""
    grid = Grid((2, 2), "sqeuclidean")
    for cost in grid, SamplePoints([np.eye(4)]):
        for formulation in FORMULATIONS:
            batch = _one_pair(cost, formulation)
            stop = RULE._replace(fixed_iterations=getattr(formulation, "iterations", None) or 0)
            for solver in _solvers():
                if solver.accepts(batch, stop).all():
                    with np.errstate(all="ignore"):
                        solver.solve(batch, stop, never_cancelled)

    batch = _one_pair(grid, FORMULATIONS[0])
    overlaps_of(batch.geometry)
    bounds = DenseDualBounds(batch.sources, batch.geometry, as_targets=False)
    dual_bounds(Strips.of(batch.geometry), bounds, bounds, batch.source, batch.target, np.zeros(1))
    energies(np.zeros((4, 4)), 4, deal(np.zeros((1, 2)), 4), CPU)
    compile_callees()


def _solvers() -> Iterator[Solver]:
    for dtype in get_args(Dtype):
        for kind in SlabSolver, GridSolver, BatchedSolver, EpsilonScalingSolver, BoundedSolver:
            yield kind(dtype)
        yield PointSolver(dtype, max_held_bytes=0)  # Its kernel is then streamed, which takes one more function.
    yield HeavyTailSolver(min_entries=0, min_cost_ratio=0)
    yield LogGridSolver()
    yield MeanCostSolver()
    yield SimplexSolver()


def _one_pair(cost: Cost, formulation: Formulation) -> PairBatch:
    rows = sparse.csr_array([[0.1, 0.2, 0.3, 0.4], [0.4, 0.3, 0.2, 0.1]])
    return PairBatch(Geometry(cost, 1.0), formulation, rows, rows, np.array([0]), np.array([1]), np.zeros(1))
