// What lies between cuBLAS's products, on the targets' side.

#include "dense/coarse.cuh"
#include "dense/listing.cuh"
#include "pair/state.cuh"

// Replace t by v.
extern "C" __global__ void __launch_bounds__(DENSE_THREADS, DENSE_BLOCKS)
fit_targets(const real* __restrict__ given_rule, LISTING_PARAMETERS, const real* __restrict__ masses, int m,
            int is_coarse, real* __restrict__ products, real* __restrict__ sums) {
    if (IS_UNLISTED) return;
    const Rule& rule = *reinterpret_cast<const Rule*>(given_rule);
    const real* b = masses + index_t(listed_targets[LISTED_ROW]) * m;
    real* row = own_row(products, m);
    TargetSums targets;
    real own_sums[TARGET_SUMS] = {};
#pragma unroll 4
    for (int j = threadIdx.x; j < m; j += blockDim.x) {
        const real v = targets.fit(b[j], row[j], rule);
        row[j] = is_coarse ? coarsened(v, b[j], own_sums[NOISE_SQUARES]) : v;
    }
    own_sums[V_SUM] = targets.v_total;
    own_sums[B_DOT_G] = targets.b_dot_g.total;
    const real total = Block().totals(own_sums);
    if (threadIdx.x < TARGET_SUMS) own_row(sums, TARGET_SUMS)[threadIdx.x] = total;
}

// Find each pair's <u K v, C> from its t, and from the product of its u with K * C.
extern "C" __global__ void __launch_bounds__(DENSE_THREADS, DENSE_BLOCKS)
sum_costs(const real* __restrict__ given_rule, LISTING_PARAMETERS, const real* __restrict__ masses, int m,
          const real* __restrict__ products, const real* __restrict__ weighted, real* __restrict__ costs) {
    if (IS_UNLISTED) return;
    const Rule& rule = *reinterpret_cast<const Rule*>(given_rule);
    const real* b = masses + index_t(listed_targets[LISTED_ROW]) * m;
    LongSum cost;
#pragma unroll 4
    for (int j = threadIdx.x; j < m; j += blockDim.x)
        cost.add(TargetSums().fit(b[j], own_row(products, m)[j], rule) * own_row(weighted, m)[j]);
    const real total = Block().total(cost.total);
    if (threadIdx.x == 0) costs[blockIdx.x] = total;
}
