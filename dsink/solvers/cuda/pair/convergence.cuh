// The policy of stopping.py: when a pair is ready, when it has failed, and when it goes on. Every thread applies it to
// the same numbers, which measures.cuh finds.

#include "pair/state.cuh"

// What is known of a pair after an iteration.
struct Iterate {
    real dual;
    real error;      // The marginal error.
    real underflow;  // The most mass that underflow may hide.
    real gap;        // A bound on the dual's error. It is infinite if none was found.
    real plan_total;
    real f_range;
    real relative_error;
    real correction;        // f.r
    real correction_error;  // What coarse products may have added to that.
    real mean_step;         // The mean of the plain step, with the weights a.
    bool is_cancelled;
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

// A balanced pair's value, if its plan has this `cost`.
INLINE Value<real> balanced_value(const Iterate& found, real cost, const PairInfo& pair, real offset, const Rule& rule) {
    const real widest = rule.transport ? pair.cost_range : at_least(found.f_range, pair.cost_range);
    real value = rule.transport ? cost : found.dual;
    real error = value_error(rule, found.error + found.underflow, widest, found.dual);
    if (SECOND_ORDER && found.gap < real(infinity()) && found.underflow < real(MAX_SECOND_ORDER_UNDERFLOW)) {
        real second_order = found.gap + value_error(rule, 0, widest, found.dual);
        if (rule.transport)
            second_order += found.relative_error + quick_root(found.gap / 8) + found.gap + found.correction_error;
        if (second_order < error) {
            error = second_order;
            value += rule.transport ? found.correction : 0;
        }
    }
    const bool meets_marginal = found.error + found.underflow + rule.rounding <= rule.max_marginal_error;
    return {value, meets_marginal && error <= tolerance(rule, value, offset) && fabs(value) < real(infinity())};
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

// What the policy remembers of a pair's iterations.
struct Policy {
    real ratio = real(COST_TO_DUAL_RATIO);  // The estimate of the transport cost over the dual.
    real best_error = real(infinity());     // The error when it last halved.
    int stalled = 0;                        // The number of iterations since then.

    // A pair's status after an iteration. If that left the range of its precision, the dual becomes -infinity.
    INLINE int judge(Iterate& found, bool can_go_back, const PairInfo& pair, const PairTerms& terms, const Rule& rule) {
        const real error = UNBALANCED ? found.gap : found.error;
        stalled += 1;
        if (!(found.underflow < real(MAX_UNDERFLOW_MASS) && fabs(found.dual) + found.error + error < real(infinity()))) {
            found.dual = real(-infinity());
            return can_go_back && stalled < rule.patience ? RUNNING : FAILED;
        }
        if (error < best_error / 2) {
            best_error = error;
            stalled = 0;
        }
        if (!value_of(found, ratio * found.dual, pair, terms, rule).is_accurate) return status_if_inaccurate(found, rule);
        return UNBALANCED && found.underflow * (rule.rho_over_reg + 1) > real(MAX_UNDERFLOW_GAP) ? FAILED : READY;
    }

    // The status of a READY pair whose plan has this `cost`. If it is SOLVED, this sets its `value`.
    INLINE int settle(const Iterate& found, real cost, const PairInfo& pair, const PairTerms& terms, const Rule& rule,
                      double& value) {
        const real mean_cost = cost / found.plan_total;
        const Value<double> settled = value_of(found, double(mean_cost), pair, terms, rule);
        ratio = mean_cost / found.dual;
        if (settled.is_accurate) {
            // The next pair's estimate is a little under this pair's ratio, so that its cost is seldom computed twice.
            ratio = ratio > real(MIN_RATIO) ? at_most(real(RATIO_MARGIN) * ratio, real(1)) : real(MIN_RATIO);
            value = settled.value;
            return SOLVED;
        }
        if (!(fabs(ratio) < real(infinity()))) ratio = real(MIN_RATIO);
        return is_finite(settled.value) ? status_if_inaccurate(found, rule) : FAILED;
    }

    INLINE int status_if_inaccurate(const Iterate& found, const Rule& rule) const {
        const bool is_at_rounding = found.error < rule.rounding / 2;  // More iterations in this precision would not help.
        return is_at_rounding || stalled >= rule.patience ? FAILED : RUNNING;
    }

    template <typename T>
    INLINE static Value<T> value_of(const Iterate& found, T cost, const PairInfo& pair, const PairTerms& terms,
                                    const Rule& rule) {
        if (UNBALANCED) return unbalanced_value(found, cost, pair, terms, rule);
        const Value<real> balanced = balanced_value(found, real(cost), pair, terms.offset, rule);
        return {balanced.value, balanced.is_accurate};
    }
};
