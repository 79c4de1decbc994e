// K on a separable grid. An axis's two matrices are its K and its K * C.
//
// The largest u and the largest v of a grid are often far apart, where K is far below `tiny`. So that such a pair need
// not go on in float64, a product uses the large exponents too: the matrices come multiplied by 2^MATRIX_BITS, and the
// input is brought to a total of nearly 2^INPUT_BITS. Powers of two round nothing.

#include "pair/grid_layout.cuh"
#include "pair/plain_axes.cuh"
#include "pair/tensor_axes.cuh"

constexpr int INPUT_BITS = 124 - MATRIX_BITS;  // No sum can then overflow in float32.
constexpr real MATRIX_UNIT = real(1) / (1LL << MATRIX_BITS);
constexpr real INPUT_UNIT = MATRIX_UNIT / (1LL << (INPUT_BITS - MATRIX_BITS));
constexpr real MAX_TOTAL = sizeof(real) == 4 ? 3e38 : 1e308;

template <typename Axes> struct SeparableKernel : GridLayout<Axes> {
    using Layout = GridLayout<Axes>;
    using Layout::arrays, Layout::axes, Layout::Layout, Layout::size;

    Block* block;

    // `iterate` allows for the number of terms in a product itself, so the stopping rule is told of only one.
    INLINE PairInfo fill(Block& given_block, const State&, const Row& target, real scale, const Rule&) {
        block = &given_block;
        PairInfo pair = this->place_target(given_block, target, scale);
        pair.m = 1;
        return pair;
    }

    INLINE real total_of_u(const State& state) const {
        real total = 0;
        FOR_OWN(i, size) total += state.u[i];
        return block->total(total);
    }

    // The product of K with an input whose entries add up to `total`. On the `weighted_axis` it takes K * C.
    INLINE void multiply(const real* input, real total, real* result, int weighted_axis) const {
        const real scale = ldexp(real(1), INPUT_BITS - 1 - ilogb(fmin(total + 1, MAX_TOTAL)));
        real* scaled = this->before(0, result);
        FOR_OWN(i, size) scaled[i] = scale * input[i];
        this->apply(result, [&](int axis, int length, int offset, const real* from, real* to) {
            const real* matrices = axis == weighted_axis ? arrays().second_matrices : arrays().first_matrices;
            const real factor = axis == axes - 1 ? MATRIX_UNIT / scale : MATRIX_UNIT;
            Axes::multiply(matrices + offset, length, size / length, from, factor, to);
        });
    }

    // The stopping rule multiplies the totals of u and of v, as if any entry of K could be off by `tiny`. Here an entry
    // of a product is off by `tiny * (1 + share * (1 + the input's total))` at most, so the rule is given a total of v
    // that is smaller to match. The share counts what is flushed from the matrices and from each axis's input, and that
    // includes the low halves of split factors.
    INLINE TargetSums iterate(const State& state, const Rule& rule) const {
        TargetSums sums;
        const real u_total = total_of_u(state);
        multiply(state.u, u_total, arrays().v, NO_AXIS);
        const real* b = arrays().b;
        real* v = arrays().v;
        FOR_OWN(j, size) v[j] = sums.fit(b[j], v[j], rule);
        multiply(v, block->total(sums.v_total), &state(S, 0), NO_AXIS);
        const real share = axes * (MATRIX_UNIT + 4 * INPUT_UNIT * size);
        sums.v_total *= share + 1 / (u_total + 1);
        return sums;
    }

    // K * C is a sum with one term for each axis.
    INLINE real transport_cost(const State& state) const {
        const real u_total = total_of_u(state);
        real* weighted = &state.other(WEIGHTED, 0);
        LongSum total;
#pragma unroll 1
        for (int axis = 0; axis < axes; ++axis) {
            multiply(state.u, u_total, weighted, axis);
            FOR_OWN(j, size) total.add(weighted[j] * arrays().v[j]);
        }
        return total.total;
    }
};

using GridKernel = SeparableKernel<PlainAxes>;
using TensorGridKernel = SeparableKernel<TensorAxes>;
