"""A cost measured from the data: how differently two bins behave across the rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist

from dsink.arrays import BLOCK_ENTRIES
from dsink.costs.base import places
from dsink.costs.matrix import Matrix
from dsink.costs.metrics import metric_named
from dsink.devices import require_memory
from dsink.errors import InputError

# These can be summed up over blocks of rows, so that no column is ever held whole.
SUMMED_METRICS = ("euclidean", "sqeuclidean", "cityblock", "cosine", "correlation")


class RawRows(Protocol):
    """The collection that the cost is measured on."""

    @property
    def bins(self) -> int: ...
    def __len__(self) -> int: ...
    def describe_bin(self, index: int) -> str: ...
    def raw_blocks(self, step: int) -> Iterator[tuple[int, sparse.csr_array]]: ...


@dataclass(frozen=True)
class Features:
    """The distance between the columns of `x` as given, divided by the largest such distance.

    Bins that are empty in every row of `x` are left out.

    Parameters
    ----------
    metric
        `cosine`, `correlation`, `euclidean`, `sqeuclidean` or `cityblock`, as in SciPy.
    source
        Which of two collections to measure, `x` or `y`. It must be given if there are two. With `y`, test rows
        against training rows have the cost and the median that the training rows have against themselves.

    Examples
    --------
    >>> import dsink
    >>> counts = [[5, 4, 0], [4, 5, 1], [0, 1, 6]]  # Three cells on three genes.
    >>> matrix = dsink.pairwise(counts, cost=dsink.Features(), value="divergence").to_numpy()
    >>> bool(matrix[0, 1] < matrix[0, 2])
    True

    References
    ----------
    Huizing, Peyré and Cantini (2022). Optimal transport improves cell-cell similarity inference in single-cell omics
    data. Bioinformatics 38(8).
    """

    metric: str = "cosine"
    source: str | None = None

    def __post_init__(self) -> None:
        metric_named(self.metric, "Features", SUMMED_METRICS)
        if self.source not in (None, "x", "y"):
            raise InputError(f"the source of Features must be 'x' or 'y', not {self.source!r}")

    def measure(self, x: RawRows) -> tuple[Matrix, np.ndarray]:
        """The cost between the bins that `x` uses, and which bins those are."""
        # Dense and sparse forms of x must sum in the same order, or their costs would differ in bits.
        step = max(256, BLOCK_ENTRIES // x.bins)
        sums = sum((rows.sum(axis=0) for _, rows in x.raw_blocks(step)), np.zeros(x.bins))
        kept = np.flatnonzero(sums)
        # Two square arrays are held at a time, and the rows of one block with SciPy's copy of them.
        needed = 16 * len(kept) * (len(kept) + min(step, len(x)))
        require_memory(needed, f"Features on {len(kept):,} bins", "keep fewer bins")
        means = sums[kept] / len(x)
        total = np.zeros((len(kept), len(kept)))
        for _, rows in x.raw_blocks(step):
            columns = rows[:, kept].toarray().T
            if self.metric == "cityblock":
                total += cdist(columns, columns, "cityblock")
                continue
            if self.metric == "correlation":
                columns -= means[:, None]
            elif self.metric != "cosine":
                columns -= columns.mean(axis=0)  # This changes no distance, and lessens the cancellation.
            total += columns @ columns.T
        if self.metric == "correlation":
            constant = np.sqrt(total.diagonal() / len(x)) <= 1e-12 * means
            if constant.any():
                raise InputError(
                    f"{x.describe_bin(kept[constant.argmax()])} is the same in every row, so it has no "
                    "correlation distance; drop it, or use metric 'cosine'"
                )
        if self.metric != "cityblock":
            self._turn_into_distances(total)
        total /= total.max() or 1
        return Matrix(total, self.metric, self.source or "x"), kept

    def _turn_into_distances(self, products: np.ndarray) -> None:
        """Replace the columns' products by their distances, a piece at a time, so that no second square is made."""
        squares = products.diagonal().copy()
        for down, across in places(*products.shape):
            if self.metric in ("cosine", "correlation"):
                distances = 1 - products[down, across] / np.outer(np.sqrt(squares[down]), np.sqrt(squares[across]))
                distances[distances < 1e-14] = 0
            else:
                both = np.add.outer(squares[down], squares[across])
                distances = both - 2 * products[down, across]
                distances[distances < 1e-14 * both] = 0
            products[down, across] = np.sqrt(distances) if self.metric == "euclidean" else distances
