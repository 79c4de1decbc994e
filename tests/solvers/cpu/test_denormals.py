"""Only Intel's CPUs are slow on denormal numbers, so these tests look at the CPU's mode and not at a time."""

import numpy as np
import pytest

from dsink import Grid
from dsink.solvers.base import never_cancelled
from dsink.solvers.cpu import staging
from dsink.solvers.cpu.batched import BatchedSolver
from dsink.solvers.cpu.denormals import FLUSH_BITS, denormals_flushed, set_flush_bits
from dsink.solvers.cpu.epsilon_scaling import EpsilonScalingSolver, LogGridSolver
from dsink.solvers.cpu.grid import GridSolver
from dsink.solvers.cpu.slab import SlabSolver
from tests.problems import all_pairs, make_evaluator

SMALLEST_NORMAL = np.array([2.0**-126], np.float32)
DENORMAL = np.array([2.0**-130], np.float32)
SOLVERS = [
    (SlabSolver("float32"), {}),
    (SlabSolver("float32"), {"iterations": 3}),
    (SlabSolver("float32", slots=4), {}),
    (GridSolver("float32"), {}),
    (EpsilonScalingSolver("float32"), {}),
    (LogGridSolver(), {}),
]


def mode():
    """Whether this thread flushes a denormal result, and whether it reads a denormal operand as zero."""
    result = SMALLEST_NORMAL * np.float32(0.5)
    product = DENORMAL * np.float32(1024)
    return not result.view(np.int32).item(), not product.view(np.int32).item()


def solve(solver, settings, digits):
    evaluator = make_evaluator(Grid((8, 8), "sqeuclidean"), **settings)
    return solver.solve(evaluator.batch(*all_pairs(evaluator, digits[:2])), evaluator.stop, never_cancelled)


def test_the_mode_is_set_and_then_restored_even_after_an_error():
    with pytest.raises(InterruptedError), denormals_flushed():
        assert mode() == (True, True)
        raise InterruptedError
    assert mode() == (False, False)


def test_a_caller_that_flushes_denormals_still_does_afterwards(digits):
    set_flush_bits(FLUSH_BITS)
    try:
        solve(SlabSolver("float32"), {}, digits)
        assert mode() == (True, True)
    finally:
        set_flush_bits(0)


@pytest.mark.parametrize(("solver", "settings"), SOLVERS)
def test_every_loop_runs_with_denormals_flushed(solver, settings, digits, monkeypatch):
    modes = []

    def watched(loop):
        return lambda *arguments: (modes.append(mode()), loop(*arguments))

    for name in ("solve_pairs", "run_fixed", "solve_by_scaling"):
        monkeypatch.setattr(staging, name, watched(getattr(staging, name)))
    assert not solve(solver, settings, digits).flags.any()
    assert set(modes) == {(True, True)}
    assert mode() == (False, False)


@pytest.mark.parametrize("settings", [{}, {"iterations": 3}])
def test_the_batched_solver_iterates_with_denormals_flushed(settings, digits):
    modes = []
    evaluator = make_evaluator(Grid((8, 8)), **settings)
    batch = evaluator.batch(*all_pairs(evaluator, digits[:2]))
    BatchedSolver("float32").solve(batch, evaluator.stop, lambda: modes.append(mode()))
    assert set(modes) == {(True, True)}
    assert mode() == (False, False)
