"""The smallest entries of each row of a matrix, on the host. They are selected, since sorting takes far longer."""

import numpy as np


def take_smallest(
    matrix: np.ndarray, rows: np.ndarray, limits: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Of each of `rows`, which ascend, the `count` smallest entries below its limit, or all if they are fewer.

    Of equal entries, the first are taken. Returns the row and the column of each, in order of row and then of column.
    They become infinite in `matrix`, so that another call takes the next smallest.
    """
    values = matrix if len(rows) == len(matrix) else matrix[rows]
    taken = values < limits[:, None]
    for row in np.flatnonzero(np.count_nonzero(taken, axis=1) > count):
        cut = np.partition(values[row], count - 1)[count - 1]
        taken[row] = values[row] < cut
        ties = np.flatnonzero(values[row] == cut)
        taken[row, ties[: count - np.count_nonzero(taken[row])]] = True
    place, column = np.divmod(np.flatnonzero(taken), matrix.shape[1])
    matrix[rows[place], column] = np.inf
    return rows[place], column
