"""Support vector machines on digits, with the kernel exp(-distance / t) of each distance."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from scipy.spatial.distance import pdist, squareform
from sklearn.metrics.pairwise import additive_chi2_kernel, euclidean_distances
from sklearn.model_selection import RepeatedStratifiedKFold, StratifiedKFold
from sklearn.svm import SVC

import dsink
from jobs.common import Folder, table
from jobs.paper.data import Digits

ITERATIONS = 20
BANDWIDTHS: tuple[dict[str, Any], ...] = ({"t": 1.0}, {"quantile": 0.1}, {"quantile": 0.2}, {"quantile": 0.5})
PENALTIES = (0.01, 1, 100, 10_000)
FOLDS = 4
BASELINES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Hellinger": lambda rows: euclidean_distances(np.sqrt(rows), squared=True),
    "Chi-squared": lambda rows: -additive_chi2_kernel(rows),
    "Total variation": lambda rows: squareform(pdist(rows, "cityblock")) / 2,
    "Squared Euclidean": lambda rows: euclidean_distances(rows, squared=True),
}
METHODS = (*BASELINES, "Independence", "EMD", "Sinkhorn")

Outcomes = dict[int, dict[str, list[dict[str, Any]]]]  # For each number of digits and each method, a list of splits.


def run(folder: Folder, digits: Digits, most: int, with_emd: int, repeats: int, lams: Sequence[int]) -> Outcomes:
    """Test every method on `with_emd` digits, and every method but the slow EMD on `most` digits too."""
    outcomes: Outcomes = {}
    for count in sorted({with_emd, most}):
        labels = digits.labels[:count]
        outcomes[count] = {}
        for method in METHODS:
            if method == "EMD" and count != with_emd:
                continue
            # The smaller set is the start of the larger, so its distances are a corner of the same store.
            stored = digits.images[: with_emd if method == "EMD" else most]
            matrices = cache(partial(_matrices, folder, method, stored, count, lams))
            name = f"classification/{count}-{method.lower().replace(' ', '-')}"
            if method == "Sinkhorn":
                name += "".join(f"-lam{lam}" for lam in lams)
            outcomes[count][method] = [
                folder.result(f"{name}-{split}", partial(_test_split, matrices, labels, train, test))
                for split, (train, test) in enumerate(_splits(labels, repeats))
            ]
    return outcomes


def _matrices(
    folder: Folder, method: str, images: np.ndarray, count: int, lams: Sequence[int]
) -> dict[int | None, np.ndarray]:
    """The method's distances between the first `count` images, for each lambda if it has one."""
    if method in BASELINES:
        rows = images[:count].reshape(count, -1).astype(float)
        return {None: BASELINES[method](rows / rows.sum(axis=1, keepdims=True))}
    if method != "Sinkhorn":
        return {None: folder.matrix(f"{method.lower()}-{len(images)}", images, value=method.lower())[:count, :count]}
    return {
        lam: folder.matrix(f"sinkhorn-lam{lam}-{len(images)}", images, lam=lam, iterations=ITERATIONS)[:count, :count]
        for lam in lams
    }


def _splits(labels: np.ndarray, repeats: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """One fold trains, and the other three test."""
    folds = RepeatedStratifiedKFold(n_splits=FOLDS, n_repeats=repeats, random_state=0)
    return ((one, others) for others, one in folds.split(labels, labels))


def _test_split(
    matrices: Callable[[], dict[int | None, np.ndarray]], labels: np.ndarray, train: np.ndarray, test: np.ndarray
) -> dict[str, Any]:
    """Choose lambda, t and C by 2-fold validation inside the training fold, and then test that choice."""
    train_labels = labels[train]
    candidates = []
    halves = [*StratifiedKFold(2, shuffle=True, random_state=0).split(train_labels, train_labels)]
    for lam, matrix in matrices().items():
        distances = matrix[np.ix_(train, train)]
        for bandwidth in BANDWIDTHS:
            kernel = dsink.Kernel.fit(distances, **bandwidth)
            gram = kernel.gram(distances)
            parts = [(gram[np.ix_(i, i)], train_labels[i], gram[np.ix_(j, i)], train_labels[j]) for i, j in halves]
            candidates += [(sum(_error(c, *part) for part in parts), lam, kernel, c) for c in PENALTIES]
    _, lam, kernel, c = min(candidates, key=lambda candidate: candidate[0])
    matrix = matrices()[lam]
    gram = kernel.gram(matrix[np.ix_(train, train)])
    test_kernel = kernel.apply(matrix[np.ix_(test, train)])
    error = _error(c, gram, train_labels, test_kernel, labels[test])
    return {"error": error, "lam": lam, "t": kernel.t, "shift": kernel.shift, "C": c}


def _error(
    c: float, gram: np.ndarray, train_labels: np.ndarray, test_kernel: np.ndarray, test_labels: np.ndarray
) -> float:
    """The share of the test rows that an SVM with the penalty C = `c` gets wrong."""
    return float(np.mean(SVC(C=c, kernel="precomputed").fit(gram, train_labels).predict(test_kernel) != test_labels))


def _percent(splits: list[dict[str, Any]]) -> np.ndarray:
    return 100 * np.array([split["error"] for split in splits])


def report(outcomes: Outcomes) -> str:
    def cells(found: dict[str, list[dict[str, Any]]], method: str) -> list[str]:
        if method not in found:
            return ["", ""]
        errors = _percent(found[method])
        sinkhorn_errors = _percent(found["Sinkhorn"])
        wins = "" if method == "Sinkhorn" else f"{np.sum(sinkhorn_errors < errors)} of {len(errors)}"
        return [f"{errors.mean():.2f} ± {errors.std():.2f}", wins]

    header = [title for count in outcomes for title in (f"Error on {count:,} digits, %", "Sinkhorn is better in")]
    rows = ([method, *(cell for found in outcomes.values() for cell in cells(found, method))] for method in METHODS)
    chosen = []
    for count, found in outcomes.items():
        tally = sorted(Counter(split["lam"] for split in found["Sinkhorn"]).items())
        chosen.append(
            f"On {count:,} digits, validation chose lambda {', '.join(f'{lam} in {n}' for lam, n in tally)} splits."
        )
    return "\n".join([table(["Distance", *header], rows), "", *chosen])


def draw(outcomes: Outcomes, axes: Any) -> None:
    for place, (count, found) in enumerate(outcomes.items()):
        errors = [_percent(splits) for splits in found.values()]
        rows = [METHODS.index(method) + 0.2 * (place - (len(outcomes) - 1) / 2) for method in found]
        means = np.mean(errors, axis=1)
        deviations = np.std(errors, axis=1)
        axes.errorbar(means, rows, xerr=deviations, fmt=("o", "s")[place], capsize=3, label=f"{count:,} digits")
    axes.set_yticks(range(len(METHODS)), METHODS)
    axes.set(xlabel="Test error, % (mean and standard deviation over the splits)", xlim=(0, None))
    axes.invert_yaxis()
    axes.legend()
