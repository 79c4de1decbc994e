"""Potentials near the optimal ones, from a few Sinkhorn iterations in float32. Any g is valid, so nothing is tested."""

from dsink.solvers.cpu.loops.cancellation import Cancellation, count_work
from dsink.solvers.cpu.loops.jit import compiled
from dsink.solvers.cpu.loops.simd import (
    LANES,
    at_least,
    at_most,
    exp,
    fma,
    load,
    log,
    padded,
    splat,
    sqrt,
    store,
    total,
    widen,
)
from dsink.solvers.exact.loops.arguments import Workspace
from dsink.solvers.exact.loops.intrinsics import narrow

ITERATIONS = 4  # In each stage.
MAX_STEP = 3.0  # Each step of v is over-relaxed by the root of its own factor, which is first held within this one.
FLOOR = 1e-9  # Masses and the kernel's roots are at least this, so that their products are seldom denormal.
WORK_PER_ENTRY = 8


@compiled
def entropic_stage(work: Workspace, n: int, m: int, first_reg: float, stage: int, cancellation: Cancellation) -> None:
    """Move g towards the optimum. Stage 0 begins where g is 0.

    Every later stage halves reg, by squaring the plan of the one before. For that, a stage leaves u and v divided by
    the masses.
    """
    kernel = work.kernel
    u = work.u
    v = work.v
    b = work.b
    t = work.t
    width = padded(m)
    for i in range(n):
        for j in range(0, width, LANES):
            if stage:
                root = load(kernel, i * width + j) * load(v, j) * u[i]
            else:
                reduced = load(work.costs, i * width + j) - load(work.g, j)
                root = exp(narrow(at_least(reduced * (-0.5 / first_reg), -50.0)))
            root = at_least(root, FLOOR)
            store(kernel, i * width + j, root * root)
    for j in range(width):
        b[j] = (work.mass[j] if j < m else 0.0) + FLOOR
        v[j] = b[j]
        t[j] = 0.0

    for iteration in range(ITERATIONS):
        count_work(cancellation, WORK_PER_ENTRY * n * width)
        for i in range(n):
            sums = splat(v, 0.0)
            for j in range(0, width, LANES):
                sums = fma(load(kernel, i * width + j), load(v, j), sums)
            u[i] = 1 / total(sums)
            scaling = u[i] * work.mass[m + i]
            for j in range(0, width, LANES):
                store(t, j, fma(load(kernel, i * width + j), scaling, load(t, j)))
        for j in range(0, width, LANES):
            if iteration < ITERATIONS - 1:
                plain = load(b, j) / load(t, j)
                store(v, j, plain * sqrt(at_most(at_least(plain / load(v, j), 1 / MAX_STEP), MAX_STEP)))
                store(t, j, 0.0)
            else:
                store(v, j, 1.0 / load(t, j))
                store(work.g, j, load(work.g, j) + widen(log(load(v, j))) * (first_reg / (1 << stage)))
