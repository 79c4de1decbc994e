// The step on f that acceleration/anderson.py describes.
//
// No thread works alone. Each lane of a warp holds one entry of the history's Gram matrix, or of its right-hand side,
// and the lanes eliminate together. Every warp does the same, so none waits for another. It is all in `real`, since
// most cards are slow at float64.

#include "pair/modes.cuh"

constexpr int GRAM_COLUMNS = HISTORY + 1;  // The last is the right-hand side.

static_assert(HISTORY * GRAM_COLUMNS <= WARP && 2 * HISTORY <= SUMS, "HISTORY is too long for a warp");

struct Stepper {
    real gram = 0;  // This lane's entry.
    real best_dual = 0;
    int changes = 0;            // The number that were recorded since the history was cleared.
    int mode_tries = 0;         // The modes are used until this many more steps have lowered the dual.
    bool has_previous = false;  // Whether STEP and RESIDUAL are from this pair's last iteration.
    bool mixed = false;         // Whether the last step drew on the history or the modes.

    // The history stays, since one source's pairs converge much alike.
    INLINE void begin_pair(int tries) {
        if ((tries > 0) != (mode_tries > 0)) changes = 0;
        mode_tries = tries;
        has_previous = false;
        mixed = false;
    }

    // Whether the last step was a mixed one, and lowered the dual by more than rounding can.
    INLINE bool dual_decreased(real dual, const Rule& rule) const {
        return mixed && !(dual >= best_dual - rule.dual_rounding * (1 + fabs(best_dual)) && dual < real(infinity()));
    }

    // Choose the next f and u. The field S has the plain step, and `mean` is that step's mean with the weights a.
    INLINE void advance(Block& block, const State& state, real dual, real mean, const Rule& rule) {
        if (dual_decreased(dual, rule)) return go_back(block, state, rule);
        // A constant in f changes no plan, but left alone it drifts out of range. A mix of centred steps is centred.
        FOR_OWN(i, state.n) {
            state(S, i) -= mean;
            state(PLAIN, i) = state(S, i);
        }
        if (WARM && mode_tries > 0) Modes::precondition(block, state);
        const int newest = changes % HISTORY;
        changes += has_previous;
        const int depth = at_most(changes, HISTORY);
        const real solved = solve_weights(record_step(block, state, newest, depth), newest, depth);
        real weights[HISTORY];
#pragma unroll
        for (int h = 0; h < HISTORY; ++h) weights[h] = from_lane(solved, h * GRAM_COLUMNS + HISTORY);
        FOR_OWN(i, state.n) {
            real f = state(STEP, i);
#pragma unroll
            for (int h = 0; h < HISTORY; ++h)
                if (h < depth) f -= weights[h] * state.change(STEP_CHANGES + h, i);
            state.set_potential(i, f, rule);
        }
        has_previous = true;
        mixed = depth > 0 || mode_tries > 0;
        best_dual = dual;
    }

    // Shorten a long correction that lowered the dual. Drop a short one, and the history with it.
    INLINE void go_back(Block& block, const State& state, const Rule& rule) {
        const auto correction = [&](int i) { return state(F, i) - state(PLAIN, i); };
        const real length = state.range_of(block, correction);
        if (length > real(LONG_CORRECTION) && length < real(infinity())) {
            const real share = at_most(real(LONG_CORRECTION) / length, real(SHORTENED_SHARE));
            FOR_OWN(i, state.n) state.set_potential(i, state(PLAIN, i) + share * correction(i), rule);
            return;
        }
        FOR_OWN(i, state.n) state.set_potential(i, state(PLAIN, i), rule);
        changes = 0;
        mode_tries -= 1;
        has_previous = false;
        mixed = false;
    }

    // Move the step from S to STEP, and put its change in the history. Lane h gets change h of the residual times the
    // newest change, and lane HISTORY + h gets change h times the residual.
    INLINE real record_step(Block& block, const State& state, int newest, int depth) const {
        real sums[SUMS] = {};
        FOR_OWN(i, state.n) {
            const real step = state(S, i);
            const real residual = (step - state(F, i)) * quick_root(state(A, i));
            const real change = has_previous ? residual - state(RESIDUAL, i) : 0;
            if (has_previous) {
                state.change(STEP_CHANGES + newest, i) = step - state(STEP, i);
                state.change(RESIDUAL_CHANGES + newest, i) = change;
            }
            state(STEP, i) = step;
            state(RESIDUAL, i) = residual;
#pragma unroll
            for (int h = 0; h < HISTORY; ++h) {
                const real stored = h < depth ? state.change(RESIDUAL_CHANGES + h, i) : 0;
                sums[h] += stored * change;
                sums[HISTORY + h] += stored * residual;
            }
        }
        return block.totals(sums);
    }

    // Gauss-Jordan elimination, which leaves the weights in the last column. The ridge makes the matrix positive
    // definite, so it needs no pivoting.
    INLINE real solve_weights(real products, int newest, int depth) {
        const int row = lane() / GRAM_COLUMNS;
        const int column = lane() % GRAM_COLUMNS;
        const bool is_right_side = column == HISTORY;
        const real product = from_lane(products, is_right_side ? HISTORY + row : row == newest ? column : row);
        if (is_right_side || (has_previous && (row == newest || column == newest))) gram = product;
        real entry = row == column ? gram * real(1 + RIDGE) : gram;
#pragma unroll 1
        for (int pivot = 0; pivot < depth; ++pivot) {
            const real diagonal = from_lane(entry, pivot * GRAM_COLUMNS + pivot);
            const real in_pivot_row = from_lane(entry, pivot * GRAM_COLUMNS + column);
            const real in_pivot_column = from_lane(entry, row * GRAM_COLUMNS + pivot);
            const real scaled = diagonal > 0 ? quick_ratio(in_pivot_row, diagonal) : 0;
            entry = row == pivot ? scaled : entry - in_pivot_column * scaled;
        }
        return entry;
    }
};
