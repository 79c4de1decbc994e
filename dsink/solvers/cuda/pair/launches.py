"""Sizing and queueing the launches of pair.cu. Nothing here waits for the card."""

from typing import Any, NamedTuple

import numpy as np

from dsink.devices import Array, Gpu
from dsink.solvers.acceleration.scaling import SCALING_PATIENCE
from dsink.solvers.base import PairBatch
from dsink.solvers.cuda.launch import WARP, iteration_limit, round_up, rule_numbers
from dsink.solvers.cuda.pair.layouts import PACK_BYTES, DeviceRows, KernelLayout, pair_size
from dsink.solvers.cuda.pair.runs import SOURCE, Runs
from dsink.solvers.cuda.pair.time_limit import allowed_iterations, iteration_entries, run_lengths
from dsink.solvers.cuda.pair.variants import CANCELLED_RUNS, MIN_BLOCKS, Variant
from dsink.solvers.rule import Rule
from dsink.solvers.stopping import PATIENCE, StoppingRule

MAX_BLOCKS = 16  # Every card holds this many.
TYPICAL_QUANTILE = 0.9  # Blocks are sized for supports of this quantile.
SCRATCH_SHARE = 1 / 4  # Of a batch's memory.
SHARED_STEP = 256  # A multiprocessor hands out shared memory in multiples of this, or of less.


class BlockStart(NamedTuple):
    """A `WarmStart` on the card, whose `terms` begin at the row `first_target`, or a coarse start. See pair.cu."""

    terms: Array
    first_target: int
    basis: Array | None


class Potentials(NamedTuple):
    """How each pair's f is to be written: in a row of this `width`, by bin or in the order of the source's support."""

    width: int = 0
    by_bin: bool = False

    @classmethod
    def on_supports(cls, pairs: PairBatch, is_wanted: bool) -> "Potentials":
        """Rows for the supports of these pairs' sources, or none."""
        return cls(int(pairs.support_sizes()[0].max())) if is_wanted else cls()


class Queued(NamedTuple):
    """The arrays that a launch will fill, with one entry or row for each result."""

    values: Array
    n_iter: Array
    potentials: Array
    runs_taken: Array
    inputs: tuple[Any, ...]  # They must not be freed before the launch ends.


class BlockShape(NamedTuple):
    threads: int
    shared_bytes: int
    resident: int  # How many such blocks the card holds at once.


def max_scratch_bytes(device: Gpu) -> int:
    return int(SCRATCH_SHARE * device.batch_bytes)


def queue(
    variant: Variant,
    device: Gpu,
    layout: KernelLayout,
    batch: PairBatch,
    runs: Runs,
    stop: StoppingRule,
    start: BlockStart | None,
    potentials: Potentials,
    resistances: Array | None = None,
) -> Queued:
    """Queue the work of `runs`, which takes the place of the batch's own pairs."""
    xp = device.xp
    dtype = variant.dtype
    kernel = variant.compiled_on(device)

    source_sizes = np.diff(batch.sources.indptr).astype(np.int64)
    m = np.diff(batch.targets.indptr).astype(np.int64)[runs.targets]

    def entries_of(runs: Runs) -> np.ndarray:
        return iteration_entries(variant, batch.geometry, source_sizes[runs.table[:, SOURCE]], runs.largest(m))

    if device.card.has_time_limit:
        runs = runs.cut(run_lengths(entries_of(runs), int(iteration_limit(stop))))

    # The largest sources go first, so that the launch does not end with one block at work.
    n = source_sizes[runs.table[:, SOURCE]]
    order = np.argsort(-n, kind="stable")
    typical = pair_size(variant, batch.geometry, _typical(n), _typical(m))
    threads = variant.block_threads(int(typical.threads))
    shape = _block_shape(device, kernel.num_regs, threads, int(typical.shared_bytes))
    if not variant.fills_shared_memory:
        shape = shape._replace(shared_bytes=min(shape.shared_bytes, round_up(int(typical.shared_bytes), SHARED_STEP)))
    needed = round_up(pair_size(variant, batch.geometry, n[order], m.max()).scratch_bytes, PACK_BYTES)

    # A few large sources would leave scratch for only a few blocks, so they get a launch of their own.
    room = max_scratch_bytes(device)
    large = int(np.count_nonzero(needed * shape.resident > room))
    parts = [part for part in (range(large), range(large, len(order))) if part]
    blocks = [max(min(shape.resident, len(part), room // int(needed[part.start])), 1) for part in parts]
    limits = [iteration_limit(stop)] * len(parts)
    if device.card.has_time_limit:  # A launch then has one run for each block, and may cut a slow pair short.
        sized = zip(parts, blocks, strict=True)
        parts = [part[first : first + count] for part, count in sized for first in range(0, len(part), count)]
        blocks = [len(part) for part in parts]
        allowed = np.minimum(allowed_iterations(entries_of(runs)[order]), iteration_limit(stop))
        limits = list(np.minimum.reduceat(allowed, [part.start for part in parts]).astype(np.int32))
    scratch_bytes = max(count * int(needed[part.start]) for part, count in zip(parts, blocks, strict=True))

    runs_taken, table, targets, target_outputs = _uploaded_together(
        device, np.int32, np.zeros(len(parts)), runs.table[order], runs.targets, runs.target_outputs
    )
    rules, run_offsets, target_offsets = _uploaded_together(
        device, dtype, _both_rules(variant, batch, stop, start), runs.offsets[order], runs.target_offsets
    )
    sources = DeviceRows.of(batch.sources, device, dtype, layout.source_bins)
    rows = *sources, *DeviceRows.of(batch.targets, device, dtype, layout.target_bins)
    scratch = xp.empty(scratch_bytes // variant.itemsize, dtype=dtype)
    results = (
        xp.empty(runs.results),
        xp.empty(runs.results, dtype="int32"),
        xp.empty((runs.results, potentials.width), dtype=dtype),
    )
    terms, first_target, basis = start or BlockStart(None, 0, None)
    warm = (
        *(argument for array in (terms, basis) for argument in _optional(array, scratch)),
        np.int64(terms.shape[1] if start else 0),
        np.int32(first_target),
    )
    for number, (part, count) in enumerate(zip(parts, blocks, strict=True)):
        arguments = (
            rules, limits[number], layout.numbers, layout.shape, *rows, *_optional(resistances, scratch),
            table[part.start :], np.int32(len(part)), run_offsets[part.start :],
            targets, target_outputs, target_offsets,
            *warm, runs_taken[number:], np.int32(shape.shared_bytes), scratch, np.int64(needed[part.start]),
            *results, np.int64(potentials.width), np.int32(potentials.by_bin),
        )  # fmt: skip
        kernel((count,), (shape.threads,), arguments, shared_mem=shape.shared_bytes)
    return Queued(*results, runs_taken, arguments)


def cancel(launches: list[Queued], device: Gpu) -> None:
    """Make each of these launches stop within an iteration."""
    for launch in launches:
        device.card.overwrite_now(launch.runs_taken, CANCELLED_RUNS)


def _typical(sizes: np.ndarray) -> int:
    rank = int(TYPICAL_QUANTILE * len(sizes))
    return int(np.partition(sizes, rank)[rank])


def _block_shape(device: Gpu, registers: int, threads: int, wanted_bytes: int) -> BlockShape:
    """As many blocks on a multiprocessor as can each hold a typical pair, which then share all of its memory."""
    limits = device.card.limits
    # Each of a multiprocessor's four warp schedulers has a quarter of its registers.
    resident_threads = limits.processor_registers // (4 * WARP * round_up(registers, 8)) * 4 * WARP
    by_threads = min(resident_threads, limits.processor_threads) // threads
    by_memory = limits.processor_shared // (round_up(wanted_bytes, SHARED_STEP) + limits.reserved_shared)
    blocks = min(max(by_memory, MIN_BLOCKS), by_threads, MAX_BLOCKS)
    shared_bytes = limits.processor_shared // blocks // SHARED_STEP * SHARED_STEP - limits.reserved_shared
    return BlockShape(threads, min(shared_bytes, limits.block_shared), blocks * limits.processors)


def _both_rules(variant: Variant, batch: PairBatch, stop: StoppingRule, start: BlockStart | None) -> np.ndarray:
    """Two of `Rule` in state.cuh: that of a pair, and that of a step of epsilon scaling or of a search's round."""
    is_scaling = variant.loop == "scaling" or (variant.is_on_points and start is None)
    first = Rule.of(batch, stop, variant.dtype, SCALING_PATIENCE if is_scaling else PATIENCE)
    second = first.for_scaling_steps() if is_scaling else first
    if variant.loop == "bounded":
        second = first.for_search_rounds()
    return np.array([rule_numbers(first, variant.dtype), rule_numbers(second, variant.dtype)])


def _uploaded_together(device: Gpu, dtype: Any, *arrays: np.ndarray) -> list[Array]:
    """Several small arrays in one copy."""
    with np.errstate(over="ignore"):
        whole = device.upload(np.concatenate([array.ravel() for array in arrays], dtype=dtype, casting="unsafe"))
    ends = np.cumsum([array.size for array in arrays]).tolist()
    return [whole[end - array.size : end].reshape(array.shape) for array, end in zip(arrays, ends, strict=True)]


def _optional(array: Array | None, placeholder: Array) -> tuple[Array, np.int32]:
    """An array that may be missing, as the kernel takes it."""
    return (placeholder, np.int32(0)) if array is None else (array, np.int32(1))
