"""Adding rows to the inputs of a job or an index. They count only once the new manifest is published."""

import hashlib

import numpy as np

from dsink.labels import are_missing
from dsink.samples.additions import SomeRows, new_rows
from dsink.samples.base import Collection
from dsink.storage.copying import append_rows, write_axis
from dsink.storage.inputs import AXES, Inputs
from dsink.storage.manifest import Manifest, ids_digest
from dsink.storage.metadata import read_metadata
from dsink.storage.store import Store, writing


def fingerprint(rows: Collection) -> str:
    """A hash of the rows and their ids, by which the manifest remembers an extension."""
    ids = rows.ids and ids_digest([*rows.ids])
    return hashlib.sha256(f"{rows.stats.digest} {ids}".encode()).hexdigest()


def was_added(store: Store, rows: Collection) -> bool:
    """Whether an earlier extension added exactly these rows. It may have numbered them on from the old ones."""
    extensions = store.manifest.extensions
    count = store.manifest.shape[0]
    if are_missing(rows.ids) and store.inputs.has_ids("x") and len(rows) < count:
        numbered = SomeRows(rows, np.ones(len(rows), bool), [*map(str, range(count - len(rows), count))])
        return fingerprint(numbered) in extensions
    return fingerprint(rows) in extensions


def rows_new_to(store: Store, rows: Collection) -> Collection | None:
    """Those of `rows` that the store lacks, or None if it has them all."""
    inputs = store.inputs
    ids = inputs.ids("x").tolist() if inputs.has_ids("x") else None
    return new_rows(rows, store.manifest.shape[0], ids, lambda: inputs.blocks("x"), store.files.url)


def grown(old: Manifest, rows: Collection) -> Manifest:
    """The manifest with `rows` after those of x, except that its hashes are still the old ones."""
    count = old.shape[0] + len(rows)
    shape = (count, count) if old.against_itself else (count, old.shape[1])
    return old.replace(
        shape=shape,
        extensions=[*old.extensions, fingerprint(rows)],
        has_empty_rows=old.has_empty_rows or rows.stats.has_empty_rows,
    )


def append_inputs(store: Store, rows: Collection, manifest: Manifest, keeps_ids: bool = True) -> Store:
    """Write `rows` and their ids after those of x, and then publish the `grown` manifest with its new hashes.

    If only the new rows have ids, the old ones get their positions as ids.
    """
    old = store.manifest
    files = store.files
    count = manifest.shape[0]
    hashes = dict(old.hashes)
    ids = [*map(str, store.inputs.ids("x")), *rows.ids] if rows.ids and keeps_ids else None
    if ids:
        hashes["x_ids"] = ids_digest(ids)
    labels = np.array(ids, "T") if ids else np.arange(count)
    damaged = store.inputs.sides_with_damaged_positions()
    files.restrict(rows.access)
    with writing(files, in_place=True) as root:
        append_rows(root["inputs/x"], old.shape[0], rows)
        for side in ("x", "y") if old.against_itself else ("x",):
            axis = AXES[side]
            if side not in damaged and bool(ids) == store.inputs.has_ids("x"):
                root[axis].resize((count,))
                root[axis][old.shape[0] :] = labels[old.shape[0] :]
            else:  # The axis holds positions, which follow from the manifest, so a kill here loses nothing.
                notes = read_metadata(files, axis).get("attributes", {})
                files.delete_folder(axis)
                write_axis(root, side, count, ids)
                root[axis].attrs.update(notes)
    hashes["x"] = Inputs(files, manifest).digest("x")
    return store.published(manifest.replace(hashes=hashes))
