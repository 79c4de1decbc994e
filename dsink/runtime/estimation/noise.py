"""How much of the value between two clouds comes from their being finite samples."""

import time
from typing import NamedTuple

import numpy as np
from scipy import stats

from dsink.devices.blas import one_blas_thread
from dsink.kinds.new_job import NewJob
from dsink.runtime.clusters.gpus import worker_device
from dsink.samples.rows import Rows
from dsink.solvers.evaluator import Evaluator
from dsink.solvers.pair_sets import PairList

MAX_POINTS = 2000  # Larger samples are cut down to this.
MAX_PAIRS = 200
PAIRS_PER_ROUND = 4  # A round solves so many pairs of samples, and the two halves of one sample.
MIN_PAIRS = 8  # Fewer give no correlation.
NOISE_SECONDS = 2.0
SIZE_DOMINATES = 0.6  # From this correlation on, the report advises against the value.


class Noise(NamedTuple):
    """The fields of the same names in `dsink.Estimate`."""

    between_halves: float | None = None
    between_samples: float | None = None
    size_correlation: float | None = None


def measure_noise(sample: NewJob, device: str) -> Noise:
    """Solve random pairs of a sample's clouds, and the two halves of some, until the time is up."""
    held = sample.problem.held()
    evaluator = Evaluator(sample.problem.spec, worker_device(device)[0], sample.max_iter)
    generator = np.random.default_rng(0)
    height, width = held.shape
    chosen = generator.choice(height * width, min(height * width, 3 * MAX_PAIRS), replace=False)
    source, target = np.divmod(chosen, width)
    pairs = np.column_stack([source, target])[(source < target) | (not held.against_itself)][:MAX_PAIRS]
    y = held.y or held.x
    halves = []
    values: list[float] = []
    deadline = np.inf
    with one_blas_thread():
        for start in range(0, len(pairs), PAIRS_PER_ROUND):
            if time.perf_counter() > deadline and len(values) >= MIN_PAIRS:
                break
            some = pairs[start : start + PAIRS_PER_ROUND]
            each = np.arange(len(some))
            values += evaluator.solve(held.x.take(some[:, 0]), y.take(some[:, 1]), PairList(each, each)).values.tolist()
            if held.x.sizes[some[0, 0]] > 1:
                first, second = _halves(held.x.take(some[:1, 0]), generator)
                halves.append(evaluator.solve(first, second, PairList(each[:1], each[:1])).values.item())
            deadline = min(deadline, time.perf_counter() + NOISE_SECONDS)  # The first round may load the solvers.

    # The noise of a sample of n points falls with n, so it is their smallness that values would follow.
    solved = pairs[: len(values)]
    smallness = 1 / held.x.sizes[solved[:, 0]] + 1 / y.sizes[solved[:, 1]]
    is_known = ~np.isnan(values)
    known = np.array(values)[is_known]
    correlation = None
    if len(known) >= MIN_PAIRS and np.ptp(smallness[is_known]) and np.ptp(known):
        correlation = float(stats.spearmanr(smallness[is_known], known).statistic)
    return Noise(_median(halves), _median(values), correlation)


def advice_on(noise: Noise, value: str) -> list[str]:
    """What the report must say if the values mostly measure the samples' sizes."""
    if value == "energy" or (noise.size_correlation or 0) < SIZE_DOMINATES:
        return []
    return [
        "The values mostly follow the samples' sizes, so small samples will seem far from all others. Use the value "
        "energy, which has no such bias, or a permutation test."
    ]


def _halves(cloud: Rows, generator: np.random.Generator) -> list[Rows]:
    """One cloud's points in two random halves, each with all of its mass."""
    halves = []
    for half in np.array_split(generator.permutation(cloud.weights.nnz), 2):
        weights = cloud.weights.data[half]
        halves.append(
            Rows.of_clouds(cloud.places[half], weights / weights.sum(), np.array([0, len(half)]), cloud.totals)
        )
    return halves


def _median(values: list[float]) -> float | None:
    return None if np.isnan(values).all() else float(np.nanmedian(values))
