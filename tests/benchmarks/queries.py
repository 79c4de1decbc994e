"""One pair of documents, and one new document against 517, in this process and beside a loop over POT.

python -m tests.benchmarks.queries [--data DIR]

Everything runs on one core, and each figure is the mean CPU time over the documents, in the best of a few rounds.
POT is given each pair's own words, and computes their cost from the vectors, as dsink must.
"""

import argparse
import os
import tempfile
import time

import numpy as np
import ot
import pandas as pd
from scipy import sparse
from threadpoolctl import threadpool_limits

import dsink
from dsink.estimators import SinkhornTransformer
from tests.benchmarks.workloads import text

INDEXED = 517
THRESHOLDS = {"at its defaults": 1e-9, "stopped at 1e-4": 1e-4}  # The second is about as accurate as dsink.


def race(contenders, cases, rounds=3):
    """The milliseconds of each function. They take turns, so that the machine's drift falls on all alike."""
    best = dict.fromkeys(contenders, np.inf)
    for function in contenders.values():
        function(cases[-1])
    for _ in range(rounds):
        totals = dict.fromkeys(contenders, 0.0)
        for name, function in contenders.items():
            began = time.process_time()
            for case in cases:
                function(case)
            totals[name] += time.process_time() - began
        best = {name: min(best[name], 1000 * totals[name] / len(cases)) for name in contenders}
    return best


def report(title, milliseconds):
    print(title, *(f"  {name:42}{each:9.1f} ms" for name, each in milliseconds.items()), sep="\n", flush=True)


def main(data):
    work = text(data)
    rows, words, reg = work.rows, work.cost, work.reg
    supports = [np.flatnonzero(row) for row in rows]
    masses = [row[support] / row.sum() for row, support in zip(rows, supports, strict=True)]

    def pot(i, j, threshold):
        cost = ot.dist(words.coordinates[supports[i]], words.coordinates[supports[j]], metric="euclidean")
        return ot.sinkhorn2(masses[i], masses[j], cost, reg, stopThr=threshold)

    pairs = [(at, at + 100) for at in range(40)]
    contenders = {"dsink.distance": lambda pair: dsink.distance(*rows[[*pair]], cost=words, reg=reg)}
    contenders |= {f"POT {name}": lambda pair, at=at: pot(*pair, at) for name, at in THRESHOLDS.items()}
    report("One pair", race(contenders, pairs))
    true = np.array([pot(*pair, 1e-12) for pair in pairs])
    for name, function in contenders.items():
        print(f"  {name}: largest relative error {np.abs([*map(function, pairs)] / true - 1).max():.0e}")

    indexed = sparse.csr_array(rows[:INDEXED])
    by_size = INDEXED + np.argsort([len(support) for support in supports[INDEXED:]])
    queries = by_size[len(by_size) // 6 :: len(by_size) // 3][:3].tolist()  # A short, a middling and a long one.
    loops = {
        f"POT's loop {name}": lambda i, at=at: [pot(i, j, at) for j in range(INDEXED)]
        for name, at in THRESHOLDS.items()
    }
    same_value = dsink.Index.build(indexed, cost=words, reg=reg, value="sinkhorn")
    names = [f"word{at}" for at in range(words.bins)]
    named_words = dsink.Points(pd.DataFrame(words.coordinates, names))
    table = pd.DataFrame(rows, columns=names)
    transformer = SinkhornTransformer(named_words, reg=reg).fit(table[:INDEXED])
    with tempfile.TemporaryDirectory() as folder:
        dsink.Index.build(indexed, cost=words, reg=reg, out=folder)
        report("Opening the index", race({"Index.open": dsink.Index.open}, [folder]))
        index = dsink.Index.open(folder)
    contenders = {
        "distances, sinkhorn": lambda i: same_value.distances(rows[i]),
        "query(k=10), sinkhorn": lambda i: same_value.query(rows[i], k=10),
        "distances, divergence": lambda i: index.distances(rows[i]),
        "query(k=10), divergence": lambda i: index.query(rows[i], k=10),
        "transform of a DataFrame's row, sinkhorn": lambda i: transformer.transform(table[i : i + 1]),
    }
    report(f"One document against {INDEXED}", race(contenders, queries) | race(loops, queries, rounds=1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a folder with bbcsport.npz; without it, made-up documents")
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    with threadpool_limits(1):
        main(parser.parse_args().data)
