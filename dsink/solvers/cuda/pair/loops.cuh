// The three ways in which a block takes one pair to its value. Each works on any kernel.

#include "pair/measures.cuh"
#include "pair/step.cuh"

constexpr int CANCELLED = -1;  // A status, beside those of stopping.py.

struct Outcome {
    int status;
    int n_iter;
    double value;  // It is NaN unless the status is SOLVED.
    Iterate found;  // The last.
};

// The host cancels a launch by raising the count of the runs that have been taken.
INLINE bool sees_cancellation(const int* runs_taken) {
    return threadIdx.x == 0 && *static_cast<const volatile int*>(runs_taken) >= CANCELLED_RUNS;
}

// One source's pairs, as a block solves them one after another.
template <typename Kernel> struct PairLoop {
    Block& block;
    Kernel& kernel;
    const State& state;
    const int* runs_taken;
    const real* resistances;  // Of the source's places. It is null if there are none.
    Stepper stepper = {};
    Policy policy = {};

    INLINE void cold_start() {
        stepper.changes = 0;
        stepper.begin_pair(0);
        FOR_OWN(i, state.n) {
            state(F, i) = 0;
            state(PLAIN, i) = 0;
            state.other(TERM, i) = 0;
            state.u[i] = state(A, i);
        }
    }

    // Start from the last pair's f, less its target's term, plus this target's. `term` has an entry for each bin.
    INLINE void warm_start(const real* term, int mode_tries, const Rule& rule) {
        stepper.begin_pair(mode_tries);
        real mean = 0;
        FOR_OWN(i, state.n) {
            const real entry = state(A, i) > 0 ? term[state.bins[i]] : 0;
            state(F, i) += entry - state.other(TERM, i);
            state.other(TERM, i) = entry;
            mean += state(A, i) * state(F, i);
        }
        mean = block.total(mean);
        FOR_OWN(i, state.n) state.set_potential(i, state(F, i) - mean, rule);
    }

    // Iterate from the f that is in place. The status is RUNNING if `max_iter` iterations were too few.
    INLINE Outcome converge(const PairInfo& pair, const PairTerms& terms, const Rule& rule, int max_iter) {
        policy = {policy.ratio};
#pragma unroll 1
        for (int done = 1; done <= max_iter; ++done) {
            const bool is_cancelled = sees_cancellation(runs_taken);
            const TargetSums targets = kernel.iterate(state, rule);
            Iterate found = measure(block, state, pair, terms, targets, resistances, {}, is_cancelled, rule);
            double value = not_a_number();
            int status = found.is_cancelled ? CANCELLED : policy.judge(found, stepper.mixed, pair, terms, rule);
            if (status == READY) {
                const real cost = rule.transport ? block.total(kernel.transport_cost(state)) : 0;
                status = policy.settle(found, cost, pair, terms, rule, value);
            }
            if (status != RUNNING) return {status, done, value, found};
            real mean_step = found.mean_step;
            if constexpr (POINTS) mean_step = kernel.adjust_step(block, state, mean_step, rule);
            stepper.advance(block, state, found.dual, mean_step, rule);
        }
        return {RUNNING, at_least(max_iter, 0), not_a_number()};
    }

    // Start from the f that is best for a potential g on the target's summary. See acceleration/summaries.py.
    INLINE void absorb_start(const Row& summary, const real* g, const Rule& rule) {
        if constexpr (POINTS) kernel.absorb_start(state, summary, g, rule);
    }

    // Epsilon scaling, as acceleration/scaling.py describes it. `rules` has the pair's rule, and then that of a step.
    // A pair that has absorbed a start needs only the last step, which absorbs f again if it leaves its range.
    INLINE Outcome converge_by_scaling(const Row& target, const PairTerms& terms, const Rule* rules, int max_iter,
                                       bool has_start) {
        const real factor = real(SCALE_FACTOR);
        const real excess = has_start ? 1 : at_least(rules->max_cost / real(FIRST_COST), real(1));
        const int steps = int(ceil(log(excess) / log(factor)));
        FOR_OWN(i, state.n) {
            if (!has_start) state.other(ABSORBED, i) = 0;
            state.other(PREVIOUS_F, i) = 0;
        }
        real previous_scale = 0;
        int spent = 0;
#pragma unroll 1
        for (int steps_left = steps; steps_left > -ABSORPTIONS; --steps_left) {
            const bool is_final = steps_left <= 0;
            const Rule& rule = rules[is_final ? 0 : 1];
            const real scale = is_final ? 1 : exp(-steps_left * log(factor));
            const auto absorbed = [&](int i) -> real& { return state.other(ABSORBED, i); };
            PairInfo pair = kernel.fill(block, state, target, scale, rule);
            pair.shift += mean_of(absorbed);
            // The bound on an objective must allow for the whole range of f.
            if (!rule.transport) pair.cost_range = at_least(state.range_of(block, absorbed), pair.cost_range);
            cold_start();
            const int allowed = is_final ? max_iter - spent : at_most(max_iter - spent, STEP_MAX_ITER);
            const Outcome outcome = converge(pair, terms, rule, allowed);
            spent += outcome.n_iter;
            if (outcome.status == CANCELLED || (is_final && outcome.status == SOLVED))
                return {outcome.status, spent, outcome.value};

            // A pair that did not converge absorbs its last safe step.
            FOR_OWN(i, state.n) absorbed(i) += state(outcome.status == SOLVED ? F : PLAIN, i);
            const real mean = mean_of(absorbed);
            const real growth = is_final ? 0 : (factor - 1) * scale / (scale - previous_scale);
            FOR_OWN(i, state.n) {
                const real f = absorbed(i) - mean;
                absorbed(i) = f + growth * (f - state.other(PREVIOUS_F, i));
                state.other(PREVIOUS_F, i) = f;
            }
            previous_scale = scale;
        }
        return {FAILED, spent, not_a_number()};
    }

    template <typename Number> INLINE real mean_of(Number number) {
        LongSum sum;
        FOR_OWN(i, state.n) sum.add(state(A, i) * number(i));
        return block.total(sum.total);
    }

    // A fixed number of plain iterations from u = 1. It fails if this precision cannot give the value.
    INLINE Outcome run_fixed(const Row& source, const PairInfo& pair, real offset, const Rule& rule, int iterations) {
        FOR_OWN(i, state.n) state.u[i] = 0;
        __syncthreads();
        FOR_OWN(k, source.size) state.u[kernel.place_of(k, source.bins[k])] = 1;  // Even where a has underflowed.
        real dual = 0;
#pragma unroll 1
        for (int done = 0; done < iterations; ++done) {
            enum { U_TOTAL, V_TOTAL, DUAL, CANCELLED_THREADS };
            real sums[4] = {};
            sums[CANCELLED_THREADS] = sees_cancellation(runs_taken);
            TargetSums targets = kernel.iterate(state, rule);
            FOR_OWN(i, state.n) {
                const real s = at_least(state(S, i), rule.tiny);
                sums[U_TOTAL] += state.u[i] + state(A, i) / s;
                state.u[i] = state(A, i) / s;
                targets.b_dot_g.add(-state(A, i) * log(s));
            }
            sums[V_TOTAL] = targets.v_total;
            sums[DUAL] = targets.b_dot_g.total;
            const real totals = block.totals(sums);
            if (from_lane(totals, CANCELLED_THREADS) > 0) return {CANCELLED, done, not_a_number()};
            const real u_total = from_lane(totals, U_TOTAL) + state.n;
            const real underflow = underflow_bound(rule, u_total, from_lane(totals, V_TOTAL) + pair.m);
            if (!(underflow < rule.rounding * rule.rounding)) return {FAILED, iterations, not_a_number()};
            dual = from_lane(totals, DUAL) + pair.shift;
        }
        const real value = rule.transport ? block.total(kernel.transport_cost(state)) : dual;
        const bool is_accurate = value_error(rule, 0, pair.cost_range, value) <= tolerance(rule, value, offset);
        if (is_accurate && fabs(value) < real(infinity())) return {SOLVED, iterations, value};
        return {FAILED, iterations, not_a_number()};
    }
};
