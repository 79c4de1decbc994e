"""The `dsink` process."""

import gc
import io
import sys


def script() -> int:
    """Run the command on the process's arguments, and return its exit code."""
    # Imports create very many objects that are never freed, and the garbage collector's scans of them take much of a
    # small job's time. So it is made to run less often, and `gc.freeze` spares them from the last scan at exit.
    gc.set_threshold(20_000)
    _print_any_text()
    from dsink.cli import main

    code = main()
    gc.freeze()
    return code


def _print_any_text() -> None:
    """Ids and paths may have any character. Windows would write a pipe or a file in a code page that has few."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8" if sys.platform == "win32" else None, errors="backslashreplace")


if __name__ == "__main__":
    sys.exit(script())
