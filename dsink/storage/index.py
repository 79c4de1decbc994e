"""The store of an index: a job's inputs, and the arrays that a search has prepared for each row.

It has no tiles. As in an extended matrix, new rows go after the old, and count only once the manifest is published.
"""

import hashlib
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import numpy as np

from dsink.errors import DamagedStoreError, InputError
from dsink.problem.labeled_cost import COST, LabeledCost
from dsink.problem.problem import Problem
from dsink.problem.settings import Negatives, UnknownBins
from dsink.problem.spec import DistanceSpec
from dsink.samples.loaded import LoadedRows
from dsink.samples.rows import Rows
from dsink.storage.claiming import holding, require_same_job
from dsink.storage.copying import CHUNK_ENTRIES, NewInputs, create_array
from dsink.storage.extension import append_inputs, grown
from dsink.storage.files import Files
from dsink.storage.inputs import Inputs
from dsink.storage.manifest import INDEX, Manifest
from dsink.storage.space import collection_bytes, input_bytes, require_room
from dsink.storage.store import Store, TilesByKind, writing
from dsink.tiling import MAX_TILE

OWNER = "the index"

Prepared = Mapping[str, np.ndarray]  # Each array has an entry for each row.


class IndexContents(NamedTuple):
    """All that an index answers from, apart from what is prepared. The last two are how it reads later rows."""

    rows: LoadedRows
    labeled_cost: LabeledCost
    spec: DistanceSpec
    max_iter: int
    negatives: Negatives
    unknown_bins: UnknownBins


class _Attributes(msgspec.Struct):
    """Those of the `index` group. The fields are keys on disk."""

    negatives: Negatives
    unknown_bins: UnknownBins
    named_by_cost: bool


def write_index(
    files: Files, kinds: TilesByKind, contents: IndexContents, prepare: Callable[[], Prepared], overwrite: bool
) -> Store:
    """Make a store for the index, unless it is there already. `prepare` is called once the store is held."""
    new = NewInputs(Problem(contents.rows, None, contents.spec, contents.labeled_cost))
    wanted = Store(files, Manifest.of(new.problem, INDEX, contents.max_iter, {}, tile=MAX_TILE), kinds)
    with holding(wanted, input_bytes(new), overwrite, new.access) as (existing, _):
        if existing:
            require_same_job(existing, wanted)
            if _holds(existing, contents):
                return existing
        prepared = prepare()
        needed = input_bytes(new) + sum(array.nbytes for array in prepared.values())
        require_room(files, wanted.subject, needed, replacing=True)
        manifest = wanted.manifest.replace(hashes=wanted.manifest.hashes | _hashes(prepared))

        def write_prepared(root: Any) -> None:
            group = root.create_group(INDEX, attributes=msgspec.structs.asdict(_attributes(contents)))
            for name, array in prepared.items():
                _write_prepared(group, name, array)

        return wanted.with_manifest(manifest).create(new, write_prepared)


def _write_prepared(group: Any, name: str, array: np.ndarray) -> None:
    chunks = max(CHUNK_ENTRIES // max(math.prod(array.shape[1:]), 1), 1), *array.shape[1:]
    create_array(group, name, array.shape, array.dtype, chunks=chunks)[...] = array


def append_to_index(store: Store, rows: LoadedRows, prepared: Prepared, is_sound: bool) -> Store:
    """Put `rows` after the others. `prepared` covers the old rows and the new. Needs the lease.

    `is_sound` says that what the store has prepared was not found damaged.
    """
    files = store.files
    old = store.manifest
    stored = {name: array for name, array in prepared.items() if _key(name) in old.hashes}
    # What another process prepared may differ in its last bits, or be damaged. It is then replaced whole.
    is_same = _hashes({name: array[: old.shape[0]] for name, array in stored.items()}).items() <= old.hashes.items()
    start = old.shape[0] if is_same and is_sound else 0
    require_room(files, store.subject, collection_bytes(rows) + sum(array[start:].nbytes for array in stored.values()))
    with writing(files, in_place=True) as root:
        for name, array in stored.items():
            if start:
                root[_key(name)].resize(array.shape)
                root[_key(name)][start:] = array[start:]
            else:
                files.delete_folder(_key(name))
                _write_prepared(root[INDEX], name, array)
    hashes = {key: digest for key, digest in old.hashes.items() if not key.startswith(_key(""))} | _hashes(stored)
    return append_inputs(store.with_manifest(old.replace(hashes=hashes)), rows, grown(old, rows))


def read_index(store: Store) -> tuple[IndexContents, Prepared | None]:
    """Everything in the store, checked against the manifest's hashes. What is prepared is None if it is damaged."""
    files = store.files
    manifest = store.manifest
    if not store.is_index:
        raise InputError(f"{files.url} holds a job, and no index; open it with dsink.open")
    inputs = Inputs(files, manifest)
    labeled_cost = inputs.labeled_cost()
    ids = inputs.ids("x").tolist() if inputs.has_ids("x") else None
    rows = LoadedRows(Rows.joined([*inputs.blocks("x")]), OWNER, ids, inputs.annotations("x"), files.access())
    with inputs.checking("the rows"):
        if rows.stats.digest != manifest.hashes["x"]:
            raise ValueError("its hash differs")
        attributes = msgspec.convert(inputs.node(INDEX).attrs.asdict(), _Attributes)
    owner = COST if attributes.named_by_cost else OWNER
    labeled_cost = replace(labeled_cost, owner=owner)
    spec = DistanceSpec(labeled_cost.cost, manifest.median, manifest.settings)
    contents = IndexContents(rows, labeled_cost, spec, manifest.max_iter, attributes.negatives, attributes.unknown_bins)
    return contents, _read_prepared(inputs)


def _read_prepared(inputs: Inputs) -> Prepared | None:
    """It can all be computed again, so no damage to it keeps a user from the rows."""
    manifest = inputs.manifest
    keys = [key for key in manifest.hashes if key.startswith(_key(""))]
    with suppress(DamagedStoreError), inputs.checking("what is prepared"):
        prepared = {key.removeprefix(_key("")): inputs.node(key)[: manifest.shape[0]] for key in keys}
        if _hashes(prepared).items() <= manifest.hashes.items():
            return prepared
    return None


def _holds(store: Store, contents: IndexContents) -> bool:
    """Whether a store with the same rows, cost and settings is sound, and agrees with `contents` in all else."""
    try:
        stored, prepared = read_index(store)
    except DamagedStoreError:
        return False
    there, here = ((_attributes(each), each.max_iter, each.rows.annotations) for each in (stored, contents))
    return there == here and prepared is not None


def _attributes(contents: IndexContents) -> _Attributes:
    cost = contents.labeled_cost
    return _Attributes(contents.negatives, contents.unknown_bins, cost.owner == COST)


def _key(name: str) -> str:
    """A prepared array's path in the store, and its key among the manifest's hashes."""
    return f"{INDEX}/{name}"


def _hashes(prepared: Prepared) -> dict[str, str]:
    return {
        _key(name): hashlib.sha256(np.ascontiguousarray(array).data).hexdigest() for name, array in prepared.items()
    }
