"""Sinkhorn distances between every pair in a large collection of histograms."""

import logging

import lazy_loader

# The public names are listed in __init__.pyi. Each is loaded on first use, since Dask, Zarr and Numba take seconds.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# Without a handler, Python would print the library's log records of level WARNING and above.
logging.getLogger(__name__).addHandler(logging.NullHandler())
