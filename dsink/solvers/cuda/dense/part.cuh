// The loop of pair/loops.cuh, cut at each product. part.py has the order in which these kernels run.

#include "dense/listing.cuh"
#include "dense/progress.cuh"
#include "dense/rows.cuh"

// A block has one place of a run, which may be empty. f starts as the sum of the two rows' terms, if there are any.
// The targets' terms are rows of `width`, and `mean_term` is their mean, which is in the sources' terms already.
extern "C" __global__ void __launch_bounds__(DENSE_THREADS, DENSE_BLOCKS)
start_pairs(PART_PARAMETERS, const int* __restrict__ runs, const real* __restrict__ run_offsets,
            const int* __restrict__ run_targets, const int* __restrict__ target_outputs,
            const real* __restrict__ target_offsets, const double* __restrict__ source_totals,
            const double* __restrict__ target_numbers, int m, int has_terms, const int* __restrict__ bins,
            const real* __restrict__ source_terms, const real* __restrict__ target_terms,
            const real* __restrict__ mean_term, int width, real ratio, int mode_tries) {
    Pair pair = PAIR_NUMBERED(int(blockIdx.x));
    const State& state = pair.state;
    const Run& run = reinterpret_cast<const Run*>(runs)[pair.run];
    const int k = run.first + pair.number % run_length;
    if (k >= run.end || run_targets[k] < run.least_target) {
        if (threadIdx.x == 0) pair.status = ABSENT;
        return;
    }
    const int target = run_targets[k];
    real mean = 0;
    FOR_OWN(i, state.n) {
        const index_t place = index_t(pair.run) * n + i;
        const int bin = bins[place];
        state(F, i) = has_terms ? source_terms[place] + (target_terms[index_t(target) * width + bin] - mean_term[bin]) : 0;
        mean += state(A, i) * state(F, i);
    }
    Block block;
    mean = block.total(mean);
    FOR_OWN(i, state.n) state(F, i) -= mean;
    pair.rejoin(block, target);
    if (threadIdx.x < WARP) pair.progress.gram[lane()] = 0;
    if (threadIdx.x == 0) {
        const TargetNumbers& numbers = reinterpret_cast<const TargetNumbers*>(target_numbers)[target];
        Progress& progress = pair.progress;
        progress.source_total = source_totals[run.source];
        progress.target_total = numbers.total;
        progress.info = {m, real(numbers.shift), real(numbers.cost_range), real(numbers.max_cost)};
        progress.offset = run_offsets[pair.run] + target_offsets[k];
        progress.target = target;
        progress.output = run.output + target_outputs[k];
        progress.n_iter = 0;
        progress.policy = {ratio};
        progress.stepper = {};
        progress.stepper.begin_pair(mode_tries);
        pair.status = RUNNING;
        values[progress.output] = not_a_number();
    }
}

// Apply the policy to the iteration that gave `products` and `sums`. A pair that goes on takes its step, and joins the
// next listing. Beside the rounding of v, `drift` and `kernel_noise` are the shares by which an entry of s may be off.
extern "C" __global__ void __launch_bounds__(DENSE_THREADS, DENSE_BLOCKS)
advance_pairs(PART_PARAMETERS, LISTING_PARAMETERS, real* scalings, real* products, const real* __restrict__ sums,
              real drift, real kernel_noise, const real* __restrict__ resistances, int has_resistances, real* modes,
              const real* __restrict__ gains) {
    if (IS_UNLISTED) return;
    Pair pair = PAIR_NUMBERED(listed[LISTED_ROW]);
    const Rule& rule = pair.rule;
    Progress& progress = pair.progress;
    State& state = pair.state;
    state.u = scalings + LISTED_ROW * n;
    state.products = own_row(products, n);
    const int n_iter = progress.n_iter + 1;
    Policy policy = progress.policy;
    Stepper stepper = progress.stepper;
    stepper.gram = progress.gram[lane()];

    const real* own_sums = own_row(sums, TARGET_SUMS);
    TargetSums targets;
    if (threadIdx.x == 0) targets = {own_sums[V_SUM], {own_sums[B_DOT_G]}};
    Noise noise;
    if (is_coarse) noise = {quick_root(own_sums[NOISE_SQUARES]) + drift + kernel_noise, COARSE_STEP + drift + kernel_noise};
    const real* own_resistances = has_resistances ? resistances + index_t(pair.run) * n : nullptr;
    Block block;
    Iterate found = measure(block, state, progress.info, pair.terms(), targets, own_resistances, noise, false, rule);

    double value = not_a_number();
    int status = pair.limited(policy.judge(found, stepper.mixed, progress.info, pair.terms(), rule), n_iter);
    if (status == READY && !rule.transport)
        status = pair.limited(policy.settle(found, 0, progress.info, pair.terms(), rule, value), n_iter);
    const real error = found.error - noise.typical;
    const bool has_stalled = error < real(COARSE_ERROR) && policy.stalled >= COARSE_PATIENCE;
    if (is_coarse && status == RUNNING && (error < real(NOISY_ERROR) || has_stalled)) status = PAUSED;

    const bool can_step = found.dual > real(-infinity()) || stepper.mixed;
    if (status == RUNNING || (status == PAUSED && can_step)) {
        if (status == RUNNING) pair.join(block, listed_targets[LISTED_ROW]);
        if (stepper.mode_tries > 0) {
            state.rare = modes + index_t(pair.run) * RARE_FIELDS * n;
            FOR_OWN(entry, MODES * MODES) Modes::gains()[entry] = gains[index_t(pair.run) * MODES * MODES + entry];
        }
        stepper.advance(block, state, found.dual, found.mean_step, rule);
        if (status == RUNNING) pair.round_scaling();
        if (threadIdx.x < WARP) progress.gram[lane()] = stepper.gram;
    }
    if (threadIdx.x == 0) {
        progress.n_iter = n_iter;
        progress.policy = policy;
        progress.stepper = stepper;
        if (status == READY) progress.found = found;
        pair.status = status;
        n_iters[progress.output] = n_iter;
        if (status == SOLVED) values[progress.output] = value;
    }
}

// List the pairs that have this status. A PAUSED pair goes on with fine products, whose dual differs a little.
extern "C" __global__ void __launch_bounds__(DENSE_THREADS, DENSE_BLOCKS) list_pairs(PART_PARAMETERS, int status) {
    if (statuses[blockIdx.x] != status) return;
    Pair pair = PAIR_NUMBERED(int(blockIdx.x));
    Block block;
    pair.rejoin(block, pair.progress.target);
    if (threadIdx.x == 0 && status == PAUSED) {
        Stepper& stepper = pair.progress.stepper;
        stepper.best_dual -= COARSE_STEP / pair.rule.rounding * pair.rule.dual_rounding * (1 + fabs(stepper.best_dual));
        pair.progress.policy = {pair.progress.policy.ratio};
        pair.status = RUNNING;
    }
}

// Give each READY pair its value. One whose estimate was too high repeats its iteration, with a better estimate.
extern "C" __global__ void __launch_bounds__(DENSE_THREADS, DENSE_BLOCKS)
settle_pairs(PART_PARAMETERS, LISTING_PARAMETERS, const real* __restrict__ costs) {
    if (IS_UNLISTED) return;
    Pair pair = PAIR_NUMBERED(listed[LISTED_ROW]);
    Progress& progress = pair.progress;
    Policy policy = progress.policy;
    double value = not_a_number();
    int status = policy.settle(progress.found, costs[blockIdx.x], progress.info, pair.terms(), pair.rule, value);
    status = pair.limited(status, progress.n_iter);
    Block block;
    __syncthreads();
    if (status == RUNNING) pair.rejoin(block, progress.target);
    if (threadIdx.x == 0) {
        progress.policy = policy;
        pair.status = status;
        values[progress.output] = value;
    }
}

// Write each pair's f by bin, in a row of `width`, and then its ratio. A pair that failed gets an f of 0.
extern "C" __global__ void __launch_bounds__(DENSE_THREADS, DENSE_BLOCKS)
copy_potentials(PART_PARAMETERS, const int* __restrict__ bins, int width, real* potentials, real* __restrict__ ratios) {
    const Pair pair = PAIR_NUMBERED(int(blockIdx.x));
    const State& state = pair.state;
    if (pair.status == ABSENT) return;
    real* f = potentials + index_t(pair.progress.output) * width;
    FOR_OWN(bin, width) f[bin] = 0;
    __syncthreads();
    FOR_OWN(i, state.n) {
        const bool is_known = pair.status != FAILED && state(A, i) > 0 && is_finite(state(F, i));
        if (is_known) f[bins[index_t(pair.run) * n + i]] = state(F, i);
    }
    if (threadIdx.x == 0) ratios[pair.progress.output] = pair.progress.policy.ratio;
}
