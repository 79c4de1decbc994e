// K between two large samples, computed once for both halves of an iteration.
//
// The block takes a *strip* of a few target points at a time. A thread computes the strip's entries for a pack of
// source points, the block adds them up to the strip's t, and the thread then uses the same entries for s. Its last
// pack's entries wait in registers. Those of any earlier pack wait in shared memory, in the *store*.

#include "pair/point_kernel.cuh"

static_assert(STRIP_POINTS == SUMS, "one round of sums must give a strip's t");

struct StripKernel : PointKernel {
    enum { TOTALS = STRIP_POINTS, EXCESSES, STORE_ROWS };
    static_assert(STORE_ROWS == STORE_ARRAYS, "the host must know the size of the store");

    Block* block;
    int packs, stored;  // The number of the source's packs, and of those that are some thread's earlier ones.
    Pack* store;
    bool has_strips;

    using PointKernel::PointKernel;

    // A pair takes two sweeps after all if most of the warps would have no pack, or if its store does not fit.
    INLINE void allocate(Arena arena, const State& state, const Row& row) {
        packs = (state.n + PACK - 1) / PACK;
        stored = at_least(packs - int(blockDim.x), 0);
        has_strips = 2 * packs + WARP > blockDim.x && arena.has_shared<Pack>(index_t(STORE_ROWS) * stored);
        store = arena.in_shared<Pack>(has_strips ? STORE_ROWS * stored : 0);
        PointKernel::allocate(arena, state, row);
    }

    INLINE PairInfo fill(Block& given_block, const State& state, const Row& row, real given_scale, const Rule& rule) {
        block = &given_block;
        return PointKernel::fill(given_block, state, row, given_scale, rule);
    }

    // The store has a row for each target point of the strip, and then two for the sums.
    INLINE Pack& in_store(int row, int pack) const { return store[row * stored + pack]; }

    // Compute the entries of a pack in the strip that begins at `first`, and add their terms to the strip's t.
    INLINE void compute_entries(const State& state, int pack, int first, Pack (&entries)[STRIP_POINTS],
                                real (&products)[STRIP_POINTS]) const {
        real costs[PACK][STRIP_POINTS] = {};
        compute_tile(first_term(source, pack * PACK), first_term(target, first), costs);
        const Pack u = reinterpret_cast<const Pack*>(state.u)[pack];
        const Pack source_shifts = reinterpret_cast<const Pack*>(source.shifts)[pack];
        real target_shifts[STRIP_POINTS];
        load_packs(target.shifts + first, target_shifts);
#pragma unroll
        for (int at = 0; at < PACK * STRIP_POINTS; ++at) {
            const int i = at % PACK;
            const int j = at / PACK;
            entries[j].at[i] = entry_of(costs[i][j], scale, source_shifts.at[i], target_shifts[j]);
            products[j] = fma(entries[j].at[i], u.at[i], products[j]);
        }
    }

    // Add a strip's terms to the long sums of a pack's s.
    INLINE static void add_to_s(const Pack (&entries)[STRIP_POINTS], const real (&scalings)[STRIP_POINTS], Pack& totals,
                                Pack& excesses) {
#pragma unroll
        for (int i = 0; i < PACK; ++i) {
            real part = 0;
#pragma unroll
            for (int j = 0; j < STRIP_POINTS; ++j) part = fma(entries[j].at[i], scalings[j], part);
            LongSum sum = {totals.at[i], excesses.at[i]};
            sum.add(part);
            totals.at[i] = sum.total;
            excesses.at[i] = sum.excess;
        }
    }

    // `totals` and `excesses` are those of the thread's last pack.
    INLINE void add_strip(const State& state, int first, Pack& totals, Pack& excesses, const Rule& rule) const {
        const int own_j = first + lane() % STRIP_POINTS;
        const real mass = b[own_j];
        Pack entries[STRIP_POINTS] = {};  // If a thread could leave them unset, they would hold registers everywhere.
        real products[STRIP_POINTS] = {};
        FOR_OWN(pack, packs) {
            compute_entries(state, pack, first, entries, products);
            if (pack >= stored) break;
#pragma unroll
            for (int j = 0; j < STRIP_POINTS; ++j) in_store(j, pack) = entries[j];
        }
        const real own_t = block->totals(products);
        if (threadIdx.x < STRIP_POINTS) t[own_j] = own_t;
        const real own_v = TargetSums().fit(mass, own_t, rule);
        real scalings[STRIP_POINTS];
#pragma unroll
        for (int j = 0; j < STRIP_POINTS; ++j) scalings[j] = from_lane(own_v, j);
        add_to_s(entries, scalings, totals, excesses);
        FOR_OWN(pack, stored) {
#pragma unroll
            for (int j = 0; j < STRIP_POINTS; ++j) entries[j] = in_store(j, pack);
            Pack stored_totals = in_store(TOTALS, pack);
            Pack stored_excesses = in_store(EXCESSES, pack);
            add_to_s(entries, scalings, stored_totals, stored_excesses);
            in_store(TOTALS, pack) = stored_totals;
            in_store(EXCESSES, pack) = stored_excesses;
        }
    }

    // From u, compute t, v and s.
    INLINE TargetSums iterate(const State& state, const Rule& rule) const {
        if (!has_strips) return PointKernel::iterate(state, rule);
        Pack totals = {};
        Pack excesses = {};
        FOR_OWN(pack, stored) {
            in_store(TOTALS, pack) = totals;
            in_store(EXCESSES, pack) = excesses;
        }
        __syncthreads();
#pragma unroll 1
        for (int first = 0; first < target.size; first += STRIP_POINTS) add_strip(state, first, totals, excesses, rule);
        Pack* s = reinterpret_cast<Pack*>(&state(S, 0));
        FOR_OWN(pack, packs) {
            if (pack < stored) s[pack] = in_store(TOTALS, pack);
            if (pack >= stored) s[pack] = totals;
        }
        __syncthreads();
        TargetSums sums;
        FOR_OWN(j, round_up(target.size, WARP)) v[j] = j < target.size ? sums.fit(b[j], t[j], rule) : 0;
        return sums;
    }
};
