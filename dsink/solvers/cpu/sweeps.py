"""A streamed kernel's sweeps, shared among the idle cores.

The rows are cut into *bands*, whose number depends only on the pair. Each band sums its own part of s, and the parts
are added in order. So the bits do not depend on the number of threads, or on which of them took a band.
"""

import numpy as np

from dsink.devices.cores import run_on_idle_cores
from dsink.solvers.base import CheckCancelled
from dsink.solvers.cpu.denormals import denormals_flushed
from dsink.solvers.cpu.loops.anderson import S
from dsink.solvers.cpu.loops.point_kernel import ITERATE, PointKernel, sweep_rows
from dsink.solvers.cpu.loops.simd import LANES, aligned, aligned_zeros
from dsink.solvers.cpu.loops.workspace import Workspace
from dsink.solvers.rule import Rule

BAND_ENTRIES = 2**22  # A band takes some milliseconds at least, so that starting it costs little.
MAX_BANDS = 128


def sweep(kernel: PointKernel, work: Workspace, rule: Rule, check_cancelled: CheckCancelled) -> None:
    """Run the sweep that the kernel's record asks for."""
    pair = kernel.pair[0]
    n = int(pair["n"])
    m = int(pair["m"])
    n_bands = min(-(-n * m // BAND_ENTRIES), MAX_BANDS, m // LANES)
    edges = (np.arange(n_bands + 1) * (m // LANES) // n_bands * LANES).tolist()
    parts = aligned_zeros((n_bands, n), work.states.dtype)

    def run_band(band: int) -> None:
        blocks = aligned(2 * LANES * n, parts.dtype)
        with denormals_flushed():
            sweep_rows(kernel, work, rule, edges[band], edges[band + 1], blocks, parts[band])

    run_on_idle_cores(run_band, n_bands, check_cancelled)
    if pair["sweep"] == ITERATE:
        work.states[0, S * n : (S + 1) * n] = parts.sum(axis=0, dtype=np.float64)
