"""A *stage*: K and some rows, which are on the card together."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
from scipy import sparse

from dsink.devices import Array
from dsink.solvers.acceleration.preconditioner import MODES
from dsink.solvers.cuda.dense.kernels import ALIGNMENT, COARSE_STEP, Kernels, MatrixKernel
from dsink.solvers.cuda.dense.launch import MODE_ROWS, PROGRESS_NUMBERS, STATE_FIELDS, Launcher
from dsink.solvers.cuda.dense.products import FusedProducts
from dsink.solvers.cuda.launch import round_up, rule_numbers
from dsink.solvers.cuda.pair.layouts import DeviceRows
from dsink.solvers.cuda.pair.runs import END, FIRST, SOURCE, Runs
from dsink.solvers.rule import Rule

# How the products are taken. "fine" uses only fine products, and the others begin with coarse ones. With "coarse" all
# the sources share one K. With "trimmed" and "fused" each has only its own rows of K.
ProductMethod = Literal["fine", "coarse", "trimmed", "fused"]

ROW_SHARE = 1 / 8  # The rows may take this share of a batch's memory, and their terms as much again.
MAX_PART_ENTRIES = 2**28  # Of a part's u. A larger part would make no product faster.
MAX_PADDING = 1 / 4  # Trimmed sources share a part if the shortest needs at most this share of padding.
PROBES = 1 + MODES  # Measuring a source's modes takes one iteration of this many pairs.

# Tensor cores round each sum towards zero. A coarse product is low by at most this share for each term of its sums.
DRIFT_PER_TERM = 2**-24
COARSE_DUAL_ROUNDING = 2**-14  # Two duals from coarse products are compared no more closely than this.


class StageSources(NamedTuple):
    rows: DeviceRows
    sizes: np.ndarray  # Of their supports.
    resistances: Array | None = None  # For each of their entries.


class StageTargets(NamedTuple):
    b: Array  # Dense rows, on the kernel's bins.
    numbers: Array  # A `TargetNumbers` of rows.cuh for each.


class DenseStage(NamedTuple):
    kernels: Kernels
    source_bins: np.ndarray | None  # These are None if K is on every bin.
    target_bins: np.ndarray | None
    method: ProductMethod
    finishes: bool  # Whether fine products finish the pairs that coarse ones leave.
    rule: Rule
    launch: Launcher

    @property
    def is_trimmed(self) -> bool:
        return self.method in ("trimmed", "fused") and self.kernels.coarse is not None

    def is_fused(self, n: int) -> bool:
        """Whether the fused kernel takes sources with `n` places."""
        return self.is_trimmed and self.method == "fused" and n <= FusedProducts.most_places(self.launch.device)

    @property
    def drift(self) -> float:
        """The share by which the sums of a coarse product may be low."""
        return DRIFT_PER_TERM * max(self.kernels.shape)

    @property
    def kernel_noise(self) -> float:
        """The share by which the K of s may differ from that of t, in coarse products."""
        coarse = self.kernels.coarse
        return COARSE_STEP if isinstance(coarse, MatrixKernel) and coarse.has_exact_t else 0.0

    def rule_on_card(self, is_coarse: bool = False) -> Array:
        """The rule for one kind of product. What the rounding of K and the drift may do is taken off the tolerances."""
        rule = self.rule
        if is_coarse:
            cost_error = COARSE_STEP - self.kernel_noise + self.drift
            stop = rule.stop._replace(
                absolute=rule.stop.absolute - cost_error,
                max_marginal_error=rule.stop.max_marginal_error - 2 * cost_error,
            )
            rounding = rule.step_precision.rounding * COARSE_DUAL_ROUNDING / rule.precision.rounding
            rule = rule._replace(stop=stop, step_precision=rule.step_precision._replace(rounding=rounding))
        return self.launch.upload(rule_numbers(rule, self.launch.dtype))

    def sources(self, rows: sparse.csr_array) -> StageSources:
        on_card = DeviceRows.of(rows, self.launch.device, self.launch.dtype.name, self.source_bins)
        return StageSources(on_card, np.diff(rows.indptr))

    def targets(self, rows: sparse.csr_array) -> StageTargets:
        launch = self.launch
        count = rows.shape[0]
        m = self.kernels.shape[1]
        on_card = DeviceRows.of(rows, launch.device, launch.dtype.name, self.target_bins)
        targets = StageTargets(launch.empty(count, m), launch.device.xp.empty((count, 4)))
        given = self.rule_on_card(), *on_card, self.kernels.columns, m
        launch("place_targets", count, m, *given, *targets)
        return targets

    def parts(self, runs: Runs, sources: StageSources, has_modes: bool) -> Iterator[tuple[Runs, int]]:
        """As many runs at a time as fit in memory, with the number of places that each of their sources gets."""
        n, m = self.kernels.shape
        room = int((1 - 2 * ROW_SHARE) * self.launch.device.batch_bytes) // self.launch.dtype.itemsize
        lengths = runs.table[:, END] - runs.table[:, FIRST]
        # Every run of a part gets room for the longest, so a long one is cut.
        runs = runs.cut(max(min(2 * int(lengths.mean()), room // 2 // _pair_numbers(n, m), MAX_PART_ENTRIES // n), 1))
        length = int((runs.table[:, END] - runs.table[:, FIRST]).max())
        sizes = sources.sizes[runs.table[:, SOURCE]]
        places = round_up(sizes, ALIGNMENT) if self.is_trimmed else np.full(len(sizes), n)
        order = np.argsort(-places, kind="stable")
        while len(order):
            n = int(places[order[0]])
            is_fused = self.is_fused(n)
            run_numbers = length * _pair_numbers(n, 0 if is_fused else m) + 4 * n
            run_numbers += has_modes * (MODE_ROWS * n + PROBES * (2 * n + m))
            run_numbers += 3 * n * m * (self.is_trimmed and not is_fused)
            similar = int(np.count_nonzero(places[order] > self._next_size(n)))
            most = max(min(room // run_numbers, MAX_PART_ENTRIES // (n * length)), 1)
            part, order = np.split(order, [-(-similar // -(-similar // most))])
            yield runs._replace(table=runs.table[part], offsets=runs.offsets[part]), n

    def _next_size(self, n: int) -> float:
        """Sources with this many places or fewer do not share a part with one that has `n`.

        The fused kernel skips the padding, but takes shared memory for it, and two blocks are faster than one.
        """
        fused_sizes = [FusedProducts.most_places(self.launch.device, blocks) for blocks in (1, 2)]
        below = [size for size in fused_sizes if size < n and self.is_fused(size)]
        return max([*below, 0 if self.is_fused(n) else (1 - MAX_PADDING) * n])


def _pair_numbers(n: int, m: int) -> int:
    """The memory of a pair, with its rows of the listings and of the products, in numbers."""
    return (STATE_FIELDS + 5) * n + 3 * m + PROGRESS_NUMBERS
