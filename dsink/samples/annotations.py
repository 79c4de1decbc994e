"""Facts about a sample that no solver uses. The fields of these classes are keys in a store."""

from typing import Any

import msgspec
import numpy as np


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
    """What is known of one sample.

    Attributes
    ----------
    columns
        A number, a text, a truth value or None for each column that is constant within every sample.
    size
        How many points the user gave. A store of format 2 does not say.
    kept
        The positions among those of the points that are stored, unless all are.
    """

    preparation: Preparation
    columns: dict[str, Any] = {}
    size: int | None = None
    kept: list[int] | None = None

    def given_points(self, stored: int, total: float) -> tuple[np.ndarray, int] | None:
        """The positions of the `stored` points among those given, and the number of those. None if unknown."""
        if self.size is None and (stored == self.preparation.max_points or total != 1):
            return None  # Points may have been left out by the draw, or for having no weight.
        return np.arange(stored) if self.kept is None else np.array(self.kept), self.size or stored
