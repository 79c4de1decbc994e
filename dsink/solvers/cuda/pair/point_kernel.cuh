// K between two samples that have their own points. It is never stored: each product computes it again.
//
// The source's shifts are the absorbed f, and each target point's shift makes its largest entry 1. So a product is a
// log-sum-exp whose maxima are known, and it takes one exponential for an entry.

#include "pair/point_costs.cuh"

constexpr real PADDING_SHIFT = real(LOG_OF_ZERO);  // It makes an entry of K zero.

struct PointKernel : PointCosts {
    Sample source, target;
    const Row* source_row;
    real *b, *t, *v;
    real scale;
    bool is_symmetric;  // Whether the two samples are the same.

    using PointCosts::PointCosts;

    INLINE State make_state(Arena& arena, const Row& row) const { return State(arena, row.size); }
    INLINE int place_of(int number, int) const { return number; }

    INLINE void place_source(const State& state, const Row& row) {
        source_row = &row;
        FOR_OWN(i, state.n) state(A, i) = row.masses[i];
    }

    // The arrays come in the order of how often they are read. The target's also serve its summary, which is no larger.
    INLINE void allocate(Arena arena, const State& state, const Row& row) {
        const int n = round_up(state.n, WARP);
        const int m = round_up(row.size, WARP);
        source.panels = arena.take<real>(index_t(n) * terms);
        target.panels = arena.take<real>(index_t(m) * terms);
        source.shifts = arena.take<real>(n);
        target.shifts = arena.take<real>(m);
        v = arena.take<real>(m);
        b = arena.take<real>(m);
        t = arena.take<real>(m);
        centre = arena.take<double>(features);
        __syncthreads();
        centre_on(*source_row);
        __syncthreads();
        place_points(source, *source_row, true);
    }

    // Set ABSORBED to the plain step from a potential g on the target's summary. If `g` is null, it stands for 0.
    INLINE void absorb_start(const State& state, const Row& summary, const real* g, const Rule& rule) {
        place_points(target, summary, false);
        FOR_OWN(j, round_up(summary.size, WARP)) {
            target.shifts[j] = j >= summary.size ? PADDING_SHIFT : g ? g[j] : 0;
            v[j] = j < summary.size ? summary.masses[j] : 0;
        }
        sweep<Extremes>(source, target, v, 1, [&](int i, const Extremes& found) { source.shifts[i] = found.shift; });
        sweep<Product<false>>(source, target, v, 1, [&](int i, const Product<false>& s) {
            const real soft_minimum = source.shifts[i] - log(at_least(s.sum.total, rule.tiny));
            if (i < state.n) state.other(ABSORBED, i) = rule.exponent * soft_minimum;
        });
    }

    // An unbalanced source gives up mass as its f rises, so ABSORBED goes into a too. That a is made to sum to 1.
    INLINE void absorb_into_masses(Block& block, const State& state, real r) const {
        real negated_least = real(-infinity());
        FOR_OWN(i, state.n) negated_least = fmax(negated_least, -state.other(ABSORBED, i));
        negated_least = block.largest(negated_least);
        LongSum kept;
        FOR_OWN(i, state.n) kept.add(source_row->masses[i] * exp(-(state.other(ABSORBED, i) + negated_least) / r));
        const real constant = r * log(block.total(kept.total));
        FOR_OWN(i, state.n) {
            state.other(ABSORBED, i) = state.other(ABSORBED, i) + negated_least + constant;
            state(A, i) = source_row->masses[i] * exp(-state.other(ABSORBED, i) / r);
        }
    }

    INLINE bool is_source(Block& block, const Row& row) const {
        if (row.size != source.size) return false;
        bool differs = false;
        FOR_OWN(i, row.size) {
            differs |= row.masses[i] != source_row->masses[i];
#pragma unroll 1
            for (int k = 0; k < features && !differs; ++k) differs = point(row, i)[k] != point(*source_row, i)[k];
        }
        return block.largest(differs) == 0;
    }

    // What stands for the cost range in the bound on a self term's error. cpu/loops/symmetric.py derives it.
    INLINE real self_term_range(Block& block, const Row& row) const {
        real rarity = 0;
        real spread = 0;
        FOR_OWN(j, row.size) {
            const real* coordinates = first_term(target, j);
            rarity = fmax(rarity, -log(row.masses[j]));
#pragma unroll 1
            for (int k = 0; k < features; ++k) spread += row.masses[j] * coordinates[k * WARP] * coordinates[k * WARP];
        }
        spread = block.total(spread);
        const bool is_squared = form == SQUARES || form == PRODUCTS;
        return log(real(row.size)) + block.largest(rarity) + 2 * (is_squared ? spread : quick_root(spread * features));
    }

    // Become the kernel of the cost `scale * C - absorbed`.
    INLINE PairInfo fill(Block& block, const State& state, const Row& row, real given_scale, const Rule& rule) {
        scale = given_scale;
        __syncthreads();
        place_points(target, row, false);
        if (UNBALANCED) absorb_into_masses(block, state, rule.rho_over_reg);
        FOR_OWN(i, round_up(state.n, WARP))
            source.shifts[i] = i >= state.n ? PADDING_SHIFT : FIXED ? 0 : state.other(ABSORBED, i) / rule.exponent;

        LongSum shifts;
        real widest = 0;
        real highest = 0;
        sweep<Extremes>(target, source, state.u, scale, [&](int j, const Extremes& found) {
            const real mass = j < row.size ? row.masses[j] : 0;
            target.shifts[j] = found.shift;
            // If the pair is unbalanced, a shift changes how much mass its point receives.
            b[j] = UNBALANCED ? mass * exp(-found.shift / (rule.rho_over_reg + 1)) : mass;
            shifts.add(mass * found.shift);
            widest = fmax(widest, found.high - found.low);
            highest = fmax(highest, found.high);
        });
        real cost_range = scale * block.largest(widest);
        is_symmetric = !FIXED && is_source(block, row);
        if (!UNBALANCED && is_symmetric && !rule.transport)
            cost_range = at_most(cost_range, self_term_range(block, row));
        return {row.size, block.total(shifts.total), cost_range, UNBALANCED ? block.largest(highest) : 0};
    }

    // From u, compute t, v and s.
    INLINE TargetSums iterate(const State& state, const Rule& rule) const {
        TargetSums sums;
        sweep<Product<false>>(target, source, state.u, scale, [&](int j, const Product<false>& product) {
            t[j] = product.sum.total;
            v[j] = sums.fit(b[j], product.sum.total, rule);
        });
        sweep<Product<false>>(source, target, v, scale, [&](int i, const Product<false>& product) {
            if (i < state.n) state(S, i) = product.sum.total;
        });
        return sums;
    }

    // A sample against itself ends with f = g, so its plain step in S becomes their mean. Returns the step's mean.
    INLINE real adjust_step(Block& block, const State& state, real mean_step, const Rule& rule) const {
        if (!is_symmetric) return mean_step;
        real mean = 0;
        FOR_OWN(i, state.n) {
            const real g = target.shifts[i] - source.shifts[i] - log(at_least(t[i], rule.tiny));
            state(S, i) = (state(F, i) + rule.exponent * g) / 2;
            mean += state(A, i) * state(S, i);
        }
        return block.total(mean);
    }

    // This thread's part of <u K v, C>.
    INLINE real transport_cost(const State& state) const {
        LongSum total;
        sweep<Product<true>>(target, source, state.u, scale, [&](int j, const Product<true>& product) {
            total.add(product.sum.total * v[j]);
        });
        return total.total;
    }
};
