"""Pairs a second on a card: dsink end to end, its peers, and the card's matrix-product peak.

    python -m tests.benchmarks.gpu_rates dsink|batched|pot|ott|peak [--data mnist.npz] [--rehearse]

Prints one JSON object. Everything solves 28 x 28 digits at lam 9, and must be within 1e-3 of the converged values.
A peer gets every advantage: float32, empty bins trimmed, its data already on the card, compile time left out, and
for each source the fewest iterations that are accurate on a sample of its targets.
"""

import argparse
import json
import math
import os
import tempfile
import time
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import ndimage

import dsink
from dsink.devices import cards_for
from dsink.solvers.selftest import SKIP
from tests import reference
from tests.processes import DIGITS

ACCURACY, LAM, GRID = 1e-3, 9, dsink.Grid((28, 28))
COST = GRID.block(np.arange(GRID.bins), np.arange(GRID.bins))
REG = float(np.median(COST)) / LAM
ITERATIONS = sorted({round(2 * 1.15**step) for step in range(35)})


class Scale(NamedTuple):
    sources: int  # that are checked, and on which a peer is timed
    checked: int  # targets
    targets: int  # in a peer's batch
    warm: int  # rows in the job that sizes the timed one
    most: int
    seconds: float
    side: int  # of the matrices whose product is timed


FULL, REHEARSAL = Scale(5, 128, 16_384, 2048, 16_384, 15, 8192), Scale(1, 2, 4, 3, 4, 0, 64)


def images(count, data=None):
    """The bundled 8 x 8 digits, drawn as MNIST's are: 20 x 20 in a margin, with about 150 pixels inked."""
    if data:
        given = np.load(data)["images"]
        return given[np.arange(count) % len(given)].reshape(count, 28, 28)
    rng, small = np.random.default_rng(0), np.load(DIGITS)["images"].astype(np.float32)
    large = ndimage.zoom(small[:count], (1, 2.5, 2.5), order=1)
    drawn = np.pad(np.maximum(large - 6.5, 0), ((0, 0), (4, 4), (4, 4)))
    return np.stack([np.roll(drawn[k % len(drawn)], rng.integers(-2, 3, 2), (0, 1)) for k in range(count)])


def trimmed(a, targets):
    used = targets.any(axis=0)
    return a[a > 0], targets[:, used], COST[np.ix_(a > 0, used)]


def converged(a, targets):
    """Plain float64 Sinkhorn, far past the accuracy that is compared."""
    a, targets, cost = trimmed(a, targets)
    kernel, u = np.exp(-cost / REG), np.ones((len(targets), len(a)))
    while True:
        v = targets / (u @ kernel)
        sent = v @ kernel.T
        if np.abs(u * sent - a).sum(axis=1).max() < 1e-7:
            return ((u @ (kernel * cost)) * v).sum(axis=1)
        u = a / sent


def timed(work):
    began = time.perf_counter()
    return work(), time.perf_counter() - began


def dsink_rate(scale, data):
    """The whole job, with Dask and Zarr, on one card. A smaller job before it says how many rows to take."""
    with tempfile.TemporaryDirectory() as folder:
        run = partial(dsink.pairwise, reg=REG, device="gpu", workers=1, progress=False)
        rows = images(scale.most, data)
        run(rows[:2])  # This runs the self-test.
        seconds = timed(lambda: run(rows[: scale.warm]))[1]
        count = int(np.clip(scale.warm * math.sqrt(scale.seconds / seconds), scale.warm, scale.most))
        result, seconds = timed(lambda: run(rows[:count], out=f"{folder}/timed.zarr"))
        flat = reference.normalise(rows[: scale.sources + scale.checked])
        true = [converged(a, flat[scale.sources :]) for a in flat[: scale.sources]]
        error = np.abs(result[: scale.sources, scale.sources : len(flat)] / true - 1).max()
        if not error <= ACCURACY or result.status().pairs_failed:
            raise SystemExit(f"off by {error:.1e}, with {result.status().pairs_failed} pairs flagged")
    inked = np.count_nonzero(rows[:count]) / count
    return count * (
        count + 1
    ) / 2 / seconds, f"{count:,} rows of {inked:.0f} bins in {seconds:.1f} s; error {error:.0e}"


def pot_runs(a, targets, cost, rehearse):
    import ot

    xp = np if rehearse else cards_for("gpu")[0].cupy
    given = [xp.asarray(array, order="C") for array in (a, targets.T, cost)]

    def run(iterations):
        values = ot.sinkhorn2(*given, REG, numItermax=iterations, stopThr=0, warn=False)
        return values if rehearse else xp.asnumpy(values)

    yield run


def ott_runs(a, targets, cost, rehearse):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax
    import jax.numpy as jnp
    from ott.geometry.geometry import Geometry
    from ott.problems.linear.linear_problem import LinearProblem
    from ott.solvers.linear.sinkhorn import Sinkhorn

    if not rehearse and jax.default_backend() != "gpu":
        raise ModuleNotFoundError(name="JAX's CUDA plugin")
    a, targets, cost = map(jnp.asarray, (a, targets, cost))
    geometry = Geometry(cost, epsilon=REG)
    weighted = geometry.kernel_matrix * cost

    def solve(iterations, b):
        solver = Sinkhorn(
            lse_mode=False, min_iterations=iterations, max_iterations=iterations, inner_iterations=iterations
        )
        found = solver(LinearProblem(geometry, a, b))
        return jnp.exp(found.f / REG) @ jnp.dot(weighted, jnp.exp(found.g / REG), precision="highest")

    for precision in ("default", "highest"):  # the default is TF32, which it may use wherever that is accurate
        compiled = {iterations: jax.jit(jax.vmap(partial(solve, iterations))) for iterations in ITERATIONS}

        def run(iterations, compiled=compiled, precision=precision):
            with jax.default_matmul_precision(precision):
                return np.asarray(compiled[iterations](targets))

        yield run


def fewest_iterations(run, true):
    """None if no number of them is accurate."""

    def accurate(place):
        return np.abs(run(ITERATIONS[place])[: len(true)] / true - 1).max() <= ACCURACY

    low, high = -1, len(ITERATIONS)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if accurate(middle) else (middle, high)
    return ITERATIONS[high] if high < len(ITERATIONS) else None


def peer_rate(runs, scale, data):
    rows = reference.normalise(images(scale.sources + scale.targets, data))
    targets, seconds, chosen = rows[scale.sources :], 0.0, []
    for a in rows[: scale.sources]:
        true = converged(a, targets[: scale.checked])
        for run in runs(*(array.astype(np.float32) for array in trimmed(a, targets)), scale is REHEARSAL):
            if iterations := fewest_iterations(run, true):
                seconds += min(timed(partial(run, iterations))[1] for _ in range(3))
                chosen.append(iterations)
                break
        else:
            raise SystemExit(f"no number of iterations is within {ACCURACY}")
    return scale.sources * len(targets) / seconds, f"solver only, batches of {len(targets):,}; iterations {chosen}"


def peak(scale, _):
    """Floating-point operations a second."""
    xp = cards_for("gpu")[0].cupy
    square = xp.asarray(np.random.default_rng(0).random((scale.side, scale.side), np.float32))
    seconds = min(timed(lambda: xp.asnumpy((square @ square)[0, :1]))[1] for _ in range(6))
    return 2 * scale.side**3 / seconds, f"float32, {scale.side:,} on a side"


def batched_rate(scale, data):
    os.environ[SKIP] = "pair"
    return dsink_rate(scale._replace(seconds=scale.seconds / 3), data)


MEASURES = {
    "dsink": dsink_rate,
    "batched": batched_rate,
    "pot": partial(peer_rate, pot_runs),
    "ott": partial(peer_rate, ott_runs),
    "peak": peak,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", choices=MEASURES)
    parser.add_argument("--data")
    parser.add_argument("--rehearse", action="store_true")
    given = parser.parse_args()
    try:
        rate, note = MEASURES[given.name](REHEARSAL if given.rehearse else FULL, given.data)
    except ModuleNotFoundError as error:
        if given.name not in ("pot", "ott"):
            raise
        rate, note = None, f"{error.name} is not installed"
    print(json.dumps({"rate": rate, "note": note}))
