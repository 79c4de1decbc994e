"""The products of a listing's pairs with K: by cuBLAS, or by the fused kernel."""

from typing import Any, NamedTuple, Protocol

from dsink.devices import Array, Gpu
from dsink.solvers.cuda.dense.kernels import ALIGNMENT, Kernel, MatrixKernel
from dsink.solvers.cuda.dense.launch import TARGET_SUMS, Launcher
from dsink.solvers.cuda.dense.listing import Listing
from dsink.solvers.cuda.launch import FUSED, WARP, kernel_on
from dsink.solvers.stopping import Precision

CHUNK_STRIDE = ALIGNMENT + 4  # This padding puts the rows of a chunk of K in different banks of shared memory.
FUSED_ROWS = 64  # A block of the fused kernel has this many targets, and each of its warps a tile of them.
FUSED_THREADS = FUSED_ROWS // 16 * WARP
MAX_FUSED_PLACES = 256  # The s of a longer source would not stay in registers.
FUSED_BYTES_PER_PLACE = 4 * (2 * CHUNK_STRIDE + FUSED_ROWS + 1)  # Of shared memory: two chunks, u, and the place's bin.

FUSED_CONSTANTS = {
    "CHUNK": ALIGNMENT,
    "CHUNK_STRIDE": CHUNK_STRIDE,
    "FUSED_ROWS": FUSED_ROWS,
    "MAX_FUSED_PLACES": MAX_FUSED_PLACES,
}


class Products(Protocol):
    """`b` has the targets that a listing names. Each result has a row for each of the listing's `size`."""

    def iterate(self, listing: Listing, b: Array) -> tuple[Array, Array]:
        """Each pair's s, and its TARGET_SUMS of coarse.cuh."""

    def costs(self, listing: Listing, b: Array) -> Array:
        """Each pair's <u K v, C>."""


class LibraryProducts(NamedTuple):
    """By cuBLAS, with one CUDA kernel between two products."""

    kernel: Kernel
    is_coarse: bool
    is_trimmed: bool
    rule: Array
    launch: Launcher

    def iterate(self, listing: Listing, b: Array) -> tuple[Array, Array]:
        m = b.shape[1]
        t = self.kernel.to_targets(self._u(listing))
        sums = self.launch.empty(listing.size, TARGET_SUMS)
        self.launch("fit_targets", listing.size, m, self.rule, *listing.to_read, b, m, self.is_coarse, t, sums)
        return self.kernel.to_sources(t), sums

    def costs(self, listing: Listing, b: Array) -> Array:
        m = b.shape[1]
        products = self.kernel.to_targets(self._u(listing)), self.kernel.costs_to_targets(self._u(listing))
        costs = self.launch.empty(listing.size)
        self.launch("sum_costs", listing.size, m, self.rule, *listing.to_read, b, m, *products, costs)
        return costs

    def _u(self, listing: Listing) -> Array:
        return listing.u[:, : listing.height] if self.is_trimmed else listing.u[0, : listing.height]


class FusedProducts(NamedTuple):
    """By fused.cu, which reads each source's rows of the whole K. They are for balanced pairs in float32."""

    kernel: MatrixKernel
    is_coarse: bool
    bins: Array  # Of each group's places.
    lengths: Array  # How many of those it uses.
    launch: Launcher

    @staticmethod
    def most_places(device: Gpu, blocks: int = 1) -> int:
        """The longest source of which a multiprocessor of this card holds so many `blocks`."""
        limits = device.card.limits
        shared = min(limits.processor_shared // blocks - limits.reserved_shared, limits.block_shared)
        return min(shared // FUSED_BYTES_PER_PLACE // ALIGNMENT * ALIGNMENT, MAX_FUSED_PLACES)

    def iterate(self, listing: Listing, b: Array) -> tuple[Array, Array]:
        s = self.launch.empty(listing.size, self.bins.shape[1])
        sums = self.launch.empty(listing.size, TARGET_SUMS)
        self._run("iterate", listing, b, self.kernel.has_exact_t, s, sums)
        return s, sums

    def costs(self, listing: Listing, b: Array) -> Array:
        costs = self.launch.empty(listing.size)
        self._run("find_costs", listing, b, self.kernel.remainder is not None, costs)
        return costs

    def _run(self, name: str, listing: Listing, b: Array, has_remainder: bool, *results: Any) -> None:
        launch = self.launch
        groups, n = self.bins.shape
        matrices = (launch.optional(matrix)[0] for matrix in self.kernel[:3])
        tiny = Precision.of(launch.dtype).tiny
        arguments = (
            *listing.to_read,
            listing.u,
            self.bins,
            self.lengths,
            n,
            b,
            b.shape[1],
            tiny,
            *matrices,
            has_remainder,
            *results,
        )
        name += "_coarse" if self.is_coarse else "_fine"
        kernel = kernel_on(launch.device, FUSED, name, "float32", **FUSED_CONSTANTS)
        blocks = groups * -(-listing.height // FUSED_ROWS)
        kernel((blocks,), (FUSED_THREADS,), launch.passed(*arguments), shared_mem=n * FUSED_BYTES_PER_PLACE)
