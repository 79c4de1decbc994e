"""What the choice is made of on any device: attempts, methods and the last resort."""

from collections.abc import Iterable
from typing import Literal, assert_never

from dsink.devices import Device
from dsink.problem.formulation import Balanced, Exact, ExtraMass, Independent, KLBounded, Unbalanced
from dsink.problem.spec import DistanceSpec
from dsink.solvers.array.log_domain import LogDomainSolver
from dsink.solvers.base import PlanSolver, Solver
from dsink.solvers.exact.extra_mass import ExtraMassSolver
from dsink.solvers.exact.independence import IndependenceSolver
from dsink.solvers.exact.line import LineSolver
from dsink.solvers.exact.simplex import SimplexSolver
from dsink.solvers.newton.balanced import BalancedNewton
from dsink.solvers.newton.kl_bounded import KLBoundedNewton
from dsink.solvers.newton.solver import NewtonSolver
from dsink.solvers.newton.unbalanced import UnbalancedNewton

# One try at each pair. The pair goes to the first of these solvers that accepts it, and to no other.
# On a GPU it is a generator, so that a solver is compiled and self-tested only once a pair needs it.
Attempt = Iterable[Solver]

# The ways to begin a balanced batch. "last_resort" skips every faster solver.
Method = Literal[
    "slab", "slab_x4", "grid", "tensor_grid", "points", "point_strips", "batched", "block_per_pair", "dense_tf32",
    "trimmed_tf32", "fused_tf32", "last_resort",
]  # fmt: skip


def last_resort(spec: DistanceSpec, device: Device) -> PlanSolver:
    """The most robust solver of a formulation. A pair that it does not finish is flagged."""
    match spec.formulation:
        case Balanced(iterations=None):
            return NewtonSolver(BalancedNewton, device)
        case Balanced():
            return LogDomainSolver(device)
        case Unbalanced():
            return NewtonSolver(UnbalancedNewton, device)
        case KLBounded():
            return NewtonSolver(KLBoundedNewton, device)
        case Independent():
            return IndependenceSolver(device)
        case Exact():
            return LineSolver(spec.line) if spec.line else SimplexSolver()
        case ExtraMass():
            return ExtraMassSolver()
        case _:
            assert_never(spec.formulation)
