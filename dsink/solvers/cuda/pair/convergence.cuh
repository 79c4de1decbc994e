// The stopping rules of stopping.py and newton/unbalanced_value.py. Every thread applies them to the same totals.

#include "pair/state.cuh"

// What is known of a pair after an iteration.
struct Iterate {
    real error;      // The marginal error.
    real underflow;  // The most mass that underflow may hide.
    real dual;       // It is -infinity if the iteration left the range of its precision.
    real gap;        // Of an unbalanced pair, a bound on the duality gap.
    real plan_total;
    real mean_step;  // The mean of the plain step, with the weights a.
    bool is_cancelled;

    INLINE bool is_in_range() const { return dual > real(-infinity()); }
};

// What turns a pair's dual or its plan's cost into its value.
struct PairTerms {
    real offset;
    const double* source_total;  // These are read only if the pair is unbalanced.
    const double* target_total;
};

template <typename T> struct Value {
    T value;
    bool is_accurate;
};

template <typename T> INLINE T tolerance(const Rule& rule, T value, real offset, T mass = 1) {
    return rule.relative * fabs(value - offset) + rule.absolute * mass;
}

// Each term of a product may be flushed to zero too, which loses as much as a scaling of 1 would. So the totals include
// the numbers of terms.
INLINE real underflow_bound(const Rule& rule, real u_total, real v_total) {
    return 2 * (rule.tiny * (u_total + 1)) * (v_total + 1);
}

INLINE real value_error(const Rule& rule, real marginal_error, real cost_range, real value) {
    return marginal_error * cost_range + rule.rounding * (cost_range + fabs(value) + (rule.transport ? 0 : 1));
}

// Add up what an iteration gave, and replace s by the plain step.
INLINE Iterate measure(Block& block, const State& state, const PairInfo& pair, const TargetSums& targets,
                       bool is_cancelled, const Rule& rule) {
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

    enum { ERROR, U_TOTAL, V_TOTAL, DUAL, GAP, MEAN_STEP, CANCELLED_THREADS };
    real sums[8] = {};
    LongSum dual = targets.b_dot_g;
    FOR_OWN(i, state.n) {
        const real s = UNBALANCED ? state(S, i) * (wanted_total / plan_total) : state(S, i);
        const real shortfall = fabs(wanted(i) - state.u[i] * s);
        const real step = -rule.exponent * log(at_least(s, rule.tiny));
        state(S, i) = step;
        sums[ERROR] += shortfall;
        sums[U_TOTAL] += state.u[i];
        sums[GAP] += shortfall * fabs(step - state(F, i));
        sums[MEAN_STEP] += state(A, i) * step;
        dual.add(state(A, i) * state(F, i));
    }
    sums[V_TOTAL] = targets.v_total;
    sums[DUAL] = dual.total;
    sums[CANCELLED_THREADS] = is_cancelled;
    const real totals = block.totals(sums);

    Iterate found;
    const real v_total = (from_lane(totals, V_TOTAL) + pair.m) / at_most(plan_total, real(1));
    found.error = from_lane(totals, ERROR) / wanted_total;
    found.underflow = underflow_bound(rule, from_lane(totals, U_TOTAL) + state.n, v_total);
    found.dual = UNBALANCED ? -r * log(wanted_total) - (r + 1) * log(plan_total) : from_lane(totals, DUAL) + pair.shift;
    found.gap = UNBALANCED ? (r + 1) * from_lane(totals, GAP) / wanted_total : 0;
    found.plan_total = plan_total;
    found.mean_step = from_lane(totals, MEAN_STEP);
    found.is_cancelled = from_lane(totals, CANCELLED_THREADS) > 0;
    const bool is_number = fabs(found.dual) + found.error + found.gap < real(infinity());
    if (!(found.underflow < real(MAX_UNDERFLOW_MASS) && is_number)) found.dual = real(-infinity());
    return found;
}

// A balanced pair's value, if its plan has this `cost` and the bound may use this range.
INLINE Value<real> balanced_value(const Iterate& found, real cost, real range, real offset, const Rule& rule) {
    const real value = rule.transport ? cost : found.dual;
    const real bound = value_error(rule, found.error + found.underflow, range, found.dual);
    const bool meets_marginal = found.error + found.underflow + rule.rounding <= rule.max_marginal_error;
    return {value, meets_marginal && bound <= tolerance(rule, value, offset) && fabs(value) < real(infinity())};
}

// An unbalanced pair's value, if its shape has this `cost`. Only the last of a pair's values need be in float64.
template <typename T>
INLINE Value<T> unbalanced_value(const Iterate& found, T cost, const PairInfo& pair, const PairTerms& terms,
                                 const Rule& rule) {
    const T r = rule.rho_over_reg;
    const T source_root = sqrt(T(*terms.source_total));
    const T target_root = sqrt(T(*terms.target_total));
    const T mean_total = source_root * target_root;
    const T log_mass_ratio = (log(mean_total) - found.dual) / (2 * r + 1);
    const T mass = mean_total * exp(log_mass_ratio);
    const T root_gap = sqrt(T(found.gap)) + rule.rounding * sqrt(r + 1);
    const T gap = root_gap * root_gap;
    const T gap_and_rounding = gap + rule.rounding * (fabs(found.dual) + 2 * r + 2);
    T value;
    T error;
    if (rule.transport) {
        cost = at_least(cost, T(0));
        value = mass * cost;
        error = 2 * root_gap * sqrt(cost * pair.max_cost) + gap * pair.max_cost;
        error += cost * (rule.rounding + gap_and_rounding / (2 * r + 1));
    } else {
        value = r * (source_root - target_root) * (source_root - target_root);
        value -= mean_total * (1 + (2 * r + 1) * expm1(log_mass_ratio));
        if (rule.has_product_term) value = at_least(value + mean_total * mean_total, T(0));
        error = gap_and_rounding;
    }
    const T allowed = tolerance(rule, value, terms.offset, (source_root * source_root + target_root * target_root) / 2);
    const bool meets_marginal = found.error + rule.rounding <= rule.max_marginal_error;
    return {value, meets_marginal && mass * error <= allowed && fabs(value) < T(infinity())};
}
