"""NVRTC needs no GPU, so every kernel is built for real cards here."""

import os
import re
import subprocess
import sys
from importlib import resources
from pathlib import Path

import numpy as np
import pytest

from dsink.costs import on_device
from dsink.solvers.cuda import finish, laplacian, search
from dsink.solvers.cuda.dense import launch as dense
from dsink.solvers.cuda.dense.products import FUSED_CONSTANTS
from dsink.solvers.cuda.launch import DENSE, FUSED, LAPLACIAN, PAIR, SEARCH, options_for, source_of
from dsink.solvers.cuda.pair.variants import VARIANTS

CUPY_ADDS = ("-ftz=true", "--device-as-default-execution-space")
ARCHITECTURES = ("sm_90", "sm_89", "sm_75")  # Those of an H100, an L4 and a T4.


def build(file, dtype, constants):
    return f"{file}.cu", source_of(file), options_for(np.dtype(dtype), **constants)


BUILDS = {
    on_device.DISTANCES: ("distances.cu", on_device.source(), on_device.OPTIONS),
    SEARCH: build(SEARCH, "float64", search.CONSTANTS),
    FUSED: build(FUSED, "float32", FUSED_CONSTANTS),
    LAPLACIAN: build(LAPLACIAN, "float32", laplacian.CONSTANTS),
    **{name: build(finish.FINISH, dtype, finish.CONSTANTS) for dtype, name in finish.FINISH_BUILDS.items()},
    **{variant.name: build(DENSE, variant.dtype, variant.constants()) for variant in dense.BUILDS},
    **{variant.name: build(PAIR, variant.dtype, variant.constants()) for variant in VARIANTS},
}

# A build takes seconds. So most are made for one architecture each, in turn, unless this variable is set.
EVERY = os.environ.get("DSINK_TEST_EVERY_ARCHITECTURE")
CHOSEN = [
    (name, architecture)
    for number, name in enumerate(BUILDS)
    for turn, architecture in enumerate(ARCHITECTURES)
    if EVERY or name in (VARIANTS[0].name, FUSED) or number % len(ARCHITECTURES) == turn
    if not (name == FUSED and architecture == "sm_75")
]


@pytest.fixture(scope="module")
def nvrtc():
    try:
        from cupy.cuda import nvrtc

        nvrtc.getVersion()
    except (ImportError, RuntimeError, OSError) as error:
        if os.environ.get("DSINK_TEST_EVERYTHING"):
            raise
        pytest.skip(f"needs CuPy and NVRTC, which `make install-nvrtc` adds ({error})")
    return nvrtc


def test_every_file_has_a_build():
    assert {path.name for path in resources.files("dsink").rglob("*.cu")} == {file for file, _, _ in BUILDS.values()}


@pytest.mark.parametrize(("name", "architecture"), CHOSEN)
def test_every_kernel_compiles_cleanly_and_stays_in_registers(nvrtc, name, architecture):
    file, source, options = BUILDS[name]
    if "tensor_grid" in name and architecture == "sm_75":
        architecture = "sm_80"  # A T4 has no TF32, so an A100 takes its turn.
    options = *options, *CUPY_ADDS, f"-arch={architecture}", "--ptxas-options=-v"
    program = nvrtc.createProgram(source, file, [], [])
    try:
        nvrtc.compileProgram(program, options)
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    log, binary = nvrtc.getProgramLog(program), nvrtc.getCUBIN(program)
    nvrtc.destroyProgram(program)
    assert binary and "warning" not in log.lower(), log
    local = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", log)
    assert local == [("0", "0", "0")] * source.count("__global__"), log
    assert "smem" not in log, "the launch code counts only the pool as shared memory"


def test_a_first_job_compiles_six_programs_through_the_real_cupy(nvrtc):
    command = [sys.executable, "-m", "tests.benchmarks.start"]
    printed = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True, check=True).stdout
    assert re.fullmatch(r"6 programs in .* for cuda.block_per_pair/float32\n", printed)
