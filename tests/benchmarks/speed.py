"""dsink's speed on whole jobs, Dask and Zarr included, beside its peers at equal accuracy.

python -m tests.benchmarks.speed [NAME ...] [--data DIR] [--no-peers] [--json FILE] [--chart FILE.png]
"""

import argparse
import json
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from unittest import mock

import numpy as np
from threadpoolctl import threadpool_limits

import dsink
from dsink.solvers.dispatch import Dispatcher
from tests.benchmarks import peers
from tests.benchmarks.sizes import resident_peak
from tests.benchmarks.workloads import WORKLOADS

CORES = len(os.sched_getaffinity(0))


def peak_flops():
    """Of one core, on a float32 matrix product."""
    square = np.ones((1536, 1536), np.float32)
    with threadpool_limits(1):
        return 2 * 1536**3 / min(peers.seconds_per_pair(lambda: [square @ square]) for _ in range(5))


def iteration_flops(work):
    """The arithmetic that one iteration of a typical pair cannot avoid."""
    if work.separable_shape:
        return 4 * work.rows.shape[1] * sum(work.separable_shape)
    return 4 * np.count_nonzero(work.rows, axis=1).mean() ** 2


def whole_job(name, data):
    """In a process of its own, so that its peak memory is its own. Returns its figures and its first rows."""
    work, solving, solve = peers.typical_rows_first(WORKLOADS[name](data)), [], Dispatcher.solve

    def timed_solve(*arguments):
        began = time.thread_time()
        solved = solve(*arguments)
        solving.append(time.thread_time() - began)
        return solved

    run = partial(dsink.pairwise, cost=work.cost, reg=work.reg, device="cpu", progress=False)
    with tempfile.TemporaryDirectory() as folder:
        run(work.rows[-40:], out=f"{folder}/warm.zarr")
        with mock.patch.object(Dispatcher, "solve", timed_solve):
            began = time.perf_counter()
            result = run(work.rows, out=f"{folder}/timed.zarr")
            seconds = time.perf_counter() - began
        matrix = result.to_numpy()
        status = result.status()
    if not np.isfinite(matrix).all():
        raise SystemExit(f"{name}: {np.isnan(matrix).sum()} values are NaN")
    figures = {
        "dsink": len(matrix) * (len(matrix) + 1) / 2 / seconds / CORES,
        "seconds": seconds,
        "outside the solver": 1 - sum(solving) / CORES / seconds,
        "peak MB": resident_peak(os.getpid()) / 1024,
        "iterations": sum(counts["iterations"] for counts in status.solvers.values()) / status.pairs_done,
    }
    return figures | {"flops": figures["dsink"] * figures["iterations"] * iteration_flops(work)}, matrix[
        : peers.SOURCES
    ]


def with_matrix(name, data):
    work = WORKLOADS[name](data)
    return replace(work, matrix=work.make_matrix())


def measure(name, data, with_peers):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        figures, rows = pool.submit(whole_job, name, data).result()
    if with_peers:
        true = peers.true_values(peers.typical_rows_first(with_matrix(name, data)))
        figures["error"] = float(np.abs(rows[:, peers.SOURCES :][:, : true.shape[1]] / true - 1).max())
        if not figures["error"] <= peers.ACCURACY:
            raise SystemExit(f"{name}: dsink is off by {figures['error']:.1e}")
        figures["peers"] = peers.on_one_core(partial(with_matrix, name, data), true)
    return figures


def describe(name, figures, peak):
    line = (
        f"{name}: {figures['dsink']:,.0f} pairs/s/core in {figures['seconds']:.1f} s, "
        f"{figures['iterations']:.1f} iterations, "
        f"{figures['flops'] / peak:.0%} of the peak, {figures['outside the solver']:.0%} outside the solver, "
        f"{figures['peak MB']:,.0f} MB"
    )
    if rates := figures.get("peers"):
        others = ", ".join(f"{peer} {rate:,.0f}" for peer, rate in rates.items())
        line += f", error {figures['error']:.0e}; {figures['dsink'] / max(rates.values()):.1f}x the fastest of {others}"
    return line


def draw(results, file):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 3.4), layout="constrained")
    axes, places = figure.subplots(), np.arange(len(results))
    series = {"dsink": [figures["dsink"] for figures in results.values()]}
    for label, prefix in (("OTT-JAX", "ott"), ("POT", "pot")):
        rates = ([rate for peer, rate in row.get("peers", {}).items() if prefix in peer] for row in results.values())
        series[label] = [max(found, default=np.nan) for found in rates]
    for shift, (label, rates) in zip((-0.28, 0, 0.28), series.items(), strict=True):
        axes.bar_label(axes.bar(places + shift, rates, 0.27, label=label), fmt="{:,.0f}", fontsize=7)
    axes.set(yscale="log", ylabel="pairs a second a core", xticks=places, xticklabels=[*results], ylim=(10, None))
    axes.legend(ncols=3, frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(WORKLOADS)}; all if none is given")
    parser.add_argument("--data", help="a folder of the real data sets; without it, stand-ins are used")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--json", type=Path, help="keep the figures here, with those of earlier runs")
    parser.add_argument("--chart")
    arguments, peak = parser.parse_args(), peak_flops()
    print(f"{CORES} cores, {peak / 1e9:.0f} GFLOP/s each; {'real data' if arguments.data else 'stand-in data'}")
    results = json.loads(arguments.json.read_text()) if arguments.json and arguments.json.exists() else {}
    for name in arguments.names or WORKLOADS:
        results[name] = measure(name, arguments.data, not arguments.no_peers)
        print(describe(name, results[name], peak), flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps(results))
    if arguments.chart:
        draw(results, arguments.chart)


if __name__ == "__main__":
    main()
