"""Opening a store, and creating one so that a kill at any moment leaves it usable."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import zarr

from dsink.errors import IncompleteError, InputError
from dsink.storage.copying import NewInputs, write_inputs
from dsink.storage.files import Files
from dsink.storage.inputs import AXES, Inputs
from dsink.storage.manifest import (
    INDEX,
    ROOT,
    Manifest,
    drop_consolidated_metadata,
    read_manifest,
    unfinished_root,
    write_manifest,
)
from dsink.storage.progress import LOGS, SUMMARY, TileProgress
from dsink.storage.records import MARGINAL_ERRORS, RECORDS, STAGING
from dsink.storage.tiles import Tiles
from dsink.storage.zarr_store import ZarrStore

INPUT_KEYS = ("inputs", *AXES.values())
REPLAY = "work/replay"  # Where damaged inputs are made again.
JOB_KEYS = (RECORDS, MARGINAL_ERRORS, STAGING, REPLAY, LOGS, INDEX, "distances", "flags", *INPUT_KEYS)

TilesByKind = Mapping[str, type[Tiles[Any]]]


class Store:
    """One job or index in a store, as its manifest stood when it was opened. `kinds` has every kind that is known."""

    def __init__(self, files: Files, manifest: Manifest, kinds: TilesByKind) -> None:
        self.files = files
        self.manifest = manifest
        self.kinds = kinds

    @classmethod
    def open(cls, files: Files, kinds: TilesByKind) -> "Store":
        """A store whose creation has finished."""
        manifest = read_manifest(files, kinds)
        if manifest is None:
            raise IncompleteError(
                f"the inputs have not all been copied into {files.url}; "
                "if the run that began it has stopped, repeat that run"
            )
        return cls(files, manifest, kinds)

    @property
    def is_index(self) -> bool:
        return self.manifest.kind == INDEX

    @cached_property
    def tiles(self) -> Tiles[Any]:
        if self.is_index:
            raise InputError(
                f"{self.files.url} holds an index, and no job; use `dsink query` or dsink.Index.open on it"
            )
        return self.kinds[self.manifest.kind](self.files, self.manifest)

    @cached_property
    def inputs(self) -> Inputs:
        return Inputs(self.files, self.manifest) if self.is_index else self.tiles.inputs

    @property
    def subject(self) -> str:
        """What the store holds, for a message."""
        return f"the index of {self.manifest.shape[0]:,} rows" if self.is_index else self.tiles.subject

    def with_manifest(self, manifest: Manifest) -> "Store":
        """The same files, as this manifest describes them."""
        return Store(self.files, manifest, self.kinds)

    def published(self, manifest: Manifest) -> "Store":
        """As `with_manifest`, once that has been written. Needs the lease."""
        write_manifest(self.files, manifest)
        return self.with_manifest(manifest)

    def current(self) -> "Store":
        """The same rows of the same job, in the tiles that they have now. An extension may have joined those."""
        known = self.manifest
        now = read_manifest(self.files)
        if now is None or now.job_id != known.job_id or (now.tile, now.staged) == (known.tile, known.staged):
            return self
        return self.with_manifest(known.replace(tile=now.tile, staged=now.staged))

    def with_max_iter(self, max_iter: int | None) -> "Store":
        """Record a new limit, so that later runs keep to it. Needs the lease."""
        if max_iter in (None, self.manifest.max_iter):
            return self
        return self.published(self.manifest.replace(max_iter=max_iter))

    def tile_progress(self) -> TileProgress:
        """Which tiles are finished, according to their records."""
        return TileProgress.cached(self.tiles).reconcile()

    def create(self, new: NewInputs, create_arrays: Callable[[Any], None] | None = None) -> "Store":
        """Replace whatever the files hold with this new job. An index gives `create_arrays`, which takes the root.

        The manifest is withdrawn first and published last, so a store in between is never taken for a job.
        """
        files = self.files
        files.write(ROOT, unfinished_root())
        files.delete(SUMMARY)
        for key in (*JOB_KEYS, *(folder for tiles in self.kinds.values() for folder in tiles.folders)):
            files.delete_folder(key)
        with writing(files) as root:
            (create_arrays or self.tiles.create_arrays)(root)
            write_inputs(root, new)
        return self.published(self.manifest)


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
