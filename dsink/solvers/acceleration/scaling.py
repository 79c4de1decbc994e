"""Epsilon scaling, for pairs on which the plain kernel underflows or stalls.

It solves a pair at a large reg, and lowers reg in steps. That is done by multiplying C by a `scale` that rises to 1.
After each step f is extrapolated to the next scale and absorbed into the kernel. So u stays near a, nothing that
matters underflows, and mass crosses a costly gap while that is still cheap.
"""

FIRST_COST = 32.0  # The first scale brings every cost down to this or less.
SCALE_FACTOR = 3.0  # Each step multiplies the scale by this.
STEP_MAX_ITER = 200
ABSORPTIONS = 3  # At the scale 1, f is absorbed and the pair goes on, until it has failed this many times.
SCALING_PATIENCE = 200  # Epsilon scaling waits longer than a fast solver, since what comes after it is far slower.
STEP_MARGINAL_ERROR = 3e-3  # A step of epsilon scaling before the last stops at this error, or at a smaller one.
STEP_TOLERANCE = 3  # Such a step may misplace mass whose cost is this many times the absolute tolerance.
