"""The smallest entries of each row of a matrix, on the host. They are selected, since sorting takes far longer."""

import numpy as np

SAMPLE_STEP = 8  # A long row with no limit takes one from the smallest of one entry in this many.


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
    columns = [_smallest_in(matrix[row], limit, count) for row, limit in zip(rows, limits, strict=True)]
    return np.repeat(rows, [*map(len, columns)]), np.concatenate([rows[:0], *columns])


def _smallest_in(numbers: np.ndarray, limit: np.floating, count: int) -> np.ndarray:
    """A row is taken by itself, since it then stays in the cache."""
    if limit == np.inf and len(numbers) >= 4 * SAMPLE_STEP * count:
        sampled = np.partition(numbers[::SAMPLE_STEP], count - 1)[count - 1]
        with np.errstate(over="ignore"):
            limit = np.fmin(np.nextafter(sampled, limit), limit)
    columns = np.flatnonzero(numbers < limit)
    if len(columns) <= count:
        return columns
    numbers = numbers[columns]
    cut = np.partition(numbers, count - 1)[count - 1]
    is_taken = numbers <= cut
    if surplus := np.count_nonzero(is_taken) - count:
        is_taken[np.flatnonzero(numbers == cut)[-surplus:]] = False
    return columns[is_taken]
