"""The Zarr metadata of the arrays that tiles are written to.

dsink reads tiles without it, and every other reader needs it. It follows from the manifest, so it can be made again.
"""

import json
from contextlib import suppress
from typing import Any

import zarr
from zarr.storage import MemoryStore

from dsink.storage.files import Files
from dsink.storage.manifest import ROOT, drop_consolidated_metadata
from dsink.storage.tiles import Tiles

Metadata = dict[str, Any]


def read_metadata(files: Files, node: str) -> Metadata:
    """The metadata of an array or a group. It is empty if its file is missing, or holds something else."""
    with suppress(ValueError):
        metadata = json.loads(files.read(f"{node}/{ROOT}") or b"")
        if isinstance(metadata, dict) and "node_type" in metadata:
            return metadata
    return {}


def with_attributes_kept(files: Files, node: str, metadata: Metadata) -> bytes:
    """`metadata` as a file to replace that of `node`, with the attributes that a user has added there."""
    attributes = read_metadata(files, node).get("attributes", {}) | metadata.get("attributes", {})
    return json.dumps(metadata | {"attributes": attributes}, indent=2).encode()


def damaged_metadata(tiles: Tiles, is_finished: bool) -> list[str]:
    """The key of each file of metadata that is missing, or with which Zarr would misread the tiles.

    An extension publishes its manifest before it fits the arrays to it. So an unfinished job's arrays may still be
    small, and those of a reader that opened the store earlier may be large.
    """
    damaged = []
    for node, expected in _expected(tiles).items():
        found = read_metadata(tiles.files, node)
        if tiles.manifest.staged and "chunk_grid" in found:
            found["chunk_grid"] = expected["chunk_grid"]
        is_short = is_finished and found.get("shape", []) < expected.get("shape", [])
        if is_short or _layout(found) != _layout(expected):
            damaged.append(f"{node}/{ROOT}")
    return damaged


def fit_metadata(tiles: Tiles) -> None:
    """Give each array the shape and the layout that the manifest calls for. Needs the lease."""
    files = tiles.files
    for node, expected in _expected(tiles).items():
        found = read_metadata(files, node)
        if found.get("shape") != expected.get("shape") or _layout(found) != _layout(expected):
            drop_consolidated_metadata(files)
            files.write(f"{node}/{ROOT}", with_attributes_kept(files, node, expected))


def _expected(tiles: Tiles) -> dict[str, Metadata]:
    """What a new store of the same manifest would have."""
    written: dict[str, Any] = {}
    tiles.create_arrays(zarr.create_group(MemoryStore(written)))
    return {node: json.loads(written[f"{node}/{ROOT}"].to_bytes()) for node in (*tiles.array_names, "work")}


def _layout(metadata: Metadata) -> list[Any]:
    """What decides how a chunk is read. The codecs' settings are left out, since Zarr's versions write them unalike."""
    codecs = [codec.get("name") for codec in metadata.get("codecs", [])]
    return [codecs, *map(metadata.get, ("node_type", "data_type", "fill_value", "chunk_grid"))]
