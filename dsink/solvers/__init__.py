"""Pairs of histograms in, and their values out.

Read the modules in this order:

1. `evaluator` is what callers use. It turns rows into a batch of pairs, and results into the cost's units.
2. `selection` lists the solvers that suit the batch, the fastest first.
3. `chain` runs that list, and gives each solver the pairs that those before it could not finish.
4. `base` defines the interface of a solver, and `stopping` the notation and the rule by which it stops.

The solvers themselves are in `cpu`, `cuda`, `array`, `newton` and `exact`. None calls another.
"""
