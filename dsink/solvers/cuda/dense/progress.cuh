// What a pair keeps in global memory from one launch to the next.

#include "dense/coarse.cuh"
#include "pair/measures.cuh"
#include "pair/step.cuh"

struct Progress {
    double source_total, target_total;
    PairInfo info;
    real offset;
    int target, output, n_iter;
    Iterate found;  // That with which it became READY.
    Policy policy;
    Stepper stepper;
    real gram[WARP];  // Each lane's entry of the stepper.
};

static_assert(sizeof(Progress) <= PROGRESS_NUMBERS * sizeof(real), "launch.py must know the size of a pair's progress");
static_assert(FREQUENT_FIELDS == STATE_FIELDS, "launch.py must know the size of a pair's state");

// The parameters with which a part's kernels begin. They end with the listing that a kernel fills.
#define PART_PARAMETERS                                                                                           \
    const real* __restrict__ given_rule, int n, int run_length, int max_iter, int is_coarse, int is_trimmed,      \
        const int* __restrict__ lengths, real* masses, real* states, real* all_progress, int* statuses, double* values, int* n_iters,              \
        int* next_counts, int* next_listed, int* next_targets, real* next_scalings, int next_capacity

#define PAIR_NUMBERED(number)                                                                                     \
    Pair{*reinterpret_cast<const Rule*>(given_rule), number, (number) / run_length, max_iter, bool(is_coarse),    \
         state_of(n, lengths[(number) / run_length], masses + index_t((number) / run_length) * n, states + index_t(number) * FREQUENT_FIELDS * n), \
         *reinterpret_cast<Progress*>(all_progress + index_t(number) * PROGRESS_NUMBERS), statuses[number],       \
         values, n_iters,                                                                                         \
         {is_trimmed ? (number) / run_length : 0, next_counts, next_listed, next_targets, next_scalings, next_capacity}}

// A source's pairs share its masses. Of its `n` places, only the first `length` take part.
INLINE State state_of(int n, int length, real* masses, real* fields) {
    State state(n, nullptr, nullptr, fields, nullptr);
    state.n = length;
    state.masses = masses;
    return state;
}

// The group of the next listing that a pair would join.
struct NextGroup {
    int number;
    int *counts, *listed, *targets;
    real* scalings;
    int capacity;
};

// Every thread reads what it needs of a pair's progress and status before a barrier, and only then may one write them.
struct Pair {
    const Rule& rule;
    int number, run, max_iter;
    bool is_coarse;  // Whether the products are.
    State state;
    Progress& progress;
    int& status;
    double* values;
    int* n_iters;
    NextGroup next;

    INLINE PairTerms terms() const { return {progress.offset, &progress.source_total, &progress.target_total}; }

    // Take a row of the next listing, which becomes the state's u.
    INLINE void join(Block& block, int target) {
        const int taken = block.from_first_thread(threadIdx.x == 0 ? atomicAdd(next.counts + next.number, 1) : 0);
        const index_t row = index_t(next.number) * next.capacity + taken;
        state.u = next.scalings + row * state.stride;
        if (threadIdx.x == 0) {
            next.listed[row] = number;
            next.targets[row] = target;
        }
    }

    // A rounded u is as good an iterate as any, so f is moved to match it.
    INLINE void round_scaling() const {
        if (!is_coarse) return;
        FOR_OWN(i, state.n) {
            const real exact = state.u[i];
            state.u[i] = coarsened(exact);
            state(F, i) += quick_ratio(state.u[i] - exact, at_least(exact, rule.tiny));
        }
    }

    // Join the next listing with the f that is in place.
    INLINE void rejoin(Block& block, int target) {
        join(block, target);
        FOR_OWN(i, state.n) state.set_potential(i, state(F, i), rule);
        round_scaling();
    }

    // What becomes of the policy's `status`. A pair that coarse products cannot finish is left for fine ones, and so is
    // its last iteration. They give an unbalanced pair no value, since their rounding is not charged to its rule.
    INLINE int limited(int status, int n_iter) const {
        if (!is_coarse) return status == RUNNING && n_iter >= max_iter ? FAILED : status;
        const bool is_stopped = status == FAILED || (status == RUNNING && n_iter + 1 >= max_iter);
        return is_stopped || (UNBALANCED && status == READY) ? PAUSED : status;
    }
};
