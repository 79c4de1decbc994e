"""Importing a library that only one of dsink's extras installs."""

import importlib
from typing import Any

from dsink.errors import InputError


def optional(module: str, extra: str) -> Any:
    """Import `module`, or raise an `InputError` that tells the user to install `extra`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"this needs {module.partition('.')[0]} ({error}); install dsink's `{extra}` extra, "
            f"as in pip install '.[{extra}]'"
        ) from None
