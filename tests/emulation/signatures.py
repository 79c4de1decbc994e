"""Checking a call against the CuPy that is installed."""

import importlib
import importlib.util
import inspect
import re
from contextlib import suppress
from functools import cache, reduce

INSTALLED = importlib.util.find_spec("cupy") is not None


@cache
def real(path):
    """The object at a dotted path in CuPy. Raises AttributeError if there is none."""
    return reduce(getattr, path.split("."), importlib.import_module("cupy"))


@cache
def signature(path):
    """Compiled functions have theirs only in their docstring, with Cython's types before the names."""
    function = real(path)
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        pass
    # A second line, where there is one, spells out what the first gives as **kwargs.
    *_, listed = re.findall(r"^[\w.]+\((.*)\)(?: -> .*)?$", function.__doc__, re.MULTILINE)
    parameters = []
    for parameter in re.sub(r"\([^()]*\)", "0", listed.replace("\\", "")).split(","):
        name, has_default, _ = parameter.partition("=")
        parameters += [name.partition(":")[0].split()[-1] + "=0" * bool(has_default)] if name.strip() else []
    return inspect.signature(eval(f"lambda {', '.join(parameters)}: 0"))


@cache
def check_call(path, positional, keywords):
    if INSTALLED:
        try:
            signature(path).bind(*range(positional), **dict.fromkeys(keywords))
        except TypeError as error:
            raise TypeError(f"cupy.{path}{signature(path)} cannot be called so: {error}") from None


def check_name(path):
    if INSTALLED:
        with suppress(ImportError):  # CuPy has the name, and lacks only NVIDIA's library behind it, such as cuBLAS.
            real(path)


def checked(path):
    """For a function that stands for the one at `path`. A method's `self` counts, as it does in CuPy's signature."""

    def decorate(function):
        def call(*args, **kwargs):
            check_call(path, len(args), tuple(kwargs))
            return function(*args, **kwargs)

        return call

    return decorate
