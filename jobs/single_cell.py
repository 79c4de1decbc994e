"""Cluster 206 cells by the Sinkhorn divergence, as Huizing, Peyré and Cantini (2022) do.

python -m jobs.single_cell [--data FILE] [--out FOLDER]
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.cluster import hierarchy
from scipy.spatial.distance import pdist, squareform

import dsink
from jobs.common import Download, Folder, exit_code, read_arrays, require_packages, table, write_whole

# The authors' own table, from their OT-scOmics repository.
CELLS = Download(
    "https://raw.githubusercontent.com/cantinilab/OT-scOmics/928ccb25256b5a0007555b508458e9202b5030bb"
    "/data/liu_scrna_preprocessed.csv.gz",
    "dad5cd77ffad3b48aefe4954a2c321987546d9c318b983875d726babbca264f2",
)
GENES = 1000
REG = 0.1


def load(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """log2(counts + 1) of the most variable genes, one cell a row, and the cell line of each."""
    import pandas as pd

    if path.suffix.lower() == ".npz":
        counts, labels = read_arrays(path, ("counts", "labels"))
        if counts.ndim != 2 or labels.shape != counts.shape[:1]:
            raise dsink.InputError(f"{path} has counts {counts.shape} and labels {labels.shape}; give one cell a row")
        levels = np.log2(counts + 1.0)
    else:
        try:
            frame = pd.read_csv(path, index_col=0)
            levels = frame.to_numpy(float).T
            labels = np.array([name.split("_")[-1] for name in frame.columns])
        except (OSError, ValueError, EOFError) as error:
            raise dsink.InputError(f"{path} cannot be read as a comma-separated table of numbers: {error}") from None
    if not 1 < len(set(labels)) < len(labels):
        raise dsink.InputError(
            f"{path} has {len(labels):,} cells with {len(set(labels)):,} different labels, so there is nothing to "
            "cluster; a table needs commas, and one column a cell, named as in Cell_1_HCT"
        )
    most_variable = np.argsort(levels.var(axis=0), kind="stable")[-GENES:]
    return levels[:, np.sort(most_variable)], labels


def scores(condensed: np.ndarray, labels: np.ndarray) -> list[str]:
    """The labels' silhouette, and their adjusted Rand index with as many clusters by complete linkage."""
    from sklearn.metrics import adjusted_rand_score, silhouette_score

    clusters = hierarchy.fcluster(hierarchy.linkage(condensed, "complete"), len(set(labels)), "maxclust")
    silhouette = silhouette_score(squareform(condensed), labels, metric="precomputed")
    return [f"{silhouette:.4f}", f"{adjusted_rand_score(labels, clusters):.4f}"]


def run(options: argparse.Namespace) -> None:
    require_packages("pandas", "sklearn")
    levels, labels = load(options.data or CELLS.into(options.out))
    folder = Folder(options.out, cluster=options.cluster, workers=options.workers)
    result = folder.matrix("cells", levels, cost=dsink.Features("cosine"), value="divergence", reg=REG)
    rows = [
        ["Sinkhorn divergence", *scores(result.condensed(), labels)],
        ["Euclidean", *scores(pdist(levels), labels)],
    ]
    report = table(["Distance", "Silhouette", "Adjusted Rand index"], rows)
    write_whole(options.out / "report.md", f"{report}\n".encode())
    print(report)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m jobs.single_cell", description=__doc__.splitlines()[0])
    data = "the authors' table, or a .npz file with `counts` and `labels`; the table is downloaded if not given"
    parser.add_argument("--data", type=Path, help=data)
    parser.add_argument("--out", type=Path, default=Path("results/single-cell"), help="default: %(default)s")
    parser.add_argument("--cluster", help="a Dask scheduler's address")
    parser.add_argument("--workers", type=int, help="the size of the local cluster")
    options = parser.parse_args(arguments)
    return exit_code(lambda: run(options))


if __name__ == "__main__":
    sys.exit(main())
