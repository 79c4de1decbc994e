"""The iterations of a *part*: as many of a batch's pairs as the card holds at once.

An iteration is two products and three CUDA kernels. The host reads the pairs' statuses, and leaves those that have
stopped out of the next products. Transport costs take one more product, once no pair is RUNNING.

Where tensor cores pay, the pairs first converge on *coarse* products. Those only bring f close. Every pair then goes on
with full products, and only these can give it a value, so the stopping rule need know nothing of TF32.
"""

from typing import Any, NamedTuple

import numpy as np

from dsink.devices import Array
from dsink.solvers.acceleration.preconditioner import MODE_TRIES
from dsink.solvers.base import CheckCancelled
from dsink.solvers.cuda.dense.launch import PAUSED, PROGRESS_WORDS, STATE_FIELDS
from dsink.solvers.cuda.dense.stage import Pairs, Stage
from dsink.solvers.cuda.launch import iteration_limit, rule_numbers
from dsink.solvers.kernels import Kernel
from dsink.solvers.stopping import COST_TO_DUAL_RATIO, READY, RUNNING

LARGE_PRODUCT = 2**31  # A product with this many multiply-adds takes longer than a read from the card.
MIN_PRODUCT_ROWS = 32  # A product with fewer rows takes as long as one with this many, since K must still be read.
FIXED_ITERATIONS_PER_READ = 32


class Modes(NamedTuple):
    """The preconditioner of each of a part's sources."""

    vectors: Array
    gains: Array


class Start(NamedTuple):
    """A warm start, on the card. A pair's f starts as its source's term plus its target's."""

    source_terms: Array
    target_terms: Array
    ratio: float  # The first estimate of a pair's transport cost over its dual.
    modes: Modes | None = None


class Results(NamedTuple):
    """One entry for each pair, on the host."""

    values: np.ndarray
    n_iter: np.ndarray
    ratios: np.ndarray


class Part:
    """The state of some pairs on the card. With no `start` they start cold."""

    def __init__(self, stage: Stage, pairs: Pairs, start: Start | None = None) -> None:
        launch = stage.launch
        device = launch.device
        count = len(pairs.source)
        self.stage = stage
        self.launch = launch
        self.n = stage.a.shape[1]
        self.m = stage.b.shape[1]
        self.stop = stage.rule.stop
        self.sources = pairs.source_range
        self.is_at_zero = start is None  # Whether every u is still its source's a.
        self.is_coarse = False
        self.running = np.arange(count, dtype=np.int32)

        self.rule = launch.upload(rule_numbers(stage.rule, launch.dtype))
        self.every_pair, self.source, self.target = device.upload(np.array([self.running, *pairs[:2]], np.int32))
        self.states = launch.empty(count, STATE_FIELDS * self.n + self.m)
        self.progress = device.xp.empty((count, PROGRESS_WORDS))
        self.status = device.xp.empty(count, dtype="int32")
        self.results = device.xp.empty((count, len(Results._fields)))

        unread = self.rule  # A CUDA kernel needs some array even where it reads none.
        *terms, ratio, modes = start or Start(unread, unread, COST_TO_DUAL_RATIO)
        self.modes = modes or Modes(unread, unread)
        rows = self.source, self.target, launch.upload(pairs.offset), stage.a, stage.source_totals, stage.target_numbers
        mode_tries = MODE_TRIES if modes else 0
        self._run("start_pairs", self.every_pair, *rows, bool(start), *terms, launch.dtype.type(ratio), mode_tries)

    def converge(self, check_cancelled: CheckCancelled, is_coarse: bool = False) -> None:
        """Iterate until no pair can go further with this kind of product."""
        device = self.launch.device
        kernel = self.stage.kernel_with(coarse=is_coarse)
        self.is_coarse = is_coarse
        while len(self.running):
            status = self._until_none_runs(kernel, check_cancelled)
            ready = np.flatnonzero(status == READY).astype(np.int32)
            if len(ready):
                listed = device.upload(ready)
                self._run("finish_pairs", listed, kernel.costs_to_targets(self._step(listed)))
                status = device.download(self.status)
            self.running = np.flatnonzero(status == RUNNING).astype(np.int32)
            if not len(self.running):
                self.running = np.flatnonzero(status == PAUSED).astype(np.int32)
                return

    def run_fixed(self, check_cancelled: CheckCancelled) -> None:
        """A fixed number of plain iterations from u = 1."""
        device = self.launch.device
        kernel = self.stage.kernel
        sources = self.stage.sources[self.sources]
        u = self.launch.upload(sources.toarray() > 0)  # The support is that in float64, before any underflow.
        for done in range(self.stop.fixed_iterations):
            if done % FIXED_ITERATIONS_PER_READ == FIXED_ITERATIONS_PER_READ - 1:
                device.download(self.status[:1])  # This waits, or `check_cancelled` would run ahead of the card.
            check_cancelled()
            v, sums = self._fit_targets(self.every_pair, kernel.to_targets(u), is_shared=not done)
            u = kernel.to_sources(v)
            self._run("take_plain_step", self.every_pair, v, sums, u)
        self._run("finish_pairs", self.every_pair, kernel.costs_to_targets(u) if self.stop.transport else v)

    def iterate(self, listed: Array, kernel: Kernel) -> None:
        """Queue one iteration of some pairs."""
        u = self._step(listed)
        t = kernel.to_targets(self.stage.a[self.sources] if self.is_at_zero else u)
        v, sums = self._fit_targets(listed, t, is_shared=self.is_at_zero)
        self._run("check_pairs", listed, u, v, sums, kernel.to_sources(v))
        self.is_at_zero = False

    def read_results(self) -> Results:
        return Results(*self.launch.device.download(self.results).T)

    def read_potentials(self) -> np.ndarray:
        """Each pair's f on every bin, or zeros if it failed."""
        f = self.launch.empty(len(self.every_pair), self.n)
        self._run("copy_potentials", self.every_pair, f)
        return self.launch.device.download(f)

    def _until_none_runs(self, kernel: Kernel, check_cancelled: CheckCancelled) -> np.ndarray:
        """Iterate until no pair is RUNNING, and return every pair's status."""
        device = self.launch.device
        running = self.running
        iterations_per_read = 1
        while True:
            check_cancelled()
            listed = device.upload(running)
            is_large = max(len(running), MIN_PRODUCT_ROWS) * self.n * self.m >= LARGE_PRODUCT
            iterations_per_read = 1 if is_large else min(2 * iterations_per_read, device.iterations_per_read)
            for _ in range(iterations_per_read):
                self.iterate(listed, kernel)
            status = device.download(self.status)
            running = running[status[running] == RUNNING]
            if not len(running):
                return status

    def _step(self, listed: Array) -> Array:
        u = self.launch.empty(len(listed), self.n)
        self._run("take_step", listed, *self.modes, self.sources.start, u)
        return u

    def _fit_targets(self, listed: Array, t: Array, is_shared: bool) -> tuple[Array, Array]:
        v = self.launch.empty(len(listed), self.m)
        sums = self.launch.empty(len(listed), 2)
        targets = self.rule, listed, self.m, self.target, self.stage.b
        products = t, is_shared, self.source, self.sources.start
        self.launch("fit_targets", len(listed), self.m, *targets, *products, v, sums)
        return v, sums

    def _run(self, name: str, listed: Array, *arguments: Any) -> None:
        """Run a CUDA kernel that begins with the PART_PARAMETERS of progress.cuh."""
        sizes = self.n, self.m, iteration_limit(self.stop), self.is_coarse
        arrays = self.states, self.progress, self.status, self.results
        self.launch(name, len(listed), self.n, self.rule, listed, *sizes, *arrays, *arguments)
