"""What every solver must do on its own, with no other solver behind it to hide a fault."""

import importlib
import inspect
import pkgutil
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from scipy.special import logsumexp

import dsink.solvers
from dsink import Grid, Points
from dsink.costs import Matrix, SamplePoints
from dsink.devices import CPU
from dsink.problem.flags import Flag
from dsink.solvers.acceleration.scale_search import suits_scale_search
from dsink.solvers.array.log_domain import LogDomainSolver
from dsink.solvers.base import never_cancelled
from dsink.solvers.cpu.batched import BatchedSolver
from dsink.solvers.cpu.bounded import BoundedSolver
from dsink.solvers.cpu.epsilon_scaling import EpsilonScalingSolver, LogGridSolver
from dsink.solvers.cpu.grid import GridSolver
from dsink.solvers.cpu.heavy_tails import HeavyTailSolver
from dsink.solvers.cpu.mean_costs import MeanCostSolver
from dsink.solvers.cpu.points import PointSolver
from dsink.solvers.cpu.slab import SlabSolver
from dsink.solvers.cuda.block_per_pair import BlockPerPairSolver
from dsink.solvers.cuda.dense.solver import DenseSolver
from dsink.solvers.cuda.points import CudaPointSolver
from dsink.solvers.exact.extra_mass import ExtraMassSolver
from dsink.solvers.exact.independence import IndependenceSolver
from dsink.solvers.exact.line import LineSolver
from dsink.solvers.exact.simplex import SimplexSolver
from dsink.solvers.newton.balanced import BalancedNewton
from dsink.solvers.newton.kl_bounded import KLBoundedNewton
from dsink.solvers.newton.loop import NewtonLoop
from dsink.solvers.newton.solver import NewtonSolver
from dsink.solvers.newton.unbalanced import UnbalancedNewton
from tests import reference, reference_variants
from tests.benchmarks.sweep import unmovable_mass
from tests.device_fixtures import DEVICES, device_named
from tests.problems import make_evaluator, plain_iterations, random_rows, rows_with, weights
from tests.solvers.exact.test_extra_mass import programmed

# The jobs that a solver may take. The last word of a name is its formulation.
JOBS = {
    "sinkhorn, balanced": {"value": "sinkhorn"},
    "objective, balanced": {"value": "objective"},
    "sinkhorn, fixed": {"value": "sinkhorn", "iterations": 4},
    "objective, fixed": {"value": "objective", "iterations": 4},
    "sinkhorn, unbalanced": {"value": "sinkhorn", "unbalanced": 2.0},
    "objective, unbalanced": {"value": "objective", "unbalanced": 2.0},
    "kl_bounded": {"alpha": 0.3},
    "emd": {"value": "emd"},
    "extra_mass": {"value": "emd", "extra_mass": 0.7},
    "independence": {"value": "independence"},
}
GRID = Grid((3, 7), "sqeuclidean", spacing=(1, 0.5))
LINE = Points(np.random.default_rng(0).standard_normal(21), "sqeuclidean")
SAMPLES = SamplePoints([np.random.default_rng(0).random((21, 3))], "euclidean")
ASYMMETRIC = Matrix(3 * np.random.default_rng(0).random((21, 21)))
HARD_CASES = sorted((Path(__file__).parents[1] / "cases").glob("*.npz"))


class Entry(NamedTuple):
    """A solver, with what it is meant to solve."""

    make: Callable  # It takes the precision and the device.
    formulations: str
    runs_on: str = "cpu"
    dtypes: str = "float32 float64"
    cost: object = ASYMMETRIC


SOLVERS = {
    "slab": Entry(lambda dtype, _: SlabSolver(dtype), "balanced fixed unbalanced"),
    "slab_x4": Entry(lambda dtype, _: SlabSolver(dtype, slots=4), "balanced unbalanced"),
    "grid": Entry(lambda dtype, _: GridSolver(dtype), "balanced fixed unbalanced", cost=GRID),
    "epsilon_scaling": Entry(lambda dtype, _: EpsilonScalingSolver(dtype), "balanced"),
    "log_grid": Entry(lambda *_: LogGridSolver(), "balanced", dtypes="float64", cost=GRID),
    "points": Entry(lambda dtype, _: PointSolver(dtype), "balanced fixed unbalanced", cost=SAMPLES),
    "points_scaling": Entry(lambda dtype, _: PointSolver(dtype, scaling=True), "balanced unbalanced", cost=SAMPLES),
    "heavy_tails": Entry(lambda *_: HeavyTailSolver(0, 0), "balanced", dtypes="float64", cost=SAMPLES),
    "batched": Entry(lambda dtype, _: BatchedSolver(dtype), "balanced"),
    "bounded": Entry(lambda dtype, _: BoundedSolver(dtype), "kl_bounded"),
    "dense": Entry(DenseSolver, "balanced unbalanced", "card"),
    "dense_tf32_warm": Entry(
        partial(DenseSolver, method="coarse", warm=True), "balanced unbalanced", "card", "float32"
    ),
    "trimmed_tf32": Entry(partial(DenseSolver, method="trimmed"), "balanced unbalanced", "card", "float32"),
    "fused_tf32": Entry(partial(DenseSolver, method="fused"), "balanced", "card", "float32"),
    "block_per_pair": Entry(BlockPerPairSolver, "balanced fixed unbalanced kl_bounded", "card"),
    "block_warm": Entry(
        partial(BlockPerPairSolver, warm=True), "balanced fixed unbalanced kl_bounded", "card", "float32"
    ),
    "block_grid": Entry(partial(BlockPerPairSolver, layout="grid"), "balanced fixed unbalanced", "card", cost=GRID),
    "block_tensor_grid": Entry(
        partial(BlockPerPairSolver, layout="tensor_grid"), "balanced unbalanced", "card", "float32", GRID
    ),
    "block_scaling": Entry(partial(BlockPerPairSolver, scaling=True), "balanced", "card"),
    "block_log_grid": Entry(
        partial(BlockPerPairSolver, layout="log_grid", scaling=True), "balanced", "card", "float64", GRID
    ),
    "cuda_points": Entry(CudaPointSolver, "balanced fixed unbalanced", "card", cost=SAMPLES),
    "cuda_point_strips": Entry(
        partial(CudaPointSolver, layout="point_strips"), "balanced unbalanced", "card", "float32", SAMPLES
    ),
    "cuda_points_scaling": Entry(partial(CudaPointSolver, scaling=True), "balanced unbalanced", "card", cost=SAMPLES),
    "log_domain": Entry(lambda _, device: LogDomainSolver(device), "fixed", "cpu card", "float64"),
    "newton_balanced": Entry(lambda _, on: NewtonSolver(BalancedNewton, on), "balanced", "cpu card", "float64"),
    "newton_unbalanced": Entry(lambda _, on: NewtonSolver(UnbalancedNewton, on), "unbalanced", "cpu card", "float64"),
    "newton_kl_bounded": Entry(lambda _, on: NewtonSolver(KLBoundedNewton, on), "kl_bounded", "cpu card", "float64"),
    "simplex": Entry(lambda *_: SimplexSolver(), "emd", dtypes="float64"),
    "extra_mass": Entry(lambda *_: ExtraMassSolver(), "extra_mass", dtypes="float64"),
    "line": Entry(lambda *_: LineSolver(make_evaluator(LINE).spec.line), "emd", dtypes="float64", cost=LINE),
    "mean_costs": Entry(lambda *_: MeanCostSolver(), "independence", dtypes="float64", cost=SAMPLES),
    "independence": Entry(lambda _, device: IndependenceSolver(device), "independence", "cpu card", "float64"),
}


def every_solver(*formulations):
    """Run a test on each solver, precision and device, and on each of its jobs that has one of these formulations."""
    return pytest.mark.parametrize(
        ("name", "dtype", "device_name", "job"),
        [
            (name, dtype, device, job)
            for name, entry in SOLVERS.items()
            for dtype in entry.dtypes.split()
            for device in DEVICES
            if ("cpu" if device == "cpu" else "card") in entry.runs_on
            for job in JOBS
            if job.split()[-1] in entry.formulations.split() and (not formulations or job.split()[-1] in formulations)
        ],
    )


class Run:
    """One solver and one list of pairs."""

    def __init__(self, name, dtype, device_name, job, cost=None, rows=None, **settings):
        self.device = device_named(device_name)
        self.solver = SOLVERS[name].make(dtype, self.device)
        self.job = job
        cost = SOLVERS[name].cost if cost is None else cost
        if job in ("kl_bounded", "emd", "extra_mass", "independence"):
            settings = {}
        self.evaluator = make_evaluator(cost, **(settings or {"lam": 4} if "," in job else {}), **JOBS[job])
        self.cost = self.evaluator.spec.cost.block(*[np.arange(self.evaluator.spec.cost.bins)] * 2)
        if rows is None:
            # This list leaves out some rows, repeats a pair, and has its targets in no order.
            self.rows = rows_with(21, 1, 7, 8, 9, 17, 21, 5) / 6
            source = [0, 0, 1, 1, 1, 3, 4, 4, 4, 4, 4, 5]
            target = [0, 5, 4, 0, 4, 1, 5, 3, 2, 1, 4, 2]
        else:
            self.rows = np.asarray(rows, float).reshape(len(rows), -1)
            source, target = np.indices((2, len(rows))).reshape(2, -1)
        sparse_rows = weights(self.rows, self.evaluator.spec)
        self.batch = self.evaluator.batch(sparse_rows, sparse_rows, np.array(source), np.array(target))
        if job == "kl_bounded" and not name.startswith("newton"):
            suited = suits_scale_search(self.batch)
            self.batch = self.batch.take(suited) if suited.any() else self.batch

    def solve(self, check_cancelled=never_cancelled, potentials=False, **changes):
        stop = self.evaluator.stop._replace(**{"max_iter": 300} | changes)
        assert self.solver.accepts(self.batch, stop).all()
        with np.errstate(all="ignore"):
            solution = self.device.run(
                lambda: self.solver.solve(self.batch, stop, check_cancelled, potentials=potentials)
            )
        assert (np.isnan(solution.values) == (solution.flags != Flag.OK)).all()
        return solution._replace(values=solution.values * self.evaluator.spec.reg)

    def true_values(self):
        """By code that dsink does not share. An infeasible pair has an infinite value."""
        pairs = zip(self.batch.source, self.batch.target, strict=True)
        cost = self.cost.tobytes()
        reg = self.evaluator.spec.reg
        return np.array(
            [_true_value(self.job, self.rows[i].tobytes(), self.rows[j].tobytes(), cost, reg) for i, j in pairs]
        )

    def assert_no_wrong_value(self, solution):
        true = self.true_values()
        solved = solution.flags == Flag.OK
        totals = self.rows.sum(axis=1) if "unbalanced" in self.job else np.ones(len(self.rows))
        mass = (totals[self.batch.source] + totals[self.batch.target]) / 2
        allowed = 1e-3 * np.abs(true) + 1e-4 * self.evaluator.spec.median * mass
        assert np.isfinite(true[solved]).all()
        assert (np.abs(solution.values - true)[solved] <= allowed[solved]).all(), f"{solution.values}\nis not\n{true}"
        assert np.isinf(true[solution.flags == Flag.INFEASIBLE]).all()


@cache
def _true_value(job, a, b, cost, reg):
    a = np.frombuffer(a)
    b = np.frombuffer(b)
    cost = np.frombuffer(cost).reshape(len(a), -1)
    settings = JOBS[job]
    if "unbalanced" in settings:
        return reference_variants.unbalanced_value(a, b, cost, reg, settings["unbalanced"], settings["value"])
    if job == "extra_mass":
        return np.nan_to_num(programmed(a, b, cost, settings["extra_mass"]), nan=np.inf)
    a, b = reference.normalise([a, b])
    if job == "independence":
        return a[a > 0] @ cost[np.ix_(a > 0, b > 0)] @ b[b > 0]
    if "iterations" in settings:
        return plain_iterations(a, b, cost, reg, settings["iterations"])[settings["value"]]
    if np.isinf(cost).any() and unmovable_mass(a, b, cost) > 1e-9:
        return np.inf
    if job == "emd":
        return reference_variants.exact(a, b, cost)
    if job == "kl_bounded":
        return reference_variants.bounded(a, b, cost, settings["alpha"])
    return getattr(reference.solve(a, b, cost, reg), settings["value"])


def test_the_list_has_every_solver_in_the_package():
    defined = set()
    for module in pkgutil.walk_packages(dsink.solvers.__path__, "dsink.solvers."):
        for _, kind in inspect.getmembers(importlib.import_module(module.name), inspect.isclass):
            is_solver = hasattr(kind, "accepts") and not getattr(kind, "_is_protocol", False)
            if (is_solver or issubclass(kind, NewtonLoop)) and not inspect.isabstract(kind):
                defined.add(kind)
    solvers = [entry.make("float64", CPU) for entry in SOLVERS.values()]
    parts = {solver.loop for solver in solvers if hasattr(solver, "loop")}
    assert {type(solver) for solver in solvers} | parts == defined


@every_solver()
def test_it_solves_every_easy_pair(name, dtype, device_name, job):
    run = Run(name, dtype, device_name, job)
    arrays = (run.batch.sources.data, run.batch.source, run.batch.target, run.batch.offset)
    before = [array.copy() for array in arrays]
    solution = run.solve()
    assert not solution.flags.any()
    run.assert_no_wrong_value(solution)
    assert solution.potentials is None
    assert ((solution.n_iter > 0) == (job not in ("emd", "extra_mass", "independence"))).all()
    assert all(map(np.array_equal, arrays, before))
    assert run.solve().values.tobytes() == solution.values.tobytes()
    assert run.solver.name.endswith(f"/{dtype}")


@every_solver()
def test_it_gives_no_wrong_value_on_hard_pairs(name, dtype, device_name, job):
    runs = []
    for seed, (masses, lam) in enumerate(
        [("30 orders", 5), ("peaked", 300), ("near-duplicate", 100), ("sparse", 1000)]
    ):
        rows = random_rows(np.random.default_rng(seed), masses, 3, 21)
        runs.append(Run(name, dtype, device_name, job, rows=rows, lam=lam))
    if SOLVERS[name].cost is ASYMMETRIC and job.split()[-1] in ("balanced", "fixed", "emd", "independence"):
        for path in HARD_CASES:
            case = np.load(path)
            runs.append(
                Run(name, dtype, device_name, job, case["cost"], case["histograms"][:2], reg=float(case["reg"]))
            )
    runs = [run for run in runs if run.solver.accepts(run.batch, run.evaluator.stop).all()]
    solutions = [run.solve(max_iter=300 if device_name != "emulated" else 60) for run in runs]
    for run, solution in zip(runs, solutions, strict=True):
        run.assert_no_wrong_value(solution)
    assert any((solution.flags == Flag.OK).any() for solution in solutions)


@pytest.mark.parametrize("name", SOLVERS)
def test_it_accepts_only_its_own_formulations(name):
    entry = SOLVERS[name]
    device_name = "cpu" if "cpu" in entry.runs_on else DEVICES[-1]
    for job in JOBS:
        run = Run(name, entry.dtypes.split()[-1], device_name, job)
        accepted = run.solver.accepts(run.batch, run.evaluator.stop)
        assert accepted.tolist() == [job.split()[-1] in entry.formulations.split()] * run.batch.size


@every_solver()
def test_it_can_be_cancelled(name, dtype, device_name, job):
    def cancel():
        raise InterruptedError

    with pytest.raises(InterruptedError):
        Run(name, dtype, device_name, job).solve(cancel)


@every_solver("balanced", "unbalanced", "kl_bounded")
def test_too_few_iterations_give_flags(name, dtype, device_name, job):
    run = Run(name, dtype, device_name, job, rows=rows_with(21, 20, 21, 19), lam=30)
    solution = run.solve(max_iter=1)
    assert (solution.flags[run.batch.source != run.batch.target] == Flag.NOT_CONVERGED).all()
    run.assert_no_wrong_value(solution)


@every_solver("balanced")
def test_the_tolerance_is_that_of_the_value_less_its_offset(name, dtype, device_name, job):
    run = Run(name, dtype, device_name, job)
    true = run.true_values()
    run.batch = run.batch._replace(offset=true / run.evaluator.spec.reg)
    solution = run.solve()
    assert np.abs(solution.values - true).max() <= 1e-4 * run.evaluator.spec.median


@every_solver("balanced")
def test_its_potentials_give_the_plan(name, dtype, device_name, job):
    run = Run(name, dtype, device_name, job)
    solution = run.solve(potentials=True, max_marginal_error=1e-4)
    rows = reference.normalise(run.rows)
    for k, (a, b) in enumerate(zip(rows[run.batch.source], rows[run.batch.target], strict=True)):
        f = solution.potentials[[k]]
        assert f.indices.tolist() == np.flatnonzero(a).tolist()
        logs = (np.log(a[a > 0]) + f.data)[:, None] - run.cost[a > 0] / run.evaluator.spec.reg
        plan = np.exp(logs - logsumexp(logs, axis=0)) * b
        assert np.abs(plan.sum(axis=1) - a[a > 0]).sum() <= 1e-4
