"""The checks of the self-test. In each, one part of the GPU's code solves a small problem that the CPU solves too.

Each solver is called alone, because in the fallback chain a later solver would hide an earlier one's failure.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from dsink.costs import Cost, Grid, Matrix, Points, SamplePoints, on_device
from dsink.devices import CPU, Array, Device, Gpu
from dsink.problem.formulation import Balanced, KLBounded, Unbalanced
from dsink.problem.settings import Dtype
from dsink.solvers.array import bounds, smallest
from dsink.solvers.array.log_domain import LogDomainSolver
from dsink.solvers.base import PairBatch, Solver, never_cancelled
from dsink.solvers.cuda import search
from dsink.solvers.cuda.block_per_pair import BlockPerPairSolver
from dsink.solvers.cuda.dense.launch import BUILDS, Build
from dsink.solvers.cuda.dense.products import FUSED_ROWS
from dsink.solvers.cuda.dense.solver import METHODS, DenseSolver
from dsink.solvers.cuda.dense.stage import DRIFT_PER_TERM, ProductMethod
from dsink.solvers.cuda.finish import FINISH_BUILDS, finish_rectangle
from dsink.solvers.cuda.laplacian import find_resistances
from dsink.solvers.cuda.launch import ARRAYS, LAPLACIAN, ROW_THREADS, SEARCH
from dsink.solvers.cuda.pair.variants import VARIANTS, Variant
from dsink.solvers.cuda.points import CudaPointSolver
from dsink.solvers.geometry import Geometry
from dsink.solvers.newton.balanced import BalancedNewton
from dsink.solvers.newton.kl_bounded import KLBoundedNewton
from dsink.solvers.newton.solver import NewtonSolver
from dsink.solvers.newton.unbalanced import UnbalancedNewton
from dsink.solvers.pair_sets import PairRectangle
from dsink.solvers.rectangle import Finishing, RectangleBatch
from dsink.solvers.rows import Row
from dsink.solvers.stopping import StoppingRule, tolerance

TRANSPORT_RULE = StoppingRule(
    transport=True,
    relative=1e-3,
    absolute=1e-4,
    max_marginal_error=np.inf,
    max_cost_range=np.inf,
    max_iter=200,
    fixed_iterations=0,
)
RULES = (TRANSPORT_RULE, TRANSPORT_RULE._replace(transport=False), TRANSPORT_RULE._replace(fixed_iterations=3))


class WrongResultError(Exception):
    """A check ran, but its results were wrong."""


def check_card(device: Gpu) -> None:
    """cuBLAS and the compiler both work. The error bounds assume float32, and TF32 keeps only 10 bits of a factor."""
    factor = device.upload(np.full((256, 256), 1 + 2**-12, np.float32))
    if not np.allclose(device.download(-device.multiply(factor, factor)), -256 * (1 + 2**-11), rtol=2**-14, atol=0):
        raise WrongResultError("float32 matrix products are inexact")


def _check_arrays(device: Gpu) -> None:
    _compare(_last_resorts(device), _asymmetric_batch(1, 7, 12))


def _check_distances(device: Gpu) -> None:
    points = np.random.default_rng(0).standard_normal((70, 11))
    rows = np.arange(70)[::-1]
    columns = np.arange(3, 69)
    for metric, dtype in zip(on_device.METRICS, map(np.dtype, ("float32", "float64", "float64")), strict=True):
        cost = Points(points, metric)
        embedding = on_device.Embedding(points, metric)
        found = device.download(on_device.distances_on(device, cost, embedding, rows, columns, dtype))
        if not np.allclose(found, cost.block(rows, columns), rtol=100 * np.finfo(dtype).eps, atol=0):
            raise WrongResultError(f"the {metric} distances between some points differ from the CPU's")


def _check_finish(dtype: Dtype, device: Gpu) -> None:
    """A triangle of divergences, some of which are unsolved, negative or small."""
    rng = np.random.default_rng(0)
    height, width = shape = 5, 300
    found = np.where(rng.random(shape) < 0.1, np.nan, rng.standard_normal(shape))
    n_iter = rng.integers(2**30, size=shape, dtype=np.int32)
    corner = _asymmetric_batch(1)
    rectangle = PairRectangle(slice(0, height), slice(0, width), True, is_mirrored=True)
    batch = RectangleBatch(corner, rectangle, rng.random(height), rng.random(width), Finishing(dtype, 0.0, 0.01))
    solution = finish_rectangle(device, batch, device.upload(found), device.upload(n_iter)).finish(never_cancelled)

    values = np.triu(np.maximum(found, 0) - batch.source_offset[:, None] - batch.target_offset) * corner.geometry.reg
    values[np.diag_indices(height)] *= 0
    is_unsolved = np.isnan(values)
    iterations = np.triu(n_iter).sum(where=~is_unsolved, dtype=np.int64)
    counts = iterations, is_unsolved.sum(), np.triu(values <= batch.finishing.small, 1).sum()
    agree = partial(np.allclose, rtol=0, atol=0, equal_nan=True)
    if not (
        agree(solution.values, values, rtol=4 * np.finfo(dtype).eps, atol=1e-15)
        and agree(np.asarray(solution.mirror), solution.values.T)
        and agree([solution.iterations, solution.unsolved, solution.doubtful], counts)
    ):
        raise WrongResultError("the finished values of a rectangle differ from the CPU's")


def _check_dense(build: Build, device: Gpu) -> None:
    """The largest row takes every warp of a block."""
    solvers: list[Solver] = [DenseSolver(build.dtype, device, warm=warm) for warm in (False, True)]
    wide = _random_batch(Points(np.random.default_rng(0).random((1000, 2))), (ROW_THREADS * 7 // 2 + 1, 9))
    grid = _random_batch(Grid((12, 11), "cityblock"), (132, 120))
    for batch in _asymmetric_batch(1, 7, 50), wide.take(np.array([1, 2])), grid:
        formulation = Unbalanced("sinkhorn", 20 * batch.geometry.reg) if build.is_unbalanced else batch.formulation
        _compare(solvers, batch._replace(formulation=formulation))


def _check_tensor_cores(method: ProductMethod, device: Gpu) -> None:
    """Coarse products must meet three loose rules alone: the last has an exact t. Fine ones must meet a tight one.

    One source has more targets than a block of the fused kernel takes.
    """
    factor = (np.random.default_rng(0).integers(2**10, 2**11, (64, 2048)) / 2**10).astype(np.float32)
    found = device.download(device.multiply(device.upload(factor), device.upload(factor).T, coarse=True))
    if not np.allclose(found, factor.astype(float) @ factor.T, rtol=DRIFT_PER_TERM * factor.shape[1], atol=0):
        raise WrongResultError("the sums of products in TF32 drift further than the stopping rule allows")

    names = {Build("float32", is_unbalanced=False).name, *METHODS[method][1]}
    solver = DenseSolver("float32", replace(device, kernels=names), method, warm=method == "coarse")
    batch = _asymmetric_batch(70, 1, 33, 9)
    repeats = np.where(batch.source == 2, FUSED_ROWS // 4 + 1, 1) if method == "fused" else np.ones(batch.size, int)
    batch = batch.take(np.repeat(np.arange(batch.size), repeats))
    loose = TRANSPORT_RULE._replace(absolute=2e-2)
    objective = loose._replace(transport=False)
    _compare(
        [replace(solver, finishes=False)], batch, [loose, objective, objective._replace(relative=3e-2, absolute=0)]
    )
    _compare([solver], batch, [TRANSPORT_RULE._replace(relative=0, absolute=2e-4)])


def _check_laplacian(device: Gpu) -> None:
    """No resistance may be lower than the true gamma allows, nor so high that it is of no use."""
    places = np.random.default_rng(0).random((90, 2))
    for cost in Points(places), Matrix(Points(places, "sqeuclidean").block(*[np.arange(90)] * 2)):
        batch = _random_batch(cost, (90, 70, 2))
        found = device.download(find_resistances(batch, 80, device))
        whole = batch.geometry.whole
        overlaps = np.cosh(np.ptp(whole[:, None] - whole, axis=2) / 4) ** -2
        for index in 0, 1, 2:
            a, bins = Row.of(batch.sources, index)
            own = overlaps[np.ix_(bins, bins)]
            roots = np.sqrt(a / (own @ a))
            gamma = 1 - np.linalg.eigvalsh(roots[:, None] * own * roots)[-2]
            ratios = found[batch.sources.indptr[index] :][: len(a)] ** 2 * gamma * a * (own @ a)
            if not (ratios.min() >= 1 and (ratios.max() < 3 or len(a) > 80)):
                raise WrongResultError("the resistances of the second-order bound differ from the CPU's")


def _check_pair(variant: Variant, device: Gpu) -> None:
    """Most pairs are small, so the one large row's K is streamed. A source has enough targets to measure its modes."""
    sizes = (250, 1, *range(20, 36))
    batch = _asymmetric_batch(*sizes)
    if variant.layout != "matrix":
        batch = _random_batch(Grid((18, 14), "cityblock"), sizes)  # On tensor cores, one axis ends in half a tile.
    is_chosen = (batch.source == 2) & (batch.target > 0)
    batch = batch.take(is_chosen | ((batch.source < 2) & (batch.target < 2)))
    if variant.loop == "unbalanced":
        batch = batch._replace(formulation=Unbalanced("sinkhorn", 20 * batch.geometry.reg))
    if variant.loop == "bounded":
        geometry = Geometry(batch.geometry.cost, batch.geometry.cost.median())
        batch = batch._replace(geometry=geometry, formulation=KLBounded(0.5)).take(np.array([0, 5, 6]))
    if variant.loop == "scaling":
        batch = batch._replace(geometry=Geometry(batch.geometry.cost, batch.geometry.reg / 4)).take(slice(6))
    solver = BlockPerPairSolver(variant.dtype, device, variant.layout, variant.loop == "scaling", warm=True)
    _compare([solver], batch, RULES[:1] if variant.loop == "bounded" else RULES)


def _check_points(variant: Variant, device: Gpu) -> None:
    """Every form of cost, and a pair that is large enough for a coarse start.

    Strips need larger sources, and one so large that some of its entries wait in shared memory.
    """
    rng = np.random.default_rng(0)
    has_strips = variant.layout == "point_strips"
    solvers: list[Solver] = [CudaPointSolver(variant.dtype, device, layout=variant.layout)]
    if not has_strips:
        solvers.append(CudaPointSolver(variant.dtype, device, scaling=True))
    for metric, features in ("sqeuclidean", 9), ("cosine", 3), ("euclidean", 2), ("cityblock", 4):
        sizes = (140, 135, 1) if metric == "sqeuclidean" else (40, 9, 1)
        if has_strips:
            sizes = (1099 if metric == "euclidean" else 299, 37, 1)
        batch = _random_batch(SamplePoints([rng.standard_normal((max(*sizes, 150), features))], metric), sizes)
        batch = batch.take(np.array([1, 2, 4, 6]))
        if variant.loop == "unbalanced":
            batch = batch._replace(formulation=Unbalanced("sinkhorn", 20 * batch.geometry.reg))
        _compare(solvers, batch)


def _check_search(device: Gpu) -> None:
    batch = _asymmetric_batch(1, 7, 150)
    rows = batch.sources
    numbers = np.arange(3.0), np.arange(3.0) / 2, np.arange(3) - 1
    for on_host, on_card in (
        (bounds.DenseDualBounds, search.CudaDenseBounds),
        (bounds.SparseDualBounds, search.CudaSparseBounds),
    ):
        expected = bounds.combined_bounds(*_both_bounds(partial(on_host, rows, batch.geometry)), *numbers)
        found = search.combined_bounds(device, *_both_bounds(partial(on_card, device, rows, batch.geometry)), *numbers)
        if not np.allclose(device.download(found), expected, rtol=1e-5, atol=1e-5):
            raise WrongResultError("the lower bounds of a search differ from the CPU's")
    matrix = np.random.default_rng(0).integers(-99, 99, (3, 1500)) / 7
    request = np.arange(3), np.array([-14.0, 0.0, np.inf]), 40
    taken = search.take_smallest(device, device.upload(matrix), *request)
    if not np.array_equal(taken, smallest.take_smallest(matrix, *request)):
        raise WrongResultError("the candidates that a search selects differ from the CPU's")


def _both_bounds(make: Callable[[bool], Any]) -> tuple[Array, Array]:
    sources = make(False)
    targets = make(True)
    return sources.against(targets, never_cancelled), targets.against(sources, never_cancelled)


# By their names in `Device.kernels`. Each is given a device with that one kernel, and its rows need several warps.
CHECKS: dict[str, Callable[[Gpu], None]] = {
    ARRAYS: _check_arrays,
    on_device.DISTANCES: _check_distances,
    SEARCH: _check_search,
    **{name: partial(_check_finish, dtype) for dtype, name in FINISH_BUILDS.items()},
    **{variant.name: partial(_check_points if variant.is_on_points else _check_pair, variant) for variant in VARIANTS},
    **{build.name: partial(_check_dense, build) for build in BUILDS},
    **{names[-1]: partial(_check_tensor_cores, method) for method, (_, names) in METHODS.items() if names},
    LAPLACIAN: _check_laplacian,
}


def _last_resorts(device: Device) -> list[Solver]:
    loops = BalancedNewton, UnbalancedNewton, KLBoundedNewton
    return [*(NewtonSolver(loop, device) for loop in loops), LogDomainSolver(device)]


def _compare(solvers: list[Solver], batch: PairBatch, rules: Sequence[StoppingRule] = RULES) -> None:
    """Compare each solver, on the pairs that it accepts, with the CPU's last resort, which needs no compiling."""
    for stop in rules:
        if not any(solver.accepts(batch, stop).any() for solver in solvers):
            continue
        reference = next((solver for solver in _last_resorts(CPU) if solver.accepts(batch, stop).all()), None)
        if reference is None:
            continue
        all_expected = reference.solve(batch, stop._replace(relative=1e-6, absolute=1e-7), never_cancelled).values
        for solver in solvers:
            accepted = solver.accepts(batch, stop)
            if not accepted.any():
                continue
            expected = all_expected[accepted]
            found = solver.solve(batch.take(accepted), stop, never_cancelled).values
            wrong = ~(np.abs(found - expected) <= tolerance(stop, expected, 0.0))
            if wrong.any():
                k = wrong.argmax()
                raise WrongResultError(
                    f"{wrong.sum()} of {wrong.size} values of {solver.name} differ from the CPU's, "
                    f"such as {found[k]:.6g} for {expected[k]:.6g}"
                )


def _random_batch(cost: Cost, support_sizes: tuple[int, ...]) -> PairBatch:
    """Every ordered pair of seeded random rows with these supports."""
    rng = np.random.default_rng(0)
    count = len(support_sizes)
    masses = (0.1 + rng.random((count, cost.bins))) * (np.arange(cost.bins) < np.array(support_sizes)[:, None])
    rows = sparse.csr_array(rng.permuted(masses / masses.sum(axis=1, keepdims=True), axis=1))
    source, target = np.divmod(np.arange(count**2), count)
    geometry = Geometry(cost, cost.median() / 6)
    return PairBatch(geometry, Balanced("sinkhorn"), rows, rows, source, target, np.zeros(count**2))


def _asymmetric_batch(*support_sizes: int) -> PairBatch:
    """A symmetric cost would hide a transposition."""
    bins = max(support_sizes) + 3
    return _random_batch(Matrix(np.random.default_rng(1).random((bins, bins))), support_sizes)
