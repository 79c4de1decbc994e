"""The GPU solver for well-filled rows: many pairs share each product with K, which cuBLAS computes.

All that lies between two products is done by the CUDA kernels here, with a block of threads for each pair. They take
their step and their stopping rule from `pair`. In this package, a *kernel* is K unless it is said to be CUDA's.

    solver.py       divides a batch into stages and parts
    kernels.py      K on the card
    stage.py        K and some rows on the card
    part.py         the iterations of as many pairs as the card holds at once
    warm_start.py   their first f, and the preconditioner
"""
