// The stopping rule of stopping.py, applied by one block to one pair.

#include "anderson.cuh"

// The fields of StoppingRule and then of Precision, in their order.
struct Rules {
    double transport, relative, absolute, max_marginal_error, max_cost_range, max_iter, fixed_iterations;
    double tiny, max_potential, rounding;
};

// The numbers that describe the pair which is being solved.
struct PairInfo {
    int n, m;      // The number of terms in a product, on each side.
    double shift;  // The part of the dual that was taken out of the kernel.
    double cost_range, offset;
    double ratio;  // The estimate of the value over the dual.
};

// What one thread decides for the block after an iteration.
struct Verdict {
    double dual, bound;
    real weights[HISTORY];
    int status;
    int accept;  // This is false if the last step was a mixed one that lowered the dual.
};

// The start of the block's shared memory. The arrays have one entry for each warp.
struct BlockState {
    real sums[MAX_WARPS][SUMS];
    real lowest_f[MAX_WARPS], highest_f[MAX_WARPS];
    double duals[MAX_WARPS], scratch[MAX_WARPS];
    PairInfo pair;
    Scalars scalars;
    Verdict verdict;
};

static_assert(sizeof(BlockState) <= BLOCK_STATE_BYTES && BLOCK_STATE_BYTES % 16 == 0, "launch.py must leave room");

INLINE double tolerance(const Rules& rules, double value, double offset) {
    return rules.relative * fabs(value - offset) + rules.absolute;
}

// Each term of a product may be flushed to zero too, which loses as much as a scaling of 1 would.
INLINE double underflow_bound(const Rules& rules, const PairInfo& pair, double u_total, double v_total) {
    return 2 * (rules.tiny * (u_total + pair.n + 1)) * (v_total + pair.m + 1);
}

INLINE double value_error(const Rules& rules, double marginal_error, double cost_range, double value) {
    return marginal_error * cost_range + rules.rounding * (cost_range + fabs(value) + (rules.transport ? 0 : 1));
}

// The range of f over one thread's bins with mass. Only the bound on an objective needs it.
struct PotentialRange {
    real low = real(infinity());
    real high = real(-infinity());

    INLINE void include(const Bin& bin) {
        if (bin.a > 0) low = at_most(bin.f, low);
        if (bin.a > 0) high = at_least(bin.f, high);
    }

    INLINE void share(const Rules& rules, BlockState& block) const {
        if (rules.transport) return;
        const real warp_low = over_warp(low, Smaller());
        const real warp_high = over_warp(high, Larger());
        if (threadIdx.x % WARP == 0) block.lowest_f[threadIdx.x / WARP] = warp_low;
        if (threadIdx.x % WARP == 0) block.highest_f[threadIdx.x / WARP] = warp_high;
    }
};

INLINE double potential_range(const BlockState& block) {
    real low = block.lowest_f[0];
    real high = block.highest_f[0];
#pragma unroll 1
    for (int warp = 1; warp < warp_count(); ++warp) {
        low = at_most(low, block.lowest_f[warp]);
        high = at_least(high, block.highest_f[warp]);
    }
    return double(high) - low;
}

// Only one thread does this, since most cards are slow at float64. The scalars change only if the pair goes on.
INLINE void decide(const Rules& rules, BlockState& block, Scalars& scalars) {
    const PairInfo& pair = block.pair;
    real totals[SUMS_USED] = {};
    double dual = pair.shift;
#pragma unroll 1
    for (int warp = 0; warp < warp_count(); ++warp) {
        dual += block.duals[warp];
#pragma unroll
        for (int k = 0; k < SUMS_USED; ++k) totals[k] += block.sums[warp][k];
    }
    const double error = totals[ERROR];
    const double underflow = underflow_bound(rules, pair, totals[U_TOTAL], totals[V_TOTAL]);
    const double widest = rules.transport ? pair.cost_range : at_least(potential_range(block), pair.cost_range);
    const double bound = value_error(rules, error + underflow, widest, dual);
    const bool in_range = underflow < MAX_UNDERFLOW_MASS && is_finite(error) && is_finite(dual);
    const bool rose = dual >= scalars.best_dual - rules.rounding * (1 + fabs(scalars.best_dual));
    const bool dual_decreased = scalars.accepted > 1 && !(in_range && rose);
    const bool ready = in_range && error + underflow + rules.rounding <= rules.max_marginal_error &&
                       bound <= tolerance(rules, pair.ratio * dual, pair.offset);
    const bool failed = (!in_range && !dual_decreased) || error < rules.rounding / 2;

    Verdict& verdict = block.verdict;
    verdict.dual = dual;
    verdict.bound = bound;
    verdict.status = ready ? READY : failed ? FAILED : RUNNING;
    verdict.accept = !dual_decreased;
    if (ready || failed) return;
    if (dual_decreased) {
        scalars.accepted = 0;
        return;
    }
    solve_weights(totals, at_most(int(scalars.accepted), HISTORY), scalars, verdict.weights);
    scalars.accepted += 1;
    scalars.best_dual = dual;
}

// Add up the threads' partial sums, and leave the verdict where all can read it.
// Thread 0 has set `block.pair`, and every thread has shared its `PotentialRange`.
INLINE void check_convergence(const Rules& rules, Partials& partials, BlockState& block, Scalars& scalars) {
    sum_over_warps(partials.sums, block.sums);
    const double dual = over_warp(partials.dual, Add());
    if (threadIdx.x % WARP == 0) block.duals[threadIdx.x / WARP] = dual;
    __syncthreads();
    if (threadIdx.x == 0) decide(rules, block, scalars);
    __syncthreads();
}
