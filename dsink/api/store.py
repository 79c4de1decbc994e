"""Looking at a store without solving."""

from typing import Any

from dsink.api.options import Place
from dsink.api.results.matrix import Result
from dsink.api.results.neighbors import Neighbors
from dsink.storage.files import files_at
from dsink.storage.lease import live_holder
from dsink.storage.manifest import read_manifest
from dsink.storage.progress import Status, current_status
from dsink.storage.store import Store


def open(store: Place, *, partial: bool = False) -> Result | Any:
    """The `Result` or `Neighbors` in a store. With `partial`, unsolved tiles read as NaN instead of raising."""
    return result_of(Store.open(files_at(store)), partial)


def result_of(store: Store, partial: bool = False) -> Result | Neighbors:
    return (Result if store.manifest.k is None else Neighbors)(store, partial)


def status(store: Place) -> Status:
    """How far the job in a store is, even if its inputs are still being copied."""
    files = files_at(store)
    manifest = read_manifest(files)
    if manifest is not None:
        return current_status(Store(files, manifest).tiles)
    if live_holder(files):
        return Status("running", 0, 0, 0, 0, 0)
    return Status("incomplete", 0, 0, 0, 0, 0, error="the run stopped while copying its inputs; repeat that run")
