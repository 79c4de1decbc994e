// Sparse rows, spread over the places of the products. A block has one row.

#include "pair/state.cuh"

struct TargetNumbers {
    double total, shift, cost_range, max_cost;
};

// `columns` is from `build_kernel`.
extern "C" __global__ void __launch_bounds__(DENSE_THREADS, DENSE_BLOCKS)
place_targets(const real* __restrict__ given_rule, const index_t* __restrict__ starts, const int* __restrict__ bins,
              const real* __restrict__ masses, const double* __restrict__ totals, const double* __restrict__ columns,
              int m, real* placed, double* __restrict__ numbers) {
    const Rule& rule = *reinterpret_cast<const Rule*>(given_rule);
    const Row row({starts, bins, masses, totals}, blockIdx.x);
    real* b = placed + index_t(blockIdx.x) * m;
    FOR_OWN(j, m) b[j] = 0;
    __syncthreads();
    TargetNumbers found = {totals[blockIdx.x], 0, 0, 0};
    FOR_OWN(k, row.size) {
        const double shift = columns[2 * row.bins[k]];
        const double range = columns[2 * row.bins[k] + 1];
        // If the pair is unbalanced, a shift changes how much mass its bin receives.
        b[row.bins[k]] = UNBALANCED ? row.masses[k] * exp(real(-shift) / (rule.rho_over_reg + 1)) : row.masses[k];
        found.shift += row.masses[k] * shift;
        found.cost_range = at_least(range, found.cost_range);
        found.max_cost = at_least(shift + range, found.max_cost);
    }
    Block block;
    found.shift = block.combined(found.shift, Add());
    found.cost_range = at_most(block.combined(found.cost_range, Larger()), double(rule.max_cost_range));
    found.max_cost = at_most(block.combined(found.max_cost, Larger()), double(rule.max_cost));
    if (threadIdx.x == 0) reinterpret_cast<TargetNumbers*>(numbers)[blockIdx.x] = found;
}

// A place is a bin or, if the source `is_trimmed`, an entry of its support. The padding then repeats the first bin.
// `placed` gets the masses, the resistances if there are any, and the source's term if there are any, one after another.
// `terms` has a row of `width` for each source.
extern "C" __global__ void __launch_bounds__(DENSE_THREADS, DENSE_BLOCKS)
place_sources(const index_t* __restrict__ starts, const int* __restrict__ bins, const real* __restrict__ masses,
              const double* __restrict__ totals, const int* __restrict__ which, int is_trimmed, int n,
              const real* __restrict__ resistances, int has_resistances, const real* __restrict__ terms, int has_terms,
              int width, int* __restrict__ placed_bins, real* placed) {
    const Row row({starts, bins, masses, totals}, which[blockIdx.x]);
    const index_t array = index_t(gridDim.x) * n;
    real* own = placed + index_t(blockIdx.x) * n;
    FOR_OWN(i, n) {
        const int bin = is_trimmed ? row.bins[i < row.size ? i : 0] : i;
        placed_bins[index_t(blockIdx.x) * n + i] = bin;
        own[i] = 0;
        own[array + i] = 0;
        own[2 * array + i] = has_terms ? terms[index_t(which[blockIdx.x]) * width + bin] : 0;
    }
    __syncthreads();
    FOR_OWN(k, row.size) {
        const int place = is_trimmed ? k : row.bins[k];
        own[place] = row.masses[k];
        if (has_resistances) own[array + place] = resistances[starts[which[blockIdx.x]] + k];
    }
}
