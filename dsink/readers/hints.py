"""What the user, and the rest of the job, say about a file."""

import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

NONE = "none"  # As `header` or `id_column`, it says that the table has no such line or column.

Role = Literal["histograms", "cost", "points"]
Selection = str | int | re.Pattern[str] | Iterable[str | int | re.Pattern[str]]


@dataclass(frozen=True)
class Hints:
    """What is known about a file besides its contents. `dsink.read` describes the fields that it shares.

    Attributes
    ----------
    bins, bin_names
        The number and the names of the bins that a cost or points are for.
    is_shared
        The same options describe another file too, so this one may lack a column that they drop.
    """

    header: int | str | None = None
    id_column: int | str | None = None
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    role: Role | Literal["clouds"] = "histograms"
    transpose: bool = False
    columns: Selection | None = None
    drop_columns: Selection | None = None
    rows: Selection | None = None
    drop_rows: Selection | None = None
    bins: int | None = None
    bin_names: Sequence[str] | None = None
    is_shared: bool = False

    def __post_init__(self) -> None:
        for option in ("header", "id_column"):
            if isinstance(getattr(self, option), str) and getattr(self, option).lower() == NONE:
                object.__setattr__(self, option, NONE)
        for option in ("columns", "drop_columns", "rows", "drop_rows"):
            if isinstance(getattr(self, option), Iterator):  # A selection is read more than once.
                object.__setattr__(self, option, [*getattr(self, option)])

    def flag(self, option: str, value: object = None) -> str:
        """The flag that sets an option for this file, as the user would type it, such as `--points-header 1`."""
        flag = f"--{option}" if self.role in ("histograms", "clouds") else f"--{self.role}-{option}"
        if value is None:
            return flag
        return (
            f"{flag}={shlex.quote(str(value))}" if str(value).startswith("-") else f"{flag} {shlex.quote(str(value))}"
        )
