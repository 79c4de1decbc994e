"""The smallest entries of each row of a matrix, on the host. They are selected, since sorting takes far longer."""

import numpy as np


def take_smallest(
    matrix: np.ndarray, rows: np.ndarray, limits: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Of each of `rows`, which ascend, the `count` smallest entries below its limit, or all if they are fewer.

    Of equal entries, the first are taken. Returns the row and the column of each, in order of row and then of column.
    They become infinite in `matrix`, so that another call takes the next smallest.
    """
    places = smallest_places(matrix, rows, limits, count)
    matrix[places] = np.inf
    return places


def smallest_places(
    matrix: np.ndarray, rows: np.ndarray, limits: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """As `take_smallest`, but the matrix stays as it is. The limits must be in its precision."""
    values = matrix if len(rows) == len(matrix) else matrix[rows]
    is_taken = values < limits[:, None]
    for numbers, taken in zip(values, is_taken, strict=True):
        if np.count_nonzero(taken) > count:
            cut = np.partition(numbers, count - 1)[count - 1]
            np.less_equal(numbers, cut, out=taken)
            if surplus := np.count_nonzero(taken) - count:
                taken[np.flatnonzero(numbers == cut)[-surplus:]] = False
    place, column = np.divmod(np.flatnonzero(is_taken), matrix.shape[1])
    return rows[place], column
