// K as a matrix on a pair's two supports. As much as fits is in shared memory, and the rest is streamed from scratch.
//
// It is stored in *strips* of PACK columns, with one pack for each row. A thread takes a whole column for K'u and a
// whole row for K v, so a product needs no sum across threads. In a row, the threads of a warp read neighbouring packs.
// In a column they read from different strips, and the strips' odd height puts those in different banks.

#include "pair/state.cuh"

// A loop takes a group of this many entries at a time, so that their loads overlap. A group's terms are added plainly.
constexpr int GATHER_GROUP = 2 * ROW_GROUP;
constexpr int COLUMN_GROUP = 4 * ROW_GROUP * sizeof(float) / sizeof(real);
constexpr int STRIP_GROUP = 4;

// The usual job is balanced and in float32. It has two short cuts, which `fill` and `transport_cost` describe.
constexpr bool HAS_SHORT_CUTS = WARM && !UNBALANCED && sizeof(real) == sizeof(float);
constexpr real MAX_UNSHIFTED_COST = 48;  // The scalings' product is then under e^48, so underflow hides no mass.
constexpr real SMALLEST_ENTRY = real(2e-38);  // It stands for 0 in a logarithm.

template <int COUNT> struct Group {
    static constexpr int size = COUNT;
};

// Call `work(first, group)` on groups of MOST, and then on halved ones for the rest. `end` is a multiple of LEAST.
template <int MOST, int LEAST, typename Work> INLINE void in_groups(int end, Work work, int first = 0) {
#pragma unroll 1
    for (; first + MOST <= end; first += MOST) work(first, Group<MOST>());
    if constexpr (MOST > LEAST) in_groups<MOST / 2, LEAST>(end, work, first);
}

INLINE real total_of(const Pack& sums) {
    real sum = sums.at[0];
#pragma unroll
    for (int k = 1; k < PACK; ++k) sum += sums.at[k];
    return sum;
}

struct MatrixKernel {
    const real* __restrict__ cost;  // A block of C, in which the rows' bins are positions.
    unsigned row_bytes;
    int m, height, strips, resident_strips;
    const int* target_bins;
    real *b, *v;
    Pack *resident, *streamed;
    real own_shift;       // This thread's part of `PairInfo::shift`.
    bool has_costs_in_k;  // Whether log K gives C as accurately as the stopping rule assumes.

    INLINE MatrixKernel(const real* numbers, const int* shape) : cost(numbers), row_bytes(shape[0] * sizeof(real)) {}

    INLINE State make_state(Arena& arena, const Row& source) const { return State(arena, source.size); }
    INLINE int place_of(int number, int) const { return number; }

    // The padding repeats the first bin, so that its costs can be read.
    INLINE void place_source(const State& state, const Row& source) const {
        FOR_OWN(i, state.stride) {
            state.bins[i] = source.bins[i < state.n ? i : 0];
            state(A, i) = i < state.n ? source.masses[i] : 0;
        }
    }

    INLINE void allocate(Arena arena, const State& state, const Row& target) {
        m = target.size;
        target_bins = target.bins;
        strips = (m + PACK - 1) / PACK;
        height = state.stride + 1;
        v = arena.take<real>(strips * PACK);
        b = arena.take<real>(strips * PACK, 16);
        resident_strips = at_most(arena.shared_left() / height, strips);
        resident = arena.take<Pack>(resident_strips * height);
        streamed = arena.in_scratch<Pack>(index_t(strips - resident_strips) * height);
    }

    INLINE Pack* strip(int which) const {
        return which < resident_strips ? resident + which * height : streamed + index_t(which - resident_strips) * height;
    }

    // The entry of row i is at i * PACK.
    INLINE real* column(int j) const { return strip(j / PACK)->at + j % PACK; }

    // The costs from some rows to one bin. With unsigned factors, an address takes one instruction.
    template <int COUNT> INLINE void gather(const State& state, int bin, int first_row, real (&costs)[COUNT]) const {
        struct __align__(16) Bins {
            unsigned at[COUNT];
        };
        const Bins rows = *reinterpret_cast<const Bins*>(state.bins + first_row);
        const char* top = reinterpret_cast<const char*>(cost + bin);
#pragma unroll
        for (int k = 0; k < COUNT; ++k)
            costs[k] = __ldg(reinterpret_cast<const real*>(top + size_t(rows.at[k]) * row_bytes));
    }

    // Turn a column of costs into one of K.
    INLINE void exponentiate(const State& state, real* entries, real shift, real tiny) const {
        in_groups<COLUMN_GROUP, ROW_GROUP>(state.stride, [&](int first, auto group) {
#pragma unroll
            for (int k = 0; k < group.size; ++k) {
                const real entry = quick_exp(shift - entries[(first + k) * PACK]);
                entries[(first + k) * PACK] = entry < tiny ? 0 : entry;
            }
        });
    }

    // Become the kernel of the cost `scale * C - absorbed`. Each column's least cost is taken out, so that its largest
    // entry is 1. Where every cost is small that is needless, and K is written in one pass.
    INLINE PairInfo fill(Block& block, const State& state, const Row& target, real scale, const Rule& rule) {
        const bool is_unshifted = HAS_SHORT_CUTS && rule.max_cost <= MAX_UNSHIFTED_COST;
        LongSum shifts;
        real widest = 0;
        real highest = 0;
        __syncthreads();
        FOR_OWN(j, strips * PACK) {
            const int bin = target_bins[j < m ? j : 0];
            const real mass = j < m ? target.masses[j] : 0;
            real* entries = column(j);
            real least_reduced = real(infinity());
            real low = real(infinity());
            real high = 0;
            in_groups<GATHER_GROUP, ROW_GROUP>(state.stride, [&](int first, auto group) {
                real costs[group.size];
                gather(state, bin, first, costs);
#pragma unroll
                for (int k = 0; k < group.size; ++k) {
                    const int i = first + k < state.n ? first + k : 0;
                    const real reduced = SCALING ? fma(scale, costs[k], -state.other(ABSORBED, i)) : costs[k];
                    entries[(first + k) * PACK] = is_unshifted ? quick_exp(-reduced) : reduced;
                    if (SCALING) least_reduced = fmin(least_reduced, reduced);
                    low = fmin(low, costs[k]);
                    high = fmax(high, costs[k]);
                }
            });
            const bool is_reachable = low < real(infinity());
            const real shift = !is_reachable || is_unshifted ? 0 : SCALING ? least_reduced : low;
            if (!is_unshifted) exponentiate(state, entries, shift, rule.tiny);
            // If the pair is unbalanced, a shift changes how much mass its bin receives.
            b[j] = UNBALANCED ? mass * exp(-shift / (rule.rho_over_reg + 1)) : mass;
            shifts.add(mass * shift);
            widest = fmax(widest, is_reachable ? high - low : high);
            highest = fmax(highest, high);
        }
        const real cost_range = at_most(scale * block.largest(widest), rule.max_cost_range);
        const real max_cost = UNBALANCED ? at_most(block.largest(highest), rule.max_cost) : 0;
        own_shift = shifts.total;
        has_costs_in_k = cost_range >= 1;
        return {m, block.total(own_shift), cost_range, max_cost};
    }

    // Entry j of K'u, with `term(entry)` in place of each entry of K.
    template <typename Term> INLINE real down_column(const State& state, int j, Term term) const {
        const real* entries = column(j);
        LongSum sum;
        in_groups<COLUMN_GROUP, ROW_GROUP>(state.stride, [&](int first, auto group) {
            Pack sums = {};
#pragma unroll
            for (int row = 0; row < group.size; row += PACK) {
                const Pack u = *reinterpret_cast<const Pack*>(state.u + first + row);
#pragma unroll
                for (int k = 0; k < PACK; ++k) sums.at[k] += term(entries[(first + row + k) * PACK]) * u.at[k];
            }
            sum.add(total_of(sums));
        });
        return sum.total;
    }

    // Add the terms of one entry of K v from `count` strips that lie one after another.
    INLINE void along_row(const Pack* entries, const Pack* scalings, int count, LongSum& sum) const {
        in_groups<STRIP_GROUP, 1>(count, [&](int first, auto group) {
            Pack sums = {};
#pragma unroll
            for (int which = 0; which < group.size; ++which) {
                const Pack entry = *entries;
                const Pack scaling = scalings[first + which];
                entries += unsigned(height);
#pragma unroll
                for (int k = 0; k < PACK; ++k) sums.at[k] += entry.at[k] * scaling.at[k];
            }
            sum.add(total_of(sums));
        });
    }

    // From u, compute t, v and s.
    INLINE TargetSums iterate(const State& state, const Rule& rule) const {
        TargetSums sums;
        __syncthreads();
        FOR_OWN(j, strips * PACK) v[j] = sums.fit(b[j], down_column(state, j, [](real entry) { return entry; }), rule);
        __syncthreads();
        const Pack* scalings = reinterpret_cast<const Pack*>(v);
        FOR_OWN(i, state.n) {
            LongSum sum;
            along_row(resident + i, scalings, resident_strips, sum);
            along_row(streamed + i, scalings + resident_strips, strips - resident_strips, sum);
            state(S, i) = sum.total;
        }
        return sums;
    }

    // This thread's part of <u K v, C>. No memory is spent on keeping C, and log K is quicker than reading it again.
    INLINE real transport_cost(const State& state) const {
        if constexpr (HAS_SHORT_CUTS)
            if (has_costs_in_k) return cost_by_logarithms(state);
        return cost_by_reading(state);
    }

    // C is a column's shift less log K, and the plan's column sums to b. The logarithm is off by about 3e-7.
    INLINE real cost_by_logarithms(const State& state) const {
        const auto times_logarithm = [](real entry) { return entry * __log2f(fmax(entry, SMALLEST_ENTRY)); };
        LongSum total;
        FOR_OWN(j, m) total.add(down_column(state, j, times_logarithm) * v[j]);
        return own_shift - total.total * (1 / LOG2_E);
    }

    INLINE real cost_by_reading(const State& state) const {
        LongSum total;
        FOR_OWN(j, m) {
            const real* entries = column(j);
            LongSum column_total;
#pragma unroll 1
            for (int row = 0; row < state.stride; row += ROW_GROUP) {
                real costs[ROW_GROUP];
                gather(state, target_bins[j], row, costs);
                real sum = 0;
#pragma unroll
                for (int k = 0; k < ROW_GROUP; ++k) {
                    const real entry = entries[(row + k) * PACK];
                    sum += (entry > 0 ? entry * costs[k] : 0) * state.u[row + k];  // A forbidden move adds 0, not NaN.
                }
                column_total.add(sum);
            }
            total.add(column_total.total * v[j]);
        }
        return total.total;
    }
};
