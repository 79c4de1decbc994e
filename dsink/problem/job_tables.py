"""Checking a table of keys and values, from a job file, against the fields of a class."""

import datetime
import difflib
import os
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, get_args

import msgspec

from dsink.errors import InputError

# The type of a field that names a file. In a job file, such a name is relative to that file.
FileName = Annotated[str, "a file's name"]
TEXT_TYPES = (str, str | None, FileName, FileName | None)


def checked_table(table: Mapping[str, Any], types: Mapping[str, Any], where: str, folder: str) -> dict[str, Any]:
    """The table's values, each converted to its key's type in `types`. `max-iter` stands for `max_iter`.

    A relative file name is taken from `folder`, and `where` names the table in error messages.
    """
    given = {str(key).replace("-", "_"): value for key, value in table.items()}
    if len(given) < len(table):
        raise InputError(f"{where} gives a key twice, once with - and once with _; keep one")
    unknown = [_with_suggestion(key, types) for key in given if key not in types]
    if unknown:
        raise InputError(f"unknown key in {where}: {', '.join(unknown)}. The keys are {', '.join(sorted(types))}")
    values = {}
    for key, value in given.items():
        expected = types[key]
        if expected in TEXT_TYPES:
            value = _as_text(value)
        elif expected == list[str] | None:
            value = [_as_text(item) for item in (value if isinstance(value, list) else [value])]
        try:
            value = msgspec.convert(value, expected)
        except msgspec.ValidationError as error:
            raise InputError(f"{key} in {where} is wrong: {error}") from None
        if isinstance(value, str) and FileName in (expected, *get_args(expected)):
            value = _relative_to(folder, value)
        values[key] = value
    return values


def _with_suggestion(key: str, known: Iterable[str]) -> str:
    similar = difflib.get_close_matches(key, known, 1)
    return f"{key!r} (did you mean {similar[0]!r}?)" if similar else repr(key)


def _as_text(value: Any) -> Any:
    """What would be typed after a flag: `grid = [28, 28]` is 28x28, and `walltime = 01:30:00` needs no quotes."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    parts = value if isinstance(value, list) else [value]
    if parts and all(type(part) in (int, float, datetime.time) for part in parts):
        return "x".join(map(str, parts))
    return value


def _relative_to(folder: str, name: str) -> str:
    """The path of a file that is named from `folder`. A URL or an absolute path stays as it is."""
    if not name or "://" in name:
        return name
    return os.path.join(folder, os.path.expanduser(name))
