// The resistances of second_order.py, for every row of some sources.

#include "block.cuh"

// A block fills one row. Unless the cost is a metric, each of its warps finds one spread at a time.
extern "C" __global__ void __launch_bounds__(LAPLACIAN_THREADS)
find_overlaps(const real* __restrict__ cost, int bins, int is_metric, real spread_rounding, real* __restrict__ overlaps) {
    const real* own = cost + blockIdx.x * bins;
    const auto set = [&](int k, real spread) {
        const real decay = exp(-(spread + spread_rounding) / 2);
        overlaps[blockIdx.x * bins + k] = real(4 * OVERLAP_MARGIN) * decay / ((1 + decay) * (1 + decay));
    };
    if (is_metric) {
        FOR_OWN(k, bins) set(k, 2 * own[k]);
        return;
    }
#pragma unroll 1
    for (int k = threadIdx.x / WARP; k < bins; k += warp_count()) {
        real low = real(infinity());
        real high = real(-infinity());
#pragma unroll 4
        for (int j = lane(); j < bins; j += WARP) {
            low = fmin(low, own[j] - cost[k * bins + j]);
            high = fmax(high, own[j] - cost[k * bins + j]);
        }
        const real spread = over_warp(high, Larger()) - over_warp(low, Smaller());
        if (lane() == 0) set(k, spread);
    }
}

// One source's graph. Relative to a * degree, its Laplacian is the identity less a matrix N, whose largest eigenvalue
// is 1. So gamma is 1 less any bound on the second.
struct Graph {
    int n, width;
    const int* __restrict__ bins;
    const real* __restrict__ a;
    const real* __restrict__ overlaps;
    real* degrees;

    INLINE real overlap(int k, int i) const { return overlaps[bins[k] * width + bins[i]]; }
    INLINE real share(int i) const { return a[i] / degrees[i]; }

    template <typename Term> INLINE static real sum(int count, Term term) {
        real total = 0;
#pragma unroll 8
        for (int k = 0; k < count; ++k) total += term(k);
        return total;
    }

    // Returns the total of a * degree.
    INLINE real find_degrees(Block& block) const {
        real total = 0;
        FOR_OWN(i, n) {
            degrees[i] = sum(n, [&](int k) { return overlap(k, i) * a[k]; });
            total += a[i] * degrees[i];
        }
        return block.total(total);
    }

    // The squares of the entries of N add up to those of its eigenvalues.
    INLINE real gamma_by_trace(Block& block) const {
        real squares = 0;
        FOR_OWN(i, n) squares += share(i) * sum(n, [&](int k) { return overlap(k, i) * overlap(k, i) * share(k); });
        return 1 - sqrt(block.total(squares) - real(1 - GAMMA_ROUNDING));
    }

    // Whether (1 - gamma) I - N has a Cholesky factor once N's first eigenvector is taken out. The factor is found a
    // column at a time, and stored as rows.
    INLINE bool has_factor(real gamma, real volume, real* factor) const {
#pragma unroll 1
        for (int k = 0; k < n; ++k) {
            real* column = factor + k * n;
#pragma unroll 1
            for (int i = k + threadIdx.x; i < n; i += blockDim.x) {
                const real taken_out = degrees[i] * degrees[k] / volume;
                const real entry = (i == k ? 1 - gamma : 0) + sqrt(share(i)) * sqrt(share(k)) * (taken_out - overlap(k, i));
                column[i] = entry - sum(k, [&](int j) { return factor[j * n + i] * factor[j * n + k]; });
            }
            __syncthreads();
            const real pivot = column[k];
            if (pivot > 0) {
#pragma unroll 1
                for (int i = k + 1 + threadIdx.x; i < n; i += blockDim.x) column[i] /= sqrt(pivot);
            }
            __syncthreads();
            if (!(pivot > 0)) return false;
        }
        return true;
    }

    // Bisection on the logarithm. A factor in float32 is the exact one of a matrix that is off by about n^2 2^-24 at most.
    INLINE real gamma_by_factors(real volume, real* factor) const {
        real low = LOW_GAMMA_BITS;
        real high = HIGH_GAMMA_BITS;
        real proved = 0;
#pragma unroll 1
        for (int trial = 0; trial < GAMMA_TRIALS; ++trial) {
            const real middle = (low + high) / 2;
            const bool holds = has_factor(exp2(middle), volume, factor);
            (holds ? low : high) = middle;
            if (holds) proved = exp2(middle);
        }
        return proved - (n + 1) * (n + 1) * real(0x1p-24);
    }
};

// A block has one row. If that fills at most `most_factorised` bins, it may use that number squared of the `scratch`.
// `resistances` has an entry for each of the rows' entries, which is infinite if nothing was proved.
extern "C" __global__ void __launch_bounds__(LAPLACIAN_THREADS)
find_resistances(const index_t* __restrict__ starts, const int* __restrict__ bins, const real* __restrict__ masses,
                 const real* __restrict__ overlaps, int width, int most_factorised, real* scratch, real* resistances) {
    const index_t first = starts[blockIdx.x];
    const int n = int(starts[blockIdx.x + 1] - first);
    const Graph graph = {n, width, bins + first, masses + first, overlaps, resistances + first};
    Block block;
    const real volume = graph.find_degrees(block);
    real gamma = graph.gamma_by_trace(block);
    if (n <= most_factorised && !(gamma > real(GOOD_GAMMA))) {
        real* factor = scratch + index_t(blockIdx.x) * most_factorised * most_factorised;
        gamma = fmax(gamma, graph.gamma_by_factors(volume, factor));
    }
    gamma = fmax(gamma - real(GAMMA_ROUNDING), real(0));
    FOR_OWN(i, n) graph.degrees[i] = 1 / sqrt(gamma * graph.a[i] * graph.degrees[i]);
}
