"""Which transport problem a job's settings describe, and what holds for each. The settings are read once, here."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from dsink.problem.settings import DEFAULT_LAM, Settings, Value


class _Traits(ABC):
    """What the rest of dsink asks of a formulation. Every default is the one that is safe for any."""

    keeps_totals: ClassVar[bool] = False  # Whether rows keep their masses. If not, each is scaled to sum 1.
    runs_on_gpu: ClassVar[bool] = True
    has_fixed_reg: ClassVar[bool] = False  # Whether all pairs share one K, which can be applied without being held.

    @property
    def is_debiased(self) -> bool:
        """Whether a pair's value is what solvers give for it, less half of what they give for each row with itself."""
        return False

    @property
    def is_converged_balanced(self) -> bool:
        """Whether it is entropic transport between rows that sum to 1, solved until the promise is kept."""
        return False

    @property
    def has_dual_bound(self) -> bool:
        """Whether the dual at any potential bounds the value from below."""
        return False

    @property
    def is_above_exact(self) -> bool:
        """Whether the value is at least the exact distance, and takes long enough for that bound to be of use."""
        return False

    def unit(self, reg: float | None, median: float) -> float:
        """The unit in which solvers take costs and give values."""
        return reg or median

    @abstractmethod
    def relative_time(self, lam: float) -> float:
        """Roughly how many times as long a pair takes as at the default settings."""


@dataclass(frozen=True)
class Balanced(_Traits):
    """Entropic transport between rows that are scaled to sum 1."""

    value: Value
    iterations: int | None = None  # If set, exactly this many plain iterations are run, as in Cuturi (2013).

    has_fixed_reg = True

    @property
    def is_debiased(self) -> bool:
        return self.value == "divergence"

    @property
    def is_converged_balanced(self) -> bool:
        return self.iterations is None

    @property
    def has_dual_bound(self) -> bool:
        return self.is_converged_balanced and self.value != "sinkhorn"

    @property
    def is_above_exact(self) -> bool:
        return self.is_converged_balanced and self.value == "sinkhorn"

    def relative_time(self, lam: float) -> float:
        return _relative_iterations(lam) if self.iterations is None else self.iterations / 8


@dataclass(frozen=True)
class Unbalanced(_Traits):
    """Entropic transport in which each marginal may differ from its row, at a price of `rho` times their KL."""

    value: Value
    rho: float

    keeps_totals = True
    has_fixed_reg = True

    @property
    def is_debiased(self) -> bool:
        return self.value == "divergence"

    def relative_time(self, lam: float) -> float:
        return 10 * _relative_iterations(lam)


@dataclass(frozen=True)
class KLBounded(_Traits):
    """The least transport cost among the plans whose KL from a x b is at most `alpha`."""

    alpha: float

    @property
    def is_above_exact(self) -> bool:
        return True

    def relative_time(self, lam: float) -> float:
        return 20.0


@dataclass(frozen=True)
class Exact(_Traits):
    """The least transport cost of any plan: the earth mover's distance."""

    runs_on_gpu = False

    @property
    def is_above_exact(self) -> bool:
        return True

    def unit(self, reg: float | None, median: float) -> float:
        return 2.0 ** round(math.log2(median))  # Dividing by a power of two rounds nothing.

    def relative_time(self, lam: float) -> float:
        return 10.0


@dataclass(frozen=True)
class ExtraMass(_Traits):
    """The least cost of moving all of the smaller row, plus a `price` for each unit by which the totals differ."""

    price: float

    keeps_totals = True
    runs_on_gpu = False

    def unit(self, reg: float | None, median: float) -> float:
        return Exact().unit(reg, median)

    def relative_time(self, lam: float) -> float:
        return Exact().relative_time(lam)


@dataclass(frozen=True)
class Independent(_Traits):
    """The transport cost of the plan a x b. The energy distance is twice that, debiased."""

    is_energy: bool = False

    @property
    def is_debiased(self) -> bool:
        return self.is_energy

    @property
    def factor(self) -> float:
        """What a solver multiplies the transport cost by."""
        return 2.0 if self.is_energy else 1.0

    def relative_time(self, lam: float) -> float:
        return 0.01


Formulation = Balanced | Unbalanced | KLBounded | Exact | ExtraMass | Independent


def formulation_of(settings: Settings) -> Formulation:
    """The problem that these checked settings describe."""
    if settings.value == "emd":
        return Exact() if settings.extra_mass is None else ExtraMass(settings.extra_mass)
    if settings.value in ("independence", "energy") or settings.alpha == 0:
        return Independent(is_energy=settings.value == "energy")
    if settings.alpha is not None:
        return KLBounded(settings.alpha)
    if settings.unbalanced is not None:
        return Unbalanced(settings.value, settings.unbalanced)
    return Balanced(settings.value, settings.iterations)


def _relative_iterations(lam: float) -> float:
    return min(max(lam / DEFAULT_LAM, 1), 1000) ** 0.8
