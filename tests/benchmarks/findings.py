"""The energy distance, permutation tests and reranking on made-up data, beside what one would write without them.

python -m tests.benchmarks.findings

Each time is the best of three runs, in seconds on the clock and in CPU-seconds.
"""

import tempfile
import time
from itertools import combinations_with_replacement
from pathlib import Path

import numpy as np
import ot
from scipy.spatial.distance import cdist

import dsink

RNG = np.random.default_rng(0)


def report(name, run):
    times = []
    for _ in range(3):
        began = np.array([time.perf_counter(), time.process_time()])
        run()
        times.append([time.perf_counter(), time.process_time()] - began)
    print("{:50} {:8.3f} s {:8.3f} CPU-s".format(name, *np.min(times, axis=0)), flush=True)


def screen(count, controls, features=30):
    return [RNG.normal(size=(size, features)) for size in [*RNG.integers(20, 401, count), controls]]


def energy_matrix():
    samples = list(RNG.normal(size=(40, 1000, 30)))
    report("energy: the matrix of 40 samples", lambda: dsink.pairwise(dsink.Clouds(samples), value="energy"))
    pairs = [*combinations_with_replacement(samples, 2)]
    report("  SciPy's mean cost of each pair", lambda: [cdist(*pair).mean() for pair in pairs])


def energy_test(store):
    *samples, control = screen(200, 2000)
    x, y = dsink.Clouds(samples), dsink.Clouds([control])
    report("energy: 200 samples, 1,000 permutations", lambda: dsink.permutation_test(x, y, out=store, overwrite=True))
    pools = [np.vstack([sample, control]) for sample in samples]
    report("  SciPy's 200 pooled cost matrices", lambda: [cdist(pool, pool).shape for pool in pools])
    stored = sum(file.stat().st_size for file in store.rglob("*"))
    print(f"  the store is {stored / sum(points.nbytes for points in [*samples, control]):.2f} times the data")


def divergence_test(features, permutations=200):
    *samples, control = screen(2, 2000, features)
    x, y = dsink.Clouds(samples), dsink.Clouds([control])
    options = {"value": "divergence", "reg": features / 5}
    report(
        f"divergence: 2 samples x {features}, 200 permutations",
        lambda: dsink.permutation_test(x, y, permutations=permutations, **options),
    )
    pools = [np.vstack([sample, control]) for sample in samples]
    deals = [np.split(RNG.permutation(pool), [-len(control)]) for pool in pools for _ in range(permutations)]
    report("  paired on copies", lambda: dsink.paired(*map(dsink.Clouds, zip(*deals, strict=True)), **options))


def reranking(reg=0.1):
    *texts, query = RNG.normal(size=(2001, 120, 384)).astype(np.float32)
    index = dsink.Index.build(dsink.Clouds(texts), cost="cosine", reg=reg)
    chosen = RNG.choice(len(texts), 50, replace=False)
    report("reranking 50 texts", lambda: index.query(dsink.Clouds([query]), k=10, candidates=[chosen]))
    masses = ot.unif(120)
    report(
        "  POT's loop",
        lambda: [ot.sinkhorn2(masses, masses, ot.dist(query, texts[at], "cosine"), reg) for at in chosen],
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        energy_test(Path(folder) / "test.zarr")
    divergence_test(30)
    divergence_test(2)
    reranking()
    energy_matrix()
