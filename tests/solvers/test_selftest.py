"""What a process does with a card that is faulty in some way."""

import numpy as np
import pytest

from dsink import Grid
from dsink.errors import InputError
from dsink.solvers.checks import CHECKS
from dsink.solvers.cuda.pair.variants import VARIANTS, Variant
from dsink.solvers.selftest import SKIP, self_test, trusted_device
from tests.emulation.cublas import truncated
from tests.emulation.machine import T4, Machine, machine_of, needs_compiler
from tests.problems import assert_promise, make_evaluator, solve_pairs, true_matrix

pytestmark = needs_compiler

PAIR = VARIANTS[0].name
GRID = Grid((8, 8))


def test_a_sound_card_passes_every_check_and_is_tested_once():
    with Machine(limits=T4).installed() as machine:
        device, warnings = trusted_device("auto")
        assert self_test(device.card) == (device, dict.fromkeys(["card", *CHECKS]), ()) and not warnings
        launches = len(machine.launches)
        assert all(name in device.kernels for name in CHECKS)
        assert trusted_device("gpu")[0] == device and len(machine.launches) == launches
        assert trusted_device("cpu")[0].is_host


def test_a_job_compiles_and_checks_only_what_it_uses(digits):
    built = []
    with Machine(edit=lambda code: built.append(code) or code).installed() as machine:
        device, _ = trusted_device("gpu")
        assert not built
        solve_pairs(make_evaluator(GRID, device=device), digits[:2])
    assert len(built) == 1 and {name for name, *_ in machine.launches} == {"solve_pairs"}


def test_a_kernel_that_does_not_build_is_set_aside():
    with Machine(edit=lambda code: code + "}").installed():
        assert "search" not in trusted_device("gpu")[0].kernels
        (warning,) = trusted_device("gpu")[1]
    assert "failed the self-test 'search'" in warning and "search.cu" in warning


def test_a_kernel_that_gives_up_on_every_pair_is_set_aside(monkeypatch):
    monkeypatch.setenv(SKIP, ",".join(CHECKS.keys() - {PAIR}))
    monkeypatch.setattr(Variant, "compiled_on", lambda *_: type("Idle", (), IDLE)())
    result = self_test(Machine().device().card)
    assert result.faults.keys() == {"card", PAIR} and "such as nan for" in result.faults[PAIR]
    assert PAIR not in result.device.kernels


IDLE = {"num_regs": 64, "__call__": lambda *_, **__: None}


def test_with_every_kernel_set_aside_the_cpu_solves_the_pairs(digits, monkeypatch):
    monkeypatch.setenv(SKIP, ",".join({name.partition("/")[0] for name in CHECKS}))
    with Machine().installed() as machine:
        solved = solve_pairs(make_evaluator(GRID, reg=0.5, device=trusted_device("gpu")[0]), digits[:2])
    cost = GRID.block(*[np.arange(64)] * 2)
    assert_promise(solved.values.reshape(2, 2), true_matrix(digits[:2].reshape(2, -1), cost, 0.5), cost)
    assert [*solved.solvers] == ["cpu.slab/float64"] and not machine.launches


def test_a_card_whose_full_products_are_coarse_is_refused():
    machine = Machine()
    machine.cublas.product = lambda left, right: truncated(left) @ truncated(right)
    with machine.installed(), pytest.raises(InputError, match="products are inexact"):
        trusted_device("gpu")


def test_a_kernel_that_spoils_the_context_says_how_to_do_without_it():
    def crash(code):
        machine.sticky_error = "cudaErrorIllegalAddress"
        return code

    machine = Machine(edit=crash)
    with machine.installed():
        assert "search" not in trusted_device("auto")[0].kernels
        device, (warning,) = trusted_device("auto")
    assert device.is_host and f"{SKIP}=search" in warning


@pytest.mark.parametrize("error", ["cudaErrorIllegalAddress", "cudaErrorInitializationError"])
def test_a_card_whose_context_is_lost_is_trusted_no_longer(error):
    with Machine().installed() as machine:
        assert not trusted_device("auto")[0].is_host
        machine.sticky_error = error
        device, (warning,) = trusted_device("auto")
        assert device.is_host and error in warning
        with pytest.raises(InputError, match="start this process again"):
            trusted_device("gpu")


@pytest.mark.parametrize("memory", [0, 1000])
def test_a_card_that_was_full_is_tried_again(memory):
    with Machine(memory=memory).installed() as machine:
        device, (warning,) = trusted_device("auto")
        assert device.is_host and "is full" in warning and "install" not in warning
        machine.cards[0].size = 2**30
        assert trusted_device("auto")[0].name.startswith("gpu") and not trusted_device("auto")[1]


def test_a_kernel_is_not_set_aside_because_the_card_was_full():
    with Machine().installed() as machine:
        device, _ = trusted_device("gpu")
        machine.cards[0].size = 1000
        with pytest.raises(MemoryError):
            _ = PAIR in device.kernels
        machine.cards[0].size = 2**30
        assert PAIR in device.kernels


@pytest.mark.parametrize(("capability", "is_too_old"), [((7, 0), True), ((7, 5), False), ((10, 0), False)])
def test_the_owner_of_a_card_that_cuda_13_has_dropped_is_sent_to_cuda_12(capability, is_too_old):
    machine = machine_of(["faulty"])
    machine.capability = capability
    with machine.installed(), pytest.raises(InputError) as refusal:
        trusted_device("gpu")
    assert ("install dsink's cuda12 extra" in str(refusal.value)) == is_too_old
