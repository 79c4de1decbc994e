"""The preconditioner, which lengthens the plain step in the few directions where it is far too short.

Near the solution, a plain step multiplies the error in f by a matrix J. A few smooth directions, the *modes*, have a
*rate*, or eigenvalue, near 1, and they decide how many iterations a pair takes. They depend far more on the source than
on the target, so a solver finds them once for a source:

1. It takes the `basis` below, and makes it orthonormal on the source, with the weights a.
2. It measures J within that basis, on one of the source's pairs, by moving f a little along each vector.
3. To every later plain step it adds `gains` times that step's part in the basis. A mode's gain is
   `rate / (1 - rate + DAMPING)`. Without the damping, that would remove the mode's error in one step.

Anderson acceleration is applied to the result, and its test of the dual covers the preconditioner too.
"""

import numpy as np

MODES = 16
DAMPING = 0.1  # It allows for a pair's rates being lower than those that were measured.
MIN_ITERATIONS = 5.5  # If the targets' terms took fewer iterations than this, no mode is slow enough to repay the work.
MIN_PAIRS = 12  # A source with fewer pairs does not repay the work either.
MODE_TRIES = 2  # A pair goes on without the modes once this many of its steps have lowered the dual.
PROBE_MOVE = 0.1  # To measure the rates, f is moved by this much at most.
MIN_SQUARED_LENGTH = 1e-6  # If a vector has a smaller share outside the span of those before it, that is rounding.
MAX_TERMS = 64  # The basis is found from this many of the terms.


def basis_of(terms: np.ndarray, masses: np.ndarray) -> np.ndarray:
    """`MODES` rows that span the directions in which the targets' terms vary most, with these weights on the bins.

    A small change of the target moves f furthest along the slow modes, so these directions are nearly those modes.
    """
    sample = terms[:: -(-len(terms) // MAX_TERMS)].astype(np.float64)
    sample -= sample.mean(axis=0)
    _, mixes = np.linalg.eigh((sample * masses) @ sample.T)
    basis = np.zeros((MODES, terms.shape[1]), terms.dtype)
    basis[: len(sample)] = mixes.T[::-1][:MODES] @ sample
    return basis
