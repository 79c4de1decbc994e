"""Taking a store for a job: a new one, or the one that the same job began."""

from collections.abc import Iterator
from contextlib import contextmanager

from dsink.access import Access
from dsink.errors import DamagedStoreError, InputError, StoreError
from dsink.problem.problem import Problem
from dsink.storage.copying import write_annotations
from dsink.storage.files import Files
from dsink.storage.lease import lease
from dsink.storage.manifest import ROOT, Manifest, read_manifest, unfinished_root
from dsink.storage.restoring import may_have_begun, restore_from_run
from dsink.storage.space import disk_bytes, input_bytes, require_room
from dsink.storage.store import Store, create, writing


@contextmanager
def claim(files: Files, problem: Problem, wanted: Manifest, overwrite: bool) -> Iterator[tuple[Store, str]]:
    """Hold a store for `problem`: a new one, or the one that the same job began. Yields it and the lease's token."""
    needed = disk_bytes(wanted) + input_bytes(problem)
    with holding(files, wanted, needed, overwrite, problem.access) as (manifest, token):
        if manifest is None:
            require_room(files, wanted, needed, replacing=True)
            store = create(files, problem, wanted)
        else:
            store = _continued(Store(files, manifest), problem, wanted)
        del problem  # The workers read the store, and a large cost need not be held twice.
        yield store, token


@contextmanager
def holding(
    files: Files, wanted: Manifest, needed: int, overwrite: bool, access: Access
) -> Iterator[tuple[Manifest | None, str]]:
    """Hold the lease of a store that may be new. Yields the manifest of what is to be kept in it, and the token.

    The store is first closed to all who may not read the files that it is to copy.
    """
    if files.is_blank():
        require_room(files, wanted, needed)
        try:
            files.create(ROOT, unfinished_root())
        except StoreError as error:
            raise InputError(f"{error}; choose a place that you can write to") from None
    _existing(files, overwrite)  # Refuses a folder that is not ours before even a lease is written to it.
    with lease(files) as token:
        files.restrict(access)
        yield _existing(files, overwrite), token


def require_same_job(files: Files, manifest: Manifest, wanted: Manifest) -> None:
    if differences := manifest.differences(wanted):
        raise InputError(
            f"{files.url} holds another {'index' if manifest.kind == wanted.kind == 'index' else 'job'}, which differs "
            f"in {'; '.join(differences)}. Give another store, or replace this one with --overwrite (overwrite=True)"
        )


def _existing(files: Files, overwrite: bool) -> Manifest | None:
    """The manifest of the job to be continued, if there is one."""
    try:
        manifest = read_manifest(files)
    except DamagedStoreError:
        if overwrite:
            return None
        raise
    return None if overwrite else manifest


def _continued(store: Store, problem: Problem, wanted: Manifest) -> Store:
    """The store with sound inputs, if it holds the job that is `wanted`."""
    url = store.files.url
    if may_have_begun(store.manifest, wanted):
        if not store.inputs.is_sound():
            return restore_from_run(store, problem, wanted)
        if store.inputs.digest("x", wanted.shape[0]) == wanted.hashes["x"]:
            raise InputError(
                f"{url} holds this job, extended from {wanted.shape[0]:,} to {store.manifest.shape[0]:,} rows; "
                "open it, finish it with `dsink resume`, or give another store"
            )
    require_same_job(store.files, store.manifest, wanted)
    if not store.inputs.is_sound():
        return restore_from_run(store, problem, wanted)
    _update_annotations(store, problem)
    return store


def _update_annotations(store: Store, problem: Problem) -> None:
    """No value depends on a sample's columns, so a run that is repeated with corrected ones keeps its tiles."""
    for side, rows in (("x", problem.x), ("y", problem.y)):
        if rows is not None and rows.annotations is not None and rows.annotations != store.inputs.annotations(side):
            with writing(store.files, in_place=True) as root:
                write_annotations(root[f"inputs/{side}"], 0, rows.annotations)
