"""The kernel exp(-D / t) of a matrix of distances D, for support vector machines and other kernel methods."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg

from dsink.arrays import dense_array
from dsink.devices import require_memory
from dsink.errors import InputError
from dsink.problem.settings import positive_number

DEFAULT_QUANTILE = 0.5
MIN_EIGENVALUE = 1e-8  # The least eigenvalue of a repaired kernel. It is above 0 to leave room for rounding.


@dataclass(frozen=True)
class Kernel:
    """The kernel `exp(-D / t)` of distances D, for support vector machines and other kernel methods.

    Make one from the training distances with `Kernel.fit`.

    Attributes
    ----------
    t
        The bandwidth, in the distances' units.
    shift
        What `gram` adds to the diagonal, to make the training kernel positive definite.
    size
        The number of training rows.

    Examples
    --------
    >>> import dsink
    >>> training = [[0, 2], [2, 0]]
    >>> kernel = dsink.Kernel.fit(training)
    >>> kernel.t
    2.0
    >>> kernel.gram(training).round(2)
    array([[1.  , 0.37],
           [0.37, 1.  ]])
    >>> kernel.apply([[0, 4]]).round(2)
    array([[1.  , 0.14]])

    References
    ----------
    Cuturi, M. (2013). Sinkhorn distances: Lightspeed computation of optimal transport. Advances in Neural
    Information Processing Systems 26, 2292-2300. arXiv:1306.0895.
    """

    t: float
    shift: float
    size: int

    @classmethod
    def fit(
        cls, distances: Any, *, t: float | None = None, quantile: float | None = None, repair: bool = True
    ) -> "Kernel":
        """Choose t and the diagonal term.

        Parameters
        ----------
        distances
            The training rows against themselves: a `Result`, or a square array.
        t
            The bandwidth.
        quantile
            Sets t to this quantile of the distances between different rows. Cuturi (2013) tries 0.1, 0.2 and
            0.5. It is 0.5 if t is not given either.
        repair
            Whether to find the least diagonal term that makes the kernel positive definite. That takes
            time in the cube of the number of rows.

        Returns
        -------
        Kernel
            The kernel, whose `gram` trains a model and whose `apply` gives it new rows.

        Raises
        ------
        InputError
            The distances are not square, or a pair has no value, or the distance at the quantile is 0.
        """
        if t is not None and quantile is not None:
            raise InputError("t and quantile both set the bandwidth; give only one")
        t = positive_number(t, "t")
        quantile = positive_number(quantile, "quantile") or DEFAULT_QUANTILE
        if quantile > 1:
            raise InputError(f"quantile is {quantile:g}, but must be at most 1; the median is 0.5")
        matrix = _checked(distances, square=True)
        plain = cls(t or _bandwidth(matrix, quantile), 0.0, len(matrix))
        if not repair:
            return plain
        (least,) = linalg.eigvalsh(plain.gram(matrix), subset_by_index=(0, 0), overwrite_a=True)
        return cls(plain.t, max(MIN_EIGENVALUE - float(least), 0.0), plain.size)

    def gram(self, distances: Any) -> np.ndarray:
        """The kernel among the training rows.

        Parameters
        ----------
        distances
            The distances that were given to `fit`.

        Returns
        -------
        numpy.ndarray
            A symmetric matrix, with `shift` added to its diagonal.
        """
        kernel = self.apply(_checked(distances, square=True))
        kernel = (kernel + kernel.T) / 2
        kernel[np.diag_indices(self.size)] += self.shift
        return kernel

    def apply(self, distances: Any) -> np.ndarray:
        """The kernel from new rows to the training rows.

        Parameters
        ----------
        distances
            A row for each new row and a column for each training row, as `pairwise(new, training)` gives.

        Returns
        -------
        numpy.ndarray
            `exp(-distances / t)`, with no shift.

        Raises
        ------
        InputError
            The columns are not as many as the training rows, or a pair has no value.
        """
        matrix = _checked(distances, square=False)
        if matrix.shape[1] != self.size:
            raise InputError(
                f"the distances have shape {matrix.shape}, but need a column for each of the {self.size:,} "
                "training rows; use pairwise(new, training)"
            )
        kernel = matrix / -self.t
        return np.exp(kernel, out=kernel)


def _checked(distances: Any, square: bool) -> np.ndarray:
    """The distances as a matrix of finite numbers that leaves room in memory for its kernel."""
    shape: tuple[int, ...] = getattr(distances, "shape", ())
    if len(shape) == 2:
        require_memory(32 * shape[0] * shape[1], f"a {shape[0]:,} x {shape[1]:,} kernel", "use fewer rows at once")
    matrix = dense_array(distances, "the distances")
    if matrix.ndim != 2 or not matrix.size:
        raise InputError(f"the distances have shape {matrix.shape}, but must be a matrix")
    if square and matrix.shape[0] != matrix.shape[1]:
        raise InputError(f"the training distances have shape {matrix.shape}; give the training rows against themselves")
    if not np.isfinite(matrix).all():
        row, column = np.argwhere(~np.isfinite(matrix))[0]
        raise InputError(
            f"the distance at [{row}, {column}] is {matrix[row, column]}, and a kernel needs every pair; "
            "see failed_pairs(), and solve those pairs or drop their rows"
        )
    return matrix


def _bandwidth(matrix: np.ndarray, quantile: float) -> float:
    if len(matrix) < 2:
        raise InputError("one training row has no distances to take a quantile of; give t")
    t = float(np.quantile(matrix[~np.eye(len(matrix), dtype=bool)], quantile, overwrite_input=True))
    if t <= 0:
        raise InputError(
            f"the {quantile:g} quantile of the training distances is {t:g}, as happens when many rows are "
            "the same; give a larger quantile, or t"
        )
    return t
