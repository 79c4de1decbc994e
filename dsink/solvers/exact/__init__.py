"""Solvers for the values that need no Sinkhorn iteration."""
