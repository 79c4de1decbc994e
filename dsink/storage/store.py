"""Opening a store, and creating one so that a kill at any moment leaves it usable."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, assert_never

import zarr

from dsink.errors import IncompleteError, InputError
from dsink.problem.problem import Problem
from dsink.storage.copying import write_inputs
from dsink.storage.files import Files
from dsink.storage.inputs import AXES, Inputs
from dsink.storage.manifest import (
    ROOT,
    Manifest,
    drop_consolidated_metadata,
    read_manifest,
    unfinished_root,
    write_manifest,
)
from dsink.storage.matrix import MatrixTiles
from dsink.storage.neighbors import FAILURES, HALVES, NeighborTiles
from dsink.storage.pairs import PairTiles
from dsink.storage.progress import LOGS, SUMMARY, TileProgress
from dsink.storage.records import MARGINAL_ERRORS, RECORDS, STAGING
from dsink.storage.tiles import Tiles
from dsink.storage.zarr_store import ZarrStore

INPUT_KEYS = ("inputs", *AXES.values())
REPLAY = "work/replay"  # Where damaged inputs are made again.
INDEX = "index"  # The group of what an index has prepared for its rows.
RESULT_KEYS = ("distances", "flags", "indices", "counts")
JOB_KEYS = (RECORDS, FAILURES, HALVES, MARGINAL_ERRORS, STAGING, REPLAY, LOGS, INDEX, *RESULT_KEYS, *INPUT_KEYS)


class Store:
    """One job in a store, as its manifest stood when it was opened."""

    def __init__(self, files: Files, manifest: Manifest) -> None:
        self.files = files
        self.manifest = manifest
        self.inputs = Inputs(files, manifest)

    @classmethod
    def open(cls, files: Files) -> "Store":
        """The job in a store. This refuses an index, which is no job."""
        manifest = published_manifest(files)
        if manifest.kind == "index":
            raise _holds_no_job(files)
        return cls(files, manifest)

    @cached_property
    def tiles(self) -> Tiles[Any]:
        return _tiles_of(self.files, self.manifest)

    def current(self) -> "Store":
        """The same rows of the same job, in the tiles that they have now. An extension may have joined those."""
        known = self.manifest
        now = read_manifest(self.files)
        if now is None or now.job_id != known.job_id or (now.tile, now.staged) == (known.tile, known.staged):
            return self
        return Store(self.files, known.replace(tile=now.tile, staged=now.staged))

    def with_max_iter(self, max_iter: int | None) -> "Store":
        """Record a new limit, so that later runs keep to it. Needs the lease."""
        if max_iter in (None, self.manifest.max_iter):
            return self
        manifest = self.manifest.replace(max_iter=max_iter)
        write_manifest(self.files, manifest)
        return Store(self.files, manifest)

    def tile_progress(self) -> TileProgress:
        """Which tiles are finished, according to their records."""
        return TileProgress.cached(self.tiles).reconcile()


def published_manifest(files: Files) -> Manifest:
    """The manifest of a store whose creation has finished."""
    manifest = read_manifest(files)
    if manifest is None:
        raise IncompleteError(
            f"the inputs have not all been copied into {files.url}; "
            "if the run that began it has stopped, repeat that run"
        )
    return manifest


def _holds_no_job(files: Files) -> InputError:
    return InputError(f"{files.url} holds an index, and no job; use `dsink query` or dsink.Index.open on it")


def _tiles_of(files: Files, manifest: Manifest) -> Tiles[Any]:
    match manifest.kind:
        case "matrix":
            return MatrixTiles(files, manifest)
        case "neighbors":
            return NeighborTiles(files, manifest)
        case "pairs":
            return PairTiles(files, manifest)
        case "index":
            raise _holds_no_job(files)
        case unknown:
            assert_never(unknown)


def create(
    files: Files, problem: Problem, manifest: Manifest, create_arrays: Callable[[Any], None] | None = None
) -> Store:
    """Replace whatever the store holds with a new job.

    The manifest is withdrawn first and published last, so a store in between is never taken for a job.
    A store with no tiles gives `create_arrays`, which is called with the root group.
    """
    files.write(ROOT, unfinished_root())
    files.delete(SUMMARY)
    for key in JOB_KEYS:
        files.delete_folder(key)
    with writing(files) as root:
        (create_arrays or Store(files, manifest).tiles.create_arrays)(root)
        write_inputs(root, problem)
    write_manifest(files, manifest)
    return Store(files, manifest)


@contextmanager
def writing(files: Files, in_place: bool = False) -> Iterator[Any]:
    """The root group, to write to. All that is written is on the disk when the block ends.

    Use `in_place` to change files that a published manifest relies on. Each is then synced before it replaces the
    old one, so that a power cut leaves one or the other.
    """
    drop_consolidated_metadata(files)
    store = ZarrStore(files, files.write if in_place else files.write_unsynced)
    with files.reporting("write to"):
        yield zarr.open_group(store, mode="r+")
    if not in_place:
        files.sync()
