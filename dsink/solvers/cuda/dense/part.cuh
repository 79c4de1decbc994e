// The loops of pair/loops.cuh, cut at each product. part.py has the order in which these kernels run.

#include "dense/progress.cuh"

// f starts as the sum of the two rows' terms, if there are any.
extern "C" __global__ void __launch_bounds__(DENSE_THREADS)
start_pairs(PART_PARAMETERS, const int* __restrict__ source, const int* __restrict__ target,
            const real* __restrict__ offsets, const real* __restrict__ masses, const double* __restrict__ source_totals,
            const double* __restrict__ target_numbers, int has_terms, const real* __restrict__ source_terms,
            const real* __restrict__ target_terms, real ratio, int mode_tries) {
    const Pair pair = THIS_PAIR;
    const State& state = pair.state;
    const index_t own_source = source[blockIdx.x];
    const index_t own_target = target[blockIdx.x];
    Block block;
    real mean = 0;
    FOR_OWN(i, n) {
        state(A, i) = masses[own_source * n + i];
        state(F, i) = has_terms ? source_terms[own_source * n + i] + target_terms[own_target * n + i] : 0;
        mean += state(A, i) * state(F, i);
    }
    mean = block.total(mean);
    FOR_OWN(i, n) state(F, i) -= mean;
    if (threadIdx.x < WARP) pair.progress.gram[lane()] = 0;
    if (threadIdx.x == 0) {
        const TargetNumbers& numbers = reinterpret_cast<const TargetNumbers*>(target_numbers)[own_target];
        Progress& progress = pair.progress;
        progress.source_total = source_totals[own_source];
        progress.target_total = numbers.total;
        progress.info = {m, real(numbers.shift), real(numbers.cost_range), real(numbers.max_cost)};
        progress.offset = offsets[blockIdx.x];
        progress.source = int(own_source);
        progress.n_iter = 0;
        progress.halved_at = 0;
        progress.best_error = real(infinity());
        progress.ratio = ratio;
        progress.found = {};
        progress.stepper = {};
        progress.stepper.begin_pair(mode_tries);
        pair.status = RUNNING;
        pair.result = {not_a_number(), 0, ratio};
    }
}

// Move f if the pair is to go on from an iteration, and in any case write its u.
extern "C" __global__ void __launch_bounds__(DENSE_THREADS)
take_step(PART_PARAMETERS, real* modes, const real* __restrict__ gains, int first_source, real* scalings) {
    Pair pair = THIS_PAIR;
    Progress& progress = pair.progress;
    State& state = pair.state;
    state.u = own_row(scalings, n);
    const bool goes_on = pair.status == RUNNING || (pair.status == PAUSED && !is_coarse);
    if (!goes_on || !progress.n_iter) {
        FOR_OWN(i, n) state.set_potential(i, state(F, i), pair.rule);
        return;
    }
    Stepper stepper = progress.stepper;
    stepper.gram = progress.gram[lane()];
    if (stepper.mode_tries > 0) {
        const index_t source = progress.source - first_source;
        state.rare = modes + source * RARE_FIELDS * n;
        FOR_OWN(entry, MODES * MODES) Modes::gains()[entry] = gains[source * MODES * MODES + entry];
    }
    // A dual from coarse products is compared with the next only roughly.
    const real dual = progress.found.dual;
    const bool was_coarse = is_coarse || pair.status == PAUSED;
    const bool is_accepted = !stepper.dual_decreased(dual, pair.rule);
    Block block;
    stepper.advance(block, state, dual, progress.found.mean_step, pair.rule);
    if (was_coarse && is_accepted)
        stepper.best_dual -= real(COARSE_ROUNDING) / pair.rule.rounding * pair.rule.dual_rounding * (1 + fabs(dual));
    if (threadIdx.x < WARP) progress.gram[lane()] = stepper.gram;
    if (threadIdx.x == 0) {
        progress.stepper = stepper;
        pair.status = RUNNING;
    }
}

// Find v from t. If t `is_shared` it has a row for each source. `sums` gets the two totals of `TargetSums`.
extern "C" __global__ void __launch_bounds__(DENSE_THREADS)
fit_targets(const real* __restrict__ given_rule, const int* __restrict__ listed, int m, const int* __restrict__ target,
            const real* __restrict__ masses, const real* __restrict__ products, int is_shared,
            const int* __restrict__ source, int first_source, real* __restrict__ scalings, real* __restrict__ sums) {
    const Rule& rule = *reinterpret_cast<const Rule*>(given_rule);
    const int number = listed[blockIdx.x];
    const real* b = masses + index_t(target[number]) * m;
    const real* t = products + index_t(is_shared ? source[number] - first_source : blockIdx.x) * m;
    real* v = own_row(scalings, m);
    TargetSums targets;
#pragma unroll 4
    for (int j = threadIdx.x; j < m; j += blockDim.x) v[j] = targets.fit(b[j], t[j], rule);
    real own_sums[] = {targets.v_total, targets.b_dot_g.total};
    const real total = Block().totals(own_sums);
    if (threadIdx.x < 2) own_row(sums, 2)[threadIdx.x] = total;
}

// The totals from `fit_targets`, as if thread 0 had gathered them all.
INLINE TargetSums target_sums(const real* sums) {
    TargetSums targets;
    if (threadIdx.x == 0) targets = {own_row(sums, 2)[0], {own_row(sums, 2)[1]}};
    return targets;
}

// Put s in the state. Tensor cores may round every term down, which would look like a marginal error that no step can
// remove. So coarse products are scaled to give the plan the mass that v gave it.
INLINE void place_products(Block& block, const Pair& pair, const real* s, const real* sums) {
    const State& state = pair.state;
    real factor = 1;
    if (pair.is_coarse) {
        real mass = 0;
        FOR_OWN(i, state.n) mass += state.u[i] * s[i];
        factor = (UNBALANCED ? own_row(sums, 2)[1] : 1) / block.total(mass);
    }
    FOR_OWN(i, state.n) state(S, i) = s[i] * factor;
}

// What a pair is judged by. With coarse products that is the iteration which should come next, since a pair must take
// one more in any case.
INLINE Iterate expected(const Pair& pair, Iterate found, real last_error) {
    if (!pair.is_coarse) return found;
    const real rate = at_least(found.error / at_least(last_error, found.error), real(FASTEST_RATE));
    found.error *= rate;
    found.gap *= rate * rate;
    return found;
}

// Apply the stopping rule to the iteration that gave u, v and s. A pair whose transport cost is now needed is READY.
// Asking for only two blocks at once lets an H100 give it over 64 registers.
extern "C" __global__ void __launch_bounds__(DENSE_THREADS, 2)
check_pairs(PART_PARAMETERS, real* source_scalings, const real* __restrict__ target_scalings,
            const real* __restrict__ sums, const real* __restrict__ products) {
    Pair pair = THIS_PAIR;
    if (pair.status != RUNNING) return;
    const Rule& rule = pair.rule;
    Progress& progress = pair.progress;
    const int n_iter = progress.n_iter + 1;
    const real last_error = progress.found.error;
    real best_error = progress.best_error;
    int halved_at = progress.halved_at;

    Block block;
    pair.state.u = own_row(source_scalings, n);
    place_products(block, pair, own_row(products, n), sums);
    const Iterate found = measure(block, pair.state, progress.info, target_sums(sums), false, rule);
    const Iterate judged = expected(pair, found, last_error);
    const real error = UNBALANCED ? found.gap : found.error;
    if (found.is_in_range() && error < best_error / 2) {
        best_error = error;
        halved_at = n_iter;
    }

    int status = pair.status_after(n_iter);
    double value = not_a_number();
    const bool is_at_coarse_rounding = found.error < real(COARSE_ERROR) && n_iter - halved_at >= COARSE_PATIENCE;
    if (n_iter - halved_at >= rule.patience || !(found.is_in_range() || progress.stepper.mixed)) status = FAILED;
    if (found.is_in_range()) {
        if (found.error < rule.rounding / 2) status = is_coarse ? PAUSED : FAILED;
        if (is_coarse && is_at_coarse_rounding) status = PAUSED;
        StoredPlan no_plan = {};
        PairLoop<StoredPlan> loop = {block, no_plan, pair.state, nullptr, {}, progress.ratio};
        if (loop.seems_ready(judged, progress.info, pair.terms(), rule)) {
            if (UNBALANCED && found.underflow * (rule.rho_over_reg + 1) > real(MAX_UNDERFLOW_GAP)) {
                status = FAILED;
            } else if (rule.transport) {
                FOR_OWN(j, m) pair.v[j] = own_row(target_scalings, m)[j];
                status = READY;
            } else {
                const Value<double> dual = loop.value_of(judged, progress.info, pair.terms(), rule);
                if (dual.is_accurate) status = pair.status_if_accurate();
                value = dual.value;
            }
        }
    }
    if (threadIdx.x == 0) {
        progress.n_iter = n_iter;
        progress.found = found;
        progress.judged = judged;
        progress.best_error = best_error;
        progress.halved_at = halved_at;
        pair.status = status;
        pair.result.n_iter = n_iter;
        if (status == SOLVED) pair.result.value = value;
    }
}

// Give each READY pair its value. If that shows that its estimate was too high, it goes on with a better one.
extern "C" __global__ void __launch_bounds__(DENSE_THREADS)
finish_pairs(PART_PARAMETERS, const real* __restrict__ costs) {
    const Pair pair = THIS_PAIR;
    if (pair.status != READY) return;
    Progress& progress = pair.progress;
    Block block;
    StoredPlan plan = {m, pair.v, own_row(costs, m)};
    PairLoop<StoredPlan> loop = {block, plan, pair.state, nullptr};
    const Value<double> found = loop.value_of(progress.judged, progress.info, pair.terms(), pair.rule);
    if (threadIdx.x == 0) {
        progress.ratio = real(RATIO_MARGIN) * loop.ratio;
        pair.status = found.is_accurate ? pair.status_if_accurate() : pair.status_after(progress.n_iter);
        pair.result.ratio = progress.ratio;
        if (pair.status == SOLVED) pair.result.value = found.value;
    }
}

// One of `max_iter` plain iterations. It replaces s by u. A pair fails if this precision cannot give its value.
extern "C" __global__ void __launch_bounds__(DENSE_THREADS)
take_plain_step(PART_PARAMETERS, const real* __restrict__ target_scalings, const real* __restrict__ sums,
                real* __restrict__ products) {
    const Pair pair = THIS_PAIR;
    if (pair.status != RUNNING) return;
    const Rule& rule = pair.rule;
    Progress& progress = pair.progress;
    const int n_iter = progress.n_iter + 1;
    real* row = own_row(products, n);
    LongSum dual = target_sums(sums).b_dot_g;
    real u_total = 0;
    FOR_OWN(i, n) {
        const real s = at_least(row[i], rule.tiny);
        row[i] = pair.state(A, i) / s;
        u_total += row[i];
        dual.add(-pair.state(A, i) * log(s));
    }
    if (n_iter == max_iter) FOR_OWN(j, m) pair.v[j] = own_row(target_scalings, m)[j];
    real own_sums[] = {u_total, dual.total};
    const real totals = Block().totals(own_sums);
    u_total = from_lane(totals, 0);
    const real whole_dual = from_lane(totals, 1) + progress.info.shift;
    if (threadIdx.x == 0) {
        const real last_u_total = n_iter == 1 ? n : progress.u_total;
        const real underflow = underflow_bound(rule, last_u_total + u_total + n, own_row(sums, 2)[0] + m);
        progress.n_iter = n_iter;
        progress.u_total = u_total;
        progress.judged = {};
        progress.judged.dual = whole_dual;
        progress.judged.plan_total = 1;
        pair.result.n_iter = max_iter;
        pair.status = !(underflow < rule.rounding * rule.rounding) ? FAILED : n_iter == max_iter ? READY : RUNNING;
    }
}

// A pair that failed gets zeros.
extern "C" __global__ void __launch_bounds__(DENSE_THREADS)
copy_potentials(PART_PARAMETERS, real* __restrict__ potentials) {
    const Pair pair = THIS_PAIR;
    FOR_OWN(i, n) own_row(potentials, n)[i] = pair.status == FAILED ? 0 : pair.state(F, i);
}
