"""Adding rows to a matrix. Until the new manifest is published, the store is the old one whatever else was written."""

import hashlib

import msgspec
import numpy as np

from dsink.errors import InputError
from dsink.problem.matrix import require_tile_count
from dsink.samples.base import Collection, stats_of_blocks
from dsink.storage.inputs import AXES, Inputs, append_rows
from dsink.storage.manifest import ids_digest, write_manifest
from dsink.storage.store import Store, collection_bytes, disk_bytes, require_room, writing


def fingerprint(rows: Collection) -> str:
    """A hash of the rows and their ids, by which the manifest remembers an extension."""
    ids = rows.ids and ids_digest([*rows.ids])
    return hashlib.sha256(f"{rows.stats.digest} {ids}".encode()).hexdigest()


def add_rows(store: Store, rows: Collection) -> Store:
    """The store with `rows` after those of x, and the tiles that they touch unfinished. Needs the lease."""
    old = store.manifest
    files = store.files
    if store.tile_progress().status(running=False).state != "complete":
        raise InputError(f"{files.url} is not finished; run `dsink resume` on it before adding other rows")
    if "x_ids" in old.hashes and rows.ids is None:
        raise InputError(f"the rows of {files.url} have ids, and the new rows have none; give them ids too")
    count = old.shape[0] + len(rows)
    shape = (count, count) if old.against_itself else (count, old.shape[1])
    manifest = msgspec.structs.replace(old, shape=shape, extensions=[*old.extensions, fingerprint(rows)])
    require_tile_count(manifest.tiling)
    require_room(files, manifest, disk_bytes(manifest) - disk_bytes(old) + collection_bytes(rows))
    store.inputs.check()

    hashes = dict(old.hashes)
    labels = np.arange(count)
    if "x_ids" in hashes:
        ids = [*store.inputs.ids("x"), *(rows.ids or ())]
        labels = np.array(ids, "T")
        hashes["x_ids"] = ids_digest(ids)
    with writing(files, in_place=True) as root:
        append_rows(root["inputs/x"], old.shape[0], rows)
        for side in ("x", "y") if old.against_itself else ("x",):
            root[AXES[side]].resize((count,))
            root[AXES[side]][old.shape[0] :] = labels[old.shape[0] :]
    hashes["x"] = stats_of_blocks(Inputs(files, manifest).blocks("x")).digest
    manifest = msgspec.structs.replace(manifest, hashes=hashes)
    write_manifest(files, manifest)
    return Store(files, manifest)
