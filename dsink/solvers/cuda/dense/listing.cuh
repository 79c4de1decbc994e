// The pairs that take part in a product. listing.py describes them.

#include "block.cuh"

// Only the first `height` rows of each group may be in use. Most kernels have a block for each of those.
#define LISTING_PARAMETERS \
    const int* __restrict__ counts, const int* __restrict__ listed, const int* __restrict__ listed_targets, int capacity, int height

#define IS_UNLISTED (blockIdx.x % height >= counts[blockIdx.x / height])

// The block's row in the listing. Its row in a product is the block's own number.
#define LISTED_ROW (index_t(blockIdx.x / height) * capacity + blockIdx.x % height)

// The row of a product that belongs to this block.
template <typename T> INLINE T* own_row(T* rows, int length) { return rows + index_t(blockIdx.x) * length; }
