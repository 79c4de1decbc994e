"""Pairs a second on a card: dsink end to end, its peers, and the card's matrix-product peak.

    python -m tests.benchmarks.gpu_rates dsink|divergence|METHOD|pot|ott|peak [WORKLOAD] [--data DIR] [--rehearse]

A METHOD, such as `fused_tf32`, is a short job that must use it. Prints one JSON object.
 Everyone must be within 1e-3 of the converged values. A peer gets every advantage: float32,
empty bins trimmed, its data already on the card, compile time left out, and for each source the fewest iterations that
are accurate on a sample of its targets.
"""

import argparse
import json
import math
import os
import tempfile
import time
import warnings
from dataclasses import replace
from functools import partial
from typing import NamedTuple
from unittest import mock

import numpy as np

import dsink
from dsink.devices import cards_for
from tests import reference
from tests.benchmarks import gpu_clouds, peers, workloads

JOB_SECONDS = 8  # The timed job is made larger until it takes at least half of this.
PRODUCT_SIDE = 8192
MAX_POT_ENTRIES = 2**32  # On CuPy, POT's test of convergence holds every plan of a batch, more than once.


class Size(NamedTuple):
    first_rows: int  # in the first job that is timed
    most_rows: int
    targets: int  # in a peer's batch
    sources: int = peers.SOURCES  # that are checked, and on which a peer is timed
    checked: int = peers.TARGETS  # targets


SIZES = {
    "digits": Size(2048, 20_480, 16_384),
    "text": Size(1024, 8192, 4096),
    "cells": Size(512, 8192, 8192),
    "photos": Size(256, 4096, 1024, checked=16),
    "flow": Size(64, 1024, 256, sources=2, checked=4),  # These are clouds.
}
# The methods that a job of each workload chooses among.
METHODS = {
    "digits": ("fused_tf32", "trimmed_tf32", "block_per_pair"),
    "cells": ("dense_tf32", "trimmed_tf32", "batched"),
    "photos": ("tensor_grid", "grid"),
    "flow": ("point_strips", "points"),
}
REHEARSAL = Size(3, 3, 2, sources=1, checked=2)


class Case:
    """A workload with as many rows as a card needs. Its first rows are the sources, and the rest their targets."""

    def __init__(self, name, size, data, rehearse):
        self.size = size
        self.rehearse = rehearse
        work = workloads.digits(data, count=None) if name == "digits" else workloads.WORKLOADS[name](data)
        if rehearse and name == "photos":  # POT's dense K of the whole photographs would take a CPU many minutes.
            work = workloads.on_grid(work.rows.reshape(-1, 64, 64)[:, ::4, ::4], "sqeuclidean", 50)
        work = peers.typical_rows_first(work)
        self.work = replace(work, matrix=work.make_matrix())
        self.problem = {"cost": work.cost, "reg": work.reg}
        rows = reference.normalise(self.rows(self.size.sources + self.size.checked))
        self.sources = rows[: self.size.sources]
        self.true = np.array([peers.converged(self.work, a, rows[self.size.sources :]) for a in self.sources])

    def rows(self, count):
        """The workload's rows, and then copies of them with each mass changed by up to a half."""
        given = self.work.rows.astype(np.float32)
        rng = np.random.default_rng(0)
        copies = [given * (0.5 + rng.random(given.shape, np.float32)) for _ in range((count - 1) // len(given))]
        return np.concatenate([given, *copies])[:count]

    def divergence_error(self, found):
        """That of the first source's first values, as a share of what the promise allows, times the accuracy."""
        a, *targets = reference.normalise(self.rows(self.size.sources + len(found)))[[0, *range(-len(found), 0)]]
        own = objective(self.work, a, a)
        true = np.array([objective(self.work, a, b) - (own + objective(self.work, b, b)) / 2 for b in targets])
        return (np.abs(found - true) / (np.abs(true) + 0.1 * np.median(self.work.matrix[::7]))).max()

    def targets(self):
        return reference.normalise(self.rows(self.size.sources + self.size.targets)[self.size.sources :])


def objective(work, a, b):
    """By plain Sinkhorn iterations in float64. Its error is about the square of the marginal's."""
    kernel = np.exp(-work.matrix[np.ix_(a > 0, b > 0)] / work.reg)
    a = a[a > 0]
    b = b[b > 0]
    u = a
    while True:
        v = b / (u @ kernel)
        s = kernel @ v
        if np.abs(u * s - a).sum() < 1e-4:
            return work.reg * (a @ np.log(u / a) + b @ np.log(v / b))
        u = a / s


def case_of(name, data=None, rehearse=False):
    size = REHEARSAL if rehearse else SIZES[name]
    return gpu_clouds.CloudCase(size, data, rehearse) if name == "flow" else Case(name, size, data, rehearse)


def timed(work):
    began = time.perf_counter()
    return work(), time.perf_counter() - began


def dsink_rate(case, seconds=JOB_SECONDS, value="sinkhorn"):
    """The whole job, with Dask and Zarr, on one card."""
    size = case.size
    with tempfile.TemporaryDirectory() as folder:
        options = case.problem | {"device": "gpu", "workers": 1, "progress": False, "value": value}
        run = partial(dsink.pairwise, out=f"{folder}/timed.zarr", overwrite=True, **options)
        count = size.first_rows
        run(case.rows(count))  # This compiles and tests the kernels.
        while True:
            result, took = timed(partial(run, case.rows(count)))
            if took >= seconds / 2 or count == size.most_rows:
                break
            count = min(int(count * math.sqrt(seconds / took)), size.most_rows)
        found = result[: size.sources, size.sources : size.sources + size.checked]
        error = np.abs(found / case.true - 1).max() if value == "sinkhorn" else case.divergence_error(found[0, :2])
        status = result.status()
    if not error <= peers.ACCURACY or status.pairs_failed:
        raise SystemExit(f"off by {error:.1e}, with {status.pairs_failed} pairs flagged")
    solver, work = max(status.solvers.items(), key=lambda entry: entry[1]["pairs"])
    return status.pairs_total / took, (
        f"{count:,} rows in {took:.1f} s; error {error:.0e}; {work['pairs'] / status.pairs_total:.1%} by {solver}, "
        f"at {work['iterations'] / work['pairs']:.1f} iterations"
    )


def method_rate(method, case):
    with mock.patch("dsink.solvers.selection.fastest_on_gpu", lambda *_: method):
        rate, note = dsink_rate(case, JOB_SECONDS / 4)
    if f"by cuda.{method.replace('batched', 'dense')}/" not in note:
        raise SystemExit(f"{method} left its pairs to another solver: {note}")
    return rate, note


def pot_batched(case, a, targets):
    """One run for each number of iterations. POT has no solver for many pairs on a separable grid, so K is dense."""
    import ot

    xp = np if case.rehearse else cards_for("gpu")[0].cupy
    a, targets, cost = peers.trimmed(a, targets, case.work.matrix)
    targets = targets[: MAX_POT_ENTRIES // cost.size]
    given = [xp.asarray(array, order="C") for array in (a, targets.T, cost)]

    def run(iterations):
        values = ot.sinkhorn2(*given, case.work.reg, numItermax=iterations, stopThr=0, warn=False)
        return values if case.rehearse else xp.asnumpy(values)

    return [partial(run, iterations) for iterations in peers.ITERATIONS]


def ott_batched(case, a, targets):
    return peers.ott_batched(case.work, a, targets)


def ott_padded(case, a, targets):
    """Each pair with a K of its own, padded to the largest target. That suits rows which share few bins."""
    import jax
    import jax.numpy as jnp
    from ott.geometry.geometry import Geometry
    from ott.problems.linear.linear_problem import LinearProblem
    from ott.solvers.linear.sinkhorn import Sinkhorn

    bins = np.argsort(targets == 0, axis=1, kind="stable")[:, : np.count_nonzero(targets, axis=1).max()]
    masses = jnp.asarray(np.take_along_axis(targets, bins, axis=1))
    costs_to, a, bins = jnp.asarray(case.work.matrix[a > 0].T), jnp.asarray(a[a > 0]), jnp.asarray(bins)

    def solve(n, b, its_bins):
        geometry = Geometry(costs_to[its_bins].T, epsilon=case.work.reg)
        solver = Sinkhorn(lse_mode=False, min_iterations=n, max_iterations=n, inner_iterations=n)
        found = solver(LinearProblem(geometry, a, b))
        u, v = jnp.exp(found.f / case.work.reg), jnp.exp(found.g / case.work.reg)
        return u @ ((geometry.kernel_matrix * geometry.cost_matrix) @ v)

    def run(solver):
        return np.asarray(solver(masses, bins))

    return [partial(run, jax.jit(jax.vmap(partial(solve, n)))) for n in peers.ITERATIONS]


def peer_rate(case, form):
    """Pairs a second for one form of a peer, or 0 if no number of iterations makes it accurate."""
    targets = case.targets()
    seconds = 0.0
    for a, true in zip(case.sources, case.true, strict=True):
        run = peers.loosest(form(case, a, targets), true)
        if run is None:
            return 0
        seconds += min(peers.seconds_per_pair(run) for _ in range(3))
    return len(case.sources) / seconds


def peer_row(case, rate, how):
    if not rate:
        return None, f"no number of iterations is within {peers.ACCURACY}"
    return rate, f"solver only, in batches of up to {case.size.targets:,}; {how}"


def pot_rate(case):
    if not isinstance(case, Case):
        return None, "POT on CuPy solves clouds one pair at a time"
    with warnings.catch_warnings(action="ignore"):  # POT warns of each run that underflows.
        return peer_row(case, peer_rate(case, pot_batched), "one dense K")


def ott_forms(case):
    if not isinstance(case, Case):
        return gpu_clouds.OTT_FORMS
    forms = {"a separable K" if case.work.separable_shape else "one dense K": ott_batched}
    if np.count_nonzero(case.work.rows) < 0.05 * case.work.rows.size:
        forms["a padded K for each pair"] = ott_padded
    return forms


def ott_rate(case):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax

    if not case.rehearse and jax.default_backend() != "gpu":
        raise ModuleNotFoundError(name="JAX's CUDA plugin")
    rates = {}
    for name, form in ott_forms(case).items():
        for precision in ("default", "highest"):  # The default is TF32, which it may use wherever that is accurate.
            with jax.default_matmul_precision(precision):
                rates[f"{name}, at {precision} precision"] = rate = peer_rate(case, form)
            if rate:
                break
    best = max(rates, key=rates.get)
    return peer_row(case, rates[best], "; ".join(f"{rate:,.0f} with {name}" for name, rate in rates.items()))


def peak(case):
    """Floating-point operations a second."""
    side = 64 if case.rehearse else PRODUCT_SIDE
    xp = cards_for("gpu")[0].cupy
    square = xp.asarray(np.random.default_rng(0).random((side, side), np.float32))
    seconds = min(timed(lambda: xp.asnumpy((square @ square)[0, :1]))[1] for _ in range(6))
    return 2 * side**3 / seconds, f"float32, {side:,} on a side"


MEASURES = {
    "dsink": dsink_rate,
    "divergence": partial(dsink_rate, value="divergence"),
    **{method: partial(method_rate, method) for methods in METHODS.values() for method in methods},
    "pot": pot_rate,
    "ott": ott_rate,
    "peak": peak,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", choices=MEASURES)
    parser.add_argument("workload", choices=SIZES, nargs="?", default="digits")
    parser.add_argument("--data")
    parser.add_argument("--rehearse", action="store_true")
    given = parser.parse_args()
    try:
        rate, note = MEASURES[given.name](case_of(given.workload, given.data, given.rehearse))
    except ModuleNotFoundError as error:
        if given.name not in ("pot", "ott"):
            raise
        rate, note = None, f"{error.name} is not installed"
    print(json.dumps({"rate": rate, "note": note}))
