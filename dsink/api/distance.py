"""One pair of samples, solved in this process with no cluster and no store."""

from typing import Any

import numpy as np
from numba.core.config import NUMBA_NUM_THREADS

from dsink.api.clouds import Clouds
from dsink.api.inputs import collection, one_histogram, read_cost
from dsink.api.new_jobs import Arguments
from dsink.costs import Features
from dsink.devices import require_memory
from dsink.devices.cores import sharing_cores
from dsink.errors import ConvergenceError, InputError
from dsink.problem.flags import Flag
from dsink.problem.labeled_metric import LabeledMetric
from dsink.problem.limits import BYTES_PER_PLAN_ENTRY
from dsink.problem.problem import Problem
from dsink.problem.settings import (
    Dtype,
    Negatives,
    Settings,
    UnknownBins,
    Value,
    checked_max_iter,
)
from dsink.samples.base import Collection
from dsink.samples.clouds import CloudCollection
from dsink.samples.inputs import HeldInputs
from dsink.samples.rows import Rows
from dsink.solvers.evaluator import Evaluator
from dsink.solvers.row_cache import RowCache


def distance(
    a: Any,
    b: Any,
    *,
    value: Value | None = None,
    reg: float | None = None,
    lam: float | None = None,
    alpha: float | None = None,
    unbalanced: float | None = None,
    extra_mass: float | None = None,
    tol: float | None = None,
    iterations: int | None = None,
    dtype: Dtype = "float32",
    cost: Any = None,
    max_iter: int | None = None,
    negatives: Negatives = "error",
    unknown_bins: UnknownBins = "error",
) -> float:
    """The value that `pairwise` gives for one pair of histograms, or for two `Clouds` of one sample each.

    Parameters
    ----------
    a
        The source histogram, on the cost's rows. It is scaled to sum 1, unless `unbalanced` or `extra_mass` is given.
        A Series or a dict names its bins.
    b
        The target histogram, on the cost's columns.
    value, reg, lam, alpha, unbalanced, extra_mass, tol, iterations, dtype
        What is computed, as for `pairwise`.
    cost
        A d x d array or its path, a `Grid` or `Points`. Two 2-D images need none. For `Clouds` it is a metric's name,
        and the median behind `lam` is that of the points of both.
    negatives, unknown_bins
        What a negative value in a or b means, and mass in a bin that the cost lacks, as for `pairwise`.
    max_iter
        A limit on the iterations of each solver on the pair; 10,000 unless given.

    Returns
    -------
    float
        The value, in the cost's units, and as accurate as those of `pairwise`.

    Raises
    ------
    InputError
        A histogram or an argument cannot be used.
    ConvergenceError
        `pairwise` would flag this pair. The message gives the reason.

    Examples
    --------
    Half of the mass stays in the first bin, and half moves two bins along.

    >>> import dsink
    >>> round(dsink.distance([1, 0, 0], [1, 0, 1], cost=dsink.Grid(3)), 2)
    1.0

    References
    ----------
    Cuturi, M. (2013). Sinkhorn distances: Lightspeed computation of optimal transport. Advances in Neural
    Information Processing Systems 26, 2292-2300. arXiv:1306.0895.
    """
    evaluator, rows = _prepare(locals())
    with sharing_cores(NUMBA_NUM_THREADS):
        solved = RowCache(rows, evaluator, block_rows=1).solve(np.zeros((1, 2), int))
    _require_solved(Flag(solved.flags[0]), "value")
    return float(solved.values[0])


def transport_plan(
    a: Any,
    b: Any,
    *,
    value: Value | None = None,
    reg: float | None = None,
    lam: float | None = None,
    alpha: float | None = None,
    unbalanced: float | None = None,
    extra_mass: float | None = None,
    tol: float | None = None,
    iterations: int | None = None,
    dtype: Dtype = "float32",
    cost: Any = None,
    max_iter: int | None = None,
    negatives: Negatives = "error",
    unknown_bins: UnknownBins = "error",
) -> np.ndarray:
    """The plan behind `distance`: how much mass goes from each bin of a to each bin of b.

    Parameters
    ----------
    a
        The source histogram, on the cost's rows. It is scaled to sum 1, unless `unbalanced` or `extra_mass` is given.
        A Series or a dict names its bins.
    b
        The target histogram, on the cost's columns.
    value
        As for `pairwise`. `"sinkhorn"`, `"objective"` and `"divergence"` share one plan.
    reg, lam, alpha, unbalanced, extra_mass, iterations, dtype
        What is computed, as for `pairwise`.
    tol
        The most that the plan's L1 marginal error may be; 1e-9 unless given.
    cost
        A d x d array or its path, a `Grid` or `Points`. Two 2-D images need none. For `Clouds` it is a metric's name.
    negatives, unknown_bins
        What a negative value in a or b means, and mass in a bin that the cost lacks, as for `pairwise`.
    max_iter
        A limit on the iterations of each solver on the pair; 10,000 unless given.

    Returns
    -------
    numpy.ndarray
        A d x d array of float64, whose entry `[i, j]` is the mass sent from bin i of a to bin j of b. Bins are
        numbered in C order, and named ones in the order of the cost's names, or else of a's. For `Clouds`, it
        has a row for each point of a and a column for each point of b.

    Raises
    ------
    InputError
        A histogram or an argument cannot be used, or the plan would not fit in memory.
    ConvergenceError
        The pair has no plan, or none was found. The message gives the reason.

    Examples
    --------
    >>> import dsink
    >>> dsink.transport_plan([1, 0, 0], [1, 0, 1], cost=dsink.Grid(3)).round(2)
    array([[0.5, 0. , 0.5],
           [0. , 0. , 0. ],
           [0. , 0. , 0. ]])

    References
    ----------
    Cuturi, M. (2013). Sinkhorn distances: Lightspeed computation of optimal transport. Advances in Neural
    Information Processing Systems 26, 2292-2300. arXiv:1306.0895.
    """
    evaluator, inputs = _prepare(locals())
    source, target = (inputs.rows(side, slice(0, 1)) for side in "xy")
    height, rows = _places(a, source)
    width, columns = _places(b, target)
    fix = "give max_points" if isinstance(a, Clouds) else "keep only the bins that a or b uses"
    needed = 8 * height * width + (BYTES_PER_PLAN_ENTRY * len(rows) * len(columns) if isinstance(a, Clouds) else 0)
    require_memory(needed, f"a {height:,} x {width:,} plan", fix)
    on_supports, flag = evaluator.plan(source, target)
    _require_solved(flag, "plan")
    plan = np.zeros((height, width))
    plan[np.ix_(rows, columns)] = on_supports
    return plan


def _places(given: Any, row: Rows) -> tuple[int, np.ndarray]:
    """How many bins or points a sample has, and which of them have mass."""
    if isinstance(given, Clouds):
        (weights,) = given.weights
        return len(weights), np.flatnonzero(weights / weights.sum())
    return row.weights.shape[1], row.weights.indices


def _prepare(arguments: Arguments) -> tuple[Evaluator, HeldInputs]:
    """Check the arguments, and return what solves the pair, with a and b as the single rows of x and y."""
    settings = Settings.among(arguments)
    max_iter = checked_max_iter(arguments["max_iter"])
    cost = arguments["cost"]
    if isinstance(cost, Features):
        raise InputError("Features measures its cost across many rows, so it needs pairwise; give another cost")
    a, b = (
        _collection_of_one(arguments[name], name, arguments["negatives"], arguments["unknown_bins"]) for name in "ab"
    )
    if isinstance(a, CloudCollection):
        cost = LabeledMetric.of_clouds(a, b, cost, settings.value, pools_both=True)
    problem = Problem.of(a, b, read_cost(cost, "a"), settings, loads=True)
    return Evaluator(problem.spec, max_iter=max_iter, keeps_whole_cost=False), problem.held()


def _require_solved(flag: Flag, what: str) -> None:
    if flag != Flag.OK:
        raise ConvergenceError(f"the pair has no {what} ({flag.reason}): {flag.advice}")


def _collection_of_one(histogram: Any, name: str, negatives: Negatives, unknown_bins: UnknownBins) -> Collection:
    if isinstance(histogram, Clouds):
        if len(histogram) > 1:
            raise InputError(f"{name} has {len(histogram):,} samples; choose one, as in {name}[0], or use pairwise")
        return collection(histogram, name, None, negatives, unknown_bins)
    return collection(one_histogram(histogram, name), name, None, negatives, unknown_bins)
