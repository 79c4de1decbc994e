"""Starting a Python process that finds the very modules that this one has."""

import os
import sys


def child_environment() -> dict[str, str]:
    """This process's variables, with its search path for modules."""
    search_path = os.pathsep.join(map(os.path.abspath, sys.path))
    return os.environ | {"PYTHONPATH": search_path, "PYTHONIOENCODING": "utf-8"}
