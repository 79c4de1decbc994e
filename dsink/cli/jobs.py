"""The commands that solve."""

from collections.abc import Callable
from typing import Any

import dsink
from dsink.api.options import Execution, as_keywords
from dsink.cli.exits import DONE, FLAGGED
from dsink.cli.flags import (
    DetachFlag,
    ExecutionFlags,
    JobFlags,
    KFlag,
    PermutationFlags,
    SearchFlags,
    SourceFlags,
    StoreFlag,
)
from dsink.cli.sources import Sources, with_control
from dsink.errors import DamagedStoreError, InputError
from dsink.problem.settings import DEFAULT_PERMUTATIONS, PairsAre


def run(input: str, /, *, out: StoreFlag, flags: JobFlags = JobFlags()) -> int:
    """Compute a matrix into a store. The same command on the same store resumes it.

    Parameters
    ----------
    input
        One histogram a row, in a table, an array file, an .h5ad or .mtx file, or a folder of images.
        FILE:NAME picks an array in a container. With --by or --clouds, samples that have their own points.
        Or a .toml job file, whose keys are these flags; a flag that is given overrides its key.
    """
    return _solve(dsink.pairwise, **flags.load(input), out=out)


def submit(input: str, /, *, out: StoreFlag, flags: JobFlags = JobFlags()) -> int:
    """Start what `run` does in the background, and return once the inputs are in the store.

    Parameters
    ----------
    input
        A collection or a job file, as for `run`.
    """
    return _report_started(dsink.submit(**flags.load(input), out=out))


def neighbors(
    input: str,
    /,
    *,
    out: StoreFlag,
    k: KFlag = None,
    radius: float | None = None,
    candidates: str | None = None,
    detach: DetachFlag = False,
    flags: SearchFlags = SearchFlags(),
) -> int:
    """Find each row's nearest neighbours, without solving most pairs. The same command on the same store resumes it.

    Parameters
    ----------
    input
        A collection or a job file, as for `run`.
    k
        How many neighbours each row gets. With --radius or --candidates, the most that it gets.
    radius
        The largest value, in the cost's units, at which a row is a neighbour.
    candidates
        A file of the only pairs to rank, which makes the answer approximate: positions with a row for each row of the
        input, or a sparse graph, such as cells.h5ad:obsp/distances.
    """
    if k is None and radius is None and candidates is None:
        raise InputError("give -k or --radius, to say which rows are neighbours; for every pair, use `dsink run`")
    options: dict[str, Any] = flags.load(input) | {"k": k, "radius": radius, "candidates": candidates}
    if detach:
        return _report_started(dsink.submit_neighbors(**options, out=out))
    return _solve(dsink.neighbors, **options, out=out)


def paired(
    input: str,
    /,
    *,
    out: StoreFlag,
    pairs: str | None = None,
    pairs_are: PairsAre | None = None,
    pairs_header: int | str | None = None,
    detach: DetachFlag = False,
    flags: JobFlags = JobFlags(),
) -> int:
    """Compute the values of a list of pairs into a store. The same command on the same store resumes it.

    Parameters
    ----------
    input
        A collection or a job file, as for `run`.
    pairs
        A table or an array with two columns of ids, or of positions from 0. The second is
        for --against, if that is given. Without a list, the input meets --against by id, or else row by row.
    pairs_are
        What the list holds, if its numbers could be either.
    pairs_header
        The number of the line that heads the list, or `none`. Needed only if dsink asks.
    """
    listing = {"pairs": flags.sources.pairs(pairs), "pairs_are": pairs_are, "pairs_header": pairs_header}
    options = flags.load(input) | listing
    if detach:
        return _report_started(dsink.submit_paired(**options, out=out))
    return _solve(dsink.paired, **options, out=out)


def permutation_test(
    input: str,
    /,
    *,
    out: StoreFlag,
    control: str | None = None,
    permutations: int = DEFAULT_PERMUTATIONS,
    detach: DetachFlag = False,
    flags: PermutationFlags = PermutationFlags(),
) -> int:
    """Test whether each sample of points differs from a control by more than chance. The same command resumes it.

    Parameters
    ----------
    input
        Samples of points, with --by or --clouds, or a job file.
    control
        The id of the input's sample that is the control. Without it, --against must hold one sample.
    permutations
        How many each sample gets.
    """
    options = with_control(flags.load(input), control)
    options.update(permutations=permutations, seed=flags.sources.seed)
    del options["negatives"], options["unknown_bins"]  # These apply only to histograms.
    if detach:
        return _report_started(dsink.submit_permutation_test(**options, out=out))
    return _solve(dsink.permutation_test, **options, out=out)


def extend(
    store: str, new: str, /, *, sources: SourceFlags = Sources(), execution: ExecutionFlags = Execution()
) -> int:
    """Add rows to a finished matrix or graph, and solve only the new pairs. The same command again resumes it.

    Parameters
    ----------
    store
        The store, which has the cost and the settings.
    new
        The rows to add, as `run` reads them.
    """
    sources.require_no_cost()
    rows = sources.collection(new, *_kept_by(store))
    return _solve(dsink.extend, store, rows, **sources.leniency, **as_keywords(execution))


def resume(store: str, /, *, detach: bool = False, execution: ExecutionFlags = Execution()) -> int:
    """Finish a stopped job, from its store alone.

    Parameters
    ----------
    store
        The store, or a job file that names it and its cluster.
    detach
        Continue in the background, as `submit` does.
    """
    if detach:
        return _report_started(dsink.Job(store).resume(**as_keywords(execution)))
    return _solve(dsink.resume, store, **as_keywords(execution))


def _kept_by(store: str) -> tuple[Any, Any]:
    """A store's names for its bins, and its samples' annotations. A damaged one is left for `extend` to restore."""
    from dsink.kinds import open_store
    from dsink.storage.files import files_at

    inputs = open_store(files_at(store)).inputs
    try:
        return inputs.bin_names(), inputs.annotations("x")
    except DamagedStoreError:
        return None, None


def _report_started(job: "dsink.Job") -> int:
    """Print how to follow a job in the background, and return the exit code."""
    state = job.status().state
    if state == "complete":
        print(f"{job.path}: {state}")
    else:
        print(f"{job.path}: {state}; follow it with `dsink status --watch {job.path}`")
    return DONE


def _solve(function: Callable[..., Any], *arguments: Any, progress: bool | None, **options: Any) -> int:
    """Run a job to its end, print one line about it, and return the exit code."""
    # A command shows its progress from the start, unless it is given --no-progress.
    result = function(*arguments, **options, progress=progress is not False)
    status = result.status()
    flagged = f"{status.pairs_failed:,} flagged" if status.pairs_failed else "none flagged"
    work = f"{status.pairs_total:,} pairs"
    if isinstance(result, dsink.Neighbors):
        from dsink.problem.neighborhood import Neighborhood  # It loads NumPy, which the help does not need.

        work = f"{Neighborhood(result.k, result.radius)}, {result.pairs_solved:,} of {work} solved"
    elif isinstance(result, dsink.PermutationTest):
        work = f"{result.permutations:,} permutations each"
    print(f"{result.path}: {result.shape[0]:,} x {result.shape[1]:,}, {work}, {flagged}")
    return FLAGGED if status.pairs_failed else DONE
