"""Making a store agree with its manifest before a run, after a killed extension or a loss of files."""

from typing import Any

from dsink.errors import warn
from dsink.storage.copying import write_axis
from dsink.storage.inputs import AXES
from dsink.storage.losses import Losses
from dsink.storage.manifest import drop_consolidated_metadata
from dsink.storage.metadata import fit_metadata, read_metadata
from dsink.storage.records import MARGINAL_ERRORS, RECORDS, STAGING
from dsink.storage.store import Store, writing
from dsink.tiling import tiles_in


def mend(store: Store) -> Store:
    """Restore all that follows from the manifest, and make unfinished each tile that lacks a file. Needs the lease.

    It raises if files of the inputs are lost, since only the user has those.
    """
    if store.manifest.staged:
        store = _move_into_place(store)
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
    return store.with_manifest(store.manifest)


def _move_into_place(store: Store) -> Store:
    """Replace the old tiles with the staged ones. After a kill this can be begun again. Needs the lease."""
    files = store.files
    drop_consolidated_metadata(files)
    files.delete_folder(RECORDS)
    files.delete_folder(MARGINAL_ERRORS)
    for name in store.tiles.layouts:
        # The old chunks go first, so that plain Zarr reads the fill value meanwhile, and never a misplaced one.
        files.delete_folder(f"{name}/c")
    fit_metadata(store.tiles)
    with files.batch() as batch:
        for tile in tiles_in(store.tiles.listed()):
            store.tiles.copy_files(tile, batch)
    return store.published(store.manifest.replace(staged=False))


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
