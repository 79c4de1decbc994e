"""How the .cu files are compiled and called. Every constant that both languages need is defined in Python."""

import re
from functools import cache
from importlib import resources
from types import ModuleType
from typing import Any

import numpy as np

from dsink.devices import Device, Gpu
from dsink.solvers.rule import Rule
from dsink.solvers.stopping import StoppingRule

# The names of the .cu files. `Device.kernels` and the variable DSINK_SKIP_KERNELS use them too.
PAIR = "pair"
DENSE = "dense"
FUSED = "fused"
LAPLACIAN = "laplacian"
SEARCH = "search"
ARRAYS = "arrays"  # This stands for the kernels that CuPy compiles for its own array operations.

INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)

WARP = 32
MAX_THREADS = 512  # Of any block.
ROW_THREADS = 256  # Of a block that shares out the entries of one row.
MIN_ENTRIES_PER_THREAD = 4  # With fewer, a thread's share of the block's sums would be most of its work.
ROW_GROUP = 8  # A thread fetches this many rows of the cost at once.


@cache
def source_of(file: str) -> str:
    """One text with all that it includes, since CuPy's cache would not notice a change to an included file."""
    texts: dict[str, str] = {}

    def add(name: str) -> None:
        text = (resources.files(__package__) / name).read_text("utf-8")
        for header in INCLUDE.findall(text):
            add(header)
        texts.setdefault(name, INCLUDE.sub("", text))

    add(f"{file}.cu")
    return "".join(f'#line 1 "{name}"\n{text}' for name, text in texts.items())


def constants_of(module: ModuleType) -> dict[str, float]:
    """The numbers that a module names in capitals, so that the CUDA source can use them by the same names."""
    return {name: value for name, value in vars(module).items() if name.isupper() and isinstance(value, int | float)}


@cache
def options_for(dtype: Any, **constants: float | str) -> tuple[str, ...]:
    """The compiler's options for one precision, with any `constants` that only one file needs."""
    defined = {
        "REAL": {"float32": "float", "float64": "double"}[np.dtype(dtype).name],
        "MAX_THREADS": MAX_THREADS,
        "ROW_GROUP": ROW_GROUP,
    }
    return ("-std=c++17", *(f"-D{name}={value}" for name, value in (defined | constants).items()))


def kernel_on(device: Device, file: str, name: str, dtype: Any, **constants: float | str) -> Any:
    """The compiled function `name` of a .cu file."""
    assert isinstance(device, Gpu)
    return device.card.kernel(source_of(file), options_for(np.dtype(dtype), **constants), name)


def rule_numbers(rule: Rule, dtype: Any) -> np.ndarray:
    """The `Rule` of state.cuh."""
    numbers = (
        rule.stop.transport,
        rule.stop.relative,
        rule.stop.absolute,
        rule.stop.max_marginal_error,
        rule.stop.max_cost_range,
        rule.precision.tiny,
        rule.precision.rounding,
        rule.step_precision.max_potential,
        rule.step_precision.rounding,
        rule.patience,
        rule.max_cost,
        *rule.penalty,
        rule.exponent,
        rule.max_kl,
    )
    return np.minimum(numbers, np.finfo(dtype).max)


def row_threads(entries: int) -> int:
    """For a block that shares out a row of this many entries."""
    return min(round_up(-(-entries // MIN_ENTRIES_PER_THREAD), WARP), ROW_THREADS)


def iteration_limit(stop: StoppingRule) -> np.int32:
    """The `max_iter` of a kernel, which may count one past it."""
    return np.int32(min(stop.fixed_iterations or stop.max_iter, np.iinfo(np.int32).max - 1))


def round_up(count: Any, multiple: int) -> Any:
    return (count + (multiple - 1)) // multiple * multiple
