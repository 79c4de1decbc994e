"""Which transport problem a job's settings describe. The settings are read once, here."""

from dataclasses import dataclass

from dsink.problem.settings import Settings, Value


@dataclass(frozen=True)
class Balanced:
    """Entropic transport between rows that are scaled to sum 1."""

    value: Value
    iterations: int | None = None  # If set, exactly this many plain iterations are run, as in Cuturi (2013).


@dataclass(frozen=True)
class Unbalanced:
    """Entropic transport in which each marginal may differ from its row, at a price of `rho` times their KL."""

    value: Value
    rho: float


@dataclass(frozen=True)
class KLBounded:
    """The least transport cost among the plans whose KL from a x b is at most `alpha`."""

    alpha: float


@dataclass(frozen=True)
class Exact:
    """The least transport cost of any plan: the earth mover's distance."""


@dataclass(frozen=True)
class Independent:
    """The transport cost of the plan a x b."""


Formulation = Balanced | Unbalanced | KLBounded | Exact | Independent


def formulation_of(settings: Settings) -> Formulation:
    """The problem that these checked settings describe."""
    if settings.value == "emd":
        return Exact()
    if settings.value == "independence" or settings.alpha == 0:
        return Independent()
    if settings.alpha is not None:
        return KLBounded(settings.alpha)
    if settings.unbalanced is not None:
        return Unbalanced(settings.value, settings.unbalanced)
    return Balanced(settings.value, settings.iterations)
