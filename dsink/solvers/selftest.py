"""A process uses a part of the GPU's code only once that part has passed its check, on that card.

A part is checked when a job first needs it, so that a job compiles nothing that it does not use.
"""

import os
import threading
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from dsink.devices import CPU, CudaDevice, Device, Gpu, cards_for
from dsink.devices.gpu import extra_for, is_out_of_memory
from dsink.errors import InputError
from dsink.solvers.checks import CHECKS, WrongResultError, check_card

SKIP = "DSINK_SKIP_KERNELS"  # This variable names the kernels that are not even to be tried.
CARD = "card"  # The check without which a card is not used at all.


class SelfTestResult(NamedTuple):
    """What the self-test of a card has found."""

    device: Gpu | None  # It is None if the card cannot be used at all.
    faults: dict[str, str | None]  # For each check that was run, what went wrong, or None.
    warnings: tuple[str, ...]


class TestedKernels:
    """The `Device.kernels` of one card. Asking whether it has a kernel runs that kernel's check, the first time."""

    def __init__(self, card: CudaDevice) -> None:
        self._card = card
        self._device = Gpu.on(card, self)
        self._lock = threading.RLock()
        self._faults: dict[str, str | None] = {}
        self._warnings: list[str] = []
        self._unusable: str | None = None  # Why, and what to do about it.

    def __contains__(self, name: object) -> bool:
        skipped = os.environ.get(SKIP, "").replace(",", " ").split()
        if not isinstance(name, str) or name in skipped or name.partition("/")[0] in skipped:
            return False
        if name not in self._faults:
            self._card.run(partial(self._check_kernel, name))
        return self._faults[name] is None

    def result(self) -> SelfTestResult:
        """What is known now. A card that is full, or was, is tried again at every call."""
        name = self._device.name
        if not self._unusable and (cause := self._card.lost_context()):
            self._unusable = f"{name} refuses every call ({cause}); start this process again, and do not fork it"
        if not self._unusable and CARD not in self._faults:
            try:
                self._card.run(self._check_card)
            except MemoryError as error:
                return SelfTestResult(None, {}, (f"{name} is full ({error}); nvidia-smi shows what is using it",))
        if self._unusable:
            return SelfTestResult(None, dict(self._faults), (self._unusable,))
        return SelfTestResult(self._device, dict(self._faults), tuple(self._warnings))

    def _check_card(self) -> None:
        with self._lock:
            fault = _fault_of(check_card, Gpu.on(self._card))
            if fault:
                fix = f"install {extra_for(self._card)}, and run `dsink doctor`"
                self._unusable = f"{self._device.name} failed its self-test ({fault}); {fix}"
            self._faults[CARD] = fault

    def _check_kernel(self, name: str) -> None:
        with self._lock:
            if name in self._faults:
                return
            fault = _fault_of(CHECKS[name], Gpu.on(self._card, frozenset({name})))
            failure = f"failed the self-test '{name}' ({fault})"
            if fault and self._card.lost_context():  # A bad memory access spoils the CUDA context for good.
                fix = f"start again with {SKIP}={name} in the worker's environment"
                self._unusable = self._unusable or f"{self._device.name} {failure}; {fix}"
            elif fault:
                self._warnings.append(f"{self._device.name} {failure}, so jobs there are slower but as accurate")
            self._faults[name] = fault


_tested: dict[CudaDevice, TestedKernels] = {}


def trusted_device(wanted: str, any_card: bool = False) -> tuple[Device, tuple[str, ...]]:
    """The device for `auto`, `cpu` or `gpu`, and what the user must be told so far.

    It is on this process's first card or, with `any_card`, on the first that can be used.
    """
    faults: list[str] = []
    for card in cards_for(wanted)[: None if any_card else 1]:
        result = _kernels_of(card).result()
        if result.device:
            return result.device, (*faults, *result.warnings)
        faults.append(result.warnings[0])
    if faults and wanted == "gpu":
        raise InputError(f"device is 'gpu', but {faults[0]}")
    return CPU, tuple(f"solving on the CPU, because {fault}" for fault in faults[:1])


def self_test(card: CudaDevice) -> SelfTestResult:
    """Run every check that has not yet been run on a card."""
    kernels = _kernels_of(card)
    for name in CHECKS:
        if kernels.result().device:
            _ = name in kernels
    return kernels.result()


def _kernels_of(card: CudaDevice) -> TestedKernels:
    return _tested.setdefault(card, TestedKernels(card))


def _fault_of(check: Callable[[Gpu], None], device: Gpu) -> str | None:
    """A want of memory is no fault of a kernel's, so it is raised."""
    try:
        with np.errstate(all="ignore"):
            check(device)
    except WrongResultError as error:
        return str(error)
    except Exception as error:  # A compiler, a driver and a missing library each raise their own kind.
        if is_out_of_memory(error):
            raise
        return f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
    return None
