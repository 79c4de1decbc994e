"""What became of some pairs: a value or a flag for each, and the work that each solver did."""

from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import msgspec
import numpy as np


class SolverStats(msgspec.Struct, frozen=True, omit_defaults=True):
    """The work of one solver. The fields are keys in a store's records."""

    pairs: int = 0  # The pairs that it finished, with a value or a flag.
    iterations: int = 0  # The iterations that those pairs took in this solver.
    fallbacks: int = 0  # How many of those pairs a faster solver had tried first, and given up.
    seconds: float = 0.0  # All its time, including that spent on pairs that it gave up.


def total_stats(parts: Iterable[Mapping[str, SolverStats]]) -> dict[str, SolverStats]:
    """Add up several counts, each keyed by the solvers' names."""
    totals: dict[str, SolverStats] = {}
    for part in parts:
        for name, stats in part.items():
            before = totals.get(name, SolverStats())
            totals[name] = SolverStats(
                pairs=before.pairs + stats.pairs,
                iterations=before.iterations + stats.iterations,
                fallbacks=before.fallbacks + stats.fallbacks,
                seconds=before.seconds + stats.seconds,
            )
    return totals


class PairValues(NamedTuple):
    """The outcome of a list or a rectangle of pairs. The arrays have its shape."""

    values: np.ndarray  # In the cost's units. A flagged pair has NaN.
    flags: np.ndarray
    marginal_errors: np.ndarray  # Of a pair that did not converge, its last plan's L1 marginal error. Otherwise NaN.
    solvers: Mapping[str, SolverStats] = MappingProxyType({})  # The work that was done, by the solver's name.
    mirror: np.ndarray | None = None  # A contiguous copy of the values' transpose, if a GPU has made one.

    @classmethod
    def unflagged(cls, values: np.ndarray) -> "PairValues":
        """These values with no flag. The marginal errors take no memory, and are read-only."""
        return cls(values, np.zeros(values.shape, np.uint8), np.broadcast_to(np.nan, values.shape))

    @classmethod
    def blank(cls, shape: int | tuple[int, ...], dtype: str | np.dtype = "float64") -> "PairValues":
        """An outcome with no value and no flag, to `enter` pairs into."""
        return cls(np.full(shape, np.nan, dtype), np.zeros(shape, np.uint8), np.full(shape, np.nan))

    def take(self, which: np.ndarray | tuple[slice, slice]) -> "PairValues":
        """The outcome of some of the pairs. The work stays that of them all."""
        return PairValues(self.values[which], self.flags[which], self.marginal_errors[which], self.solvers)

    def enter(self, places: Any, part: "PairValues") -> "PairValues":
        """Overwrite some pairs in place. Returns this outcome with the part's work added."""
        self.values[places] = part.values
        self.flags[places] = part.flags
        if self.mirror is not None:
            self.mirror.T[places] = part.values
        errors = self.marginal_errors
        if not errors.flags.writeable and part.flags.any():
            errors = errors.copy()
        if errors.flags.writeable:
            errors[places] = part.marginal_errors
        return self._replace(marginal_errors=errors, solvers=total_stats([self.solvers, part.solvers]))


class PlacedValues(NamedTuple):
    """The outcome of scattered pairs, with the row and the column of each in a matrix."""

    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    flags: np.ndarray
    marginal_errors: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray, columns: np.ndarray, outcome: PairValues) -> "PlacedValues":
        return cls(rows, columns, outcome.values, outcome.flags, outcome.marginal_errors)

    @classmethod
    def joined(cls, parts: Sequence["PlacedValues"]) -> "PlacedValues":
        """The pairs of `parts`, of which there may be none, one after another."""
        nowhere = np.zeros(0, np.int64)
        nothing = cls.of(nowhere, nowhere, PairValues.blank(0, "float32"))
        return cls(*map(np.concatenate, zip(nothing, *parts, strict=True)))

    def take(self, which: np.ndarray) -> "PlacedValues":
        return PlacedValues(*(field[which] for field in self))

    def moved(self, down: int, across: int = 0) -> "PlacedValues":
        return self._replace(rows=self.rows + down, columns=self.columns + across)

    def mirrored(self) -> "PlacedValues":
        return self._replace(rows=self.columns, columns=self.rows)
