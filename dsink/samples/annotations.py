"""Facts about a sample that no solver uses. The fields of these classes are keys in a store."""

from typing import Any

import msgspec


class Preparation(msgspec.Struct, frozen=True):
    """What the user asked to be done to a sample's points."""

    max_points: int | None = None
    seed: int = 0
    asinh: float | None = None


class Annotation(msgspec.Struct, frozen=True):
    """`columns` has a number, a text, a truth value or None for each column that is constant within every sample."""

    preparation: Preparation
    columns: dict[str, Any] = {}
