"""Handing out a job's tiles to workers, until all are finished."""
