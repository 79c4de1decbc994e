"""Opening a store, and creating one so that a kill at any moment leaves it usable."""

import asyncio
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import zarr
from rich import filesize
from zarr.storage import WrapperStore

from dsink.errors import DamagedStoreError, IncompleteError, InputError, StoreError
from dsink.problem.matrix import Problem
from dsink.storage.files import Files
from dsink.storage.inputs import AXES, Inputs, write_inputs
from dsink.storage.lease import lease
from dsink.storage.manifest import ROOT, Manifest, encode_root, read_manifest
from dsink.storage.neighbors import FAILURES, NeighborTiles
from dsink.storage.progress import SUMMARY, TileProgress
from dsink.storage.records import RECORDS, Tiles

INPUT_KEYS = ("inputs", *AXES.values())
FILE_BYTES = 4096  # what a file system spends on a small file


class Store:
    """One job in a store, as its manifest stood when it was opened."""

    def __init__(self, files: Files, manifest: Manifest) -> None:
        self.files, self.manifest = files, manifest
        self.tiles = (Tiles if manifest.k is None else NeighborTiles)(files, manifest)
        self.inputs = Inputs(files, manifest)

    @classmethod
    def open(cls, files: Files) -> "Store":
        manifest = read_manifest(files)
        if manifest is None:
            raise IncompleteError(
                f"the inputs have not all been copied into {files.url}; "
                "if the run that began it has stopped, repeat that run"
            )
        return cls(files, manifest)

    def with_max_iter(self, max_iter: int | None) -> "Store":
        """Record a new limit, so that later runs keep to it. Needs the lease."""
        if max_iter in (None, self.manifest.max_iter):
            return self
        manifest = msgspec.structs.replace(self.manifest, max_iter=max_iter)
        self.files.write(ROOT, encode_root(manifest))
        return Store(self.files, manifest)

    def tile_progress(self) -> TileProgress:
        return TileProgress.cached(self.tiles).reconcile()


def disk_bytes(manifest: Manifest) -> int:
    """What all the tiles take."""
    tiling = manifest.tiling
    value = 4 if manifest.settings.dtype == "float32" else 8
    chunk = tiling.size * (tiling.size * value if manifest.k is None else manifest.k * (value + 8))
    return math.prod(tiling.grid) * (chunk + FILE_BYTES) + tiling.tile_count * FILE_BYTES


def input_bytes(problem: Problem) -> int:
    """The most that the copy of the inputs takes."""
    entries = sum(rows.survey.entries for rows in (problem.x, problem.y) if rows is not None)
    return 12 * entries + sum(array.nbytes for array in problem.spec.cost.arrays().values())


def require_room(files: Files, manifest: Manifest, needed: float, replacing: bool = False) -> None:
    # Sizing the present files walks all of them, so it is done only if it could matter.
    if needed > files.room(replacing=False) and needed > (room := files.room(replacing)):
        raise InputError(
            f"the {manifest.shape[0]:,} x {manifest.shape[1]:,} matrix needs {filesize.decimal(int(needed))} more at "
            f"{files.url}, and {filesize.decimal(int(room))} is free; make room, or use another disk"
        )


@contextmanager
def claim(
    files: Files, problem: Problem, wanted: Manifest, overwrite: bool, tile_matters: bool
) -> Iterator[tuple[Store, str]]:
    """Hold a store for `problem`: a new one, or the one that the same job began. Yields it and the lease's token."""
    needed = disk_bytes(wanted) + input_bytes(problem)
    if files.is_blank():
        require_room(files, wanted, needed)
        try:
            files.create(ROOT, encode_root(None))
        except StoreError as error:
            raise InputError(f"{error}; choose a place that you can write to") from None
    _existing(files, overwrite)  # nothing, not even a lease, is written to a folder that is not ours
    with lease(files) as token:
        manifest = _existing(files, overwrite)
        if manifest is None:
            require_room(files, wanted, needed, replacing=True)
            store = _create(files, problem, wanted)
        elif differences := manifest.differences(wanted, tile_matters):
            raise InputError(
                f"{files.url} holds another job, which differs in {'; '.join(differences)}. "
                "Give another store, or replace this one with --overwrite (overwrite=True)"
            )
        else:
            store = _with_sound_inputs(Store(files, manifest), problem, wanted)
        del problem  # the workers read the store, and a large cost need not be held twice
        yield store, token


def _existing(files: Files, overwrite: bool) -> Manifest | None:
    """The job to be continued, if any."""
    try:
        manifest = read_manifest(files)
    except DamagedStoreError:
        if overwrite:
            return None
        raise
    return None if overwrite else manifest


def _create(files: Files, problem: Problem, manifest: Manifest) -> Store:
    """The manifest is withdrawn first and published last, so a store in between is never taken for a job."""
    files.write(ROOT, encode_root(None))
    files.delete(SUMMARY)
    for key in (RECORDS, FAILURES, "distances", "flags", "indices", *INPUT_KEYS):
        files.delete_folder(key)
    with writing(files) as root:
        root.require_group("work")
        Store(files, manifest).tiles.create_arrays(root)
        write_inputs(root, problem)
    files.write(ROOT, encode_root(manifest))
    return Store(files, manifest)


def _with_sound_inputs(store: Store, problem: Problem, wanted: Manifest) -> Store:
    """Copy the inputs again if the store's are damaged. The finished tiles stay."""
    try:
        store.inputs.check()
        return store
    except DamagedStoreError:
        for key in INPUT_KEYS:
            store.files.delete_folder(key)
    with writing(store.files) as root:
        write_inputs(root, problem)
    manifest = msgspec.structs.replace(store.manifest, hashes=wanted.hashes)
    store.files.write(ROOT, encode_root(manifest))
    return Store(store.files, manifest)


def fit_arrays(store: Store) -> None:
    """Give the arrays the manifest's shape, which an extension changes first. Needs the lease."""
    rows, columns = store.manifest.shape
    shapes = dict.fromkeys(store.tiles.layouts, store.tiles.array_shape) | {"row": (rows,), "column": (columns,)}
    with writing(store.files, in_place=True) as root:
        for name, shape in shapes.items():
            if (array := root.get(name)) is not None and array.shape != shape:
                array.resize(shape)


@contextmanager
def writing(files: Files, in_place: bool = False) -> Iterator[Any]:
    """The root group, to write to. `in_place` syncs each file before it replaces one that the manifest vouches for."""
    store = files.zarr_store(read_only=False)
    with files.reporting("write to"):
        yield zarr.open_group(_Durable(store, files) if in_place else store, mode="r+")
    if not in_place:
        files.sync()


class _Durable(WrapperStore):
    def __init__(self, store: Any, files: Files) -> None:
        super().__init__(store)
        self._files = files

    async def set(self, key: str, value: Any) -> None:
        await asyncio.to_thread(self._files.write, key, value.to_bytes())
