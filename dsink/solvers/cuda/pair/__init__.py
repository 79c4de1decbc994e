"""The parts of pair.cu, and the host's side of each. `block_per_pair.py` and `points.py` make solvers of them.

A *layout* is how a block holds a pair's K, and a *loop* is how it iterates. The file is built once for each *variant*:
a layout, a loop and a precision. A *run* is one source and some of its targets, which one block solves in turn.
"""
