"""Follows a page of the manual as a reader would, in the current folder."""

import re
import shlex
from pathlib import Path

import numpy as np
from sklearn import datasets

from dsink.cli import main
from tests.processes import records, started, wait_until

DOCS = Path(__file__).parents[2] / "docs"


def follow(page, languages=("python", "sh"), replacements=None):
    """Run the page's blocks in order, and return the names that its Python defines."""
    names = {}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", (DOCS / page).read_text("utf-8"), re.S):
        if language not in languages:
            continue
        for old, new in (replacements or {}).items():
            code = code.replace(old, new)
        if language == "python":
            exec(code, names)
        else:
            for line in code.splitlines():
                run_command(line)
    return names


def run_command(line):
    """Run one line of shell. It must succeed, unless its comment tells the reader otherwise."""
    program, *arguments = shlex.split(line, comments=True)
    if program == "pip":
        return
    assert program == "dsink"
    if "# stop this" in line:
        with started(*arguments):
            wait_until(lambda: records(arguments[arguments.index("-o") + 1]))
    elif "# needs a card" in line:
        assert main(arguments) == main(["doctor", "--device", "gpu"])
    else:
        assert main(arguments) == (2 if "# exits with 2" in line else 0), line


def save_digits():
    """Write the tutorial's `digits.npy`, and the `new.npy` that some guides add to it."""
    images = datasets.load_digits().images
    np.save("digits.npy", images[:60])
    np.save("new.npy", images[60:65])
