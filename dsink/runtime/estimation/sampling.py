"""Drawing a small job from a large one."""

from dataclasses import replace

import numpy as np

from dsink.kinds.new_job import NewJob
from dsink.problem.settings import Settings
from dsink.samples.additions import SomeRows
from dsink.samples.base import Collection
from dsink.samples.clouds import Cloud
from dsink.samples.loaded import LoadedRows
from dsink.samples.rows import Rows


def sampled(job: NewJob, side: int) -> NewJob:
    """A job like this one, in memory, of at most about `side` squared pairs. Drawing it reads every row once."""
    problem = job.problem
    kind, x, y = job.kind.sample(problem, side)
    targets = None if problem.y is None or y is None else _rows_at(problem.y, y)
    return replace(job, problem=replace(problem, x=_rows_at(problem.x, x), y=targets), kind=kind)


def subsampled(sample: NewJob, max_points: int) -> NewJob:
    """A sample of clouds, with at most this many points of each. Histograms stay as they are."""
    problem = sample.problem
    if not problem.spec.is_between_clouds:
        return sample
    y = None if problem.y is None else _with_max_points(problem.y, max_points)
    return replace(sample, problem=replace(problem, x=_with_max_points(problem.x, max_points), y=y))


def with_settings(job: NewJob, settings: Settings) -> NewJob:
    """`settings` must have their reg already."""
    return replace(job, problem=replace(job.problem, spec=replace(job.problem.spec, settings=settings)))


def _rows_at(rows: Collection, positions: np.ndarray) -> LoadedRows:
    is_drawn = np.zeros(len(rows), bool)
    is_drawn[positions] = True
    return LoadedRows.of(SomeRows(rows, is_drawn, None))


def _with_max_points(collection: Collection, max_points: int) -> LoadedRows:
    rows = Rows.joined([*collection.blocks()])
    clouds = [
        Cloud(points, weights).subsample(max_points, 0)
        for points, weights in zip(rows.points or (), rows.split_weights(), strict=True)
    ]
    points = np.concatenate([cloud.points for cloud in clouds])
    weights = np.concatenate([cloud.weights for cloud in clouds])
    ends = np.cumsum([0, *(len(cloud.points) for cloud in clouds)])
    return LoadedRows(
        Rows.of_clouds(points, weights, ends, rows.totals), collection.name, annotations=collection.annotations
    )
