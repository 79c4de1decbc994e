"""Why a pair has no value."""

from collections.abc import Mapping
from enum import IntEnum

MAX_PLAN_ENTRIES = 2**25  # The solvers of last resort take no pair with a larger plan, and it is flagged TOO_LARGE.


class Flag(IntEnum):
    """The codes in a store's `flags` array. They are part of the store format."""

    OK = 0
    NOT_CONVERGED = 1
    INFEASIBLE = 2
    TOO_LARGE = 3
    EMPTY_ROW = 4

    @property
    def reason(self) -> str:
        return self.name.lower().replace("_", " ")

    @property
    def advice(self) -> str:
        return _ADVICE[self]


def describe_flags(counts: Mapping[Flag, int]) -> str:
    """How many pairs have each flag, and what to do about them. It is empty if none has any."""
    return ", ".join(f"{count:,} {flag.reason} ({flag.advice})" for flag, count in counts.items() if count)


_ADVICE = {
    Flag.OK: "solved",
    Flag.NOT_CONVERGED: "the accuracy was not reached; raise max_iter, or use a larger reg",
    Flag.INFEASIBLE: "every plan needs a move of infinite cost",
    Flag.TOO_LARGE: "the pair is too large for the solver that it needs; use a larger reg, coarser bins or max_points",
    Flag.EMPTY_ROW: "a row has no mass in any bin that the cost has",
}
