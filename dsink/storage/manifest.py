"""The manifest: what a store holds, and every setting that affects a value.

It is the `dsink` attribute of the store's root group. All else in that group's metadata belongs to the user or to a
later dsink, and is kept when the manifest changes.
"""

import hashlib
import json
import math
import uuid
from collections.abc import Container, Iterable
from contextlib import suppress
from dataclasses import asdict, fields
from typing import Any, get_args

import msgspec
import numpy as np

from dsink.errors import DamagedStoreError, InputError
from dsink.problem.problem import Problem
from dsink.problem.settings import Dtype, Settings, Value
from dsink.samples.base import Collection
from dsink.storage.files import Files
from dsink.version import __version__

FORMAT = 3  # Every manifest is written with this, the newest.
ROOT = "zarr.json"
CONSOLIDATED = "consolidated_metadata"

INDEX = "index"  # What stands for the kind in the manifest of an index, which is no job.


class Manifest(msgspec.Struct, frozen=True):
    """The description of a job. The fields are keys on disk, and docs/reference/store.md explains them."""

    format: int
    kind: str
    job_id: str
    version: str
    shape: tuple[int, int]
    tile: int
    mirrored: bool
    bins: int
    settings: Settings
    median: float
    cost: dict[str, Any]
    hashes: dict[str, str]  # Of x and the cost, and of y, the ids and the kind's own inputs where there are any.
    max_iter: int
    # A store of format 1 lacks some of these.
    extensions: list[str] = []  # A hash of each extension's rows, so that none is added twice.
    tile_given: bool = False  # Whether the user chose the tile.
    staged: bool = False  # Whether the tiles are in the staging folder, where an extension has joined them.
    pair_seconds: float | None = None  # Roughly one core's time for a pair.
    has_empty_rows: bool = False
    options: dict[str, Any] = {}  # The keys that only the kind knows. On disk they stand beside the others.

    @classmethod
    def of(
        cls,
        problem: Problem,
        kind: str,
        max_iter: int,
        extra_hashes: dict[str, str],
        mirrored: bool = False,
        **fields: Any,
    ) -> "Manifest":
        """The manifest of a new store, with an id of its own."""
        spec = problem.spec
        hashes = {"cost": problem.labeled_cost.digest, **_hashes("x", problem.x), **_hashes("y", problem.y)}
        return cls(
            format=FORMAT,
            kind=kind,
            job_id=uuid.uuid4().hex,
            version=__version__,
            shape=problem.shape,
            mirrored=mirrored,
            bins=problem.bins,
            settings=spec.settings,
            median=spec.median,
            cost=spec.cost.description(),
            hashes=hashes | extra_hashes,
            max_iter=max_iter,
            has_empty_rows=any(rows.stats.has_empty_rows for rows in problem.collections),
            **fields,
        )

    def replace(self, **changes: Any) -> "Manifest":
        """A copy with these changes, in the newest format, since an earlier one may not be able to describe them."""
        return msgspec.structs.replace(self, **changes, format=FORMAT)

    def option(self, name: str, expected: Any) -> Any:
        """One of the kind's options, which must be of the `expected` type. One that is missing is None."""
        try:
            return msgspec.convert(self.options.get(name), expected)
        except msgspec.ValidationError as error:
            raise DamagedStoreError(f"the attribute {name} of the store is damaged: {error}") from None

    @property
    def holds_clouds(self) -> bool:
        return self.cost["kind"] == "clouds"

    @property
    def against_itself(self) -> bool:
        return "y" not in self.hashes

    def differences(self, wanted: "Manifest") -> list[str]:
        """Each way in which the job `wanted` differs from this one, in words for an error message."""
        if self.kind != wanted.kind:
            return [f"its kind ({self.kind} there, {wanted.kind} here)"]
        names = {"x": "the input", "y": "the second input", "x_ids": "the ids", "y_ids": "the second input's ids"}
        keys = [key for key in wanted.hashes | self.hashes if key != "cost" and not key.startswith(f"{INDEX}/")]
        found = [names.get(key, f"the {key}") for key in keys if self.hashes.get(key) != wanted.hashes.get(key)]
        if self.shape != wanted.shape and not found:
            found.append("the number of rows")
        if self.cost != wanted.cost:
            found.append(f"the cost ({_describe(self.cost)} there, {_describe(wanted.cost)} here)")
        elif self.hashes["cost"] != wanted.hashes["cost"] and (self.extensions or not self.cost.get("features")):
            # A cost that Features measures is not compared, since its last bits vary from machine to machine.
            found.append("the cost's numbers")
        there = asdict(self.settings) | {"tile": self.tile} | {name: self.options.get(name) for name in wanted.options}
        here = asdict(wanted.settings) | {"tile": wanted.tile} | wanted.options
        skipped = {"reg" if there["lam"] and here["lam"] else "lam"}  # Each follows from the other and the median.
        if not wanted.tile_given or (self.extensions and not self.tile_given):  # An extension may change the tile.
            skipped.add("tile")
        for name in there:
            if name not in skipped and not _same(there[name], here[name]):
                found.append(f"{name} ({there[name]} there, {here[name]} here)")
        return found


def _same(first: Any, second: Any) -> bool:
    both_floats = isinstance(first, float) and isinstance(second, float)
    return math.isclose(first, second, rel_tol=1e-12) if both_floats else first == second


def _describe(cost: dict[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in cost.items() if value is not None)


def ids_digest(ids: list[str]) -> str:
    return hashlib.sha256(msgspec.json.encode(ids)).hexdigest()


def integers_digest(blocks: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for block in blocks:
        digest.update(np.ascontiguousarray(block, "<i8").data)
    return digest.hexdigest()


def _hashes(side: str, rows: Collection | None) -> dict[str, str]:
    if rows is None:
        return {}
    hashes = {side: rows.stats.digest}
    if rows.ids is not None:
        hashes[f"{side}_ids"] = ids_digest([*rows.ids])
    return hashes


def read_manifest(files: Files, kinds: Container[str] | None = None) -> Manifest | None:
    """The store's manifest, or None if its creation has not finished.

    It refuses a store that a later dsink made, such as one of none of the known `kinds`.
    """
    stored = _read_root(files)["attributes"]["dsink"]
    if stored["format"] > FORMAT:
        raise InputError(
            f"{files.url} has store format {stored['format']}, and dsink {__version__} reads formats "
            f"up to {FORMAT}; upgrade dsink"
        )
    if stored.keys() == {"format"}:
        return None
    unknown = _unknown_feature(stored, kinds)
    if unknown:
        raise InputError(f"{files.url} has {unknown}, which dsink {__version__} does not know; upgrade dsink")
    try:
        options = {key: stored[key] for key in stored.keys() - {*Manifest.__struct_fields__}}
        return msgspec.convert(stored | {"options": options}, Manifest)
    except msgspec.ValidationError as error:
        raise DamagedStoreError(f"the attributes of {files.url} are damaged: {error}") from None


def _unknown_feature(stored: dict[str, Any], kinds: Container[str] | None) -> str | None:
    """A kind or a setting that this dsink lacks. Ignoring one would mix two sorts of value in one store."""
    kind = stored.get("kind")
    if kinds is not None and isinstance(kind, str) and kind != INDEX and kind not in kinds:
        return f"the kind {kind!r}"
    settings = stored.get("settings")
    if not isinstance(settings, dict):
        return None
    # The keys are compared here because msgspec's `forbid_unknown_fields` does not reach a nested dataclass.
    known = {field.name for field in fields(Settings)}
    choices = {"value": get_args(Value), "dtype": get_args(Dtype)}
    for name, setting in settings.items():
        is_new_choice = name in choices and isinstance(setting, str) and setting not in choices[name]
        if name not in known or is_new_choice:
            return f"the setting {name}={setting!r}"
    return None


def unfinished_root() -> bytes:
    """Root metadata with no manifest, which marks a folder as a store that is being created."""
    return _encode_root({"zarr_format": 3, "node_type": "group", "attributes": {"dsink": {"format": FORMAT}}})


def write_manifest(files: Files, manifest: Manifest) -> None:
    """Publish `manifest`, keeping every key of the root that it does not have. Needs the lease."""
    root = _read_root(files)
    keys = json.loads(msgspec.json.encode(manifest))
    del keys["options"]
    root["attributes"]["dsink"] |= keys | manifest.options
    files.write(ROOT, _encode_root(root))


def drop_consolidated_metadata(files: Files) -> None:
    """Remove any copy of the arrays' metadata that a user had Zarr put in a group above them. Needs the lease.

    Zarr prefers that copy to the arrays' own metadata, so it must go before an array changes.
    """
    for key in (ROOT, f"inputs/{ROOT}", f"inputs/x/{ROOT}", f"inputs/y/{ROOT}"):
        with suppress(ValueError):  # The group is missing or damaged, and so holds no copy.
            group = json.loads(files.read(key) or b"")
            if group.pop(CONSOLIDATED, None) is not None:
                files.write(key, _encode_root(group))


def _read_root(files: Files) -> dict[str, Any]:
    """The root group's metadata, which is known to have a `dsink` attribute with a format."""
    data = files.read(ROOT)
    if data is None and files.is_blank():
        raise InputError(f"there is no dsink store at {files.url}")
    try:
        root = json.loads(data or b"")  # Zarr writes a user's NaN in a form that msgspec would refuse.
        is_ours = isinstance(root["attributes"]["dsink"]["format"], int | float)
    except (ValueError, KeyError, TypeError):
        is_ours = False
    if not is_ours and not data and ("tiles" in files.names("work") or {"distances", "inputs"} <= {*files.names("")}):
        raise InputError(f"{files.url} has parts of a dsink store, but no {ROOT} to describe them; finish copying it")
    if not is_ours:
        raise InputError(f"{files.url} is not a dsink store, so dsink will not touch it; give another path")
    return root


def _encode_root(root: dict[str, Any]) -> bytes:
    return json.dumps(root, indent=2).encode()
