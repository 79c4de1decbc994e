// K from the cost, as `MatrixKernel` in kernels.py describes it.

#include "dense/coarse.cuh"

// A block fills one target bin's column of each matrix, whose rows are `m` long. `weighted` and `remainder` are filled
// only if they are wanted. The cost between two places is at `down * the source's + across * the target's`.
// `columns` gets each column's shift and its cost range.
extern "C" __global__ void __launch_bounds__(DENSE_THREADS, DENSE_BLOCKS)
build_kernel(const double* __restrict__ cost, index_t down, index_t across, const int* __restrict__ source_places,
             const int* __restrict__ target_places, int n, int m, int first_column, real tiny, int is_coarse,
             real* entries, real* weighted, int has_weighted, real* remainder, int has_remainder,
             double* __restrict__ columns) {
    const double* column = cost + across * target_places[blockIdx.x];
    double least = infinity();
    double highest = 0;
    FOR_OWN(i, n) {
        least = at_most(column[down * source_places[i]], least);
        highest = at_least(column[down * source_places[i]], highest);
    }
    Block block;
    least = block.combined(least, Smaller());
    highest = block.combined(highest, Larger());
    const double shift = is_finite(least) ? least : 0;
    const int j = first_column + blockIdx.x;
    FOR_OWN(i, n) {
        const double own_cost = column[down * source_places[i]];
        const index_t place = index_t(i) * m + j;
        real exact = exp(real(shift - own_cost));
        if (exact < tiny) exact = 0;
        real kept = is_coarse ? coarsened(exact) : exact;
        entries[place] = kept;
        if (has_weighted) {
            exact = kept > 0 ? kept * real(own_cost) : 0;
            kept = is_coarse ? coarsened(exact) : exact;
            weighted[place] = kept;
        }
        if (has_remainder) remainder[place] = coarsened(exact - kept);
    }
    if (threadIdx.x == 0) {
        columns[2 * j] = shift;
        columns[2 * j + 1] = highest - shift;
    }
}

// A block copies the row of one place's bin.
extern "C" __global__ void __launch_bounds__(DENSE_THREADS, DENSE_BLOCKS)
gather_rows(const real* __restrict__ matrix, const int* __restrict__ bins, int m, real* __restrict__ gathered) {
#pragma unroll 4
    for (int j = threadIdx.x; j < m; j += blockDim.x)
        gathered[index_t(blockIdx.x) * m + j] = matrix[index_t(bins[blockIdx.x]) * m + j];
}
