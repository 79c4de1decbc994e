"""The CPU solver for large samples with points far out. See `newton/coarse_correction.py`."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from dsink.costs import SamplePoints
from dsink.devices.blas import one_blas_thread
from dsink.solvers.acceleration.anderson import LONG_HISTORY
from dsink.solvers.base import CheckCancelled, PairBatch, Solution
from dsink.solvers.cpu.loops.anderson import PLAIN, A, U
from dsink.solvers.cpu.loops.arguments import Output, PairArrays, RowArrays, entries_of
from dsink.solvers.cpu.loops.point_costs import Space
from dsink.solvers.cpu.loops.point_kernel import PointKernel, sum_over_clusters
from dsink.solvers.cpu.loops.point_start import CoarseStart
from dsink.solvers.cpu.loops.scaling_loop import solve_by_corrections
from dsink.solvers.cpu.loops.simd import aligned_zeros, padded
from dsink.solvers.cpu.loops.workspace import Workspace
from dsink.solvers.cpu.points import MAX_HELD_BYTES
from dsink.solvers.cpu.staging import run_loop
from dsink.solvers.cpu.sweeps import sweep
from dsink.solvers.newton.coarse_correction import Clusters, correction, start_potential
from dsink.solvers.newton.dual import MAX_MOVE
from dsink.solvers.point_forms import has_form
from dsink.solvers.rule import Rule
from dsink.solvers.stopping import StoppingRule

MIN_ENTRIES = 2**18  # A smaller plan gets through epsilon scaling sooner than Python could correct it.
# Tails count as heavy if a cost may be this many times the absolute tolerance, which is 300 times the median.
MIN_COST_RATIO = 3e6


@dataclass(frozen=True)
class HeavyTailSolver:
    """It works in float64, since such a pair needs a marginal error that is far below the rounding of float32."""

    min_entries: int = MIN_ENTRIES
    min_cost_ratio: float = MIN_COST_RATIO
    max_held_bytes: int = MAX_HELD_BYTES

    @property
    def name(self) -> str:
        return "cpu.heavy_tails/float64"

    def accepts(self, batch: PairBatch, stop: StoppingRule) -> np.ndarray:
        cost = batch.geometry.cost
        is_suited = batch.formulation.is_converged_balanced and has_form(cost)
        is_wide = is_suited and cost.ceiling() >= self.min_cost_ratio * stop.absolute * batch.geometry.reg
        return (batch.plan_entries() >= self.min_entries) & is_wide

    def solve(
        self, batch: PairBatch, stop: StoppingRule, check_cancelled: CheckCancelled, *, potentials: bool = False
    ) -> Solution:
        cost = batch.geometry.cost
        assert isinstance(cost, SamplePoints)
        solution = Solution.unsolved(batch, potentials)
        rule = Rule.of(batch, stop, np.float64)
        space = Space.of(cost, batch.geometry.reg, cost.embedded)
        sides = RowArrays.of(batch.sources), RowArrays.of(batch.targets)

        @cache
        def clusters_of(side: int, row: int) -> tuple[Clusters, np.ndarray]:
            """A row's clusters, and the bins of their centres."""
            rows = sides[side]
            bins = rows.bins[entries_of(rows, row)]
            clusters = Clusters.of(
                space.points[bins] * space.factor, rows.masses[entries_of(rows, row)], check_cancelled
            )
            return clusters, bins[clusters.centres]

        def solve_pair(k: int) -> None:
            source, source_centres = clusters_of(0, batch.source[k])
            target, target_centres = clusters_of(1, batch.target[k])
            coarse_cost = batch.geometry.block(source_centres, target_centres)
            g = start_potential(coarse_cost, source.masses, target.masses, check_cancelled)
            start = CoarseStart.of_one_pair(k, batch.target[k], target_centres, target.masses, g)

            size = len(source.labels)
            n = padded(size)
            m = padded(len(target.labels))
            held = n * m if n * m * 8 * (1 + stop.transport) <= self.max_held_bytes else 0
            work = Workspace.allocate(1, n, m, np.float64, LONG_HISTORY, check_cancelled)
            fields = work.states.reshape(-1, n)

            def run_sweep() -> None:
                sweep(kernel, work, rule, check_cancelled)

            def correct() -> None:
                f = np.clip(fields[PLAIN], -MAX_MOVE, MAX_MOVE)
                fields[U] = fields[A] * np.exp(f)
                sums = aligned_zeros((len(target.masses), n), np.float64)
                sum_over_clusters(kernel, work, rule, target.labels, sums)
                plan = source.totals(sums.T[:size], fields[U, :size])
                moves = correction(plan, source.masses, target.masses, work.slots["error"][0], check_cancelled)
                fields[PLAIN, :size] = f[:size] + moves[source.labels]

            kernel = PointKernel.allocate(space, sides[0], start, rule, id(run_sweep), (n, m), held, np.float64)
            pair = PairArrays.of(batch, np.array([k]), *sides, Output.of(solution))
            run_loop(solve_by_corrections, kernel, work, pair, id(correct), rule)

        with one_blas_thread():  # More would gain nothing on such small products, and would change the bits.
            for k in range(batch.size):
                solve_pair(k)
        return solution.flagged_where_nan()
