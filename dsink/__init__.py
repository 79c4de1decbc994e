"""Sinkhorn distances between every pair in a large collection of histograms."""

import importlib
from typing import TYPE_CHECKING, Any

from dsink.errors import (
    BusyError,
    ConvergenceError,
    DamagedStoreError,
    DsinkError,
    DsinkWarning,
    IncompleteError,
    InputError,
    JobError,
    StoreError,
)
from dsink.version import __version__

if TYPE_CHECKING:
    from dsink.analysis.kernels import Kernel
    from dsink.api.distance import distance, transport_plan
    from dsink.api.estimate import estimate
    from dsink.api.extension import extend
    from dsink.api.forecast import Estimate
    from dsink.api.inputs import read
    from dsink.api.job import Job, cancel
    from dsink.api.neighbors import neighbors, submit_neighbors
    from dsink.api.pairwise import pairwise, resume, submit
    from dsink.api.results.matrix import Result
    from dsink.api.results.neighbors import Neighbors
    from dsink.api.store import open, status, verify
    from dsink.costs import Features, Grid, Points
    from dsink.runtime.verify import Verification
    from dsink.storage.progress import Status

# Loaded on first use: Dask, Zarr and Numba take seconds to import.
_HOMES = {
    "Estimate": "api.forecast",
    "Features": "costs",
    "Grid": "costs",
    "Kernel": "analysis.kernels",
    "Job": "api.job",
    "Neighbors": "api.results.neighbors",
    "Points": "costs",
    "Result": "api.results.matrix",
    "Status": "storage.progress",
    "Verification": "runtime.verify",
    "cancel": "api.job",
    "distance": "api.distance",
    "estimate": "api.estimate",
    "extend": "api.extension",
    "neighbors": "api.neighbors",
    "open": "api.store",
    "pairwise": "api.pairwise",
    "read": "api.inputs",
    "resume": "api.pairwise",
    "status": "api.store",
    "submit": "api.pairwise",
    "submit_neighbors": "api.neighbors",
    "transport_plan": "api.distance",
    "verify": "api.store",
}

__all__ = [
    "BusyError",
    "ConvergenceError",
    "DamagedStoreError",
    "DsinkError",
    "DsinkWarning",
    "Estimate",
    "Features",
    "Grid",
    "IncompleteError",
    "InputError",
    "Job",
    "JobError",
    "Kernel",
    "Neighbors",
    "Points",
    "Result",
    "Status",
    "StoreError",
    "Verification",
    "__version__",
    "cancel",
    "distance",
    "estimate",
    "extend",
    "neighbors",
    "open",
    "pairwise",
    "read",
    "resume",
    "status",
    "submit",
    "submit_neighbors",
    "transport_plan",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dsink' has no attribute {name!r}")
    return getattr(importlib.import_module(f"dsink.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
