"""The compiled parts of the CPU solvers. They allocate nothing, and do not hold the GIL.

The package above defines a slab, and a vector.
"""
