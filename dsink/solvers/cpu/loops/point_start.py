"""How a pair of samples takes up its coarse start, which `acceleration/summaries.py` describes."""

from typing import NamedTuple

import numpy as np

from dsink.solvers.cpu.loops.anderson import WORK, A
from dsink.solvers.cpu.loops.arguments import RowArrays, entries_of
from dsink.solvers.cpu.loops.jit import compiled
from dsink.solvers.cpu.loops.point_costs import Panels, compute_costs, fill_panels, place_masses
from dsink.solvers.cpu.loops.simd import LANES, at_least, exp, load, log, store
from dsink.solvers.cpu.loops.slab_kernel import FORBIDDEN_COST
from dsink.solvers.cpu.loops.workspace import Workspace

NO_POTENTIAL = -1


class CoarseStart(NamedTuple):
    """A pair starts from the f that is best for a potential g on its target's summary."""

    summaries: RowArrays  # It has a row for each target, or none if pairs start from f = 0.
    potentials: np.ndarray
    potential_starts: np.ndarray  # By a pair's position, where its g begins. NO_POTENTIAL stands for g = 0.

    @classmethod
    def of_one_pair(
        cls, position: int, target: int, bins: np.ndarray, masses: np.ndarray, g: np.ndarray
    ) -> "CoarseStart":
        """The start of the pair at this position alone, whose target's summary has these bins and masses."""
        indptr = np.append(np.zeros(target + 1, np.int64), len(bins))
        return cls(RowArrays(indptr, bins, masses, np.ones(target + 1)), g, np.zeros(position + 1, np.int64))


@compiled
def extend_potential(
    start: CoarseStart, position: int, panels: Panels, block: np.ndarray, work: Workspace, n: int, exponent: float
) -> None:
    """Set `absorbed` to the plain step from the start's g, which is a soft minimum over the target's summary."""
    summaries = start.summaries
    target = work.slots[0].target
    masses = summaries.masses[entries_of(summaries, target)]
    potential_start = start.potential_starts[position]
    m = fill_panels(panels.space, summaries, target, panels.target, False)
    log_v = work.v
    place_masses(summaries, target, log_v)
    for j in range(0, m, LANES):
        store(log_v, j, log(at_least(load(log_v, j), 1e-30)))
    if potential_start != NO_POTENTIAL:
        for j in range(len(masses)):
            log_v[j] += start.potentials[potential_start + j]
    for j in range(len(masses), m):
        log_v[j] = -FORBIDDEN_COST

    peaks = work.absorbed
    sums = work.states[0, WORK * n :]
    for i in range(0, n, LANES):
        store(peaks, i, -FORBIDDEN_COST)
        store(sums, i, 0.0)
    for j in range(0, m, LANES):
        compute_costs(panels, n, j, block)
        for i in range(0, n, LANES):
            peak = load(peaks, i)
            for row in range(LANES):
                peak = at_least(peak, log_v[j + row] - load(block, row * n + i))
            terms = load(sums, i) * exp(load(peaks, i) - peak)
            for row in range(LANES):
                terms = terms + exp(log_v[j + row] - load(block, row * n + i) - peak)
            store(peaks, i, peak)
            store(sums, i, terms)
    for i in range(0, n, LANES):
        store(work.absorbed, i, (load(peaks, i) + log(load(sums, i))) * -exponent)


@compiled
def absorb_unbalanced(
    masses: np.ndarray, r: float, absorbed: np.ndarray, source_shifts: np.ndarray, states: np.ndarray
) -> None:
    """An unbalanced source gives up mass as its f rises, so `absorbed` goes into a too. That a is made to sum to 1."""
    least = np.inf
    for i in range(len(masses)):
        least = min(least, absorbed[i])
    kept = 0.0
    for i in range(len(masses)):
        kept += masses[i] * np.exp((least - absorbed[i]) / r)
    constant = r * np.log(kept) - least
    for i in range(len(absorbed)):
        absorbed[i] += constant
        source_shifts[i] = absorbed[i] * (1 + 1 / r)
    for i in range(len(masses)):
        states[0, A * len(absorbed) + i] = masses[i] * np.exp(-source_shifts[i] / (r + 1))
