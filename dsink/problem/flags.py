"""Why a pair has no value."""

from enum import IntEnum


class Flag(IntEnum):
    """The codes in a store's `flags` array. They are part of the store format."""

    OK = 0
    NOT_CONVERGED = 1
    INFEASIBLE = 2
    TOO_LARGE = 3

    @property
    def reason(self) -> str:
        return self.name.lower().replace("_", " ")

    @property
    def advice(self) -> str:
        return _ADVICE[self]


_ADVICE = {
    Flag.OK: "solved",
    Flag.NOT_CONVERGED: "the accuracy was not reached; raise max_iter, or use a larger reg",
    Flag.INFEASIBLE: "every plan needs a move of infinite cost",
    Flag.TOO_LARGE: "the pair needs a solver that holds its whole plan, and has too many filled bins; use a larger reg",
}
