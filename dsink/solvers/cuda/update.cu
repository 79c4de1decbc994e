// The batched solver's update, with one block for each pair.
//
// An iteration is limited by memory traffic. So a and b are read from the few distinct rows, which stay in the cache,
// and a pair's state stays at its `state_index` when other pairs are dropped.

#include "stopping.cuh"

// The rows of a pair's state, each n long. The changes are two ring buffers.
enum { F, PLAIN, RESIDUAL, PLAIN_CHANGES, RESIDUAL_CHANGES = PLAIN_CHANGES + STORED, ROWS = RESIDUAL_CHANGES + STORED };

static_assert(ROWS == STATE_ROWS, "launch.py must know the size of a pair's state");

// The change that was made after `accepted` iterations is in place `accepted % STORED` of its ring buffer.
// The very first is a change from nothing, and is never used.
INLINE Bin load_bin(const real* state, index_t n, int i, real a, real u, int accepted) {
    Bin bin = {a, state[F * n + i], u, state[PLAIN * n + i], state[RESIDUAL * n + i]};
#pragma unroll
    for (int h = 0; h < STORED; ++h) {
        const int made = accepted - 1 - h;
        bin.plain_changes[h] = made > 0 ? state[(PLAIN_CHANGES + made % STORED) * n + i] : real(0);
        bin.residual_changes[h] = made > 0 ? state[(RESIDUAL_CHANGES + made % STORED) * n + i] : real(0);
    }
    return bin;
}

// Replace t, which is in `products`, by v. Also find b.g and the sum of v.
extern "C" __global__ void __launch_bounds__(UPDATE_THREADS)
fit_targets(const double* __restrict__ given, const real* __restrict__ masses, const index_t* __restrict__ target,
            int m, real* __restrict__ products, double* __restrict__ b_dot_g, double* __restrict__ v_total) {
    BlockState& block = *reinterpret_cast<BlockState*>(pool);
    const index_t pair = blockIdx.x;
    const real tiny = real(reinterpret_cast<const Rules*>(given)->tiny);
    const real* b = masses + target[pair] * m;
    real* row = products + pair * m;
    double b_dot_log_t = 0;
    double total = 0;
#pragma unroll 4
    for (int j = threadIdx.x; j < m; j += blockDim.x) {
        const real t = at_least(row[j], tiny);
        const real v = b[j] / t;
        row[j] = v;
        b_dot_log_t += b[j] * log(t);
        total += v;
    }
    b_dot_log_t = over_block(b_dot_log_t, block.scratch, Add());
    total = over_block(total, block.scratch, Add());
    if (threadIdx.x == 0) {
        b_dot_g[pair] = -b_dot_log_t;
        v_total[pair] = total;
    }
}

// Apply the stopping rule to the plan that gave s, which is in `products`, and move u if the pair must go on.
// A pair that is not RUNNING is left as it is.
extern "C" __global__ void __launch_bounds__(UPDATE_THREADS)
advance(const double* __restrict__ given, const real* __restrict__ masses, const index_t* __restrict__ source,
        int n, int m, const real* __restrict__ products, const double* __restrict__ b_dot_g,
        const double* __restrict__ v_total, const double* __restrict__ shift, const double* __restrict__ cost_range,
        const double* __restrict__ offset, const double* __restrict__ ratio, const index_t* __restrict__ state_index,
        real* __restrict__ states, double* all_scalars, real* __restrict__ scalings, int* status,
        double* __restrict__ duals, double* __restrict__ bounds) {
    const index_t pair = blockIdx.x;
    if (status[pair] != RUNNING) return;  // Every thread reads this before the barriers after which it is written.
    const Rules& rules = *reinterpret_cast<const Rules*>(given);
    BlockState& block = *reinterpret_cast<BlockState*>(pool);
    Scalars& scalars = reinterpret_cast<Scalars*>(all_scalars)[state_index[pair]];
    const real* a = masses + source[pair] * n;
    const real* s = products + pair * n;
    real* state = states + state_index[pair] * ROWS * n;
    real* u = scalings + pair * n;
    const real tiny = real(rules.tiny);
    const real limit = real(rules.max_potential);
    const int accepted = int(scalars.accepted);

    Partials partials;
    PotentialRange range;
    if (threadIdx.x == 0) {
        block.pair = {n, m, shift[pair], cost_range[pair], offset[pair], ratio[pair]};
        partials.sums[V_TOTAL] = real(v_total[pair]);
        partials.dual = b_dot_g[pair];
    }
    for (int i = threadIdx.x; i < n; i += blockDim.x) {
        const Bin bin = load_bin(state, n, i, a[i], u[i], accepted);
        accumulate(bin, s[i], plain_step(bin, s[i], tiny), partials);
        range.include(bin);
    }
    range.share(rules, block);
    check_convergence(rules, partials, block, scalars);
    const Verdict& verdict = block.verdict;
    if (threadIdx.x == 0) {
        status[pair] = verdict.status;
        duals[pair] = verdict.dual;
        bounds[pair] = verdict.bound;
    }
    if (verdict.status != RUNNING) return;

    real mean = 0;
    for (int i = threadIdx.x; i < n; i += blockDim.x) {
        Bin bin = load_bin(state, n, i, a[i], 0, accepted);
        mix(bin, plain_step(bin, s[i], tiny), verdict.accept, verdict.weights);
        mean += bin.a * bin.f;
        state[index_t(F) * n + i] = bin.f;
        if (verdict.accept) {
            state[index_t(PLAIN) * n + i] = bin.plain;
            state[index_t(RESIDUAL) * n + i] = bin.residual;
            state[index_t(PLAIN_CHANGES + accepted % STORED) * n + i] = bin.plain_changes[0];
            state[index_t(RESIDUAL_CHANGES + accepted % STORED) * n + i] = bin.residual_changes[0];
        }
    }
    mean = over_block(mean, block.scratch, Add());
    for (int i = threadIdx.x; i < n; i += blockDim.x) {
        const real f = centred(state[index_t(F) * n + i], mean, limit);
        state[index_t(F) * n + i] = f;
        u[i] = a[i] * exp(f);
    }
}
