// One block solves one pair from its cost to its value, and then goes on to the next pair of the same source.
//
// Only as many blocks are launched as the card holds at once, so each can have scratch of its own. They take runs from
// a queue until none is left. The file is built for one KERNEL and at most one of UNBALANCED, SCALING and FIXED.
// BOUNDED is a kind of SCALING.

#include "pair/bounded.cuh"
#include "pair/grid_kernel.cuh"
#include "pair/log_grid_kernel.cuh"
#include "pair/loops.cuh"
#include "pair/matrix_kernel.cuh"
#include "pair/point_kernel.cuh"
#include "pair/strip_kernel.cuh"

static_assert(Block::BYTES + Modes::BYTES == FIXED_SHARED_BYTES, "the host must know what comes before the arena");

// `terms` has a row of `width` for each target from `first_target` on, and `basis` has one for each mode. Each is empty
// unless its `has_` argument says otherwise. `potentials` has a row of `potentials_width` for each result, which is 0
// if they are not wanted. A row is in the order of the source's support, or `by_bin`.
//
// For POINTS, `terms` has a row for each result instead, with g on the target's summary, and the summaries are the rows
// of the targets from `first_target` on. A `width` of 0 stands for g = 0. With no terms, reg is lowered in steps.
extern "C" __global__ void __launch_bounds__(PAIR_THREADS, 1)
solve_pairs(const real* __restrict__ given_rules, int max_iter, const real* __restrict__ kernel_numbers,
            const int* __restrict__ kernel_shape, const index_t* __restrict__ source_starts,
            const int* __restrict__ source_bins, const real* __restrict__ source_masses,
            const double* __restrict__ source_totals, const index_t* __restrict__ target_starts,
            const int* __restrict__ target_bins, const real* __restrict__ target_masses,
            const double* __restrict__ target_totals, const real* __restrict__ resistances, int has_resistances,
            const int* __restrict__ given_runs, int run_count,
            const real* __restrict__ run_offsets, const int* __restrict__ listed_targets,
            const int* __restrict__ listed_outputs, const real* __restrict__ listed_offsets,
            const real* __restrict__ terms, int has_terms, const real* __restrict__ basis, int has_basis, index_t width,
            int first_target, int* runs_taken, int shared_bytes, real* scratch, index_t scratch_bytes,
            double* __restrict__ values, int* __restrict__ n_iter, real* __restrict__ potentials,
            index_t potentials_width, int by_bin) {
    const Rule* rules = reinterpret_cast<const Rule*>(given_rules);
    const Rule& rule = *rules;
    const Rows sources = {source_starts, source_bins, source_masses, source_totals};
    const Rows targets = {target_starts, target_bins, target_masses, target_totals};
    Block block;
    KERNEL kernel(kernel_numbers, kernel_shape);

    for (;;) {
        const int number = block.from_first_thread(threadIdx.x == 0 ? atomicAdd(runs_taken, 1) : 0);
        if (number >= run_count) return;
        const Run& run = reinterpret_cast<const Run*>(given_runs)[number];
        const Row source(sources, run.source);
        Pack* own_scratch = reinterpret_cast<Pack*>(scratch) + blockIdx.x * (scratch_bytes / 16);
        Arena arena = {FIXED_SHARED_BYTES / 16, shared_bytes / 16, scratch_bytes / 16, own_scratch};
        const State& state = kernel.make_state(arena, source);
        kernel.place_source(state, source);
        const real* own_resistances = SECOND_ORDER && has_resistances ? resistances + source_starts[run.source] : nullptr;
        PairLoop<KERNEL> loop = {block, kernel, state, runs_taken, own_resistances};
        real scale = real(FIRST_SCALE);
        bool has_modes = false;
        bool last_was_solved = false;

#pragma unroll 1
        for (int k = run.first; k < run.end; ++k) {
            const int target_row = listed_targets[k];
            const index_t output = run.output + listed_outputs[k];
            Outcome outcome = {SOLVED, 0, 0};
            if (target_row >= run.least_target) {
                const Row target(targets, target_row);
                const PairTerms pair_terms = {run_offsets[number] + listed_offsets[k], source_totals + run.source,
                                              target_totals + target_row};
                kernel.allocate(arena, state, target);
                if constexpr (BOUNDED) {
                    outcome = search_scale(loop, scale, target, pair_terms, rules, max_iter);
                } else if constexpr (ABSORBS) {
                    const bool has_start = POINTS && has_terms;
                    const real* g = width ? terms + output * width : nullptr;
                    if (has_start) loop.absorb_start(Row(targets, first_target + target_row), g, rule);
                    outcome = loop.converge_by_scaling(target, pair_terms, rules, max_iter, has_start);
                } else if constexpr (FIXED) {
                    const PairInfo pair = kernel.fill(block, state, target, 1, rule);
                    outcome = loop.run_fixed(source, pair, pair_terms.offset, rule, max_iter);
                } else {
                    const PairInfo pair = kernel.fill(block, state, target, 1, rule);
                    if (!has_terms || !last_was_solved) loop.cold_start();
                    if (has_terms) loop.warm_start(terms + (target_row - first_target) * width, has_modes * MODE_TRIES, rule);
                    outcome = loop.converge(pair, pair_terms, rule, max_iter);
                }
                if (outcome.status == CANCELLED) return;
                last_was_solved = outcome.status == SOLVED;

                if (!FIXED && potentials_width) {
                    __syncthreads();
                    FOR_OWN(i, source.size) {
                        const int place = kernel.place_of(i, source.bins[i]);
                        const real f = state(F, place) + (ABSORBS ? state.other(ABSORBED, place) : 0);
                        potentials[output * potentials_width + (by_bin ? source.bins[i] : i)] = last_was_solved ? f : 0;
                    }
                    __syncthreads();
                }
                if (WARM && has_basis && !has_modes && last_was_solved && run.end - k > MIN_PAIRS) {
                    Modes::find(block, kernel, state, basis, width, rule);
                    has_modes = true;
                }
            }
            if (threadIdx.x == 0) {
                values[output] = outcome.value;
                n_iter[output] = outcome.n_iter;
            }
        }
    }
}
