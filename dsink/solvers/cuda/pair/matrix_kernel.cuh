// K as a matrix on a pair's two supports. As much as fits is in shared memory, and the rest is streamed from scratch.
//
// It is stored in *strips* of PACK columns, with one pack for each row. A thread takes a whole column for K'u and a
// whole row for K v, so a product needs no sum across threads. In a row, the threads of a warp read neighbouring packs.
// In a column they read from different strips, and the strips' odd height puts those in different banks.

#include "pair/state.cuh"

constexpr int SHORT_SUM = 64;  // A product's terms are added plainly this many at a time, in PACK separate sums.

INLINE real total_of(const Pack& sums) {
    real sum = sums.at[0];
#pragma unroll
    for (int k = 1; k < PACK; ++k) sum += sums.at[k];
    return sum;
}

struct MatrixKernel {
    const real* __restrict__ cost;  // A block of C, in which the rows' bins are positions.
    index_t width;
    int m, height, strips, resident_strips;
    const int* target_bins;
    real *b, *v;
    Pack *resident, *streamed;

    INLINE MatrixKernel(const real* numbers, const int* shape) : cost(numbers), width(shape[0]) {}

    INLINE int places(const Row& source) const { return source.size; }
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

    // Several loads are started before any is used, since each takes hundreds of cycles.
    INLINE void gather(const State& state, int bin, int first_row, real (&costs)[ROW_GROUP]) const {
#pragma unroll
        for (int k = 0; k < ROW_GROUP; ++k) costs[k] = cost[state.bins[first_row + k] * width + bin];
    }

    // Become the kernel of the cost `scale * C - absorbed`. Each column's least cost is taken out, so that its largest
    // entry is 1.
    INLINE PairInfo fill(Block& block, const State& state, const Row& target, real scale, const Rule& rule) {
        LongSum shifts;
        real widest = 0;
        real highest = 0;
        __syncthreads();
        FOR_OWN(j, strips * PACK) {
            const int bin = target_bins[j < m ? j : 0];
            real* entries = column(j);
            real shift = real(infinity());
            real low = real(infinity());
            real high = 0;
#pragma unroll 1
            for (int row = 0; row < state.stride; row += ROW_GROUP) {
                real costs[ROW_GROUP];
                gather(state, bin, row, costs);
#pragma unroll
                for (int k = 0; k < ROW_GROUP; ++k) {
                    const int i = row + k < state.n ? row + k : 0;
                    const real reduced = SCALING ? fma(scale, costs[k], -state.other(ABSORBED, i)) : costs[k];
                    entries[(row + k) * PACK] = reduced;
                    shift = fmin(shift, reduced);
                    low = fmin(low, costs[k]);
                    high = fmax(high, costs[k]);
                }
            }
            const bool is_reachable = low < real(infinity());
            shift = is_reachable ? shift : 0;
#pragma unroll 4
            for (int i = 0; i < state.stride; ++i) {
                const real entry = exp(shift - entries[i * PACK]);
                entries[i * PACK] = entry < rule.tiny ? 0 : entry;
            }
            const real mass = j < m ? target.masses[j] : 0;
            // If the pair is unbalanced, a shift changes how much mass its bin receives.
            b[j] = UNBALANCED ? mass * exp(-shift / (rule.rho_over_reg + 1)) : mass;
            shifts.add(mass * shift);
            widest = fmax(widest, is_reachable ? high - low : high);
            highest = fmax(highest, high);
        }
        const real cost_range = at_most(scale * block.largest(widest), rule.max_cost_range);
        const real max_cost = UNBALANCED ? at_most(block.largest(highest), rule.max_cost) : 0;
        return {m, block.total(shifts.total), cost_range, max_cost};
    }

    // Entry j of K'u.
    INLINE real down_column(const State& state, int j) const {
        const real* entries = column(j);
        LongSum sum;
#pragma unroll 1
        for (int first = 0; first < state.stride; first += SHORT_SUM) {
            const int end = at_most(first + SHORT_SUM, state.stride);
            Pack sums = {};
#pragma unroll 4
            for (int row = first; row < end; row += PACK) {
                const Pack u = *reinterpret_cast<const Pack*>(state.u + row);
#pragma unroll
                for (int k = 0; k < PACK; ++k) sums.at[k] += entries[(row + k) * PACK] * u.at[k];
            }
            sum.add(total_of(sums));
        }
        return sum.total;
    }

    // Add the terms of one entry of K v from `count` strips that lie one after another.
    INLINE void along_row(const Pack* entries, const Pack* scalings, int count, LongSum& sum) const {
#pragma unroll 1
        for (int first = 0; first < count; first += SHORT_SUM / PACK) {
            const int end = at_most(first + SHORT_SUM / PACK, count);
            Pack sums = {};
#pragma unroll 4
            for (int which = first; which < end; ++which) {
                const Pack entry = entries[index_t(which) * height];
                const Pack scaling = scalings[which];
#pragma unroll
                for (int k = 0; k < PACK; ++k) sums.at[k] += entry.at[k] * scaling.at[k];
            }
            sum.add(total_of(sums));
        }
    }

    // From u, compute t, v and s.
    INLINE TargetSums iterate(const State& state, const Rule& rule) const {
        TargetSums sums;
        __syncthreads();
        FOR_OWN(j, strips * PACK) v[j] = sums.fit(b[j], down_column(state, j), rule);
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

    // This thread's part of <u K v, C>. Reading C again costs less than the shared memory that would keep it.
    INLINE real transport_cost(const State& state) const {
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
