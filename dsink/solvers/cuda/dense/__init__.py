"""The GPU solver in which many pairs share each product with K, as matrix products on tensor cores if they can be.

All that lies between two products is done by the CUDA kernels here, with a block of threads for each pair. They take
their step and their stopping rule from `pair`. In this package, a *kernel* is K unless it is said to be CUDA's.

    solver.py       divides a batch into stages
    kernels.py      K on the card
    stage.py        K and some rows on the card, and how their pairs are divided into parts
    part.py         the iterations of as many pairs as the card holds at once
    listing.py      those of them that take part in a product
    products.py     the products, by cuBLAS or by `fused.cu`
    warm_start.py   the pairs' first f
"""
