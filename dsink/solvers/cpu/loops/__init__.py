"""The compiled parts of the CPU solvers. They allocate nothing, and do not hold the GIL.

The package above defines a slab, and a vector.

A counter that is passed on starts as `np.int64(0)`, because Numba would compile the callee again for a literal 0.
"""
