"""The emulation catches the mistakes that it is there to catch."""

import ast
from pathlib import Path

import numpy as np
import pytest

import dsink
from dsink.solvers.cuda.block_per_pair import BlockPerPairSolver
from tests.emulation import signatures
from tests.emulation.arrays import MixedError
from tests.emulation.machine import Machine, needs_compiler
from tests.problems import make_evaluator, rows_with, solve_alone

needs_cupy = pytest.mark.skipif(not signatures.INSTALLED, reason="needs CuPy, which `make install-nvrtc` adds")


@pytest.mark.parametrize(
    "mistake",
    [
        lambda xp, there, here: there + here,
        lambda xp, there, here: here * there,
        lambda xp, there, here: there[here],
        lambda xp, there, here: here[there],
        lambda xp, there, here: xp.exp(here),
        lambda xp, there, here: np.concatenate([there]),
        lambda xp, there, here: here.__setitem__(slice(None), there),
        lambda xp, there, here: xp.asnumpy(here),
    ],
)
def test_host_and_device_data_do_not_mix(mistake):
    xp, here = Machine().cupy, np.arange(3)
    with pytest.raises(MixedError):
        mistake(xp, xp.asarray(here), here)


def test_two_cards_data_do_not_mix():
    xp = Machine(cards=2).cupy
    first = xp.zeros(3)
    with xp.cuda.Device(1), pytest.raises(MixedError):
        first + 1


@needs_cupy
def test_what_only_numpy_has_is_refused():
    xp = Machine().cupy
    for call in (lambda x: x.sum(initial=0), lambda x: xp.exp(x, where=True), lambda x: xp.max(x, where=True)):
        with pytest.raises(TypeError, match="cannot be called so"):
            call(xp.zeros(3))
    with pytest.raises(AttributeError):
        _ = xp.busday_count


@needs_cupy
def test_every_use_of_the_namespace_in_the_source_is_in_cupy():
    """Including lines that no test runs on a device."""
    used = set()
    for path in Path(dsink.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            target = node.func if isinstance(node, ast.Call) else node
            names = ast.unparse(target).split(".") if isinstance(target, ast.Attribute) else []
            roots = [place for place, name in enumerate(names[:-1]) if name in ("xp", "cupy")]
            if roots and all(name.isidentifier() for name in names):
                used.add(name := ".".join(names[roots[-1] + 1 :]))
                signatures.check_name(name)
                if isinstance(node, ast.Call):
                    signatures.check_call(name, len(node.args), tuple(given.arg for given in node.keywords))
    assert {"exp", "linalg.solve", "RawModule", "cuda.runtime.memGetInfo"} <= used


@needs_compiler
def test_a_missing_barrier_shows():
    def unguarded(code):
        return code.replace("__syncthreads();\n        const Pack* scalings", "const Pack* scalings")

    cost, rows = np.random.default_rng(0).random((70, 70)), rows_with(70, 70)
    sound, *broken = (
        solve_alone(BlockPerPairSolver("float32", machine.device()), make_evaluator(cost, reg=0.1), rows, rows)
        for machine in (Machine(), Machine(edit=unguarded), Machine(edit=unguarded, backwards=True))
    )
    assert not all(np.array_equal(found, sound) for found in broken)
