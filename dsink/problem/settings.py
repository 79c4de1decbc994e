"""The arguments that decide a job's values. Each is defined here once, for Python and the command line."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

from dsink.errors import InputError

Value = Literal["sinkhorn", "objective", "divergence", "independence", "emd", "energy"]
Dtype = Literal["float32", "float64"]
# These two change the rows before they are stored, so they are not among the Settings.
Negatives = Literal["error", "clip"]
UnknownBins = Literal["error", "ignore"]
PairsAre = Literal["ids", "positions"]

UNREGULARISED = ("independence", "emd", "energy")

DEFAULT_LAM = 9.0
DEFAULT_MAX_ITER = 10_000
DEFAULT_PERMUTATIONS = 1000
MIN_TOL = 1e-13


@dataclass(frozen=True, kw_only=True)
class Settings:
    """
    Parameters
    ----------
    value
        `sinkhorn` is the transport cost of the entropic plan, `objective` adds reg times its KL term, and
        `divergence` is the objective less half of each row's against itself. `emd` is the exact distance,
        `independence` the cost of the plan a x b, and `energy` the energy distance; these have no regularisation.
        Without it, `sinkhorn`, or `divergence` for a search, an index or an unbalanced job, or `energy` for a test.
    reg
        The entropic regularisation, in the cost's units.
    lam
        Sets reg to the cost's median divided by this. Larger is nearer the exact distance, and slower.
        It is 9 if neither reg nor alpha is given.
    alpha
        A hard bound on the plan's KL from a x b, in nats, in place of reg. 0 gives `independence`, and a
        large one `emd`. For `sinkhorn` only.
    unbalanced
        Keep the rows' masses, and charge this, in the cost's units, times the KL between each of the plan's
        marginals and its row. Unless reg or lam is given, reg is then at most a third of this.
    extra_mass
        For `emd`, keep the rows' masses: move all of the smaller row, and charge this, in the cost's units, for each
        unit by which the totals differ.
    tol
        A bound on each plan's L1 marginal error, on top of the accuracy that is always kept.
    iterations
        Run exactly this many plain Sinkhorn iterations, as Cuturi (2013) does, with no promise of convergence.
    dtype
        The precision in which values are stored, and in which solving starts.
    """

    value: Value = "sinkhorn"
    reg: float | None = None
    lam: float | None = None
    alpha: float | None = None
    unbalanced: float | None = None
    extra_mass: float | None = None
    tol: float | None = None
    iterations: int | None = None
    dtype: Dtype = "float32"

    @property
    def has_reg(self) -> bool:
        """Whether one reg holds for every pair."""
        return self.value not in UNREGULARISED and self.alpha is None

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "Settings":
        """The checked settings among a function's arguments, as plain Python values."""
        given = Settings(**{field.name: arguments[field.name] for field in fields(Settings)})
        settings = Settings(
            value=one_of(_value_for(given.value, given.unbalanced), "value", Value),
            reg=positive_number(given.reg, "reg"),
            lam=positive_number(given.lam, "lam"),
            alpha=number_from_zero(given.alpha, "alpha", "; for no bound use value 'emd'"),
            unbalanced=positive_number(given.unbalanced, "unbalanced"),
            extra_mass=number_from_zero(given.extra_mass, "extra_mass"),
            tol=positive_number(given.tol, "tol"),
            iterations=positive_count(given.iterations, "iterations"),
            dtype=one_of(_dtype_name(given.dtype), "dtype", Dtype),
        )
        settings._refuse_clashes()
        if settings.tol is not None and settings.tol < MIN_TOL:
            raise InputError(f"tol is {settings.tol:g}, which is below float64's rounding; use {MIN_TOL:g} or more")
        return settings

    def _refuse_clashes(self) -> None:
        def given(*names: str) -> list[str]:
            return [name for name in names if getattr(self, name) is not None]

        if self.extra_mass is not None and self.value != "emd":
            raise InputError(f"extra_mass applies only to value 'emd'; give that, or use unbalanced for {self.value!r}")
        extra = given("reg", "lam", "alpha", "unbalanced", "iterations")
        if self.value in UNREGULARISED and extra:
            other = "sinkhorn" if self.unbalanced is None else "divergence"
            raise InputError(f"value {self.value!r} takes no {extra[0]}; leave it out, or use value {other!r}")
        rivals = given("reg", "lam", "alpha")
        if len(rivals) > 1:
            raise InputError(f"{rivals[0]} and {rivals[1]} both set the regularisation; give only one")
        if self.alpha is not None and self.unbalanced is not None:
            raise InputError("alpha applies only to balanced transport; give reg or lam with unbalanced")
        if self.alpha is not None and self.value != "sinkhorn":
            raise InputError(f"alpha applies only to value 'sinkhorn'; give reg or lam for {self.value!r}")
        extra = given("tol", "alpha", "unbalanced")
        if self.iterations is not None and extra:
            raise InputError(
                f"iterations fixes the number of plain iterations, so {extra[0]} cannot apply; give only one"
            )


def _value_for(value: Value | None, unbalanced: float | None) -> Value:
    """The value that is given, or else the default. Unbalanced, the transport cost puts the farthest rows nearest."""
    if value is not None:
        return value
    return "sinkhorn" if unbalanced is None else "divergence"


def number_from_zero(given: Any, name: str, advice: str = "") -> float | None:
    if given is None:
        return None
    if isinstance(given, bool) or not isinstance(given, numbers.Real) or not 0 <= float(given) < math.inf:
        raise InputError(f"{name} must be a finite number, 0 or more, not {given!r}{advice}")
    return abs(float(given))


def positive_number(given: Any, name: str) -> float | None:
    if given is None:
        return None
    if isinstance(given, bool) or not isinstance(given, numbers.Real) or not 0 < float(given) < math.inf:
        raise InputError(f"{name} must be a positive, finite number, not {given!r}")
    return float(given)


def positive_count(given: Any, name: str, most: int = 2**31 - 1) -> int | None:
    if given is None:
        return None
    if isinstance(given, bool) or not isinstance(given, numbers.Integral) or not 1 <= int(given) <= most:
        raise InputError(f"{name} must be a whole number from 1 to {most:,}, not {given!r}")
    return int(given)


def checked_max_iter(given: Any) -> int:
    return positive_count(given, "max_iter") or DEFAULT_MAX_ITER


def checked_seed(given: Any) -> int:
    if isinstance(given, bool) or not isinstance(given, numbers.Integral) or not 0 <= int(given) < 2**63:
        raise InputError(f"seed must be a whole number, 0 or more, not {given!r}")
    return int(given)


def one_of(given: Any, name: str, choices: Any) -> Any:
    if not isinstance(given, str) or given not in get_args(choices):
        raise InputError(f"{name} must be one of {', '.join(get_args(choices))}, not {given!r}")
    return str(given)


def _dtype_name(given: Any) -> Any:
    import numpy as np  # It is imported late, because the command line's help imports this module.

    return np.dtype(given).name if isinstance(given, type | np.dtype) else given
