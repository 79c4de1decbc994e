"""Before a process trusts a card, each GPU path solves a small problem that the CPU solves too.

The solvers are called one by one, since on the ladder a later rung would hide an earlier one's failure.
"""

import os
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from dsink.costs import Cost, Grid, Matrix
from dsink.devices import CPU, CudaDevice, Device, Gpu, cards_for
from dsink.errors import InputError
from dsink.solvers.batched import solve_batched
from dsink.solvers.cuda.launch import PAIR, UPDATE
from dsink.solvers.cuda.pairs import solve_on_chip
from dsink.solvers.geometry import Geometry
from dsink.solvers.goal import Goal, Pairs
from dsink.solvers.logdomain import solve_log_domain

SKIP = "DSINK_SKIP_KERNELS"  # names kernels that are not even to be tried
TRANSPORT = Goal(transport=True, relative=1e-3, absolute=1e-4, marginal=np.inf, widest=np.inf, passes=200, fixed=0)
GOALS = (TRANSPORT, TRANSPORT._replace(transport=False), TRANSPORT._replace(fixed=3))


class ProbeError(Exception):
    """A path ran, but its results were wrong."""


class SelfTestResult(NamedTuple):
    """What a card's probes found."""

    device: Gpu | None  # with the kernels that passed, or None if the card cannot be used
    faults: dict[str, str | None]  # for each path that was tried
    warnings: tuple[str, ...]


_lock = threading.Lock()
_vettings: dict[CudaDevice, SelfTestResult] = {}


def trusted_device(wanted: str, index: int = 0) -> tuple[Device, tuple[str, ...]]:
    """The device for `auto`, `cpu` or `gpu` on this process's card `index`, and what the user must be told."""
    cards = cards_for(wanted)
    if not cards:
        return CPU, ()
    vetting = self_test(cards[index % len(cards)])
    if vetting.device:
        return vetting.device, vetting.warnings
    if wanted == "gpu":
        raise InputError(f"device is 'gpu', but {vetting.warnings[0]}")
    return CPU, (f"solving on the CPU, because {vetting.warnings[0]}",)


def self_test(card: CudaDevice) -> SelfTestResult:
    """Probe a card, once in a process. One that was merely full is tried again the next time."""
    with _lock:
        vetting = _vettings.get(card) or _examine(card)
        if vetting.device or not any(str(fault).startswith("MemoryError") for fault in vetting.faults.values()):
            _vettings[card] = vetting
        return vetting


def _examine(card: CudaDevice) -> SelfTestResult:
    plain = Gpu.on(card)
    faults: dict[str, str | None] = {}

    def unusable(path: str, fix: str) -> SelfTestResult:
        return SelfTestResult(None, faults, (f"{plain.name} failed the probe '{path}' ({faults[path]}); {fix}",))

    for path, check in ARRAY_CHECKS.items():
        faults[path] = _fault(check, plain)
        if faults[path]:
            return unusable(
                path, "install the extra, cuda12 or cuda13, that matches the driver, and run `dsink doctor`"
            )
    trusted, warnings = set(), []
    for kernel, check in KERNEL_CHECKS.items():
        if kernel in os.environ.get(SKIP, "").replace(",", " ").split():
            continue
        path = f"{kernel} kernel"
        faults[path] = _fault(check, Gpu.on(card, frozenset({kernel})))
        if not faults[path]:
            trusted.add(kernel)
        elif _fault(_check_products, plain):  # a bad access spoils the process's CUDA context for good
            return unusable(path, f"start again with {SKIP}={kernel} in the worker's environment")
        else:
            warnings.append(
                f"the CUDA kernel '{kernel}' is set aside on {plain.name}, so jobs there are slower but as "
                f"accurate. It failed its probe ({faults[path]})"
            )
    return SelfTestResult(Gpu.on(card, frozenset(trusted)), faults, tuple(warnings))


def _fault(check: Callable[[Device], None], device: Device) -> str | None:
    try:
        with np.errstate(all="ignore"):
            device.run(partial(check, device))
    except ProbeError as error:
        return str(error)
    except Exception as error:  # noqa: BLE001 - a compiler, a driver and a missing library each raise their own
        return f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
    return None


def _check_products(device: Device) -> None:
    """The error bounds assume float32, and TF32 keeps only the first 10 bits of each factor."""
    factor = device.upload(np.full((256, 256), 1 + 2**-12, np.float32))
    if not np.allclose(device.download(factor @ factor), 256 * (1 + 2**-11), rtol=2**-14, atol=0):
        raise ProbeError("float32 matrix products are inexact, as they are if CUPY_TF32 is set")


def _problem(cost: Cost, supports: tuple[int, ...]) -> tuple[Pairs, Geometry]:
    rng = np.random.default_rng(0)
    masses = (0.1 + rng.random((len(supports), cost.bins))) * (np.arange(cost.bins) < np.array(supports)[:, None])
    rows = sparse.csr_array(rng.permuted(masses / masses.sum(axis=1, keepdims=True), axis=1))
    source, target = np.divmod(np.arange(len(supports) ** 2), len(supports))
    return Pairs(rows, rows, source, target, np.zeros(len(source))), Geometry(cost, cost.median() / 6)


def _scattered(*supports: int) -> tuple[Pairs, Geometry]:
    """Under a cost with no symmetry, which would hide a transposition."""
    return _problem(Matrix(np.random.default_rng(1).random((max(supports) + 3,) * 2)), supports)


def _compare(
    solve: Callable[..., np.ndarray], problem: tuple[Pairs, Geometry], device: Device, dtypes: tuple[Any, ...]
) -> None:
    for goal in GOALS:
        tight = goal._replace(relative=1e-6, absolute=1e-7)
        expected = _solve_logs(*problem, tight, np.float64, _carry_on, CPU)  # another method, and nothing to compile
        for dtype in dtypes:
            found = solve(*problem, goal, dtype, _carry_on, device)
            wrong = ~(np.abs(found - expected) <= goal.relative * np.abs(expected) + goal.absolute)
            if wrong.any():
                k = wrong.argmax()
                raise ProbeError(
                    f"{wrong.sum()} of {wrong.size} values in {np.dtype(dtype)} differ from the CPU's, "
                    f"such as {found[k]:.6g} for {expected[k]:.6g}"
                )


def _carry_on() -> None:
    """A probe is never abandoned."""


def _solve_logs(pairs: Pairs, geometry: Geometry, goal: Goal, _: Any, pause: Any, device: Device) -> np.ndarray:
    return solve_log_domain(pairs, geometry, goal, pause, device)[0]


BOTH = (np.float32, np.float64)
ARRAY_CHECKS: dict[str, Callable[[Device], None]] = {
    "products": _check_products,
    "batched": lambda device: _compare(solve_batched, _scattered(1, 7, 33), device, BOTH),
    "separable": lambda device: _compare(
        solve_batched, _problem(Grid((12, 11), "cityblock"), (132, 120)), device, (np.float32,)
    ),
    "log domain": lambda device: _compare(_solve_logs, _scattered(1, 7, 12), device, (np.float64,)),
}
# The largest supports need several warps, and more shared memory than a block has unless it asks.
KERNEL_CHECKS: dict[str, Callable[[Device], None]] = {
    UPDATE: lambda device: _compare(solve_batched, _scattered(1, 7, 150), device, BOTH),
    PAIR: lambda device: _compare(solve_on_chip, _scattered(1, 33, 113), device, BOTH),
}
