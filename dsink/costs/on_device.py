"""Blocks of a cost computed on a GPU from its coordinates, by distances.cu, so that only those are uploaded."""

from functools import cache
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from dsink.devices import Array, Device, Gpu

DISTANCES = "distances"  # The kernel's name in `Device.kernels`.

METRICS = ("sqeuclidean", "euclidean", "cityblock")
TILE_SIDE = 64
THREADS = 256
HELD_AXES = 8  # A block holds this many coordinates of its points at a time.
SHARED_BYTES = 2 * HELD_AXES * (TILE_SIDE + 1) * 8
OPTIONS = (
    "-std=c++17",
    f"-DTILE_SIDE={TILE_SIDE}",
    f"-DTHREADS={THREADS}",
    f"-DHELD_AXES={HELD_AXES}",
    f"-DEUCLIDEAN_METRIC={METRICS.index('euclidean')}",
    f"-DCITYBLOCK_METRIC={METRICS.index('cityblock')}",
)


class Embedding(NamedTuple):
    """A cost that is `factor` times one of the `METRICS` between points."""

    points: np.ndarray
    metric: str
    factor: float = 1.0


def distances_on(
    device: Device, owner: object, embedding: Embedding, rows: np.ndarray, columns: np.ndarray, dtype: Any
) -> Array:
    """The cost between some of the points. If it has room, the card keeps them for as long as `owner` lives."""
    assert isinstance(device, Gpu)
    points, metric, factor = embedding
    if points.nbytes <= device.batch_bytes:
        uploaded = device.cached(owner, "points", lambda: device.upload(np.asarray(points, np.float64)))
    else:
        uploaded = device.upload(np.asarray(points[np.concatenate([rows, columns])], np.float64))
        columns = len(rows) + np.arange(len(columns))
        rows = np.arange(len(rows))
    block = device.xp.empty((len(rows), len(columns)), dtype=dtype)
    arguments = (
        uploaded, np.int32(points.shape[1]),
        device.upload(rows.astype(np.int32)), np.int32(len(rows)),
        device.upload(columns.astype(np.int32)), np.int32(len(columns)),
        np.int32(METRICS.index(metric)), np.float64(factor), block,
    )  # fmt: skip
    tiles = -(-len(rows) // TILE_SIDE) * -(-len(columns) // TILE_SIDE)
    kernel = device.card.kernel(source(), OPTIONS, f"distances_{block.dtype}")
    kernel((tiles,), (THREADS,), arguments, shared_mem=SHARED_BYTES)
    return block


@cache
def source() -> str:
    return (resources.files(__package__) / "distances.cu").read_text("utf-8")
