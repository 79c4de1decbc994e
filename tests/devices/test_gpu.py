"""Finding cards, and living within their memory."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from dsink import Grid
from dsink.devices import NoGpuError, gpu
from dsink.solvers.cuda.block_per_pair import BlockPerPairSolver
from dsink.solvers.pair_sets import PairRectangle
from tests.emulation.machine import Machine, needs_compiler
from tests.problems import as_rows, make_evaluator, solve_all, weights

pytestmark = needs_compiler


def evaluator_on(machine, method="batched"):
    return make_evaluator(Grid((8, 8)), lam=3, device=machine.device(), method=method)


@pytest.fixture(scope="module")
def expected(digits):
    return solve_all(make_evaluator(Grid((8, 8)), lam=3, method="batched"), digits[:14])[0]


def test_with_no_driver_cupy_is_never_imported():
    script = """
import ctypes, sys
from dsink.devices import cards_for
def missing(name): raise OSError(name)
ctypes.CDLL = missing
assert cards_for("auto") == () and "cupy" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_each_missing_piece_is_named(monkeypatch):
    with (
        Machine(cards=0).installed(),
        pytest.raises(NoGpuError, match=r"CUDA_VISIBLE_DEVICES.*cuda13 only if .* 7\.5"),
    ):
        gpu.visible_cards()
    monkeypatch.setattr(gpu, "ctypes", SimpleNamespace(CDLL=lambda _: None))
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(NoGpuError, match=r"CuPy does not import .* cuda12 or cuda13 .* only if .* 7\.5"):
        gpu.load_cupy()


def test_batches_follow_the_free_memory(digits, expected, monkeypatch):
    monkeypatch.setattr(gpu, "USUAL_BATCH_BYTES", 0)
    largest = []
    for memory in (2**20, 2**21):
        machine = Machine(memory=memory)
        np.testing.assert_allclose(solve_all(evaluator_on(machine), digits[:14])[0], expected, rtol=1e-3)
        assert machine.cards[0].refusals == 0
        largest.append(max(blocks for name, blocks, _, _ in machine.launches if name == "start_pairs"))
    assert largest[0] < largest[1] < 14**2


@pytest.mark.parametrize("method", ["batched", "last_resort"])
def test_running_out_of_memory_frees_the_pool_and_retries_smaller(digits, expected, method):
    machine = Machine(memory=2**19)
    evaluator = evaluator_on(machine, method)
    np.testing.assert_allclose(solve_all(evaluator, digits[:14])[0], expected, rtol=1e-3)
    assert machine.pool_frees == machine.cards[0].refusals > 0
    refusals = machine.cards[0].refusals
    solve_all(evaluator, digits[:14])
    assert machine.cards[0].refusals <= refusals + 1  # it remembers what fitted


def test_a_rectangle_that_was_accepted_still_fits_when_another_thread_finds_less_memory(digits, expected, monkeypatch):
    monkeypatch.setattr(gpu, "USUAL_BATCH_BYTES", 0)
    machine = Machine()
    start = BlockPerPairSolver.start

    def start_after_another_thread(solver, *given):
        card = machine.cards[0]
        size = card.size
        card.size = card.used + 2**17  # A batch of this would have no room for the whole cost.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(solver.device.run, lambda: None).result()
        card.size = size
        return start(solver, *given)

    monkeypatch.setattr(BlockPerPairSolver, "start", start_after_another_thread)
    rows = as_rows(weights(digits[:3]))
    found = evaluator_on(machine, "block_per_pair").solve(rows, rows, PairRectangle.whole(3, 3))
    np.testing.assert_allclose(found.values, expected[:3, :3], rtol=1e-3)


def test_a_full_card_fails_the_task_and_serves_the_next(digits, expected):
    machine = Machine(memory=100)
    evaluator = evaluator_on(machine, "block_per_pair")
    with pytest.raises(MemoryError, match="no room for even the smallest batch"):
        solve_all(evaluator, digits[:3])
    machine.cards[0].size = 2**30
    np.testing.assert_allclose(solve_all(evaluator, digits[:3])[0], expected[:3, :3], rtol=1e-3)


def test_a_librarys_failure_to_allocate_is_retried_and_no_other():
    device, errors = (
        Machine().device(),
        [RuntimeError("cudaErrorIllegalAddress"), RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")],
    )

    def work():
        raise errors.pop()

    with pytest.raises(RuntimeError, match="IllegalAddress"):
        device.run(work)


def test_a_finished_job_gives_its_memory_back(digits):
    machine = Machine()
    evaluator = evaluator_on(machine, "block_per_pair")
    solve_all(evaluator, digits[:2])
    assert machine.cards[0].used > 0 and machine.pool_frees == 0
    del evaluator
    assert machine.cards[0].used == 0 and machine.pool_frees == 1
