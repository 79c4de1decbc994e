"""Dealing pooled points into two parts at random, and the energy distance between the parts of each deal."""

import time

import numpy as np

from dsink.devices import Device
from dsink.outcomes import PairValues, SolverStats
from dsink.solvers.cpu.loops.jit import entry_point
from dsink.solvers.cuda.launch import ARRAYS

NAME = "exact.dealt_energy/float64"


def deal(uniform: np.ndarray, count: int) -> np.ndarray:
    """For each row of numbers that are uniform below 1, as many distinct points among `count`."""
    parts = np.empty(uniform.shape, np.int32)
    _deal(uniform, np.arange(count, dtype=np.int32), parts)
    return parts


def energies(costs: np.ndarray, count: int, parts: np.ndarray, device: Device) -> PairValues:
    """The energy distance between each row of `parts` and the rest of the first `count` points of `costs`.

    The sums within the rest, and between the two, follow from the sum within the part and from the sums of whole rows.
    """
    began = time.perf_counter()
    n = parts.shape[1]
    m = count - n
    row_sums = costs[:count, :count].sum(axis=1)
    if device.is_host or ARRAYS not in device.kernels:
        within_part = np.zeros(len(parts))
        links = np.full(count, -1, np.int32), np.empty(parts.size, np.int32)
        _sum_within(costs, parts.view(np.uint32), *links, within_part)
    else:
        within_part = device.run(lambda: _products_within(costs[:count, :count], parts, device))
    between = row_sums[parts].sum(axis=1) - within_part
    within_rest = row_sums.sum() - 2 * between - within_part
    values = 2 * between / (n * m) - within_part / max(n * (n - 1), 1) - (m > 1) * within_rest / max(m * (m - 1), 1)
    work = SolverStats(pairs=len(parts), seconds=time.perf_counter() - began)
    return PairValues.unflagged(values)._replace(solvers={NAME: work})


def _products_within(costs: np.ndarray, parts: np.ndarray, device: Device) -> np.ndarray:
    """The sum of the costs within each part, by a matrix product. A GPU takes that sooner than it could gather them."""
    is_dealt = np.zeros((len(parts), len(costs)), np.uint8)
    np.put_along_axis(is_dealt, parts, 1, axis=1)
    masks = device.upload(is_dealt).astype("float64")
    return device.download(((masks @ device.upload(np.ascontiguousarray(costs))) * masks).sum(axis=1))


@entry_point
def _deal(uniform: np.ndarray, pool: np.ndarray, parts: np.ndarray) -> None:
    """Each row takes the first steps of Fisher and Yates's shuffle, which is uniform from any order of the pool."""
    for row in range(parts.shape[0]):
        for place in range(parts.shape[1]):
            chosen = place + int(uniform[row, place] * (len(pool) - place))
            point = pool[chosen]
            pool[chosen] = pool[place]
            pool[place] = point
            parts[row, place] = point


@entry_point
def _sum_within(
    costs: np.ndarray, parts: np.ndarray, first: np.ndarray, following: np.ndarray, sums: np.ndarray
) -> None:
    """Add up the costs within each part, in both directions.

    It goes by point and not by part, so that a row of the costs is read once and stays in the cache. `first` and
    `following` become a linked list of each point's entries in `parts`.
    """
    size = parts.shape[1]
    for entry in range(parts.size):
        point = parts[entry // size, entry % size]
        following[entry] = first[point]
        first[point] = entry
    for point in range(len(first)):
        row = costs[point]
        entry = first[point]
        while entry >= 0:
            others = parts[entry // size, entry % size + 1 :]
            # Four sums run side by side, since each addition must otherwise wait for the last.
            sum_0 = sum_1 = sum_2 = sum_3 = 0.0
            whole = len(others) // 4 * 4
            for at in range(0, whole, 4):
                sum_0 += row[others[at]]
                sum_1 += row[others[at + 1]]
                sum_2 += row[others[at + 2]]
                sum_3 += row[others[at + 3]]
            for at in range(whole, len(others)):
                sum_0 += row[others[at]]
            sums[entry // size] += 2 * (sum_0 + sum_1 + sum_2 + sum_3)
            entry = following[entry]
