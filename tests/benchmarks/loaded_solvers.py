"""Importing this starts Numba and loads the usual solvers, which a forked process then need not do."""

import gc

import numpy as np

import dsink
from tests.processes import DIGITS

dsink.distance(*np.load(DIGITS)["images"][:2], cost=dsink.Grid((8, 8)))
gc.freeze()  # A collection in the child would otherwise touch, and so copy, every page.
