"""The speed of expert-tuned POT and OTT-JAX, and the true values that everyone is checked against.

Each peer gets every advantage: one pinned core, float32, empty bins trimmed, the cost matrix ready, compile time
left out, and the loosest stopping rule, chosen for each source row, that keeps the timed pairs within 1e-3.
"""

import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context

import numpy as np

from tests import reference
from tests.benchmarks.workloads import Workload

ACCURACY = 1e-3
SOURCES, TARGETS = 5, 128
MIN_SHARED_FILL = 0.1
THRESHOLDS = (1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 1e-6)
ITERATIONS = sorted({round(2 * 1.15**step) for step in range(50)})

Run = Callable[[], np.ndarray]  # one source row against the target rows


def typical_rows_first(work: Workload) -> Workload:
    """Lead with rows of typical support, since the peers are timed on the first few sources."""
    by_support = np.argsort((work.rows > 0).sum(axis=1), kind="stable")
    first = by_support[((np.arange(SOURCES) + 0.5) / SOURCES * len(by_support)).astype(int)]
    rest = np.setdiff1d(by_support, first)
    return replace(work, rows=work.rows[np.concatenate([first, rest])])


def trimmed(a: np.ndarray, targets: np.ndarray, matrix: np.ndarray) -> list[np.ndarray]:
    used = targets.any(axis=0)
    parts = a[a > 0], targets[:, used], matrix[np.ix_(a > 0, used)]
    return [np.ascontiguousarray(part, np.float32) for part in parts]


def pot_pairs(work: Workload, a: np.ndarray, targets: np.ndarray) -> Iterator[Run]:
    import ot

    def run(threshold: float) -> np.ndarray:
        pairs = (trimmed(a, b[None], work.matrix) for b in targets[:32])
        return np.array([ot.sinkhorn2(p, q[0], m, work.reg, stopThr=threshold) for p, q, m in pairs])

    return (partial(run, threshold) for threshold in THRESHOLDS)


def pot_batched(work: Workload, a: np.ndarray, targets: np.ndarray) -> Iterator[Run]:
    import ot

    a, targets, matrix = trimmed(a, targets, work.matrix)
    return (partial(ot.sinkhorn2, a, targets.T.copy(), matrix, work.reg, stopThr=t) for t in THRESHOLDS)


def ott_batched(work: Workload, a: np.ndarray, targets: np.ndarray) -> Iterator[Run]:
    import jax
    import jax.numpy as jnp
    from ott.geometry.geometry import Geometry
    from ott.geometry.grid import Grid
    from ott.problems.linear.linear_problem import LinearProblem
    from ott.solvers.linear.sinkhorn import Sinkhorn

    if work.separable_shape:
        targets = jnp.asarray(targets)
        axes = [jnp.arange(float(n)) for n in work.separable_shape]
        geometry = Grid(x=axes, epsilon=work.reg)
        across, down = ((x[:, None] - x) ** 2 for x in axes)
        k0, k1 = jnp.exp(-across / work.reg), jnp.exp(-down / work.reg)

        def value(u: jax.Array, v: jax.Array) -> jax.Array:
            v = v.reshape(work.separable_shape)
            return u @ ((k0 * across) @ v @ k1 + k0 @ v @ (k1 * down)).ravel()
    else:
        a, targets, matrix = map(jnp.asarray, trimmed(a, targets, work.matrix))
        geometry = Geometry(matrix, epsilon=work.reg)
        weighted = geometry.kernel_matrix * matrix

        def value(u: jax.Array, v: jax.Array) -> jax.Array:
            return u @ (weighted @ v)

    def solve(n: int, b: jax.Array) -> jax.Array:
        solver = Sinkhorn(lse_mode=False, min_iterations=n, max_iterations=n, inner_iterations=n)
        out = solver(LinearProblem(geometry, jnp.asarray(a), b))
        return value(jnp.exp(out.f / work.reg), jnp.exp(out.g / work.reg))

    def run(solver: Callable[[jax.Array], jax.Array]) -> np.ndarray:
        return np.asarray(solver(targets))

    return (partial(run, jax.jit(jax.vmap(partial(solve, n)))) for n in ITERATIONS)


def loosest(runs: Iterable[Run], true: np.ndarray) -> Run | None:
    """The first of `runs`, which go from loose to tight, that is accurate enough."""
    runs = list(runs)

    def accurate(run: Run) -> bool:
        found = run()[: len(true)]
        return bool(np.abs(found / true[: len(found)] - 1).max() <= ACCURACY)

    low, high = -1, 0
    while not accurate(runs[high]):
        if high == len(runs) - 1:
            return None
        low, high = high, min(high + max(len(runs) // 5, 1), len(runs) - 1)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if accurate(runs[middle]) else (middle, high)
    return runs[high]


def sample(work: Workload) -> tuple[np.ndarray, np.ndarray]:
    """The sources and targets on which the peers are timed and everyone is checked."""
    rows = reference.normalise(work.rows[: SOURCES + (16 if work.separable_shape else TARGETS)])
    return rows[:SOURCES], rows[SOURCES:]


def converged(work: Workload, a: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Plain float64 Sinkhorn, far past the accuracy that is compared.

    Targets that share few bins are solved one at a time, since one slow pair would keep the whole batch going.
    """
    if len(targets) > 1 and np.count_nonzero(targets) < MIN_SHARED_FILL * len(targets) * targets.any(axis=0).sum():
        return np.concatenate([converged(work, a, target[None]) for target in targets])
    if work.separable_shape:
        matrix = work.matrix
        down, across = (np.exp(-(np.subtract.outer(range(n), range(n)) ** 2) / work.reg) for n in work.separable_shape)

        def forward(u: np.ndarray) -> np.ndarray:
            return (down @ u.reshape(-1, *work.separable_shape) @ across).reshape(len(u), -1)

        backward, kernel = forward, np.exp(-matrix / work.reg)
    else:
        used = targets.any(axis=0)
        a, targets, matrix = a[a > 0], targets[:, used], work.matrix[np.ix_(a > 0, used)]
        kernel = np.exp(-matrix / work.reg)
        forward, backward = kernel.__rmatmul__, kernel.T.__rmatmul__
    u = np.ones((len(targets), len(a)))
    while True:
        v = targets / forward(u)
        sums = backward(v)
        if np.abs(u * sums - a).sum(axis=1).max() < 1e-6:
            return np.einsum("ij,ij->i", u @ (kernel * matrix), v)
        u = a / sums


def true_values(work: Workload) -> np.ndarray:
    sources, targets = sample(work)
    return np.array([converged(work, a, targets) for a in sources])


def peer_rates(make: Callable[[], Workload], true: np.ndarray) -> dict[str, float]:
    warnings.simplefilter("ignore")
    work = typical_rows_first(make())
    sources, targets = sample(work)
    peers = [ott_batched] if work.separable_shape else [pot_pairs, pot_batched, ott_batched]
    rates = {}
    for peer in peers:
        seconds = 0.0
        for a, expected in zip(sources, true, strict=True):
            run = loosest(peer(work, a, targets), expected)
            if run is None:
                break
            seconds += min(seconds_per_pair(run) for _ in range(3))
        else:
            rates[peer.__name__] = SOURCES / seconds
    return rates


def seconds_per_pair(run: Run) -> float:
    start = time.perf_counter()
    count = len(run())
    return (time.perf_counter() - start) / count


def on_one_core(make: Callable[[], Workload], true: np.ndarray) -> dict[str, float]:
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})  # the child inherits it before it imports anything
    try:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            return pool.submit(peer_rates, make, true).result()
    finally:
        os.sched_setaffinity(0, cores)
