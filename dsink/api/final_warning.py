"""The one warning that a job gives about flagged pairs and negative values.

It is apart from `run.py` because `Job.result` gives it too, and following a job loads neither Dask nor the solvers.
"""

from dsink.errors import warn
from dsink.problem.flags import Flag, describe_flags
from dsink.storage.progress import Status


def warn_of_unusual_values(status: Status) -> None:
    """Warn if the job has flagged pairs or negative values, with their counts and what to do about them."""
    notes = []
    if status.pairs_failed:
        counts = describe_flags({flag: status.failures.get(flag.reason, 0) for flag in Flag})
        notes.append(f"{status.pairs_failed:,} of {status.pairs_total:,} pairs are flagged, with no value: {counts}")
    if status.pairs_negative:
        notes.append(
            f"{status.pairs_negative:,} values are negative, which a divergence can be when exp(-cost / reg) is "
            "not positive definite; they are kept"
        )
    if notes:
        warn(". ".join(notes))
