"""What the user, and the rest of the job, say about a file."""

import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Literal

from dsink.errors import InputError

NONE = "none"  # As `header` or `id_column`, it says that the table has no such line or column.

Role = Literal["histograms", "cost", "points"]
Selection = str | int | re.Pattern[str] | Iterable[str | int | re.Pattern[str]]


@dataclass
class SharedDrops:
    """The names that the user drops from several files at once. A file may lack one, as long as another has it.

    A name that no file has is refused when the block ends. Its slip is a likely cause of a refusal in the block, so it
    is then mentioned too.
    """

    found: set[object] = field(default_factory=set)
    missing: dict[object, InputError] = field(default_factory=dict)

    def __enter__(self) -> "SharedDrops":
        return self

    def __exit__(self, kind: object, raised: BaseException | None, traceback: object) -> None:
        error = next((error for term, error in self.missing.items() if term not in self.found), None)
        if error and raised is None:
            raise error
        if error and isinstance(raised, InputError):
            raise InputError(f"{raised}. Note too that {error}") from None


@dataclass(frozen=True)
class Hints:
    """What is known about a file besides its contents. `dsink.read` and `dsink.Clouds` describe the fields they share.

    Attributes
    ----------
    bins
        The number of the bins that points are for.
    bin_names
        The names of the bins, as the job's other files give them. Whatever has such a name is data.
    """

    header: int | str | None = None
    id_column: int | str | None = None
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    role: Role | Literal["clouds", "pairs"] = "histograms"
    transpose: bool = False
    columns: Selection | None = None
    drop_columns: Selection | None = None
    rows: Selection | None = None
    drop_rows: Selection | None = None
    channel: str | None = None
    by: Sequence[str] = ()
    weights: str | None = None
    annotations: Selection | None = None
    compensate: bool = True
    bins: int | None = None
    bin_names: Sequence[str] | None = None
    shared_drops: SharedDrops | None = None

    def __post_init__(self) -> None:
        for option in ("header", "id_column"):
            if isinstance(getattr(self, option), str) and getattr(self, option).lower() == NONE:
                object.__setattr__(self, option, NONE)
        for option in ("columns", "drop_columns", "rows", "drop_rows", "annotations"):
            if isinstance(getattr(self, option), Iterator):  # A selection is read more than once.
                object.__setattr__(self, option, [*getattr(self, option)])

    @property
    def keys(self) -> list[str]:
        """The columns that group and weigh the points of clouds."""
        return [name for name in (*self.by, self.weights) if name is not None]

    @property
    def chooses_nothing(self) -> bool:
        return all(option is None for option in (self.rows, self.drop_rows, self.columns, self.drop_columns))

    @property
    def keeps_every_column(self) -> bool:
        return isinstance(self.columns, str | list) and self.columns in (":", [":"])

    @contextmanager
    def for_several_files(self) -> Iterator["Hints"]:
        """These hints, under which a name to drop need be in only one of the files that are read in the block."""
        with nullcontext(self.shared_drops) if self.shared_drops else SharedDrops() as drops:
            yield replace(self, shared_drops=drops)

    def flag(self, option: str, value: object = None) -> str:
        """The flag that sets an option for this file, as the user would type it, such as `--points-header 1`."""
        flag = f"--{option}" if self.role in ("histograms", "clouds") else f"--{self.role}-{option}"
        if value is None:
            return flag
        return flag + ("=" if str(value).startswith("-") else " ") + shlex.quote(str(value))
