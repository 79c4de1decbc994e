// One block solves one pair from start to finish, with K in shared memory and all else in registers.
//
// Thread k owns source bin k and target bin k, so a product needs no sum across threads. Going down a column, the
// threads of a warp read neighbouring words. Going along a row they read a pack of 16 bytes each, and an odd number of
// packs to a row puts them in different banks.

#include "stopping.cuh"

constexpr int PACK = 16 / sizeof(real);

struct __align__(16) Pack {
    real at[PACK];
};

// A pair's arrays in shared memory. Both sides are padded with copies of their first bin that have no mass, which
// keeps every sum and logarithm finite. `shared_bytes` in block_per_pair.py gives their size.
struct Plan {
    int n, rows, columns, stride;
    real *u, *v, *kernel;
    index_t* row_starts;  // Where each source bin's row begins in the cost.

    INLINE Plan(int source_bins, int target_bins) {
        const int packs = (target_bins + PACK - 1) / PACK;
        n = source_bins;
        rows = (n + ROW_GROUP - 1) / ROW_GROUP * ROW_GROUP;
        columns = packs * PACK;
        stride = (packs | 1) * PACK;
        row_starts = reinterpret_cast<index_t*>(pool + BLOCK_STATE_BYTES);
        u = reinterpret_cast<real*>(row_starts + rows);
        v = u + rows;
        kernel = v + stride;
    }

    INLINE bool has_row() const { return int(threadIdx.x) < rows; }
    INLINE bool has_column() const { return int(threadIdx.x) < columns; }
    INLINE real& in_column(int row) const { return kernel[row * stride + threadIdx.x]; }
};

static_assert(ROW_GROUP % PACK == 0 && WARP % ROW_GROUP == 0, "padding must be whole packs, and fit in the block");

// Several loads are started before any is used, since each takes hundreds of cycles.
INLINE void gather(const Plan& plan, const real* __restrict__ column, int row, real (&costs)[ROW_GROUP]) {
#pragma unroll
    for (int k = 0; k < ROW_GROUP; ++k) costs[k] = column[plan.row_starts[row + k]];
}

// Write this thread's column of K, with its least cost taken out as `shift`, so that its largest entry is 1.
INLINE void fill_column(const Plan& plan, const real* __restrict__ column, real tiny, real& shift, real& cost_range) {
    real low = real(infinity());
    real high = 0;
#pragma unroll 1
    for (int row = 0; row < plan.rows; row += ROW_GROUP) {
        real costs[ROW_GROUP];
        gather(plan, column, row, costs);
#pragma unroll
        for (int k = 0; k < ROW_GROUP; ++k) {
            plan.in_column(row + k) = costs[k];
            low = fmin(low, costs[k]);
            high = fmax(high, costs[k]);
        }
    }
    shift = is_finite(low) ? low : 0;
    cost_range = high - shift;
#pragma unroll 4
    for (int row = 0; row < plan.rows; ++row) {
        const real entry = exp(shift - plan.in_column(row));
        plan.in_column(row) = entry < tiny ? 0 : entry;
    }
}

INLINE real total(const Pack& sums) {
    real sum = sums.at[0];
#pragma unroll
    for (int k = 1; k < PACK; ++k) sum += sums.at[k];
    return sum;
}

// This thread's entry of K'u. Independent sums hide the latency of shared memory.
INLINE real down_column(const Plan& plan) {
    Pack sums = {};
#pragma unroll 4
    for (int row = 0; row < plan.rows; row += PACK) {
        const Pack u = *reinterpret_cast<const Pack*>(plan.u + row);
#pragma unroll
        for (int k = 0; k < PACK; ++k) sums.at[k] += plan.in_column(row + k) * u.at[k];
    }
    return total(sums);
}

// This thread's entry of K v.
INLINE real along_row(const Plan& plan) {
    const Pack* row = reinterpret_cast<const Pack*>(plan.kernel + threadIdx.x * plan.stride);
    Pack sums = {};
#pragma unroll 4
    for (int pack = 0; pack < plan.columns / PACK; ++pack) {
        const Pack entries = row[pack];
        const Pack v = reinterpret_cast<const Pack*>(plan.v)[pack];
#pragma unroll
        for (int k = 0; k < PACK; ++k) sums.at[k] += entries.at[k] * v.at[k];
    }
    return total(sums);
}

// This thread's entries of v, of b * g and of s.
struct Products {
    real v, b_times_g, s;
};

// Compute v = b / K'u and s = K v. A thread with no bin on a side gets numbers that add nothing to any sum.
INLINE Products iterate(const Plan& plan, real u, real b, real tiny) {
    Products products = {0, 0, 1};
    if (plan.has_row()) plan.u[threadIdx.x] = u;
    __syncthreads();
    if (plan.has_column()) {
        const real t = at_least(down_column(plan), tiny);
        products.v = b / t;
        products.b_times_g = -b * log(t);
        plan.v[threadIdx.x] = products.v;
    }
    __syncthreads();
    if (int(threadIdx.x) < plan.n) products.s = along_row(plan);
    return products;
}

// <P, C>, for the u that is in the plan. Reading C again costs less than the shared memory that would keep it.
INLINE double transport_cost(const Plan& plan, const real* __restrict__ column, real v, BlockState& block) {
    real sum = 0;
    if (plan.has_column()) {
#pragma unroll 1
        for (int row = 0; row < plan.rows; row += ROW_GROUP) {
            real costs[ROW_GROUP];
            gather(plan, column, row, costs);
#pragma unroll
            for (int k = 0; k < ROW_GROUP; ++k) {
                const real entry = plan.in_column(row + k);
                sum += (entry > 0 ? entry * costs[k] : 0) * plan.u[row + k];  // A forbidden move adds 0, and not NaN.
            }
        }
    }
    return over_block(double(sum) * v, block.scratch, Add());
}

// A pair's value, which is NaN if the kernel gave up, its number of iterations, and this thread's entry of f.
struct Outcome {
    double value;
    int n_iter;
    real f;
};

INLINE Outcome converge(const Rules& rules, const Plan& plan, const real* column, real a, real b, BlockState& block) {
    const real tiny = real(rules.tiny);
    const real limit = real(rules.max_potential);
    const Verdict& verdict = block.verdict;
    Bin bin = {a, 0, a};
    int done = 0;
    while (done < int(rules.max_iter)) {
        ++done;
        PotentialRange range;  // It is shared before the sums begin, since together they would overflow the registers.
        range.include(bin);
        range.share(rules, block);
        const Products products = iterate(plan, bin.u, b, tiny);
        const Step step = plain_step(bin, products.s, tiny);
        Partials partials;
        partials.dual = products.b_times_g;
        partials.sums[V_TOTAL] = products.v;
        accumulate(bin, products.s, step, partials);
        check_convergence(rules, partials, block, block.scalars);
        if (verdict.status == FAILED) break;
        if (verdict.status == READY) {
            if (!rules.transport) return {verdict.dual, done, bin.f};
            const double value = transport_cost(plan, column, products.v, block);
            if (!is_finite(value)) break;
            if (verdict.bound <= tolerance(rules, value, block.pair.offset)) return {value, done, bin.f};
            // The estimate of the value was too high, so the same u is checked again with a better one.
            if (threadIdx.x == 0) block.pair.ratio = value / verdict.dual;
            continue;
        }
        mix(bin, step, verdict.accept, verdict.weights);
        bin.f = centred(bin.f, over_block(bin.a * bin.f, block.scratch, Add()), limit);
        bin.u = bin.a * exp(bin.f);
    }
    return {not_a_number(), done, 0};
}

// The value after a fixed number of plain iterations from u = 1, or NaN if this precision cannot give it.
INLINE double run_fixed(const Rules& rules, const Plan& plan, const real* column, real a, real b, BlockState& block) {
    const real tiny = real(rules.tiny);
    const PairInfo& pair = block.pair;
    real u = int(threadIdx.x) < plan.n;
    Products products = {0, 0, 1};
    for (int left = int(rules.fixed_iterations); left > 0; --left) {
        const real previous_u = u;
        products = iterate(plan, u, b, tiny);
        u = a / at_least(products.s, tiny);
        const real u_total = over_block(previous_u + u, block.scratch, Add());
        const real v_total = over_block(products.v, block.scratch, Add());
        if (!(underflow_bound(rules, pair, u_total, v_total) < rules.rounding * rules.rounding)) return not_a_number();
    }
    if (plan.has_row()) plan.u[threadIdx.x] = u;
    __syncthreads();
    const double dual_terms = double(products.b_times_g) - a * log(at_least(products.s, tiny));
    const double value = rules.transport ? transport_cost(plan, column, products.v, block)
                                         : over_block(dual_terms, block.scratch, Add()) + pair.shift;
    const bool accurate = value_error(rules, 0, pair.cost_range, value) <= tolerance(rules, value, pair.offset);
    return accurate && is_finite(value) ? value : not_a_number();
}

// Block k solves pair `chosen[k]`. The rows are in CSR form, and their bins are positions in `cost`, a block of C that
// is `width` wide. `potentials` has a row of `potentials_width` for each pair, which is 0 if they are not wanted.
extern "C" __global__ void __launch_bounds__(MAX_THREADS)
solve_pairs(const double* __restrict__ given, const real* __restrict__ cost, index_t width,
            const index_t* __restrict__ source_starts, const int* __restrict__ source_bins,
            const real* __restrict__ source_masses, const index_t* __restrict__ target_starts,
            const int* __restrict__ target_bins, const real* __restrict__ target_masses,
            const index_t* __restrict__ source, const index_t* __restrict__ target,
            const double* __restrict__ offset, const index_t* __restrict__ chosen, double* __restrict__ values,
            int* __restrict__ n_iter, real* __restrict__ potentials, int potentials_width) {
    const Rules& rules = *reinterpret_cast<const Rules*>(given);
    BlockState& block = *reinterpret_cast<BlockState*>(pool);
    const index_t pair = chosen[blockIdx.x];
    const index_t a_start = source_starts[source[pair]];
    const index_t b_start = target_starts[target[pair]];
    const int n = int(source_starts[source[pair] + 1] - a_start);
    const int m = int(target_starts[target[pair] + 1] - b_start);
    const int k = threadIdx.x;
    const Plan plan(n, m);

    const real a = k < n ? source_masses[a_start + k] : 0;
    const real b = k < m ? target_masses[b_start + k] : 0;
    const real* column = cost + target_bins[b_start + (k < m ? k : 0)];
    if (plan.has_row()) plan.row_starts[k] = source_bins[a_start + (k < n ? k : 0)] * width;
    __syncthreads();
    real column_shift = 0;
    real column_range = 0;
    if (plan.has_column()) fill_column(plan, column, real(rules.tiny), column_shift, column_range);
    const double shift = over_block(double(b) * column_shift, block.scratch, Add());
    const double cost_range = at_most(double(over_block(column_range, block.scratch, Larger())), rules.max_cost_range);
    if (k == 0) {
        block.pair = {n, m, shift, cost_range, offset[pair], rules.transport ? COST_TO_DUAL_RATIO : 1};
        block.scalars = {};
    }

    const Outcome outcome = rules.fixed_iterations
                                ? Outcome{run_fixed(rules, plan, column, a, b, block), int(rules.fixed_iterations), 0}
                                : converge(rules, plan, column, a, b, block);
    if (k == 0) values[pair] = outcome.value;
    if (k == 0) n_iter[pair] = outcome.n_iter;
    if (k < potentials_width) potentials[pair * potentials_width + k] = outcome.f;
}
