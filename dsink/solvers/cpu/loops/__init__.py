"""The compiled parts of the CPU solvers. They allocate nothing, and do not hold the GIL."""
