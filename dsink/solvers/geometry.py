"""C, the ground cost in units of reg, served in blocks that fit in memory: on the host, or on a GPU."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from dsink.costs import Cost, Points
from dsink.costs.base import PIECE_SIDE
from dsink.costs.metrics import PRODUCT_DIMENSIONS
from dsink.costs.on_device import DISTANCES, distances_on
from dsink.devices import Array, Device

WHOLE_BINS = 2048  # The host computes a cost of up to this many bins once, and keeps it.
COST_BLOCK_ENTRIES = 2**22
MAX_GPU_BLOCK_ENTRIES = 2**26  # A larger block would be mostly bins that any one pair does not use.
MAX_TRIANGLE_ENTRIES = 2**26
MIN_TRIANGLE_SHARE = 1 / 4  # Blocks with this share of the triangle's entries soon repay computing all of it.
KEPT_ROWS_AT_ONCE = 16  # They stay in the cache while their columns are picked.
BYTES_PER_BLOCK_ENTRY = 64  # This counts the kernel that is made from the block, and the temporaries.


def block_entries(device: Device) -> int:
    """The most entries that a block of the cost should have on this device."""
    if device.is_host:
        return COST_BLOCK_ENTRIES
    return min(device.batch_bytes // BYTES_PER_BLOCK_ENTRY, MAX_GPU_BLOCK_ENTRIES)


class KeptCost(NamedTuple):
    """C in float32 among some bins, which ascend. It is for work that would compute the same costs many times."""

    bins: np.ndarray
    entries: np.ndarray

    def block(self, source_bins: np.ndarray, target_bins: np.ndarray) -> np.ndarray:
        block = np.empty((len(source_bins), len(target_bins)), np.float32)
        _gather(self.entries, np.searchsorted(self.bins, source_bins), np.searchsorted(self.bins, target_bins), block)
        return block


def _gather(matrix: np.ndarray, rows: np.ndarray, columns: np.ndarray, out: np.ndarray) -> None:
    for start in range(0, len(rows), KEPT_ROWS_AT_ONCE):
        part = slice(start, start + KEPT_ROWS_AT_ONCE)
        out[part] = matrix[rows[part]].take(columns, axis=1, mode="clip")


class Geometry:
    """Every block has the source bins on its rows. A GPU keeps what it can, so that no cost is uploaded twice."""

    def __init__(self, cost: Cost, reg: float, keeps_whole: bool | None = None) -> None:
        """Unless `keeps_whole` says otherwise, a small cost is computed once and kept."""
        self.cost = cost
        self.reg = reg
        self.keeps_whole = cost.shares_bins and cost.bins <= WHOLE_BINS if keeps_whole is None else keeps_whole
        self.kept: KeptCost | None = None  # Whoever sets it asks for no float32 block with other bins.
        self._derived: dict[str, np.ndarray] = {}
        is_slow = isinstance(cost, Points) and cost.shares_bins and cost.dimensions >= PRODUCT_DIMENSIONS
        self._may_keep_triangle = is_slow and cost.bins**2 / 2 <= MAX_TRIANGLE_ENTRIES
        self._begun_bands: set[int] = set()

    def derived(self, name: str, make: Callable[[], np.ndarray]) -> np.ndarray:
        """An array on the host that depends only on C, and is kept once it has been made."""
        if name not in self._derived:
            self._derived[name] = make()
        return self._derived[name]

    @cached_property
    def whole(self) -> np.ndarray:
        """All of C in float64, for a geometry that `keeps_whole`."""
        bins = np.arange(self.cost.bins)
        whole = self.cost.block(bins, bins)
        whole /= self.reg
        return whole

    @cached_property
    def whole_kernel(self) -> np.ndarray:
        """All of K in float64, for a search's bounds."""
        bins = np.arange(self.cost.bins)
        return np.exp(-self.block(bins, bins))

    def axis_costs(self) -> list[np.ndarray]:
        """C along each axis of a grid, if it is the sum of those."""
        return [axis / self.reg for axis in self.cost.axis_costs() or ()]

    def block(self, source_bins: np.ndarray, target_bins: np.ndarray) -> np.ndarray:
        """A new float64 array on the host."""
        if self.keeps_whole:
            return self.whole.take(source_bins, axis=0).take(target_bins, axis=1)
        block = self.cost.block(source_bins, target_bins)
        block *= 1 / self.reg
        return block

    def block_as(self, source_bins: np.ndarray, target_bins: np.ndarray, dtype: Any) -> np.ndarray:
        """A large block on the host, in any precision. Its bins must ascend."""
        with np.errstate(over="ignore"):
            if self.keeps_whole:
                return self.block(source_bins, target_bins).astype(dtype, copy=False)
            if np.dtype(dtype) == np.float32:
                if self.kept:
                    return self.kept.block(source_bins, target_bins)
                # The block alone decides, so that its bits do not depend on what was asked for before.
                share = len(source_bins) * len(target_bins) / (self.cost.bins**2 / 2)
                if self._may_keep_triangle and share >= MIN_TRIANGLE_SHARE:
                    return self._from_triangle(source_bins, target_bins)
            return self._from_pieces(source_bins, target_bins, dtype)

    def _from_pieces(self, source_bins: np.ndarray, target_bins: np.ndarray, dtype: Any) -> np.ndarray:
        """The pieces reuse their memory, because fresh pages cost as much as the arithmetic."""
        block = np.empty((len(source_bins), len(target_bins)), dtype)
        for place, piece in self.cost.pieces(source_bins, target_bins, dtype):
            np.multiply(piece, 1 / self.reg, out=block[place], casting="same_kind")
        return block

    def _from_triangle(self, source_bins: np.ndarray, target_bins: np.ndarray) -> np.ndarray:
        """A block in float32, from the half of a symmetric C that is kept: bands of rows, each from its diagonal on."""
        bins = np.arange(self.cost.bins)
        block = np.empty((len(source_bins), len(target_bins)), np.float32)
        waiting = set(range(0, len(bins), PIECE_SIDE))
        while waiting:
            first = min(waiting - self._begun_bands or waiting)  # Threads that begin together thus share the work.
            self._begun_bands.add(first)
            waiting.remove(first)
            compute = partial(self._from_pieces, bins[first : first + PIECE_SIDE], bins[first:], np.float32)
            band = self.derived(f"band from {first}", compute)
            rows = source_bins - first
            columns = target_bins - first
            top, bottom = np.searchsorted(rows, [0, PIECE_SIDE])
            left, right = np.searchsorted(columns, [0, PIECE_SIDE])
            _gather(band, rows[top:bottom], columns[left:], block[top:bottom, left:])
            _gather(band, columns[left:right], rows[bottom:], block[bottom:, left:right].T)
        return block

    def block_on(
        self, device: Device, source_bins: np.ndarray, target_bins: np.ndarray, dtype: Any = np.float64
    ) -> Array:
        """A new block on any device."""
        if self.whole_on(device, np.float64) is None:
            return self._computed_on(device, source_bins, target_bins, dtype)
        return self.blocks_on(device, source_bins[None], target_bins[None])[0].astype(dtype, copy=False)

    def blocks_on(self, device: Device, source_bins: np.ndarray, target_bins: np.ndarray) -> Array:
        """A stack of float64 blocks, one for each row of the two arrays of bins."""
        whole = self.whole_on(device, np.float64)
        if whole is not None:
            return whole[device.upload(source_bins)[:, :, None], device.upload(target_bins)[:, None, :]]
        blocks = [self._computed_on(device, *bins, np.float64) for bins in zip(source_bins, target_bins, strict=True)]
        return blocks[0][None] if len(blocks) == 1 else device.xp.stack(blocks)

    def whole_on(self, device: Device, dtype: Any) -> Array | None:
        """All of C, if the device is a GPU that has room for it."""
        bins = self.cost.bins
        if device.is_host or 16 * bins**2 > device.batch_bytes:
            return None

        def compute() -> Array:
            if self.keeps_whole:  # The host is done sooner than a kernel could be compiled.
                with np.errstate(over="ignore"):
                    return device.upload(self.whole.astype(dtype))
            whole = device.xp.empty((bins, bins), dtype=dtype)
            every_bin = np.arange(bins)
            step = max(1, min(COST_BLOCK_ENTRIES, block_entries(device)) // bins)
            for start in range(0, bins, step):
                whole[start : start + step] = self._computed_on(
                    device, every_bin[start : start + step], every_bin, dtype
                )
            return whole

        return device.cached(self, ("whole", np.dtype(dtype)), compute)

    def _computed_on(self, device: Device, source_bins: np.ndarray, target_bins: np.ndarray, dtype: Any) -> Array:
        embedding = None if device.is_host else self.cost.embedding()
        if embedding and DISTANCES in device.kernels:
            embedding = embedding._replace(factor=embedding.factor / self.reg)
            return distances_on(device, self.cost, embedding, source_bins, target_bins, dtype)
        with np.errstate(over="ignore"):
            return device.upload(self.block(source_bins, target_bins).astype(dtype, copy=False))
