"""The iterations of a *part*: as many runs of pairs as the card holds at once.

An iteration is the products, and then one CUDA kernel that judges each pair and lists those that go on. The host reads
only how many they are. Transport costs take products of their own, once no pair is RUNNING.

The pairs begin on coarse products, if the stage has them. Their rounding is charged to the stopping rule. A pair that
this leaves no room for is PAUSED near its solution, and is finished on fine products.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dsink.devices import Array
from dsink.solvers.acceleration.preconditioner import MODE_TRIES, MODES
from dsink.solvers.base import CheckCancelled
from dsink.solvers.cuda.dense.kernels import ALIGNMENT, MatrixKernel
from dsink.solvers.cuda.dense.launch import MODE_ROWS, PAUSED, PROGRESS_NUMBERS, STATE_FIELDS
from dsink.solvers.cuda.dense.listing import Listing
from dsink.solvers.cuda.dense.products import FusedProducts, LibraryProducts, Products
from dsink.solvers.cuda.dense.stage import PROBES, DenseStage, StageSources, StageTargets
from dsink.solvers.cuda.launch import iteration_limit, round_up
from dsink.solvers.cuda.pair.runs import END, FIRST, SOURCE, Runs
from dsink.solvers.stopping import COST_TO_DUAL_RATIO, READY

LARGE_PRODUCT = 2**31  # A product with this many multiply-adds takes longer than a read from the card.
MIN_PRODUCT_ROWS = 32  # A product with fewer rows takes as long as one with this many, since K must still be read.


class DenseStart(NamedTuple):
    """A warm start, on the card. A pair's f starts as its source's term plus its target's, less the `mean_term`."""

    source_terms: Array
    target_terms: Array
    mean_term: Array
    ratio: float  # The first estimate of a pair's transport cost over its dual.
    basis: Array | None  # Of the preconditioner.
    mean_target: StageTargets  # A source's modes are measured against it.


class Results(NamedTuple):
    """The arrays on the card that a stage's parts fill, with an entry or a row for each of the runs' results."""

    values: Array
    n_iter: Array
    potentials: Array | None  # By bin.
    ratios: Array | None  # These come with the potentials.


def solve_runs(
    stage: DenseStage,
    sources: StageSources,
    targets: StageTargets,
    runs: Runs,
    start: DenseStart | None,
    check_cancelled: CheckCancelled,
    *,
    with_potentials: bool = False,
) -> Results:
    """Solve every pair of some runs, whose targets are rows of `targets`. With no `start` they start cold."""
    launch = stage.launch
    potentials = launch.empty(runs.results, stage.kernels.shape[0]) if with_potentials else None
    ratios = launch.empty(runs.results) if with_potentials else None
    results = Results(launch.device.xp.empty(runs.results), launch.integers(runs.results), potentials, ratios)
    listed = [launch.upload(array) for array in (runs.targets, runs.target_outputs, 1.0 * runs.target_offsets)]
    for own_runs, n in stage.parts(runs, sources, start is not None and start.basis is not None):
        part = Part(stage, sources, targets, own_runs, n, start, results)
        part.converge(part.begin(listed), check_cancelled)
        if part.is_coarse and stage.finishes:
            part.converge(part.resume(), check_cancelled)
        if with_potentials:
            part.copy_potentials()
        del part  # The next one needs its memory.
    return results


@dataclass
class Part:
    """The state of some runs' pairs on the card. Each source has `n` places."""

    stage: DenseStage
    sources: StageSources
    targets: StageTargets
    runs: Runs
    n: int
    start: DenseStart | None
    results: Results

    def __post_init__(self) -> None:
        stage = self.stage
        launch = stage.launch
        table = self.runs.table
        self.launch = launch
        self.run_length = int((table[:, END] - table[:, FIRST]).max())
        self.size = len(table) * self.run_length
        self.groups = len(table) if stage.is_trimmed else 1

        self.states = launch.empty(self.size, STATE_FIELDS * self.n)
        self.progress = launch.empty(self.size, PROGRESS_NUMBERS)
        self.statuses = launch.integers(self.size)
        self.modes = launch.unread
        self.gains = launch.unread
        self._place_sources()
        self._use_products(is_coarse=stage.kernels.coarse is not None)

    def begin(self, listed: list[Array]) -> Listing:
        """Start every pair. `listed` has the runs' targets, with their outputs and their offsets."""
        launch = self.launch
        start = self.start
        has_modes = start is not None and start.basis is not None
        if has_modes:
            self._find_modes()
        width, m = self.stage.kernels.shape
        terms = (start.target_terms, start.mean_term) if start else (launch.unread, launch.unread)
        runs = launch.upload(self.runs.table), launch.upload(1.0 * self.runs.offsets), *listed
        rows = self.sources.rows.totals, self.targets.numbers, m
        warm = start is not None, self.bins, self.terms, *terms, width, start.ratio if start else COST_TO_DUAL_RATIO
        return self._run("start_pairs", None, *runs, *rows, *warm, MODE_TRIES * has_modes)

    def resume(self) -> Listing:
        """Go over to fine products, and list the pairs that wait for them."""
        self.is_coarse = False
        self.rule = self.stage.rule_on_card()
        paused = self._run("list_pairs", None, PAUSED).counted(self.launch)
        if paused.height:
            self._use_products(is_coarse=False)
        return paused

    def converge(self, running: Listing, check_cancelled: CheckCancelled) -> None:
        """Iterate until no pair can go further with the present products."""
        while running.height:
            self._until_none_runs(running, check_cancelled)
            if not self.stage.rule.stop.transport:
                return
            ready = self._run("list_pairs", None, READY).counted(self.launch)
            if not ready.height:
                return
            running = self._run("settle_pairs", ready, self.products.costs(ready, self.targets.b)).counted(self.launch)

    def copy_potentials(self) -> None:
        results = self.results
        self._run("copy_potentials", None, self.bins, self.stage.kernels.shape[0], results.potentials, results.ratios)

    def _until_none_runs(self, running: Listing, check_cancelled: CheckCancelled) -> None:
        """A listing's height only falls, so small products are queued several at a time before it is read."""
        launch = self.launch
        noise = self.stage.drift, self.stage.kernel_noise
        second_order = self.resistances, self.sources.resistances is not None
        iterations_per_read = 1
        while running.height:
            check_cancelled()
            work = self.groups * max(running.height, MIN_PRODUCT_ROWS) * self.n * self.stage.kernels.shape[1]
            most = 1 if work >= LARGE_PRODUCT else launch.device.iterations_per_read
            iterations_per_read = min(2 * iterations_per_read, most)
            for _ in range(iterations_per_read):
                found = running.u, *self.products.iterate(running, self.targets.b)
                running = self._run("advance_pairs", running, *found, *noise, *second_order, self.modes, self.gains)
            running = running.counted(launch)

    def _place_sources(self) -> None:
        launch = self.launch
        start = self.start
        source = self.runs.table[:, SOURCE]
        lengths = np.full(len(source), self.n)
        if self.stage.is_fused(self.n):
            lengths = round_up(self.sources.sizes[source], ALIGNMENT)
        which, self.lengths = launch.upload(np.array([source, lengths]))
        placed = launch.empty(3, len(source), self.n)
        self.a, self.resistances, self.terms = placed
        self.bins = launch.integers(len(source), self.n)
        rows = *self.sources.rows, which, self.stage.is_trimmed, self.n, *launch.optional(self.sources.resistances)
        terms = *launch.optional(start.source_terms if start else None), self.stage.kernels.shape[0]
        launch("place_sources", len(source), self.n, *rows, *terms, self.bins, placed)

    def _use_products(self, is_coarse: bool) -> None:
        stage = self.stage
        kernel = stage.kernels.coarse if is_coarse and stage.kernels.coarse else stage.kernels.fine
        self.is_coarse = is_coarse
        self.rule = stage.rule_on_card(is_coarse)
        # These products hold no memory, so the last ones' stacks are free before new ones are gathered.
        self.products: Products = LibraryProducts(kernel, is_coarse, False, self.rule, self.launch)
        if isinstance(kernel, MatrixKernel) and stage.is_fused(self.n):
            self.products = FusedProducts(kernel, is_coarse, self.bins, self.lengths, self.launch)
        elif isinstance(kernel, MatrixKernel) and stage.is_trimmed:
            stacks = kernel.trimmed(self.bins, self.launch)
            self.products = LibraryProducts(stacks, is_coarse, True, self.rule, self.launch)

    def _find_modes(self) -> None:
        """Measure each source's modes on its pair with the mean target, whose f is the source's term."""
        launch = self.launch
        start = self.start
        assert start is not None
        count, n = self.a.shape
        height = count * PROBES // self.groups
        zeros = launch.upload(np.zeros((self.groups, height), np.int32))  # Every probe has the same target.
        counts = launch.upload(np.full(self.groups, height))
        probes = Listing(counts, zeros, zeros, launch.empty(self.groups, height, n), height)
        moves = launch.empty(count, MODES)
        self.modes = launch.empty(count, MODE_ROWS, n)
        self.gains = launch.empty(count, MODES, MODES)
        source = n, self.lengths, self.a, self.modes, self.bins
        launch("place_probes", count, n, *source, start.basis, self.stage.kernels.shape[0], self.terms, moves, probes.u)
        s, _ = self.products.iterate(probes, start.mean_target.b)
        launch("find_gains", count, n, self.rule, *source, moves, s, self.gains)

    def _run(self, name: str, listing: Listing | None, *arguments: Any) -> Listing:
        """Run a CUDA kernel on a listing's pairs, or on every pair. It fills the listing that is returned."""
        stage = self.stage
        height = listing.height if listing else self.size // self.groups
        filled = Listing.empty(self.groups, height, self.n, self.launch)
        sizes = self.n, self.run_length, iteration_limit(stage.rule.stop), self.is_coarse, stage.is_trimmed
        arrays = (
            self.lengths,
            self.a,
            self.states,
            self.progress,
            self.statuses,
            self.results.values,
            self.results.n_iter,
        )
        arguments = *(listing.to_read if listing else ()), *arguments
        self.launch(name, filled.size, self.n, self.rule, *sizes, *arrays, *filled.to_fill, *arguments)
        return filled
