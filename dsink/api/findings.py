"""The one warning that a job gives of what is unusual in its values."""

from dsink.errors import warn
from dsink.problem.flags import Flag
from dsink.storage.progress import Status


def warn_of_findings(status: Status) -> None:
    notes = []
    if status.pairs_failed:
        counts = (
            f"{status.failures[flag.reason]:,} {flag.reason} ({flag.advice})"
            for flag in Flag
            if flag.reason in status.failures
        )
        notes.append(
            f"{status.pairs_failed:,} of {status.pairs_total:,} pairs are flagged, with no value: {', '.join(counts)}"
        )
    if status.pairs_negative:
        notes.append(
            f"{status.pairs_negative:,} values are negative, which a divergence can be when exp(-cost / reg) is "
            "not positive definite; they are kept"
        )
    if notes:
        warn(". ".join(notes))
