"""A dsink command that is killed as soon as its third tile is finished, however fast it solves.

python -m tests.benchmarks.killed_run run INPUT -o STORE FLAGS
"""

import os
import signal
import sys
from itertools import count

from dsink.cli import main

RECORDS_KEPT = 3

if __name__ == "__main__":
    replace, records = os.replace, count(1)

    def replace_then_die(partial, path):
        replace(partial, path)
        if "work/tiles" in str(path) and next(records) == RECORDS_KEPT:
            os.kill(os.getpid(), signal.SIGKILL)

    os.replace = replace_then_die
    sys.exit(main(sys.argv[1:]))
