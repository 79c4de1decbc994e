"""Solvers written in array operations, which run on NumPy or on CuPy."""
