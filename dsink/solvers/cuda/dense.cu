// All the CUDA kernels of the dense solver. The file is built with and without UNBALANCED.

#include "dense/kernels.cuh"
#include "dense/modes.cuh"
#include "dense/part.cuh"
