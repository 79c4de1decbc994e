"""Facts about a sample that no solver uses. The fields of these classes are keys in a store."""

from typing import Any

import msgspec


class Preparation(msgspec.Struct, frozen=True):
    """What was done to a sample's points as they were read.

    Attributes
    ----------
    weights
        The column that gave each point's mass, if one did.
    compensated
        True if a spillover matrix was applied, False if any that there was would not have been, and otherwise None.
    """

    max_points: int | None = None
    seed: int = 0
    asinh: float | None = None
    weights: str | None = None
    compensated: bool | None = False


class Annotation(msgspec.Struct, frozen=True):
    """`columns` has a number, a text, a truth value or None for each column that is constant within every sample."""

    preparation: Preparation
    columns: dict[str, Any] = {}
