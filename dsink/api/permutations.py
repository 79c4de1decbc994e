"""Testing whether samples differ from a control by more than chance."""

from collections.abc import Sequence
from typing import Any

from dsink.api.job import Job
from dsink.api.new_jobs import all_arguments, permutation_kind, with_arguments_of
from dsink.api.options import DeviceName, Place
from dsink.api.results.permutations import PermutationTest
from dsink.api.run import compute, launch
from dsink.problem.settings import Dtype, Value


def permutation_test(
    x: Any,
    y: Any,
    *,
    cost: Any = None,
    ids: Sequence[Any] | None = None,
    y_ids: Sequence[Any] | None = None,
    out: Place | None = None,
    value: Value = "energy",
    reg: float | None = None,
    lam: float | None = None,
    alpha: float | None = None,
    unbalanced: float | None = None,
    extra_mass: float | None = None,
    tol: float | None = None,
    iterations: int | None = None,
    dtype: Dtype = "float32",
    overwrite: bool = False,
    tile: int | None = None,
    max_iter: int | None = None,
    cluster: Any = None,
    workers: int | None = None,
    device: DeviceName = "auto",
    progress: bool | None = None,
    permutations: int = 1000,
    seed: int = 0,
) -> PermutationTest:
    """Compare each sample of x with the control y, and with what chance would give at the same two sizes.

    A permutation pools the points of a sample and of the control, and deals them again into the two sizes. None is
    stored. The test takes each point for an independent draw, so it cannot tell a treatment from a batch. Calling this
    again with the same `out` resumes the job.

    Parameters
    ----------
    x
        The samples, as `Clouds`. The points of a sample must have equal weights.
    y
        The control, as `Clouds` of one sample.
    cost, ids, y_ids
        The name of a metric, and the samples' labels, as for `pairwise`.
    out, overwrite
        The store, as for `pairwise`.
    value
        As for `pairwise`, but `"energy"` unless given, which is by far the fastest.
    reg, lam, alpha, unbalanced, extra_mass, tol, iterations, dtype
        What is computed, as for `pairwise`.
    tile
        How many samples are tested, stored and resumed as a unit. Without it, this is chosen from the data.
    max_iter, cluster, workers, device, progress
        How the job runs, as for `pairwise`.
    permutations
        How many each sample gets. No p-value is below `1 / (1 + permutations)`.
    seed
        Fixes the permutations, together with each sample's position.

    Returns
    -------
    PermutationTest
        Each sample's value, the mean and the standard deviation of its permutations' values, its z and its p.

    Raises
    ------
    InputError
        An input or an argument cannot be used, or `out` holds a different job. No work was started.
    StoreError
        The store cannot be written. It is a `BusyError` if another run is writing it.
    JobError
        The job stopped before its last tile. The finished tiles are kept.

    Examples
    --------
    >>> import dsink, numpy
    >>> line = numpy.arange(20.0)[:, None]
    >>> samples = dsink.Clouds({"same": line[1::2], "moved": line[1::2] + 30})
    >>> test = dsink.permutation_test(samples, dsink.Clouds([line[::2]]), permutations=99)
    >>> test.to_pandas()["p"].to_dict()
    {'same': 1.0, 'moved': 0.01}

    References
    ----------
    Székely, G. J. and Rizzo, M. L. (2013). Energy statistics: A class of statistics based on distances. Journal of
    Statistical Planning and Inference 143, 1249-1272.
    """
    return compute(PermutationTest, permutation_kind, locals())


@with_arguments_of(permutation_test)
def submit_permutation_test(x: Any, y: Any, **options: Any) -> Job:
    """Start `permutation_test` in the background, as `submit` starts `pairwise`.

    Parameters
    ----------
    x, y, **options
        The arguments of `permutation_test`, of which `out` must be given.

    Returns
    -------
    Job
        A handle with which to follow, wait for or cancel the job. Its result is a `PermutationTest`.

    Raises
    ------
    InputError
        An input or an argument cannot be used, or `out` is missing or holds a different job.
    StoreError
        The store cannot be written. It is a `BusyError` if another run is writing it.

    Examples
    --------
    >>> import dsink
    >>> samples = dsink.Clouds([[[0], [1]], [[5], [7]]])
    >>> job = dsink.submit_permutation_test(samples[0], samples[1], out="test.zarr", workers=1)
    >>> len(job.result())
    1
    """
    return Job(launch(permutation_kind, all_arguments(submit_permutation_test, x, y, **options)))
