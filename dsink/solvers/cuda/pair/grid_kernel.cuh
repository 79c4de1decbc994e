// K on a grid whose cost is a sum over its axes. A product takes one small matrix an axis, and no d x d matrix exists.
//
// Each axis is padded to whole packs, and a bin's place is its index in the padded grid. A product along the first axis
// also makes that axis the last, so one product for each axis restores their order.

#include "pair/state.cuh"

// `shape` has the number of axes, the number of places, and then the axes' lengths. `numbers` has each place's cost
// range, and then two padded square matrices for each axis.
struct GridLayout {
    const real* __restrict__ numbers;
    const int* __restrict__ lengths;
    int axes, size;
    real *b, *v, *between, *weighted;

    INLINE GridLayout(const real* given, const int* shape)
        : numbers(given), lengths(shape + 2), axes(shape[0]), size(shape[1]) {}

    INLINE int places(const Row&) const { return size; }

    INLINE int place_of(int, int bin) const {
        int place = 0;
        int stride = 1;
#pragma unroll 1
        for (int axis = axes - 1; axis >= 0; --axis) {
            place += bin % lengths[axis] * stride;
            bin /= lengths[axis];
            stride *= round_up(lengths[axis], PACK);
        }
        return place;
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

    INLINE void allocate(Arena arena, const State&, const Row&) {
        between = arena.take<real>(size);
        v = arena.take<real>(size);
        b = arena.take<real>(size);
        weighted = arena.in_scratch<real>(size);
    }

    // Mass that stays in its bin costs nothing, so no column is shifted, and a column's range is its highest cost.
    INLINE PairInfo place_target(Block& block, const Row& target, real scale) const {
        __syncthreads();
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

    // Call `along(matrix, length, input, output)` for each axis, so that the last writes to `result`. The matrix is the
    // axis's second if it is the `weighted_axis`, and otherwise its first.
    template <typename Along> INLINE void apply(const real* input, real* result, int weighted_axis, Along along) const {
        const real* matrices = numbers + size;
#pragma unroll 1
        for (int axis = 0; axis < axes; ++axis) {
            const int length = round_up(lengths[axis], PACK);
            real* output = (axes - axis) % 2 ? result : between;
            __syncthreads();
            along(matrices + (axis == weighted_axis ? index_t(length) * length : 0), length, input, output);
            matrices += 2 * index_t(length) * length;
            input = output;
        }
        __syncthreads();
    }
};

constexpr int NO_AXIS = -1;
constexpr int AXIS_SHORT_SUM = 32;  // The terms along an axis are added this many at a time, to limit the rounding.

// An axis's two matrices are its K and its K * C.
struct GridKernel : GridLayout {
    using GridLayout::GridLayout;

    INLINE PairInfo fill(Block& block, const State&, const Row& target, real scale, const Rule&) const {
        return place_target(block, target, scale);
    }

    // A thread computes PACK x PACK outputs at a time, so that two loads serve that many multiplications.
    INLINE void along_first_axis(const real* __restrict__ matrix, int length, const real* input, real* output) const {
        const int lines = size / length;
        FOR_OWN(piece, size / (PACK * PACK)) {
            const int line = piece / (length / PACK) * PACK;
            const int j = piece % (length / PACK) * PACK;
            Pack totals[PACK] = {};
#pragma unroll 1
            for (int first = 0; first < length; first += AXIS_SHORT_SUM) {
                const int end = at_most(first + AXIS_SHORT_SUM, length);
                Pack sums[PACK] = {};
#pragma unroll 2
                for (int k = first; k < end; ++k) {
                    const Pack entries = *reinterpret_cast<const Pack*>(matrix + k * length + j);
                    const Pack inputs = *reinterpret_cast<const Pack*>(input + k * lines + line);
#pragma unroll
                    for (int place = 0; place < PACK * PACK; ++place)
                        sums[place / PACK].at[place % PACK] += inputs.at[place / PACK] * entries.at[place % PACK];
                }
#pragma unroll
                for (int place = 0; place < PACK * PACK; ++place)
                    totals[place / PACK].at[place % PACK] += sums[place / PACK].at[place % PACK];
            }
#pragma unroll
            for (int k = 0; k < PACK; ++k) *reinterpret_cast<Pack*>(output + (line + k) * length + j) = totals[k];
        }
    }

    INLINE void multiply(const real* input, real* result, int weighted_axis) const {
        apply(input, result, weighted_axis, [&](auto... given) { along_first_axis(given...); });
    }

    INLINE TargetSums iterate(const State& state, const Rule& rule) const {
        TargetSums sums;
        multiply(state.u, v, NO_AXIS);
        FOR_OWN(j, size) v[j] = sums.fit(b[j], v[j], rule);
        multiply(v, &state(S, 0), NO_AXIS);
        return sums;
    }

    // K * C is a sum with one term for each axis.
    INLINE real transport_cost(const State& state) const {
        LongSum total;
#pragma unroll 1
        for (int axis = 0; axis < axes; ++axis) {
            multiply(state.u, weighted, axis);
            FOR_OWN(j, size) total.add(weighted[j] * v[j]);
        }
        return total.total;
    }
};
