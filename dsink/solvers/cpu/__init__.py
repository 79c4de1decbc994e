"""Solvers that Numba compiles for the CPU. They work on one source at a time, so that its data stays in the cache.

Most use a *slab*: the kernel K between one source's support and every bin that any of its targets uses. It is stored
transposed, with a row for each target bin. The kernel of a pair is some rows of the slab, so the slab is built once
for a source, and nothing is gathered for a pair.

The solvers here differ in their `LoopKernel`, and share the loops in `loops`. `staging.py` joins the two.

Here a *vector* is a SIMD vector, of `LANES` numbers. Arrays are padded to a whole number of vectors.
"""
