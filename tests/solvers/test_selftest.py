"""What a process does with a card that is faulty in some way."""

import numpy as np
import pytest

from dsink.errors import InputError
from dsink.solvers.cuda.launch import KERNELS
from dsink.solvers.selftest import SKIP, self_test, trusted_device
from tests.emulation.machine import TURING_SHARED, Machine, needs_compiler

pytestmark = needs_compiler


def test_a_sound_card_passes_and_is_tested_once():
    with Machine(block_shared=TURING_SHARED).installed() as machine:
        device, warnings = trusted_device("auto")
        launches = len(machine.launches)
        assert device.kernels == KERNELS and not warnings
        assert trusted_device("gpu")[0] == device and len(machine.launches) == launches
        assert trusted_device("cpu")[0].is_host
    assert max(shared for _, _, _, shared in machine.launches) > 48 * 1024


def test_a_kernel_that_does_not_build_is_set_aside():
    result = self_test(Machine(edit=lambda code: code.replace("Bin load_bin(", "Bin load_bin((")).device().card)
    assert result.device.kernels == KERNELS - {"update"}
    (warning,) = result.warnings
    assert "'update' is set aside" in warning and "update.cu" in warning


def test_a_kernel_that_gives_up_on_every_pair_is_set_aside(monkeypatch):
    monkeypatch.setenv(SKIP, "update,search")
    monkeypatch.setattr("dsink.solvers.cuda.block_per_pair.kernel_on", lambda *_: type("Idle", (), IDLE)())
    result = self_test(Machine().device().card)
    assert result.device.kernels == set() and "update kernel" not in result.faults
    assert "such as nan for" in result.faults["pair kernel"]


IDLE = {"num_regs": 64, "__call__": lambda *_, **__: None}


def test_tf32_products_are_refused():
    machine = Machine()
    upload = machine.cupy.asarray
    machine.cupy.asarray = lambda array, order: upload(
        (array.view(np.uint32) >> 13 << 13).view(np.float32), order=order
    )
    with machine.installed(), pytest.raises(InputError, match="CUPY_TF32"):
        trusted_device("gpu")


def test_a_kernel_that_spoils_the_context_says_how_to_do_without_it():
    def crash(code):
        machine.cupy.asarray = lambda *_, **__: (_ for _ in ()).throw(RuntimeError("cudaErrorIllegalAddress"))
        return code

    machine = Machine(edit=crash)
    result = self_test(machine.device().card)
    assert result.device is None and f"{SKIP}=update" in result.warnings[0]


def test_a_card_that_was_full_is_tried_again(monkeypatch):
    monkeypatch.setenv(SKIP, ",".join(KERNELS))
    with Machine(memory=1000).installed() as machine:
        device, (warning,) = trusted_device("auto")
        assert device.is_host and "no room" in warning
        machine.cards[0].size = 2**30
        assert not trusted_device("auto")[0].is_host
