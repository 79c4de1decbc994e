// K on a separable grid, applied to logarithms, so that nothing underflows at any reg. It is for balanced pairs in
// float64. Each iteration shifts the columns so that t is 1.

#include "pair/grid_layout.cuh"
#include "pair/plain_axes.cuh"

constexpr real NEGLIGIBLE = 50;  // A term whose logarithm is this far below another's does not change their sum.

INLINE real log_or_floor(real number) { return number > 0 ? log(number) : LOG_OF_ZERO; }

// An axis's two matrices are its C and the logarithm of that. `v` holds g.
struct LogGridKernel : GridLayout<PlainAxes> {
    real scale;

    using GridLayout::GridLayout;

    INLINE PairInfo fill(Block& block, const State&, const Row& target, real given_scale, const Rule&) {
        scale = given_scale;
        return place_target(block, target, scale);
    }

    // `weights` is null, or has the logarithm of a weight for each term.
    INLINE void along_first_axis(const real* costs, const real* weights, int length, const real* input,
                                 real* output) const {
        const int lines = size / length;
        FOR_OWN(place, size) {
            const auto term = [&](int k) {
                const index_t entry = index_t(k) * length + place % length;
                return input[k * lines + place / length] - scale * costs[entry] + (weights ? weights[entry] : 0);
            };
            real peak = LOG_OF_ZERO;
#pragma unroll 2
            for (int k = 0; k < length; ++k) peak = fmax(peak, term(k));
            real sum = 0;
#pragma unroll 1
            for (int k = 0; k < length; ++k) {
                const real below_peak = term(k) - peak;
                if (below_peak > -NEGLIGIBLE) sum += exp(below_peak);
            }
            output[place] = peak + log_or_floor(sum);
        }
    }

    INLINE void multiply(real* result, int weighted_axis) const {
        apply(result, [&](int axis, int length, int offset, const real* input, real* output) {
            const real* weights = axis == weighted_axis ? arrays().second_matrices + offset : nullptr;
            along_first_axis(arrays().first_matrices + offset, weights, length, input, output);
        });
    }

    INLINE void multiply_source(const State& state, real* result, int weighted_axis) const {
        FOR_OWN(i, size) before(0, result)[i] = log_or_floor(state.u[i]) + state.other(ABSORBED, i);
        multiply(result, weighted_axis);
    }

    INLINE TargetSums iterate(const State& state, const Rule& rule) const {
        const real* b = arrays().b;
        real* v = arrays().v;
        TargetSums sums;
        multiply_source(state, v, NO_AXIS);
        FOR_OWN(j, size) {
            v[j] = -v[j];
            sums.v_total += b[j];
            sums.b_dot_g.add(b[j] * v[j]);
            before(0, &state(S, 0))[j] = log_or_floor(b[j]) + v[j];
        }
        multiply(&state(S, 0), NO_AXIS);
        FOR_OWN(i, size) state(S, i) = exp(at_most(state(S, i) + state.other(ABSORBED, i), rule.max_potential));
        return sums;
    }

    INLINE real transport_cost(const State& state) const {
        const real* b = arrays().b;
        const real* v = arrays().v;
        real* weighted = &state.other(WEIGHTED, 0);
        real total = 0;
#pragma unroll 1
        for (int axis = 0; axis < axes; ++axis) {
            multiply_source(state, weighted, axis);
            FOR_OWN(j, size) total += b[j] > 0 ? b[j] * exp(weighted[j] + v[j]) : 0;
        }
        return total;
    }
};
