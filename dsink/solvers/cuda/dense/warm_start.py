"""The warm start of `acceleration`, for pairs that all start at once.

No pair can start from the one before it. So a source has a term too, which is its f against the mean of the targets.
"""

import weakref
from collections.abc import Hashable

import numpy as np
from scipy import sparse

from dsink.solvers.acceleration.preconditioner import MAX_TERMS, basis_of
from dsink.solvers.acceleration.warm_start import mean_row, rule_for_terms
from dsink.solvers.base import CheckCancelled, PairBatch
from dsink.solvers.cuda.dense.part import DenseStart, Results, solve_runs
from dsink.solvers.cuda.dense.stage import PROBES, DenseStage, StageSources, StageTargets
from dsink.solvers.cuda.pair.runs import runs_of_rectangle
from dsink.solvers.pair_sets import PairRectangle
from dsink.solvers.rectangle import RectangleBatch
from dsink.solvers.stopping import COST_TO_DUAL_RATIO

MAX_TERM_SHARE = 1 / 6  # Warm starts do not repay their terms if those are more than this share of the pairs' work.
FEWEST_ITERATIONS = 3.5  # The modes save about half of the iterations that a term takes beyond this many.


def warm_start_pays(batch: PairBatch, pair_work: float) -> bool:
    """Whether to find the terms of all the batch's rows, if its pairs take as long as `pair_work` of them."""
    return batch.sources.shape[0] + batch.targets.shape[0] <= MAX_TERM_SHARE * pair_work


def start_for(
    stage: DenseStage,
    batch: PairBatch,
    sources: StageSources,
    targets: StageTargets,
    n_pairs: float,
    check_cancelled: CheckCancelled,
) -> DenseStart:
    """The start of any pairs of the batch's rows. It has a basis only if modes would pay on `n_pairs`.

    The card keeps the last start of some targets, since the next strips of a matrix have the same rows.
    """
    kept: dict[Hashable, tuple[weakref.ref[sparse.csr_array], DenseStart]] = stage.launch.device.cached(
        batch.targets, "start", dict
    )
    key = batch.geometry, stage.rule, stage.launch.dtype, stage.kernels.shape
    is_whole = stage.source_bins is None and stage.target_bins is None
    if is_whole and (found := kept.get(key)) and found[0]() is batch.sources:
        return found[1]
    start = _find_start(stage, batch, sources, targets, n_pairs, check_cancelled)
    if is_whole:
        stage.launch.device.download(start.mean_term)  # This waits for the card, since other streams will read it.
        kept[key] = weakref.ref(batch.sources), start
    return start


def _find_start(
    stage: DenseStage,
    batch: PairBatch,
    sources: StageSources,
    targets: StageTargets,
    n_pairs: float,
    check_cancelled: CheckCancelled,
) -> DenseStart:
    """Solve every source against the mean target, and the mean source against every target."""
    launch = stage.launch
    mean_source = mean_row(batch.sources)
    loose = stage._replace(rule=stage.rule._replace(stop=rule_for_terms(stage.rule.stop)), finishes=False)
    loose = loose._replace(method="coarse") if stage.is_trimmed else loose

    def solved(sources: StageSources, targets: StageTargets) -> Results:
        height = len(sources.sizes)
        width = len(targets.b)
        rectangle = RectangleBatch(batch, PairRectangle.whole(height, width), np.zeros(height), np.zeros(width))
        runs = runs_of_rectangle(rectangle, width, None)
        return solve_runs(loose, sources, targets, runs, None, check_cancelled, with_potentials=True)

    mean = stage.targets(mean_row(batch.targets))
    of_sources = solved(sources, mean)
    of_targets = solved(stage.sources(mean_source), targets)
    terms = of_targets.potentials
    assert terms is not None
    mean_term = launch.device.multiply(launch.upload(np.full((1, len(terms)), 1 / len(terms))), terms)
    ratio = float(np.median(np.nan_to_num(launch.device.download(of_targets.ratios), nan=COST_TO_DUAL_RATIO)))
    start = DenseStart(of_sources.potentials, terms, mean_term, ratio, None, mean)

    saved = (launch.device.download(of_targets.n_iter).mean() - FEWEST_ITERATIONS) / 2
    if n_pairs < np.inf and saved * n_pairs < PROBES * len(sources.sizes):
        return start
    masses = np.zeros(terms.shape[1])
    bins = mean_source.indices
    masses[bins if stage.source_bins is None else np.searchsorted(stage.source_bins, bins)] = mean_source.data
    sample = launch.device.download(terms[:MAX_TERMS])
    return start._replace(basis=launch.upload(basis_of(sample, masses)))
