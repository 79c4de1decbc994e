"""Reading a file while collecting what dsink says about it, and following that advice."""

import re
import shlex
import warnings

import dsink


def read_and_listen(source, **options):
    """The table, or None if it is refused, and the text of every warning and error."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            table = dsink.read(source, **options)
        except dsink.InputError as error:
            return None, str(error)
    return table, "\n".join(str(warning.message) for warning in caught)


def advised(said, flag):
    """The argument of `dsink.read` that stands for the first advice to give `--flag` or `--points-flag`."""
    value = re.search(rf"--(?:points-|cost-)?{flag} ('[^']*'|[^\s;]*[^\s;,.])", said)[1]
    return {flag.replace("-", "_"): shlex.split(value)[0]}
