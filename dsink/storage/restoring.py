"""Restoring a damaged copy of the inputs, when the user repeats the commands that made the store.

The commands are replayed on a second store inside the first, which has no tiles. Its inputs replace the damaged ones
only once they have the recorded hashes, so a wrong file changes nothing.
"""

from dsink.errors import DamagedStoreError, InputError, warn
from dsink.samples.base import Collection
from dsink.storage.copying import NewInputs
from dsink.storage.extension import append_inputs, fingerprint, grown, rows_new_to
from dsink.storage.files import Files, files_at
from dsink.storage.manifest import ROOT, Manifest, drop_consolidated_metadata, read_manifest
from dsink.storage.metadata import read_metadata, with_attributes_kept
from dsink.storage.space import input_bytes, require_room
from dsink.storage.store import INPUT_KEYS, REPLAY, Store


def may_have_begun(manifest: Manifest, wanted: Manifest) -> bool:
    """Whether `wanted` could be the job that was extended into that of `manifest`. Only the rows can still differ."""
    if not manifest.extensions or wanted.shape[0] >= manifest.shape[0]:
        return False
    hashes = {key: digest for key, digest in manifest.hashes.items() if key != "x_ids"}
    hashes |= {key: digest for key, digest in wanted.hashes.items() if key in ("x", "x_ids") and key in manifest.hashes}
    return not manifest.replace(shape=wanted.shape, tile=wanted.tile, hashes=hashes, extensions=[]).differences(wanted)


def restore_from_run(store: Store, new: NewInputs, wanted: Manifest) -> Store:
    """The store with sound inputs. It raises if the rows of extensions are needed too. Needs the lease."""
    require_room(store.files, store.subject, input_bytes(new))
    replay = Store(_replay_files(store), wanted, store.kinds).create(new)
    if wanted.shape == store.manifest.shape:
        return _adopt(store, replay)
    if not store.inputs.has_sound_rows():
        raise _more_to_repeat(store, replay)
    if store.inputs.digest("x", wanted.shape[0]) != wanted.hashes["x"]:
        store.files.delete_folder(REPLAY)
        raise InputError(f"these are not the rows with which {store.files.url} began; repeat its original run")
    warn(f"the inputs of {store.files.url} are restored; it has been extended to {store.manifest.shape[0]:,} rows")
    return _adopt(store, replay, keeps_rows=True)


def replay_under_way(store: Store) -> Store | None:
    """The second store, if the original run has been repeated and extensions are still to be. Needs the lease."""
    files = _replay_files(store)
    if files.read(ROOT) is None:
        return None
    manifest = read_manifest(files)
    if manifest is None or store.inputs.is_sound():
        store.files.delete_folder(REPLAY)
        return None
    return Store(files, manifest, store.kinds)


def restore_from_extension(store: Store, replay: Store, rows: Collection) -> Store:
    """The store with sound inputs. It raises if later extensions are needed too. Needs the lease."""
    extensions = store.manifest.extensions
    repeated = len(replay.manifest.extensions)
    expected = extensions[repeated : repeated + 1]
    added = rows if fingerprint(rows) in extensions else rows_new_to(replay, rows)
    if added is not None and expected == [fingerprint(added)]:
        replay = append_inputs(replay, added, grown(replay.manifest, added), keeps_ids=store.inputs.has_ids("x"))
    if replay.manifest.extensions != extensions:
        raise _more_to_repeat(store, replay)
    recorded = store.manifest.hashes
    if any(recorded.get(key) != replay.manifest.hashes.get(key) for key in ("x", "x_ids")):
        store.files.delete_folder(REPLAY)
        raise InputError(
            f"the run that was repeated on {store.files.url} had other rows than the original, so nothing is "
            "restored; begin again with the original run"
        )
    return _adopt(store, replay)


def _replay_files(store: Store) -> Files:
    return files_at(f"{store.files.url}/{REPLAY}")


def _more_to_repeat(store: Store, replay: Store) -> DamagedStoreError:
    rows = replay.manifest.shape[0]
    return DamagedStoreError(
        f"{rows:,} of the {store.manifest.shape[0]:,} rows of {store.files.url} are restored so far; now repeat "
        f"`dsink extend` number {len(replay.manifest.extensions) + 1:,} of {len(store.manifest.extensions):,}, "
        f"which added the rows from {rows:,} on"
    )


def _adopt(store: Store, replay: Store, keeps_rows: bool = False) -> Store:
    """Replace the store's inputs with the replay's. The tiles and the user's attributes stay."""
    files = store.files
    row_folders = ("inputs/x/", "row/", "column/") if store.manifest.against_itself else ("inputs/x/", "row/")
    kept = row_folders if keeps_rows else ()
    old, new = ({key for key in _input_keys(each.files) if not key.startswith(kept)} for each in (store, replay))
    drop_consolidated_metadata(files)
    with files.batch() as batch:
        for key in old - new:
            batch.delete(key)
        for key in new:
            node = key.removesuffix(f"/{ROOT}")
            if node == key:
                batch.write(key, replay.files.read(key) or b"")
            else:
                batch.write(key, with_attributes_kept(files, node, read_metadata(replay.files, node)))
    # The last bits of a cost that Features measures vary from machine to machine.
    store = store.published(
        store.manifest.replace(hashes=store.manifest.hashes | {"cost": replay.manifest.hashes["cost"]})
    )
    files.delete_folder(REPLAY)
    return store


def _input_keys(files: Files) -> list[str]:
    return [f"{folder}/{key}" for folder in INPUT_KEYS for key, _ in files.sizes(folder)]
