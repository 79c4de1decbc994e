"""Computing a matrix, and coming back to one."""

from typing import Any

from dsink.api.job import Job
from dsink.api.launch import compute, launch
from dsink.api.options import MatrixRequest, ResumeRequest, takes
from dsink.api.results.matrix import Result
from dsink.api.run import running
from dsink.api.store import result_of
from dsink.storage.files import files_at
from dsink.storage.lease import lease
from dsink.storage.store import Store


@takes(MatrixRequest)
def pairwise(request: MatrixRequest) -> Result:
    """The Sinkhorn distance from every row of x to every row of y, or of x.

    With M the cost and a and b two rows scaled to sum 1, the plan P minimises
    `<P, M> + reg * KL(P | a x b)`, and the default value is `<P, M>`. Each value is within
    `1e-3 * |true| + 1e-4 * median(M)` of the converged one, or else is NaN and flagged.
    Calling this again with the same `out` resumes the job.
    """
    return compute(request, Result)


@takes(MatrixRequest)
def submit(request: MatrixRequest) -> Job:
    """Start `pairwise` in the background, and return once the inputs are in the store, which `out` must name.

    The job goes on when this process ends, and when any or all of the workers die. On a running cluster it is
    driven from the scheduler's machine, and otherwise from a process of its own on this one.
    """
    return launch(request)


@takes(ResumeRequest)
def resume(request: ResumeRequest) -> Result | Any:
    """Finish the job in a store, from what the store holds. No finished tile is solved again."""
    files = files_at(request.store)
    Store.open(files)  # nothing is written to a folder that is not a store
    with running(request) as runner, lease(files) as token:
        return result_of(runner.finish(Store.open(files), token))
