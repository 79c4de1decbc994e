"""The `dsink` process."""

import gc
import sys


def script() -> int:
    """Run the command on the process's arguments, and return its exit code."""
    # Imports create very many objects that are never freed, and the garbage collector's scans of them take much of a
    # small job's time. So it is made to run less often, and `gc.freeze` spares them from the last scan at exit.
    gc.set_threshold(20_000)
    from dsink.cli import main

    code = main()
    gc.freeze()
    return code


if __name__ == "__main__":
    sys.exit(script())
