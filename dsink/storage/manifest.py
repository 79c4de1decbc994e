"""The root group's attributes: what a store holds, and every setting that affects a value."""

import hashlib
import math
import uuid
from dataclasses import asdict
from typing import Any, Literal

import msgspec

from dsink.errors import DamagedStoreError, InputError
from dsink.problem.matrix import Problem
from dsink.problem.settings import Settings
from dsink.samples.histograms import Histograms
from dsink.storage.files import Files
from dsink.tiling import Tiling
from dsink.version import __version__

FORMAT = 1
ROOT = "zarr.json"


class Manifest(msgspec.Struct, frozen=True):
    format: int
    kind: Literal["matrix", "neighbors"]
    job_id: str
    version: str
    shape: tuple[int, int]
    tile: int
    mirrored: bool
    bins: int
    settings: Settings
    median: float
    cost: dict[str, Any]
    hashes: dict[str, str]  # of x and the cost, and of y and the ids where there are any
    max_iter: int
    k: int | None = None  # of a neighbour search, whose `shape` is that of the matrix searched
    extensions: list[str] = []  # a hash of each lot of rows added since, so that none is added twice

    @classmethod
    def of(cls, problem: Problem, max_iter: int) -> "Manifest":
        spec, tiling = problem.spec, problem.tiling
        hashes = {"cost": spec.cost.digest(), **_hashes("x", problem.x), **_hashes("y", problem.y)}
        return cls(
            format=FORMAT,
            kind="matrix" if problem.k is None else "neighbors",
            job_id=uuid.uuid4().hex,
            version=__version__,
            shape=tiling.shape,
            tile=tiling.size,
            mirrored=tiling.mirrored,
            bins=spec.cost.bins,
            settings=spec.settings,
            median=spec.median,
            cost=spec.cost.description(),
            hashes=hashes,
            max_iter=max_iter,
            k=problem.k,
        )

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.shape, self.tile, self.mirrored, whole_rows=self.k is not None)

    @property
    def against_itself(self) -> bool:
        return "y" not in self.hashes

    def differences(self, wanted: "Manifest", tile_matters: bool) -> list[str]:
        """In words, how the job `wanted` is not this one."""
        names = {
            "x": "the input",
            "y": "the second input",
            "x_ids": "the ids",
            "y_ids": "the second input's ids",
        }
        found = [name for key, name in names.items() if self.hashes.get(key) != wanted.hashes.get(key)]
        # Features and a median go through matrix products, whose last bits vary from machine to machine.
        if self.cost != wanted.cost:
            found.append(f"the cost ({_describe(self.cost)} there, {_describe(wanted.cost)} here)")
        elif self.hashes["cost"] != wanted.hashes["cost"] and (self.extensions or not self.cost.get("features")):
            found.append("the cost's numbers")
        there, here = ({**asdict(side.settings), "tile": side.tile, "k": side.k} for side in (self, wanted))
        skipped = {"reg" if there["lam"] and here["lam"] else "lam", None if tile_matters else "tile"}
        return found + [
            f"{name} ({there[name]} there, {here[name]} here)"
            for name in there
            if name not in skipped and not _same(there[name], here[name])
        ]


def _same(first: Any, second: Any) -> bool:
    both_floats = isinstance(first, float) and isinstance(second, float)
    return math.isclose(first, second, rel_tol=1e-12) if both_floats else first == second


def _describe(cost: dict[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in cost.items() if value is not None)


def ids_digest(ids: list[str]) -> str:
    return hashlib.sha256(msgspec.json.encode(ids)).hexdigest()


def _hashes(side: str, rows: Histograms | None) -> dict[str, str]:
    if rows is None:
        return {}
    return {side: rows.survey.digest} | ({} if rows.ids is None else {f"{side}_ids": ids_digest([*rows.ids])})


def encode_root(manifest: Manifest | None) -> bytes:
    """The root group's metadata. Without a manifest it only marks the folder as a store in the making."""
    attributes = {"dsink": manifest or {"format": FORMAT}}
    return msgspec.json.format(msgspec.json.encode({"zarr_format": 3, "node_type": "group", "attributes": attributes}))


def read_manifest(files: Files) -> Manifest | None:
    """None if the store's creation has not finished."""
    root = files.read(ROOT)
    if root is None and files.is_blank():
        raise InputError(f"there is no dsink store at {files.url}")
    try:
        attributes = msgspec.json.decode(root or b"")["attributes"]["dsink"]
        newer = attributes["format"] > FORMAT
    except (msgspec.DecodeError, KeyError, TypeError):
        raise InputError(f"{files.url} is not a dsink store, so dsink will not touch it; give another path") from None
    if newer:
        raise InputError(
            f"{files.url} has store format {attributes['format']}, and dsink {__version__} reads formats "
            f"up to {FORMAT}; upgrade dsink"
        )
    try:
        return msgspec.convert(attributes, Manifest) if len(attributes) > 1 else None
    except msgspec.ValidationError as error:
        raise DamagedStoreError(f"the attributes of {files.url} are damaged: {error}") from None
