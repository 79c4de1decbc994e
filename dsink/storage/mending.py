"""Making a store agree with its manifest before a run, after a killed extension or a loss of files."""

from typing import Any

from dsink.errors import warn
from dsink.storage.copying import write_axis
from dsink.storage.inputs import AXES
from dsink.storage.joining import move_into_place
from dsink.storage.losses import Losses
from dsink.storage.metadata import fit_metadata, read_metadata
from dsink.storage.records import STAGING
from dsink.storage.store import Store, writing
from dsink.tiling import tiles_in


def mend(store: Store) -> Store:
    """Restore all that follows from the manifest, and make unfinished each tile that lacks a file. Needs the lease.

    It raises if files of the inputs are lost, since only the user has those.
    """
    if store.manifest.staged:
        store = move_into_place(store)
    store.files.delete_folder(STAGING)
    progress = store.tile_progress()
    losses = Losses.of(store.tiles, progress.done, progress.stats)
    if losses.inputs:
        raise losses.inputs
    fit_metadata(store.tiles)
    _fit_axes(store)
    if losses.tiles.any():
        warn(f"{losses.tiles.sum():,} finished tiles of {store.files.url} have lost files, and are solved again")
        store.tiles.revoke(*tiles_in(losses.tiles))
    return Store(store.files, store.manifest)


def _fit_axes(store: Store) -> None:
    """Give `row` and `column` the manifest's lengths, which they exceed if an extension was killed early."""
    damaged = store.inputs.sides_with_damaged_positions()
    root: Any
    for (side, axis), length in zip(AXES.items(), store.manifest.shape, strict=True):
        if side in damaged:
            store.files.delete_folder(axis)
            with writing(store.files, in_place=True) as root:
                write_axis(root, side, length, None)
        elif read_metadata(store.files, axis).get("shape") != [length]:
            with writing(store.files, in_place=True) as root:
                root[axis].resize((length,))
