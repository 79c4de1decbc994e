// What a pair keeps in global memory from one launch to the next.

#include "pair/loops.cuh"

// The numbers of a target that stage.py computes.
struct TargetNumbers {
    double total, shift, cost_range, max_cost;
};

// What the host reads at the end.
struct Result {
    double value, n_iter, ratio;
};

struct Progress {
    double source_total, target_total;
    PairInfo info;
    real offset;
    int source;

    int n_iter;
    int halved_at;  // The iteration in which the error last halved.
    real best_error;
    real ratio;  // The estimate of the transport cost over the dual.
    real u_total;  // Only a fixed number of iterations needs it.
    Iterate found, judged;
    Stepper stepper;
    real gram[WARP];  // Each lane's entry of the stepper.
};

static_assert(sizeof(Progress) <= 8 * PROGRESS_WORDS, "launch.py must know the size of a pair's progress");
static_assert(FREQUENT_FIELDS == STATE_FIELDS, "launch.py must know the size of a pair's state");

// The parameters with which most kernels begin. Block k has row k of each product, and the pair `listed[k]`.
#define PART_PARAMETERS                                                                                              \
    const real* __restrict__ given_rule, const int* __restrict__ listed, int n, int m, int max_iter, int is_coarse, \
        real* states, double* all_progress, int* statuses, double* results

#define THIS_PAIR Pair(given_rule, listed[blockIdx.x], n, m, max_iter, is_coarse, states, all_progress, statuses, results)

// Every thread reads what it needs of a pair's progress and status before a barrier, and only then may one write them.
struct Pair {
    const Rule& rule;
    int max_iter;
    bool is_coarse;  // Whether the products are. No value is taken from such products.
    State state;
    real* v;  // That of the iteration in which the pair became READY.
    Progress& progress;
    int& status;
    Result& result;

    INLINE Pair(const real* given_rule, index_t number, int n, int m, int max_iter, int is_coarse, real* states,
                double* all_progress, int* statuses, double* results)
        : rule(*reinterpret_cast<const Rule*>(given_rule)),
          max_iter(max_iter),
          is_coarse(is_coarse),
          state(n, nullptr, nullptr, states + number * (index_t(FREQUENT_FIELDS) * n + m), nullptr),
          v(state.frequent + index_t(FREQUENT_FIELDS) * n),
          progress(*reinterpret_cast<Progress*>(all_progress + number * PROGRESS_WORDS)),
          status(statuses[number]),
          result(reinterpret_cast<Result*>(results)[number]) {}

    INLINE PairTerms terms() const { return {progress.offset, &progress.source_total, &progress.target_total}; }

    // The status of a pair that has not converged. The last iteration is kept for products that are not coarse.
    INLINE int status_after(int n_iter) const {
        if (is_coarse) return n_iter + 1 < max_iter ? RUNNING : PAUSED;
        return n_iter < max_iter ? RUNNING : FAILED;
    }

    INLINE int status_if_accurate() const { return is_coarse ? PAUSED : SOLVED; }
};

// The row of a product that belongs to this block.
template <typename T> INLINE T* own_row(T* rows, int length) { return rows + index_t(blockIdx.x) * length; }

// What `PairLoop` needs of a kernel to find a value.
struct StoredPlan {
    int m;
    const real* v;
    const real* costs;  // From `costs_to_targets`.

    INLINE real transport_cost(const State&) const {
        LongSum sum;
        FOR_OWN(j, m) sum.add(costs[j] * v[j]);
        return sum.total;
    }
};
