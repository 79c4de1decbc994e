// Turns what any solver found for a rectangle into the job's values, so that the host only has to store them.
// `real` is the job's precision here, and not the solver's. finish.py explains the arguments.

#include "block.cuh"

static_assert(Block::BYTES <= SHARED_BYTES, "the host must give a block room for its sums");

// A block takes one row. `offsets` has those of the rows, and then those of the columns.
extern "C" __global__ void __launch_bounds__(MAX_THREADS)
finish_rows(const double* __restrict__ found, const int* __restrict__ n_iter, const double* __restrict__ offsets,
            int width, int is_triangle, double least, double reg, double small, real* __restrict__ values,
            real* __restrict__ mirror, int has_mirror, index_t* __restrict__ counts) {
    const int row = blockIdx.x;
    const int height = gridDim.x;
    const bool is_divergence = small > -infinity();
    index_t iterations = 0;
    int unsolved = 0;
    int doubtful = 0;
    FOR_OWN(column, width) {
        const index_t place = index_t(row) * width + column;
        real value = 0;
        if (!is_triangle || column >= row) {
            value = real((at_least(found[place], least) - offsets[row] - offsets[height + column]) * reg);
            const bool is_solved = value == value;
            unsolved += !is_solved;
            iterations += is_solved ? n_iter[place] : 0;
            if (is_solved && is_divergence && is_triangle && column == row)
                value = 0;  // A row equals itself, so the host need not look.
            else
                doubtful += value <= real(small);
        }
        values[place] = value;
        // Neighbouring blocks write neighbouring entries at about the same time, so the cache can join their writes.
        if (has_mirror) mirror[index_t(column) * height + row] = value;
    }
    Block block;
    iterations = block.combined(iterations, Add());
    unsolved = block.combined(unsolved, Add());
    doubtful = block.combined(doubtful, Add());
    if (threadIdx.x == 0) {
        counts[3 * row] = iterations;
        counts[3 * row + 1] = unsolved;
        counts[3 * row + 2] = doubtful;
    }
}
