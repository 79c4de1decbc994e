"""The exit codes of the `dsink` command."""

DONE = 0
FAILED = 1
BAD_INPUT = 2
FLAGGED = 3  # The job finished, but some pairs have no value.
INTERRUPTED = 130
