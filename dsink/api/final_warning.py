"""The one warning that a job gives about flagged pairs and negative values.

It is apart from `run.py` because `Job.result` gives it too, and following a job loads neither Dask nor the solvers.
"""

from dsink.errors import warn
from dsink.problem.flags import Flag
from dsink.storage.progress import Status


def warn_of_unusual_values(status: Status) -> None:
    """Warn if the job has flagged pairs or negative values, with their counts and what to do about them."""
    notes = []
    if status.pairs_failed:
        counts = ", ".join(
            f"{status.failures[flag.reason]:,} {flag.reason} ({flag.advice})"
            for flag in Flag
            if flag.reason in status.failures
        )
        notes.append(f"{status.pairs_failed:,} of {status.pairs_total:,} pairs are flagged, with no value: {counts}")
    if status.pairs_negative:
        notes.append(
            f"{status.pairs_negative:,} values are negative, which a divergence can be when exp(-cost / reg) is "
            "not positive definite; they are kept"
        )
    if notes:
        warn(". ".join(notes))
