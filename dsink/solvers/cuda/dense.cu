// The CUDA kernels of the dense solver, apart from its fused products. The file is built with and without UNBALANCED.

#include "dense/kernels.cuh"
#include "dense/modes.cuh"
#include "dense/part.cuh"
#include "dense/products.cuh"
#include "dense/rows.cuh"
