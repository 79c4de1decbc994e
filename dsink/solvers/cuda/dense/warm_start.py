"""The warm start and the preconditioner of `acceleration`, for pairs that all start at once.

No pair can start from the one before it. So a source has a term too, which is its f against the mean of the targets.
The source's modes are measured on that same pair.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from dsink.devices import Array
from dsink.solvers.acceleration.preconditioner import MODES, basis_of
from dsink.solvers.acceleration.warm_start import mean_row, rule_for_terms
from dsink.solvers.base import CheckCancelled
from dsink.solvers.cuda.dense.launch import MODE_ROWS
from dsink.solvers.cuda.dense.part import Modes, Part, Start
from dsink.solvers.cuda.dense.stage import Pairs, Stage
from dsink.solvers.cuda.launch import rule_numbers
from dsink.solvers.stopping import COST_TO_DUAL_RATIO

MAX_TERM_SHARE = 1 / 6  # Warm starts do not repay their terms if those are more than this share of the pairs.
PROBES = 1 + MODES  # Measuring a source's modes costs as much as this many iterations of a pair.
FEWEST_ITERATIONS = 3.5  # The modes save about half of the iterations that a term takes beyond this many.


def warm_start_pays(n_sources: int, n_targets: int, n_pairs: int) -> bool:
    return n_sources + n_targets <= MAX_TERM_SHARE * n_pairs


def with_mean(rows: sparse.csr_array) -> sparse.csr_array:
    return sparse.vstack([rows, mean_row(rows)], "csr")


class WarmStart(NamedTuple):
    """Of a stage in which the last row of each side is the mean of the others."""

    start: Start  # It has no modes yet.
    basis: Array | None

    @classmethod
    def find(cls, stage: Stage, n_pairs: int, with_modes: bool, check_cancelled: CheckCancelled) -> "WarmStart":
        """Solve each source against the mean target, and the mean source against every target.

        Unless it is told to go `with_modes`, it has a basis only if they would pay on `n_pairs`.
        """
        upload = stage.launch.upload
        n_sources = len(stage.a) - 1
        n_targets = len(stage.b) - 1
        source = np.r_[:n_sources, np.full(n_targets + 1, n_sources)]
        target = np.r_[np.full(n_sources, n_targets), : n_targets + 1]
        loose = stage._replace(rule=stage.rule._replace(stop=rule_for_terms(stage.rule.stop)))

        def solved(pairs: Pairs) -> tuple[np.ndarray, ...]:
            part = Part(loose, pairs)
            part.converge(check_cancelled, stage.uses_coarse_products)
            return part.read_potentials(), *part.read_results()

        found = [solved(pairs) for _, pairs in stage.parts(Pairs(source, target, np.zeros(len(source))))]
        terms, _, n_iter, ratios = map(np.concatenate, zip(*found, strict=True))
        target_terms = terms[n_sources:-1] - terms[-1]  # The means' own f is in the sources' terms already.
        ratio = float(np.median(np.nan_to_num(ratios, nan=COST_TO_DUAL_RATIO)))
        start = Start(upload(terms[:n_sources]), upload(target_terms), ratio)
        if not with_modes and (n_iter.mean() - FEWEST_ITERATIONS) / 2 * n_pairs < PROBES * n_sources:
            return cls(start, None)
        return cls(start, upload(basis_of(target_terms, stage.sources[[n_sources]].toarray())))

    def for_part(self, stage: Stage, pairs: Pairs) -> Start:
        """The modes are large, so only those of one part's sources are found at a time."""
        return self.start if self.basis is None else self.start._replace(modes=self._modes(stage, pairs.source_range))

    def _modes(self, stage: Stage, sources: slice) -> Modes:
        launch = stage.launch
        kernel = stage.kernel_with(coarse=stage.uses_coarse_products)
        rule = launch.upload(rule_numbers(stage.rule, launch.dtype))
        a = stage.a[sources]
        count, n = a.shape
        m = stage.b.shape[1]
        modes = Modes(launch.empty(count, MODE_ROWS, n), launch.empty(count, MODES, MODES))
        moves = launch.empty(count, MODES)
        u = launch.empty(count * PROBES, n)
        v = launch.empty(len(u), m)
        every_bin = launch.device.upload(np.arange(n, dtype=np.int32))
        zeros = launch.device.upload(np.zeros(len(u), np.int32))  # Every probe has the same target.

        terms = self.start.source_terms[sources]
        launch("place_probes", count, n, n, a, modes.vectors, every_bin, self.basis, terms, moves, u)
        targets = rule, zeros, m, zeros, stage.b[-1]
        launch("fit_targets", len(u), m, *targets, kernel.to_targets(u), False, zeros, 0, v, launch.empty(len(u), 2))
        launch("find_gains", count, n, rule, n, a, modes.vectors, moves, kernel.to_sources(v), modes.gains)
        return modes
