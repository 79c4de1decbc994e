"""Searches beside the whole matrix, as whole commands: their time, their peak memory and the pairs that they solve.

python -m tests.benchmarks.searches [NAME ...] [--data DIR]

A name is a workload, or a number of digits. A job of two rows gives the start-up, which is taken off both times.
The matrix of many digits is timed on 3,000 of them, and scaled by the number of pairs.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy import sparse
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestNeighbors

import dsink
from tests.benchmarks import workloads
from tests.benchmarks.sizes import measured, saved

K = 10
MATRIX_ROWS = 3000
SHIFTS = [(0, 0), (0, 1), (1, 0), (0, -1), (-1, 0), (1, 1), (-1, -1), (1, -1), (-1, 1), (0, 2)]


def digits(data, count):
    """The digits, and then copies that are shifted by a pixel or two."""
    images = workloads.digit_images(data)
    return np.concatenate([np.roll(images, shift, (1, 2)) for shift in SHIFTS])[:count], ""


def articles(data):
    work = workloads.text(data)
    saved(p=work.cost.coordinates)
    return sparse.csr_array(work.rows), f"--points p.npy --reg {work.reg}"


def blood_cells():
    """Scanpy's 700 cells, as log counts of 765 genes, and their first 50 principal components."""
    import scanpy

    rows = scanpy.datasets.pbmc68k_reduced().raw.X.toarray()
    return rows, PCA(50, random_state=0).fit_transform(rows)


def cells(data):
    return blood_cells()[0], "--features"


def on_grid(shape, count=300, filled=30):
    bins = np.random.default_rng(0).integers(np.prod(shape), size=filled * count)
    rows = sparse.csr_array((np.ones(len(bins)), (np.repeat(np.arange(count), filled), bins)), (count, np.prod(shape)))
    return rows, f"--grid {shape[0]}x{shape[1]} --metric sqeuclidean"


WORKLOADS = {
    "articles": articles,
    "cells": cells,
    "square-grid": lambda data: on_grid((1024, 1024)),
    "long-grid": lambda data: on_grid((100, 20_000)),
}


def compare(name, rows, flags, value):
    def timed(verb, some):
        saved(x=some)
        file = "x.npz" if sparse.issparse(some) else "x.npy"
        return measured(f"{verb} {file} {flags} --value {value} -o out.zarr --overwrite --no-progress")

    count = rows.shape[0]
    timed(f"neighbors -k {K}", rows[:40])  # This compiles what has not been compiled.
    start_up = timed("run", rows[:2]).seconds
    matrix = timed("run", rows[:MATRIX_ROWS])
    matrix_seconds = (matrix.seconds - start_up) * (count / min(count, MATRIX_ROWS)) ** 2
    search = timed(f"neighbors -k {K}", rows)
    solved = dsink.open("out.zarr").pairs_solved
    print(
        f"{name}: {search.seconds:.1f} s and {search.megabytes:,.0f} MB; {solved:,} pairs, "
        f"{solved / (count * (count - 1) / 2):.2%}. Beyond {start_up:.1f} s of start-up, the matrix takes "
        f"{matrix_seconds:,.1f} s, {matrix_seconds / (search.seconds - start_up):.2f} times as long, "
        f"and {matrix.megabytes:,.0f} MB",
        flush=True,
    )


def candidates():
    """The share of the exact neighbours that are among each cell's nearest by PCA, and the time to rank those."""
    rows, components = blood_cells()

    def timed(**options):
        began = time.perf_counter()
        return dsink.neighbors(rows, cost=dsink.Features(), k=K, progress=False, **options), time.perf_counter() - began

    nearest = NearestNeighbors(n_neighbors=200).fit(components).kneighbors(return_distance=False)
    timed(candidates=nearest[:, :K])  # This loads the solver.
    exact, seconds = timed()
    print(f"exact: {exact.pairs_solved:,} pairs in {seconds:.1f} s")
    for count in (30, 100, 200):
        found, seconds = timed(candidates=nearest[:, :count])
        recall = (found.indices[:, :, None] == exact.indices[:, None, :]).any(axis=2).mean()
        print(f"{count} candidates: recall {recall:.3f}, {found.pairs_solved:,} pairs in {seconds:.1f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", default=[*WORKLOADS, "candidates", "10000", "50000"])
    parser.add_argument("--data", type=lambda path: Path(path).absolute())
    parser.add_argument("--value", default="divergence")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name in arguments.names:
            if name == "candidates":
                candidates()
            elif name in WORKLOADS:
                compare(name, *WORKLOADS[name](arguments.data), arguments.value)
            else:
                compare(f"{int(name):,} digits", *digits(arguments.data, int(name)), arguments.value)


if __name__ == "__main__":
    main()
