"""The warm start of `acceleration`, for pairs that all start at once.

No pair can start from the one before it. So a source has a term too, which is its f against the mean of the targets.
"""

import numpy as np
from scipy import sparse

from dsink.solvers.acceleration.preconditioner import MAX_TERMS, basis_of
from dsink.solvers.acceleration.warm_start import mean_row, rule_for_terms
from dsink.solvers.base import CheckCancelled
from dsink.solvers.cuda.dense.part import Results, Start, solve_runs
from dsink.solvers.cuda.dense.stage import PROBES, Sources, Stage, Targets
from dsink.solvers.cuda.pair.runs import Runs
from dsink.solvers.stopping import COST_TO_DUAL_RATIO

MAX_TERM_SHARE = 1 / 6  # Warm starts do not repay their terms if those are more than this share of the pairs' work.
FEWEST_ITERATIONS = 3.5  # The modes save about half of the iterations that a term takes beyond this many.


def warm_start_pays(n_sources: int, n_targets: int, pair_work: float) -> bool:
    """Whether to find the terms, if all the pairs take as long as `pair_work` of them."""
    return n_sources + n_targets <= MAX_TERM_SHARE * pair_work


def find_start(
    stage: Stage,
    rows: tuple[sparse.csr_array, sparse.csr_array],
    source: np.ndarray,
    sources: Sources,
    targets: Targets,
    n_pairs: float,
    check_cancelled: CheckCancelled,
) -> Start:
    """Solve the rows `source` against the mean target, and the mean source against every target.

    `rows` has those sources and targets on the host. There is a basis only if modes would pay on `n_pairs`.
    """
    launch = stage.launch
    mean_source, mean_target = map(mean_row, rows)
    loose = stage._replace(rule=stage.rule._replace(stop=rule_for_terms(stage.rule.stop)), finishes=False)
    loose = loose._replace(method="coarse") if stage.is_trimmed else loose

    def solved(stage: Stage, sources: Sources, source: np.ndarray, targets: Targets) -> Results:
        width = len(targets.b)
        zeros = np.zeros_like(source)
        table = np.column_stack([source, zeros, zeros + width, zeros, width * np.arange(len(source))])
        runs = Runs(table, zeros, np.arange(width), np.arange(width), np.zeros(width), len(source) * width)
        return solve_runs(stage, sources, targets, runs, None, check_cancelled, with_potentials=True)

    only = np.zeros(1, int)
    mean = stage.targets(mean_target, only)
    of_sources = solved(loose, sources, source, mean)
    of_targets = solved(loose, stage.sources(mean_source), only, targets)
    terms = of_targets.potentials
    assert terms is not None
    mean_term = launch.device.multiply(launch.upload(np.full((1, len(terms)), 1 / len(terms))), terms)
    ratio = float(np.median(np.nan_to_num(launch.device.download(of_targets.ratios), nan=COST_TO_DUAL_RATIO)))
    start = Start(source, of_sources.potentials, terms, mean_term, ratio, None, mean)

    saved = (launch.device.download(of_targets.n_iter).mean() - FEWEST_ITERATIONS) / 2
    if n_pairs < np.inf and saved * n_pairs < PROBES * len(source):
        return start
    masses = np.zeros(terms.shape[1])
    bins = mean_source.indices
    masses[bins if stage.source_bins is None else np.searchsorted(stage.source_bins, bins)] = mean_source.data
    sample = launch.device.download(terms[:MAX_TERMS])
    return start._replace(basis=launch.upload(basis_of(sample, masses)))
