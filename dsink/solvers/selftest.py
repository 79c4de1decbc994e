"""Before a process trusts a GPU, each of its solvers solves a small problem that the CPU solves too.

Each solver is called alone, because in the fallback chain a later solver would hide an earlier one's failure.
"""

import os
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from dsink.costs import Cost, Grid, Matrix
from dsink.devices import CPU, Array, CudaDevice, Device, Gpu, cards_for
from dsink.errors import InputError
from dsink.problem.formulation import Balanced
from dsink.problem.settings import Dtype
from dsink.solvers.array import bounds, smallest
from dsink.solvers.array.log_domain import LogDomainSolver
from dsink.solvers.base import PairBatch, Solver, never_cancelled
from dsink.solvers.cuda import search
from dsink.solvers.cuda.block_per_pair import BlockPerPairSolver
from dsink.solvers.cuda.launch import PAIR, SEARCH, UPDATE
from dsink.solvers.geometry import Geometry
from dsink.solvers.newton.balanced import BalancedNewton
from dsink.solvers.newton.solver import NewtonSolver
from dsink.solvers.selection import batched_solver
from dsink.solvers.stopping import StoppingRule, tolerance

SKIP = "DSINK_SKIP_KERNELS"  # This variable names the CUDA kernels that are not even to be tried.
BOTH_DTYPES: tuple[Dtype, ...] = ("float32", "float64")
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


class SelfTestResult(NamedTuple):
    """What the self-test of a card found."""

    device: Gpu | None  # The card with the CUDA kernels that passed, or None if it cannot be used at all.
    faults: dict[str, str | None]  # For each check that was run, what went wrong, or None.
    warnings: tuple[str, ...]


_lock = threading.Lock()
_results: dict[CudaDevice, SelfTestResult] = {}


def trusted_device(wanted: str, index: int = 0) -> tuple[Device, tuple[str, ...]]:
    """The device for `auto`, `cpu` or `gpu` on this process's card `index`, and what the user must be told."""
    cards = cards_for(wanted)
    if not cards:
        return CPU, ()
    result = self_test(cards[index % len(cards)])
    if result.device:
        return result.device, result.warnings
    if wanted == "gpu":
        raise InputError(f"device is 'gpu', but {result.warnings[0]}")
    return CPU, (f"solving on the CPU, because {result.warnings[0]}",)


def self_test(card: CudaDevice) -> SelfTestResult:
    """Test a card, once in a process. One that failed only for want of memory is tested again the next time."""
    with _lock:
        result = _results.get(card) or _run_checks(card)
        was_full = any(str(fault).startswith("MemoryError") for fault in result.faults.values())
        if result.device or not was_full:
            _results[card] = result
        return result


def _run_checks(card: CudaDevice) -> SelfTestResult:
    without_kernels = Gpu.on(card)
    faults: dict[str, str | None] = {}

    def unusable(name: str, fix: str) -> SelfTestResult:
        return SelfTestResult(
            None, faults, (f"{without_kernels.name} failed the self-test '{name}' ({faults[name]}); {fix}",)
        )

    for name, check in ARRAY_CHECKS.items():
        faults[name] = _fault_of(check, without_kernels)
        if faults[name]:
            return unusable(
                name, "install the extra, cuda12 or cuda13, that matches the driver, and run `dsink doctor`"
            )

    skipped = os.environ.get(SKIP, "").replace(",", " ").split()
    trusted = set()
    warnings = []
    for kernel, check in KERNEL_CHECKS.items():
        if kernel in skipped:
            continue
        name = f"{kernel} kernel"
        faults[name] = _fault_of(check, Gpu.on(card, frozenset({kernel})))
        if not faults[name]:
            trusted.add(kernel)
        elif _fault_of(_check_products, without_kernels):  # A bad memory access spoils the CUDA context for good.
            return unusable(name, f"start again with {SKIP}={kernel} in the worker's environment")
        else:
            warnings.append(
                f"the CUDA kernel '{kernel}' is set aside on {without_kernels.name}, so jobs there are slower but as "
                f"accurate. It failed its self-test ({faults[name]})"
            )
    return SelfTestResult(Gpu.on(card, frozenset(trusted)), faults, tuple(warnings))


def _fault_of(check: Callable[[Device], None], device: Device) -> str | None:
    try:
        with np.errstate(all="ignore"):
            device.run(partial(check, device))
    except WrongResultError as error:
        return str(error)
    except Exception as error:  # noqa: BLE001 - A compiler, a driver and a missing library each raise their own kind.
        return f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
    return None


def _check_products(device: Device) -> None:
    """The error bounds assume float32, and TF32 keeps only the first 10 bits of each factor."""
    factor = device.upload(np.full((256, 256), 1 + 2**-12, np.float32))
    if not np.allclose(device.download(factor @ factor), 256 * (1 + 2**-11), rtol=2**-14, atol=0):
        raise WrongResultError("float32 matrix products are inexact, as they are if CUPY_TF32 is set")


def _check_batched(device: Device, largest_support: int = 33) -> None:
    _compare([batched_solver(dtype, device) for dtype in BOTH_DTYPES], _asymmetric_batch(1, 7, largest_support))


def _check_separable(device: Device) -> None:
    _compare([batched_solver("float32", device)], _random_batch(Grid((12, 11), "cityblock"), (132, 120)))


def _check_last_resorts(device: Device) -> None:
    _compare(_last_resorts(device), _asymmetric_batch(1, 7, 12))


def _check_block_per_pair(device: Device) -> None:
    _compare([BlockPerPairSolver(dtype, device) for dtype in BOTH_DTYPES], _asymmetric_batch(1, 33, 113))


def _check_search(device: Device) -> None:
    batch = _asymmetric_batch(1, 7, 150)
    rows = batch.sources
    numbers = np.arange(3.0), np.arange(3.0) / 2, np.arange(3) - 1
    for on_host, on_card in (
        (bounds.DenseDualBounds, search.DenseDualBounds),
        (bounds.SparseDualBounds, search.SparseDualBounds),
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


ARRAY_CHECKS: dict[str, Callable[[Device], None]] = {
    "products": _check_products,
    "batched": _check_batched,
    "separable": _check_separable,
    "log domain": _check_last_resorts,
}
# The largest supports of these need several warps, and more shared memory than a block has unless it asks.
KERNEL_CHECKS: dict[str, Callable[[Device], None]] = {
    UPDATE: partial(_check_batched, largest_support=150),
    PAIR: _check_block_per_pair,
    SEARCH: _check_search,
}


def _last_resorts(device: Device) -> list[Solver]:
    return [NewtonSolver(BalancedNewton, device), LogDomainSolver(device)]


def _compare(solvers: list[Solver], batch: PairBatch) -> None:
    """Compare each solver, on the pairs that it accepts, with the CPU's last resort, which needs no compiling."""
    for stop in RULES:
        (reference,) = (solver for solver in _last_resorts(CPU) if solver.accepts(batch, stop).all())
        all_expected = reference.solve(batch, stop._replace(relative=1e-6, absolute=1e-7), never_cancelled).values
        for solver in solvers:
            accepted = solver.accepts(batch, stop)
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
