// What a block keeps about its source and its pair. The letters are those of stopping.py.

#include "pair/arena.cuh"

constexpr bool ABSORBS = SCALING || (POINTS && !FIXED);  // Whether a part of f is moved into the kernel.
constexpr bool WARM = !ABSORBS && !FIXED;  // Whether a pair can start from the one before it.

// The fields of rule.py's `Rule`, in the order in which launch.py packs them.
struct Rule {
    real transport, relative, absolute, max_marginal_error, max_cost_range;
    real tiny, rounding, max_potential, dual_rounding;
    real patience, max_cost, rho_over_reg, has_product_term, exponent, max_kl;
};

// Rows in CSR form. The masses of a row sum to 1, and `totals` has what they summed to before.
struct Rows {
    const index_t* starts;
    const int* bins;
    const real* masses;
    const double* totals;
};

// One row, on its support.
struct Row {
    int size;
    const int* bins;
    const real* masses;

    INLINE Row(const Rows& rows, int which)
        : size(int(rows.starts[which + 1] - rows.starts[which])),
          bins(rows.bins + rows.starts[which]),
          masses(rows.masses + rows.starts[which]) {}
};

// A source, and the part of the list of targets that it meets. runs.py explains the fields.
struct Run {
    int source, first, end, least_target, output;
};

// The fields that every iteration uses. PLAIN is the plain step from the last f that was accepted, and STEP is the same
// step preconditioned. The changes are two ring buffers.
enum { A, F, S, PLAIN, STEP, RESIDUAL, STEP_CHANGES, RESIDUAL_CHANGES = STEP_CHANGES + HISTORY };
constexpr int FREQUENT_FIELDS = RESIDUAL_CHANGES + HISTORY;

// The other fields. TERM is the target's term of a warm start, and ABSORBED is the part of f that is in the kernel.
enum { TERM, ABSORBED, PREVIOUS_F, MODE_VECTORS, RARE_FIELDS = MODE_VECTORS + MODES };

static_assert(FREQUENT_FIELDS + RARE_FIELDS + 2 == SOURCE_ARRAYS, "the host must know the size of a source's state");

// The arrays that have an entry for each *place* of the source. The kernel says which bin is at which place.
struct State {
    int n, stride;
    real* u;  // It is padded with zeros, as far as `stride`.
    int* bins;
    real* frequent;
    real* history;  // The changes. They are the end of `frequent`, unless a kernel has put them elsewhere.
    real* rare;
    real* masses;  // In the dense solver, these are the fields A and S. Its pairs share the one and are given the other.
    real* products;

    // K is read more often than these are, so they leave it most of the shared memory.
    INLINE State(Arena& arena, int places) : n(places), stride(round_up(places, ROW_GROUP)) {
        u = arena.take<real>(stride, 3);
        bins = arena.take<int>(stride, 16);
        frequent = arena.take<real>(index_t(FREQUENT_FIELDS) * stride, 4);
        history = frequent + index_t(STEP_CHANGES) * stride;
        rare = arena.in_scratch<real>(index_t(RARE_FIELDS) * stride);
        FOR_OWN(i, stride) u[i] = 0;
    }

    // A state in arrays that are given.
    INLINE State(int places, real* u, int* bins, real* frequent, real* rare)
        : n(places), stride(places), u(u), bins(bins), frequent(frequent),
          history(frequent + index_t(STEP_CHANGES) * places), rare(rare) {}

    INLINE real& operator()(int field, int i) const {
        if (IN_PARTS && (field == A || field == S)) return (field == A ? masses : products)[i];
        return frequent[field * stride + i];
    }

    INLINE real& change(int field, int i) const { return history[(field - STEP_CHANGES) * stride + i]; }
    INLINE real& other(int field, int i) const { return rare[field * stride + i]; }

    INLINE void set_potential(int i, real f, const Rule& rule) const {
        f = at_most(at_least(f, -rule.max_potential), rule.max_potential);
        (*this)(F, i) = f;
        u[i] = (*this)(A, i) * exp(f);
    }

    // The range of `number(i)` over the places with mass.
    template <typename Number> INLINE real range_of(Block& block, Number number) const {
        real highest = real(-infinity());
        real highest_negated = real(-infinity());
        FOR_OWN(i, n) {
            if ((*this)(A, i) == 0) continue;
            highest = fmax(highest, number(i));
            highest_negated = fmax(highest_negated, -number(i));
        }
        return block.largest(highest) + block.largest(highest_negated);
    }
};

// The numbers that describe a pair's kernel.
struct PairInfo {
    int m;       // The number of target bins in a product.
    real shift;  // The part of the dual that was taken out of the kernel.
    real cost_range;
    real max_cost;  // Of an unbalanced pair. No finite cost between its supports is higher.
};

// What a thread gathers from its target bins in an iteration.
struct TargetSums {
    real v_total = 0;
    LongSum b_dot_g;  // If the pair is unbalanced, this is the plan's mass instead.

    // Returns the v that is best for this t.
    INLINE real fit(real b, real t, const Rule& rule) {
        t = at_least(t, rule.tiny);
        const real received = UNBALANCED ? b * exp(log(t) / (rule.rho_over_reg + 1)) : b;
        b_dot_g.add(UNBALANCED ? received : -b * log(t));
        const real v = received / t;
        v_total += v;
        return v;
    }
};
