"""Searching for nearest neighbours."""

from dsink.api.job import Job
from dsink.api.launch import compute, launch
from dsink.api.options import NeighborsRequest, takes
from dsink.api.results.neighbors import Neighbors


@takes(NeighborsRequest)
def neighbors(request: NeighborsRequest) -> Neighbors:
    """The k nearest rows of y to each row of x, or the k nearest other rows of x.

    The answer is that of the full matrix, up to ties within the accuracy promise. For `divergence` and
    `objective`, bounds rule out most pairs unsolved. Calling this again with the same `out` resumes the job.
    """
    return compute(request, Neighbors)


@takes(NeighborsRequest)
def submit_neighbors(request: NeighborsRequest) -> Job:
    """Start `neighbors` in the background, as `submit` starts `pairwise`."""
    return launch(request)
