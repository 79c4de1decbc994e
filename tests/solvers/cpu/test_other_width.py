"""The loops depend on the width of a vector, so they are also tested at the width that this CPU does not have."""

import os
import subprocess
import sys
from pathlib import Path

from numba.core.codegen import get_host_cpu_features

from dsink.solvers.cpu.loops.simd import LANES

FOLDER = Path(__file__).parent
TESTS = (FOLDER / "test_simd.py", FOLDER / "test_warm_starts.py", FOLDER.parent / "test_contract.py")
CHOSEN = "test_simd or (test_warm_starts and not float64) or (easy and (log_grid or (float32-cpu and not batched)))"
CHOSEN += " or (simplex and (easy or hard_pairs))"


def test_the_loops_are_right_at_the_other_width():
    # Of two settings of one feature, LLVM obeys the later. So the code of 16 lanes is built without AVX-512.
    features = get_host_cpu_features().replace("+avx512", "-avx512")
    environment = os.environ | {"NUMBA_CPU_FEATURES": features if LANES == 16 else f"+avx512f,{features},-avx512f"}

    def python(*arguments):
        return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)

    lanes = python("-c", "from dsink.solvers.cpu.loops.simd import LANES; print(LANES)")
    assert {int(lanes.stdout), LANES} == {8, 16}
    tests = python("-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", CHOSEN, *TESTS)
    assert tests.returncode == 0, tests.stdout
