// Where a block keeps a grid whose cost is a sum over its axes. A product takes one small matrix an axis, and no d x d
// matrix exists.
//
// A product along the first axis also makes that axis the last, so one product for each axis restores their order.
// `Axes` has that product. It also says to what multiple each axis is padded, and which bin is at which place.

#include "pair/modes.cuh"

constexpr int NO_AXIS = -1;

// These follow the rare fields, so that they need no registers for their addresses. WEIGHTED is a product with K * C.
enum { BINS = RARE_FIELDS + SHORT_MODE_FIELDS, WEIGHTED, GRID_FIELDS };

// Where a block's arrays are. This is kept in shared memory, since the addresses, and all that the compiler derives
// from them, would take more registers than a block of 512 threads can spare.
struct GridArrays {
    State state;
    const real *first_matrices, *second_matrices;
    real *b, *v, *between;
};

// `shape` has the number of axes, the number of places, and then the axes' lengths. `numbers` has each place's cost
// range, then each axis's first padded square matrix, and then each axis's second.
template <typename Axes> struct GridLayout {
    const real* __restrict__ numbers;
    const int* __restrict__ lengths;
    int axes, size;

    INLINE GridLayout(const real* given, const int* shape)
        : numbers(given), lengths(shape + 2), axes(shape[0]), size(shape[1]) {}

    INLINE static GridArrays& arrays() { return *reinterpret_cast<GridArrays*>(pool + FIXED_SHARED_BYTES); }

    INLINE int padded_length(int axis) const { return round_up(lengths[axis], Axes::MULTIPLE); }
    INLINE int place_of(int, int bin) const { return Axes::place_of(bin, lengths, axes); }

    // Shared memory goes first to what is read most often. An H100 has room for all of a 64 x 64 pair but its history
    // and its modes. The arena must be unused.
    INLINE const State& make_state(Arena& arena, const Row&) const {
        int entries = 0;
#pragma unroll 1
        for (int axis = 0; axis < axes; ++axis) entries += padded_length(axis) * padded_length(axis);
        arena.in_shared<GridArrays>(1);
        real* between = arena.take<real>(size);
        real* v = arena.take<real>(size);
        const real* matrices = numbers + size;
        if (arena.has_shared<real>(entries, 2)) {
            real* copy = arena.in_shared<real>(entries);
            FOR_OWN(entry, entries) copy[entry] = matrices[entry];
            matrices = copy;
        }
        real* u = arena.take<real>(size);
        real* b = arena.take<real>(size);
        real* fields = arena.take<real>(index_t(STEP_CHANGES) * size);
        real* rare = arena.in_scratch<real>(index_t(GRID_FIELDS) * size);
        State state(size, u, reinterpret_cast<int*>(rare + BINS * size), fields, rare);
        state.history = arena.take<real>(index_t(2 * HISTORY) * size);
        if (threadIdx.x == 0) arrays() = {state, matrices, numbers + size + entries, b, v, between};
        __syncthreads();
        return arrays().state;
    }

    INLINE void place_source(const State& state, const Row& source) const {
        FOR_OWN(i, size) {
            state(A, i) = 0;
            state.bins[i] = 0;
        }
        __syncthreads();
        FOR_OWN(k, source.size) {
            const int place = place_of(k, source.bins[k]);
            state(A, place) = source.masses[k];
            state.bins[place] = source.bins[k];
        }
        __syncthreads();
    }

    INLINE void allocate(Arena, const State&, const Row&) const {}

    // Mass that stays in its bin costs nothing, so no column is shifted, and a column's range is its highest cost.
    INLINE PairInfo place_target(Block& block, const Row& target, real scale) const {
        __syncthreads();
        real* b = arrays().b;
        FOR_OWN(j, size) b[j] = 0;
        __syncthreads();
        real widest = 0;
        FOR_OWN(k, target.size) {
            const int place = place_of(k, target.bins[k]);
            b[place] = target.masses[k];
            widest = fmax(widest, numbers[place]);
        }
        widest = block.largest(widest);
        return {size, 0, scale * widest, widest};
    }

    // The array that a product along `axis` may read, if the last product is to write to `result`.
    INLINE real* before(int axis, real* result) const { return (axes - axis) % 2 ? arrays().between : result; }

    // Call `along(axis, length, offset, input, output)` for each axis, where `offset` is that of the axis's matrix
    // among the first matrices, or among the second. The first input must be in `before(0, result)`.
    template <typename Along> INLINE void apply(real* result, Along along) const {
        int offset = 0;
#pragma unroll 1
        for (int axis = 0; axis < axes; ++axis) {
            const int length = padded_length(axis);
            __syncthreads();
            along(axis, length, offset, before(axis, result), before(axis + 1, result));
            offset += length * length;
        }
        __syncthreads();
    }
};
