// The sums over a pair's places that the policy judges it by.

#include "pair/convergence.cuh"

// How far coarse products may have moved the entries of s, as shares of them.
struct Noise {
    real typical = 0;  // The root of their mean square, with the weights a.
    real worst = 0;
};

enum { ERROR, U_TOTAL, V_TOTAL, DUAL, GAP, MEAN_STEP, CANCELLED_THREADS };
enum { RELATIVE_SQUARES = 8, ENERGY, MASS_ENERGY, F_DOT_R, F_SQUARES, SHORTFALL_POWERS };

// One place's terms of the second-order bound. The largest of some numbers is at most the root of the sum of their
// eighth powers, which spares the block a round of its own for kappa.
INLINE void add_second_order(real (&sums)[16], real a, real f, real residual, real resistance, const Rule& rule) {
    const real share = quick_ratio(residual, at_least(a, rule.tiny));
    const real square = share > 0 ? share * share : 0;
    sums[RELATIVE_SQUARES] += residual * share;
    sums[ENERGY] += (residual * resistance) * (residual * resistance);
    sums[MASS_ENERGY] += (a * resistance) * (a * resistance);
    sums[F_DOT_R] += f * residual;
    sums[F_SQUARES] += a * f * f;
    sums[SHORTFALL_POWERS] += (square * square) * (square * square);
}

// Lane k has the total of sum k. An objective's gap is proved, so it takes the whole of the noise. A transport cost's
// error is an estimate, and takes the typical noise, as if it were independent of the residual.
INLINE void set_second_order(Iterate& found, real totals, const Noise& noise, const Rule& rule) {
    const real worst = noise.worst + rule.rounding;
    const real energy = from_lane(totals, ENERGY);
    const real charged = rule.transport ? noise.typical + rule.rounding : worst;
    const real noise_energy = charged * charged * from_lane(totals, MASS_ENERGY);
    const real cross_term = rule.transport ? 0 : 2 * quick_root(energy) * quick_root(noise_energy);
    const real kappa = 1 - quick_root(quick_root(quick_root(from_lane(totals, SHORTFALL_POWERS) + rule.tiny))) - worst;
    found.gap = kappa > 0 ? quick_ratio(energy + cross_term + noise_energy, 2 * kappa * kappa) : real(infinity());
    found.relative_error = quick_root(from_lane(totals, RELATIVE_SQUARES) + noise.typical * noise.typical);
    found.correction = from_lane(totals, F_DOT_R);
    found.correction_error = noise.typical * quick_root(from_lane(totals, F_SQUARES));
}

// Add up what an iteration gave, and replace s by the plain step. `resistances` may be null.
INLINE Iterate measure(Block& block, const State& state, const PairInfo& pair, const PairTerms& terms,
                       const TargetSums& targets, const real* resistances, const Noise& noise, bool is_cancelled,
                       const Rule& rule) {
    const real r = rule.rho_over_reg;
    const auto wanted = [&](int i) { return UNBALANCED ? state(A, i) * exp(-state(F, i) / r) : state(A, i); };
    real wanted_total = 1;
    real plan_total = 1;
    if (UNBALANCED) {
        LongSum all_wanted;
        FOR_OWN(i, state.n) all_wanted.add(wanted(i));
        real masses[] = {all_wanted.total, targets.b_dot_g.total};
        const real totals = block.totals(masses);
        wanted_total = from_lane(totals, 0);
        plan_total = from_lane(totals, 1);
    }

    real sums[SECOND_ORDER ? 16 : 8] = {};
    LongSum dual = targets.b_dot_g;
    FOR_OWN(i, state.n) {
        const real s = UNBALANCED ? state(S, i) * (wanted_total / plan_total) : state(S, i);
        const real residual = wanted(i) - state.u[i] * s;
        const real step = -rule.exponent * log(at_least(s, rule.tiny));
        state(S, i) = step;
        sums[ERROR] += fabs(residual);
        sums[U_TOTAL] += state.u[i];
        sums[GAP] += UNBALANCED ? fabs(residual) * fabs(step - state(F, i)) : 0;
        sums[MEAN_STEP] += state(A, i) * step;
        dual.add(state(A, i) * state(F, i));
#if SECOND_ORDER
        if (resistances) add_second_order(sums, state(A, i), state(F, i), residual, resistances[i], rule);
#endif
    }
    sums[V_TOTAL] = targets.v_total;
    sums[DUAL] = dual.total;
    sums[CANCELLED_THREADS] = is_cancelled;
    const real totals = block.totals(sums);

    Iterate found = {};
    const real v_total = (from_lane(totals, V_TOTAL) + pair.m) / at_most(plan_total, real(1));
    found.error = from_lane(totals, ERROR) / wanted_total + noise.typical;
    found.underflow = underflow_bound(rule, from_lane(totals, U_TOTAL) + state.n, v_total);
    found.dual = UNBALANCED ? -r * log(wanted_total) - (r + 1) * log(plan_total) : from_lane(totals, DUAL) + pair.shift;
    found.gap = UNBALANCED ? (r + 1) * from_lane(totals, GAP) / wanted_total : real(infinity());
    found.plan_total = plan_total;
    found.mean_step = from_lane(totals, MEAN_STEP);
    found.is_cancelled = from_lane(totals, CANCELLED_THREADS) > 0;
    if (SECOND_ORDER && resistances) set_second_order(found, totals, noise, rule);

    // The range of f takes a loop of its own, so it waits until the pair would be accurate without it.
    if (!UNBALANCED && !rule.transport && balanced_value(found, 0, pair, terms.offset, rule).is_accurate)
        found.f_range = state.range_of(block, [&](int i) { return state(F, i); });
    return found;
}
