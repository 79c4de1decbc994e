"""The solver tests run on each device in DSINK_TEST_DEVICES: `cpu`, `emulated`, or `gpu` for a real card."""

import os

import pytest

from dsink.devices import CPU, Gpu, cards_for
from dsink.solvers.checks import CHECKS
from tests.emulation.machine import HAS_COMPILER, NO_COMPILER, Machine

DEVICES = os.environ.get("DSINK_TEST_DEVICES", "cpu emulated").split()
CPU_METHODS = ("slab", "slab_x4", "batched", "last_resort")
GPU_METHODS = ("block_per_pair", "batched", "last_resort")


def device_named(name):
    if name == "cpu":
        return CPU
    if name == "gpu":
        return Gpu.on(cards_for("gpu")[0], frozenset(CHECKS))  # With no self-test, a faulty kernel fails the tests.
    if not HAS_COMPILER:
        pytest.skip(NO_COMPILER)
    return Machine(backwards=name.endswith("backwards")).device()


@pytest.fixture(params=DEVICES)
def device(request):
    return device_named(request.param)


def pytest_generate_tests(metafunc):
    """Emulation is slow, so of the tests that take `options` it gets only the hard cases."""
    if "options" in metafunc.fixturenames:
        names = [name for name in DEVICES if name != "emulated" or metafunc.definition.path.name == "test_cases.py"]
        choices = [f"{name}-{method}" for name in names for method in (CPU_METHODS if name == "cpu" else GPU_METHODS)]
        metafunc.parametrize("options", choices, indirect=True)


@pytest.fixture
def options(request):
    """The arguments of an Evaluator for each way to begin the fallback chain, on each device."""
    name, method = request.param.split("-")
    limit = {"max_iter": 200} if name == "emulated" else {}  # A stalled pair would take seconds there.
    return {"device": device_named(name), "method": method} | limit


@pytest.fixture(params=[name for name in DEVICES if name != "cpu"])
def one_card(request):
    return device_named(request.param)


@pytest.fixture(params=["emulated", "emulated backwards"] * ("emulated" in DEVICES) + ["gpu"] * ("gpu" in DEVICES))
def card(request):
    """A device that runs dsink's CUDA kernels. A missing barrier may show in only one order of threads."""
    return device_named(request.param)
