"""Taking a store for a job: a new one, or the one that the same job began."""

from collections.abc import Iterator
from contextlib import contextmanager

from dsink.access import Access
from dsink.errors import DamagedStoreError, InputError, StoreError
from dsink.problem.problem import Problem
from dsink.storage.copying import NewInputs, write_annotations
from dsink.storage.lease import lease
from dsink.storage.manifest import ROOT, read_manifest, unfinished_root
from dsink.storage.restoring import may_have_begun, restore_from_run
from dsink.storage.space import input_bytes, require_room
from dsink.storage.store import Store, writing


@contextmanager
def claim(wanted: Store, new: NewInputs, overwrite: bool) -> Iterator[tuple[Store, str]]:
    """Create the `wanted` store, or open the one that the same job began. Yields it and its lease's token."""
    needed = wanted.tiles.disk_bytes() + input_bytes(new)
    with holding(wanted, needed, overwrite, new.access) as (existing, token):
        if existing is None:
            require_room(wanted.files, wanted.subject, needed, replacing=True)
            store = wanted.create(new)
        else:
            store = _continued(existing, wanted, new)
        del new  # The workers read the store, and a large cost need not be held twice.
        yield store, token


@contextmanager
def holding(wanted: Store, needed: int, overwrite: bool, access: Access) -> Iterator[tuple[Store | None, str]]:
    """Hold the lease of a store that may be new. Yields what is to be kept in it, and the token.

    The store is first closed to all who may not read the files that it is to copy.
    """
    files = wanted.files
    if files.is_blank():
        require_room(files, wanted.subject, needed)
        try:
            files.create(ROOT, unfinished_root())
        except StoreError as error:
            raise InputError(f"{error}; choose a place that you can write to") from None
    _existing(wanted, overwrite)  # This refuses a folder that is not ours before even a lease is written to it.
    with lease(files) as token:
        files.restrict(access)
        yield _existing(wanted, overwrite), token


def require_same_job(store: Store, wanted: Store) -> None:
    if differences := store.manifest.differences(wanted.manifest):
        noun = "index" if store.is_index and wanted.is_index else "job"
        raise InputError(
            f"{store.files.url} holds another {noun}, which differs in {'; '.join(differences)}. "
            "Give another store, or replace this one with --overwrite (overwrite=True)"
        )


def _existing(wanted: Store, overwrite: bool) -> Store | None:
    """The job to be continued, if there is one."""
    try:
        manifest = read_manifest(wanted.files, wanted.kinds)
    except DamagedStoreError:
        if overwrite:
            return None
        raise
    return None if overwrite or manifest is None else wanted.with_manifest(manifest)


def _continued(store: Store, wanted: Store, new: NewInputs) -> Store:
    """The store with sound inputs, if it holds the job that is `wanted`."""
    count = wanted.manifest.shape[0]
    if may_have_begun(store.manifest, wanted.manifest):
        if not store.inputs.is_sound():
            return restore_from_run(store, new, wanted.manifest)
        if store.inputs.digest("x", count) == wanted.manifest.hashes["x"]:
            raise InputError(
                f"{store.files.url} holds this job, extended from {count:,} to {store.manifest.shape[0]:,} rows; "
                "open it, finish it with `dsink resume`, or give another store"
            )
    require_same_job(store, wanted)
    if not store.inputs.is_sound():
        return restore_from_run(store, new, wanted.manifest)
    _update_annotations(store, new.problem)
    return store


def _update_annotations(store: Store, problem: Problem) -> None:
    """No value depends on a sample's columns, so a run that is repeated with corrected ones keeps its tiles."""
    for side, rows in (("x", problem.x), ("y", problem.y)):
        if rows is not None and rows.annotations is not None and rows.annotations != store.inputs.annotations(side):
            with writing(store.files, in_place=True) as root:
                write_annotations(root[f"inputs/{side}"], 0, rows.annotations)
