// Costs between the points of two samples, computed in registers and folded into a total for each point of one of them.
//
// Points lie in *panels* of WARP, with one row of a panel for each term of point_forms.py's form. In a *sweep*, a warp
// takes a panel of one sample, its *own*, through all the points of the *other*. SHARERS neighbouring lanes share that
// many own points and divide the other points between them. So a few loads of a pack serve a whole tile of costs, even
// in a small sample, and each lane ends with the total of the point that FOR_OWN gives it.

#include "pair/state.cuh"

constexpr int SHARERS = 4;
constexpr int OTHERS = sizeof(real) == 4 ? 8 : 2;  // A lane's tile is SHARERS own points by this many other points.

static_assert(ROW_GROUP % OTHERS == 0, "u must be padded to whole tiles");

// One side of a pair. K is exp(source shift + target shift - scale * C).
struct Sample {
    int size;
    real* panels;
    real* shifts;
};

template <int COUNT> INLINE void load_packs(const real* first, real (&numbers)[COUNT]) {
#pragma unroll
    for (int start = 0; start < COUNT; start += PACK) {
        const Pack pack = *reinterpret_cast<const Pack*>(first + start);
#pragma unroll
        for (int k = 0; k < PACK; ++k) numbers[start + k] = pack.at[k];
    }
}

// An entry of K. The sum of the shifts comes first, so that it has the same bits from either side.
INLINE real entry_of(real cost, real scale, real shift, real other_shift) {
    return quick_exp(fma(-scale, cost, shift + other_shift));
}

// What a lane knows of the other points in its tile.
struct Others {
    real shifts[OTHERS];
    real scalings[OTHERS];
};

// A point's entry of the product of K, or of K * C, with the other side's scalings.
template <bool TIMES_COST> struct Product {
    LongSum sum;

    INLINE void add(const real (&costs)[OTHERS], real scale, real own_shift, const Others& others) {
        real part = 0;
#pragma unroll
        for (int k = 0; k < OTHERS; ++k) {
            const real entry = entry_of(costs[k], scale, own_shift, others.shifts[k]);
            part = fma(TIMES_COST ? entry * costs[k] : entry, others.scalings[k], part);
        }
        sum.add(part);
    }

    INLINE void join(int distance) { sum.total += __shfl_xor_sync(ALL_LANES, sum.total, distance); }
};

// The shift that makes a point's largest entry of K equal to 1, and the point's lowest and highest cost.
struct Extremes {
    real shift = real(infinity());
    real low = real(infinity());
    real high = 0;

    INLINE void add(const real (&costs)[OTHERS], real scale, real, const Others& others) {
#pragma unroll
        for (int k = 0; k < OTHERS; ++k) {
            shift = fmin(shift, fma(scale, costs[k], -others.shifts[k]));
            low = fmin(low, costs[k]);
            high = fmax(high, costs[k]);
        }
    }

    INLINE void join(int distance) {
        shift = fmin(shift, __shfl_xor_sync(ALL_LANES, shift, distance));
        low = fmin(low, __shfl_xor_sync(ALL_LANES, low, distance));
        high = fmax(high, __shfl_xor_sync(ALL_LANES, high, distance));
    }
};

struct PointCosts {
    const double* __restrict__ points;  // A row for each bin, scaled so that their costs are in units of reg.
    int features, terms, form;
    double* centre;

    INLINE PointCosts(const real* numbers, const int* shape)
        : points(reinterpret_cast<const double*>(numbers)), features(shape[0]), terms(shape[1]), form(shape[2]) {}

    INLINE const double* point(const Row& row, int i) const { return points + index_t(row.bins[i]) * features; }

    // The point's next term is WARP further on.
    INLINE real* first_term(const Sample& sample, int i) const {
        return sample.panels + index_t(i / WARP * WARP) * terms + i % WARP;
    }

    // A feature takes a whole warp where one thread would keep the others waiting.
    INLINE void centre_on(const Row& row) const {
        const int lanes = row.size > WARP + 4 * features ? WARP : 1;
        FOR_OWN(slot, features * lanes) {
            double mean = 0;
#pragma unroll 4
            for (int i = slot % lanes; i < row.size; i += lanes) mean += row.masses[i] * point(row, i)[slot / lanes];
            centre[slot / lanes] = lanes == WARP ? over_warp(mean, Add()) : mean;
        }
    }

    // The padding repeats the first point.
    INLINE void place_points(Sample& sample, const Row& row, bool is_source) const {
        sample.size = row.size;
        FOR_OWN(i, round_up(row.size, WARP)) {
            const double* given = point(row, i < row.size ? i : 0);
            real* placed = first_term(sample, i);
            real squared_length = 0;
#pragma unroll 1
            for (int k = 0; k < features; ++k) {
                const real coordinate = real(given[k] - centre[k]);
                placed[k * WARP] = form == PRODUCTS && is_source ? -2 * coordinate : coordinate;
                squared_length += coordinate * coordinate;
            }
            if (form == PRODUCTS) {
                placed[features * WARP] = is_source ? 1 : squared_length;
                placed[(features + 1) * WARP] = is_source ? squared_length : 1;
            }
        }
    }

    template <int ROWS, int COLUMNS, typename AddTerm>
    INLINE void sum_terms(const real* own, const real* other, real (&costs)[ROWS][COLUMNS], AddTerm added) const {
        // Only a small tile leaves the registers for loading two terms at a time.
#pragma unroll (sizeof(real) == 4 && COLUMNS == OTHERS ? 2 : 1)
        for (int term = 0; term < terms; ++term) {
            real xs[ROWS];
            real ys[COLUMNS];
            load_packs(own + term * WARP, xs);
            load_packs(other + term * WARP, ys);
#pragma unroll
            for (int at = 0; at < ROWS * COLUMNS; ++at) {
                real& cost = costs[at / COLUMNS][at % COLUMNS];
                cost = added(xs[at / COLUMNS], ys[at % COLUMNS], cost);
            }
        }
    }

    // `costs` must begin as zeros.
    template <int ROWS, int COLUMNS>
    INLINE void compute_tile(const real* own, const real* other, real (&costs)[ROWS][COLUMNS]) const {
        const auto add_product = [](real x, real y, real sum) { return fma(x, y, sum); };
        const auto add_absolute = [](real x, real y, real sum) { return sum + fabs(x - y); };
        const auto add_square = [](real x, real y, real sum) { return fma(x - y, x - y, sum); };
        if (form == PRODUCTS) return sum_terms(own, other, costs, add_product);
        if (form == ABSOLUTES) return sum_terms(own, other, costs, add_absolute);
        sum_terms(own, other, costs, add_square);
        if (form != ROOT_OF_SQUARES) return;
#pragma unroll
        for (int at = 0; at < ROWS * COLUMNS; ++at) {
            real& cost = costs[at / COLUMNS][at % COLUMNS];
            cost = quick_root(cost);
        }
    }

    // Call `finish(i, total)` for each own point, the padding included. `scalings` are those of the other points.
    template <typename Total, typename Finish>
    INLINE void sweep(const Sample& own, const Sample& other, const real* scalings, real scale, Finish finish) const {
        const int sharer = threadIdx.x % SHARERS;
        __syncthreads();
        FOR_OWN(i, round_up(own.size, WARP)) {
            Total totals[SHARERS];
            real own_shifts[SHARERS];
            if (sizeof(real) == 4) load_packs(own.shifts + i - sharer, own_shifts);
#pragma unroll 1
            for (int first = sharer * OTHERS; first < other.size; first += SHARERS * OTHERS) {
                real costs[SHARERS][OTHERS] = {};
                compute_tile(first_term(own, i - sharer), first_term(other, first), costs);
                // In float64 there are too few registers to hold these while a tile is computed.
                if (sizeof(real) == 8) load_packs(own.shifts + i - sharer, own_shifts);
                Others others;
                load_packs(other.shifts + first, others.shifts);
                load_packs(scalings + first, others.scalings);
#pragma unroll
                for (int k = 0; k < SHARERS; ++k) totals[k].add(costs[k], scale, own_shifts[k], others);
            }
            Total total;
#pragma unroll
            for (int k = 0; k < SHARERS; ++k) {
#pragma unroll
                for (int distance = 1; distance < SHARERS; distance *= 2) totals[k].join(distance);
                if (k == sharer) total = totals[k];
            }
            finish(i, total);
        }
    }
};
