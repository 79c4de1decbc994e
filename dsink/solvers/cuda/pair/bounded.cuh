// The search for a pair's scale under `alpha`, which acceleration/scale_search.py describes.

#include "pair/loops.cuh"

// A round's plan, once its marginal is repaired. Both numbers are upper bounds.
struct RoundPlan {
    real kl = real(not_a_number());
    real cost = real(not_a_number());
};

// `rules` has the pair's rule, and then that of a round. The search begins at `first_scale`, and sets that for the next.
template <typename Kernel>
INLINE Outcome search_scale(PairLoop<Kernel>& loop, real& first_scale, const Row& target, const PairTerms& terms,
                            const Rule* rules, int max_iter) {
    const State& state = loop.state;
    const Rule& rule = rules[0];
    const real alpha = rule.max_kl;
    const auto absorbed = [&](int i) -> real& { return state.other(ABSORBED, i); };
    FOR_OWN(i, state.n) absorbed(i) = 0;
    real scale = first_scale;
    real lower_bound = 0;
    real last_kl = real(not_a_number());
    real last_scale = 0;
    RoundPlan below, above;
    int spent = 0;
#pragma unroll 1
    for (int round = 0; round < MAX_ROUNDS && scale <= real(MAX_SCALE); ++round) {
        PairInfo pair = loop.kernel.fill(loop.block, state, target, scale, rule);
        pair.shift += loop.mean_of(absorbed);
        pair.cost_range /= scale;  // The transport cost is that of C itself.
        loop.cold_start();
        loop.policy.ratio = real(COST_TO_DUAL_RATIO) / scale;
        const Outcome outcome = loop.converge(pair, terms, rules[1], max_iter - spent);
        spent += outcome.n_iter;
        if (outcome.status != SOLVED) return {outcome.status, spent, not_a_number()};

        // The field S has the plain step, which is -log(s).
        const Iterate& found = outcome.found;
        real f_dot_r = 0;
        FOR_OWN(i, state.n) {
            absorbed(i) += state(F, i);
            f_dot_r += absorbed(i) * (state(A, i) - state.u[i] * exp(-state(S, i)));
        }
        const real rounding = rule.rounding * (1 + fabs(found.dual) + scale * pair.cost_range) + found.underflow;
        const real kl = found.dual - scale * real(outcome.value) - loop.block.total(f_dot_r) + rounding;
        const real repair = (found.error / 2 + found.underflow + rule.rounding) * pair.cost_range;
        lower_bound = fmax(lower_bound, (found.dual - rounding - alpha) / scale);
        if (kl <= alpha) below = {kl, real(outcome.value) + repair};
        else above = {kl, real(outcome.value) + repair};
        const real mixed_cost = below.cost + (alpha - below.kl) / (above.kl - below.kl) * (above.cost - below.cost);
        if (at_most(below.cost, mixed_cost) - lower_bound <= tolerance(rule, lower_bound, 0)) {
            first_scale = at_most(scale, real(MAX_FIRST_SCALE));
            return {SOLVED, spent, lower_bound};
        }

        real slope = log(kl / last_kl) / log(scale / last_scale);
        slope = fabs(slope) < real(infinity()) ? at_most(at_least(slope, real(MIN_SLOPE)), real(2)) : 2 / (1 + kl);
        const real miss = log(alpha / kl);
        const real aim = miss + copysign(real(OVERSHOOT) * fabs(miss) + real(MIN_OVERSHOOT), miss);
        const real factor = at_most(at_least(exp(aim / slope), 1 / real(MAX_SCALE_FACTOR)), real(MAX_SCALE_FACTOR));
        const real mean = loop.mean_of(absorbed);
        FOR_OWN(i, state.n) absorbed(i) = (absorbed(i) - mean) * factor;
        last_kl = kl;
        last_scale = scale;
        scale *= factor;
    }
    return {FAILED, spent, not_a_number()};
}
