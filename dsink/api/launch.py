"""Starting a new job, here or in the background: the same for a matrix and for a neighbour search."""

import shutil
import tempfile
import weakref
from contextlib import AbstractContextManager
from typing import TypeVar

from dsink.api.inputs import build_problem
from dsink.api.job import Job
from dsink.api.options import MatrixRequest, NeighborsRequest, Place
from dsink.api.results.base import StoredResult
from dsink.api.run import Runner, running
from dsink.errors import InputError
from dsink.problem.settings import DEFAULT_MAX_ITER
from dsink.storage.files import files_at
from dsink.storage.manifest import Manifest
from dsink.storage.store import Store, claim

Kind = TypeVar("Kind", bound=StoredResult)


class TemporaryFolder:
    """Removed when nothing refers to it. A copy sent to another process owns nothing."""

    def __init__(self) -> None:
        self.path = tempfile.mkdtemp(prefix="dsink-")
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


def compute(request: MatrixRequest, kind: type[Kind]) -> Kind:
    with running(request) as runner:
        if request.out is None and not runner.sees_temporary_folders:
            raise InputError("a job on a cluster needs out=, a place that every worker can reach")
        folder = TemporaryFolder() if request.out is None else None
        with _claim(request, folder.path if folder else request.out, runner) as (store, token):  # type: ignore[arg-type]
            return kind(runner.finish(store, token), keep_alive=folder)


def launch(request: MatrixRequest) -> Job:
    if request.out is None:
        raise InputError("submit needs out=, the store in which you will find the result")
    with running(request) as runner, _claim(request, request.out, runner) as (store, token):
        runner.start(store, token)
    return Job(request.out)


def _claim(request: MatrixRequest, place: Place, runner: Runner) -> AbstractContextManager[tuple[Store, str]]:
    files = files_at(place)
    k = (request.k or 0) if isinstance(request, NeighborsRequest) else None
    problem = build_problem(
        request.x,
        request.y,
        cost=request.cost,
        ids=request.ids,
        y_ids=request.y_ids,
        settings=request,
        tile=request.tile,
        k=k,
    )
    manifest = Manifest.of(problem, runner.execution.max_iter or DEFAULT_MAX_ITER)
    return claim(files, problem, manifest, request.overwrite, tile_matters=request.tile is not None)
