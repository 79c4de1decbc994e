// K from the cost, as `DenseKernel` describes it.

#include "block.cuh"

// A block fills one target bin's column, which is stored as a row of `entries`, and of `weighted` if that is wanted.
// The cost between two places is at `down * the source's + across * the target's`.
// `columns` gets each column's shift and its cost range.
extern "C" __global__ void __launch_bounds__(DENSE_THREADS)
build_kernel(const double* __restrict__ cost, index_t down, index_t across, const int* __restrict__ source_places,
             const int* __restrict__ target_places, int n, real tiny, real* __restrict__ entries,
             real* __restrict__ weighted, int has_weighted, double* __restrict__ columns) {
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
    FOR_OWN(i, n) {
        const double own_cost = column[down * source_places[i]];
        const real entry = exp(real(shift - own_cost));
        const index_t place = index_t(blockIdx.x) * n + i;
        entries[place] = entry < tiny ? 0 : entry;
        if (has_weighted) weighted[place] = entry < tiny ? 0 : entry * real(own_cost);
    }
    if (threadIdx.x == 0) {
        columns[2 * blockIdx.x] = shift;
        columns[2 * blockIdx.x + 1] = highest - shift;
    }
}
