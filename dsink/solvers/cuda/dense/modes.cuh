// `Modes::find`, in two halves with the products between them. A block has one source.
//
// A source has 1 + MODES probes: its term, and then its term moved along each mode.

#include "dense/listing.cuh"
#include "pair/modes.cuh"

static_assert(RARE_FIELDS == MODE_ROWS, "launch.py must know the size of a source's modes");

// The modes need only a source's masses and bins.
INLINE State state_of_source(int n, const int* lengths, real* masses, real* modes, int* bins) {
    State state(n, nullptr, own_row(bins, n), nullptr, own_row(modes, RARE_FIELDS * n));
    state.n = lengths[blockIdx.x];
    state.masses = own_row(masses, n);
    return state;
}

extern "C" __global__ void __launch_bounds__(DENSE_THREADS, DENSE_BLOCKS)
place_probes(int n, const int* __restrict__ lengths, real* masses, real* modes, int* bins, const real* __restrict__ basis, int width,
             const real* __restrict__ terms, real* __restrict__ moves, real* __restrict__ probes) {
    Block block;
    const State state = state_of_source(n, lengths, masses, modes, bins);
    const real* f = terms + index_t(blockIdx.x) * n;
    real* u = probes + index_t(blockIdx.x) * (1 + MODES) * n;
    Modes::place_basis(block, state, basis, width);
    FOR_OWN(i, state.n) u[i] = state(A, i) * exp(f[i]);
#pragma unroll 1
    for (int mode = 0; mode < MODES; ++mode) {
        real highest = 1;
        FOR_OWN(i, state.n) highest = fmax(highest, fabs(state.other(MODE_VECTORS + mode, i)));
        const real move = real(PROBE_MOVE) / block.largest(highest);
        FOR_OWN(i, state.n) u[index_t(1 + mode) * n + i] = u[i] * exp(move * state.other(MODE_VECTORS + mode, i));
        if (threadIdx.x == 0) moves[blockIdx.x * MODES + mode] = move;
    }
}

// `products` has the s of each probe.
extern "C" __global__ void __launch_bounds__(DENSE_THREADS, DENSE_BLOCKS)
find_gains(const real* __restrict__ given_rule, int n, const int* __restrict__ lengths, real* masses, real* modes, int* bins,
           const real* __restrict__ moves, const real* __restrict__ products, real* __restrict__ gains) {
    const Rule& rule = *reinterpret_cast<const Rule*>(given_rule);
    Block block;
    const State state = state_of_source(n, lengths, masses, modes, bins);
    const real* s = products + index_t(blockIdx.x) * (1 + MODES) * n;
#pragma unroll 1
    for (int mode = 0; mode < MODES; ++mode) {
        const real factor = -rule.exponent / moves[blockIdx.x * MODES + mode];
        const real rate = Modes::project(block, state, MODES, [&](int i) {
            return log(at_least(s[index_t(1 + mode) * n + i], rule.tiny) / at_least(s[i], rule.tiny)) * factor;
        });
        if (threadIdx.x < MODES) Modes::gains()[mode * MODES + threadIdx.x] = rate;
    }
    Modes::rates_to_gains();
    FOR_OWN(entry, MODES * MODES) gains[index_t(blockIdx.x) * MODES * MODES + entry] = Modes::gains()[entry];
}
