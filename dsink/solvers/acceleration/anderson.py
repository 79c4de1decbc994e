"""Anderson acceleration, as every iterating solver applies it to the potential f.

The *plain step* is the f that one Sinkhorn iteration would move to, and the *residual* is that move, weighted by
sqrt(a). The solver keeps a *history* of how both changed over its last iterations. It finds, by least squares, the mix
of those changes that best cancels the residual, and corrects the plain step by the same mix.

A plain step never lowers the dual, but a mixed one can. If it does, the solver goes back to the plain step that the
mixed one replaced, and clears the history. The solvers that take a pair at a time first
try a long correction again at a shorter length.
"""

HISTORY = 5  # The number of changes that are kept.
LONG_HISTORY = 10  # This repays its cost where a pair has thousands of bins and takes dozens of iterations.
SHORT_HISTORY = 3  # Pairs that take few iterations gain nothing from older changes, which come from other pairs.
MAX_EASY_ITERATIONS = 10  # Pairs are that easy if the terms of their warm start took fewer iterations than this.
RIDGE = 1e-5  # The diagonal of the changes' Gram matrix is raised by this share, which makes it positive definite.

# Where mass must cross a gap, the dual is nearly flat and then falls steeply, so a correction in the right direction
# can be far too long. One that has a range of more than this is tried again, at this share of its length or less.
LONG_CORRECTION = 2.0
SHORTENED_SHARE = 0.25
