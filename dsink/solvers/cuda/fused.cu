// Both products of an iteration in one kernel, on tensor cores, for many targets of one source. t and v are never stored.
//
// A warp has TILE_ROWS targets, whose u is in shared memory and whose s is in registers. K passes through shared memory
// in *chunks* of CHUNK columns. The source's places are taken in *bands* of the same length, and each band's products
// start from zero, so that the tensor cores' rounding towards zero does not add up.
//
// A *coarse* kernel is given factors that are in TF32 already. A *fine* one splits each factor in two.
//
// The terms of a sum may come in any order. They are ordered so that a lane loads whole packs, with no two lanes of a
// quarter of a warp in one bank, and so that the fragments of t are those that the second product needs of v:
//
//     first product    term slots (member, member + 4) are places (2 member, 2 member + 1) of each eight
//                      column c of tile q is the chunk's column 4 c + q, so a lane ends with columns 8 member to 8 member + 7
//     second product   in step p, the term slots are the chunk's columns 8 member + 2 p and 8 member + 2 p + 1

#include "dense/coarse.cuh"
#include "dense/listing.cuh"
#include "pair/arena.cuh"
#include "tensor.cuh"

constexpr int TILES = CHUNK / TILE_SIDE;  // Across a chunk, or along a band.
constexpr int MAX_BANDS = MAX_FUSED_PLACES / CHUNK;
constexpr int THREADS = FUSED_ROWS / TILE_ROWS * WARP;
constexpr int OWN_COLUMNS = 2 * PACK;

static_assert(TILES == PACK && CHUNK_STRIDE == CHUNK + PACK, "the orders above are for these sizes");

INLINE Pack pack_at(const float* place) { return *reinterpret_cast<const Pack*>(place); }

template <bool IS_FINE, int COUNT> INLINE Split<COUNT> factor_of(const float (&entries)[COUNT]) {
    Split<COUNT> factor;
#pragma unroll
    for (int k = 0; k < COUNT; ++k) {
        if (IS_FINE) factor.set(k, entries[k]);
        else factor.high[k] = entries[k];
    }
    return factor;
}

// One tile's sums over a band or a chunk. The small terms are kept apart, so that they do not round the large ones.
template <bool IS_FINE> struct ShortSums {
    float large[4] = {};
    float small[4] = {};

    INLINE void add(const Split<4>& left, float first, float second) {
        const Split<2> right = factor_of<IS_FINE>({first, second});
        add_tile_product(left.high, right.high, large);
        if (!IS_FINE) return;
        add_tile_product(left.low, right.high, small);
        add_tile_product(left.high, right.low, small);
    }

    INLINE void add_to(float (&totals)[4]) const {
#pragma unroll
        for (int k = 0; k < 4; ++k) totals[k] += IS_FINE ? large[k] + small[k] : large[k];
    }
};

// A chunk of a product's columns, for a warp's targets. A lane has OWN_COLUMNS of them in each of two rows.
struct Columns {
    float tiles[TILES][4] = {};

    INLINE float& operator()(int half, int column) { return tiles[column % TILES][2 * half + column / TILES]; }
};

// The targets of a block, and the chunks that pass by them. One chunk is fetched while the one before it is used.
template <bool IS_FINE> struct Tile {
    int n, m, turn;
    bool is_idle;  // Whether the warp has no target. It then only helps to fetch.
    int rows[2];   // The lane's two, in its group of the listing. A row past the last repeats that.
    const float* masses[2];

    INLINE static int first_row(int height) { return blockIdx.x % ((height + FUSED_ROWS - 1) / FUSED_ROWS) * FUSED_ROWS; }
    INLINE static int group_number(int height) { return blockIdx.x / ((height + FUSED_ROWS - 1) / FUSED_ROWS); }

    INLINE float* buffer(int which) const { return reinterpret_cast<float*>(pool) + which * n * CHUNK_STRIDE; }
    INLINE int* bins() const { return reinterpret_cast<int*>(buffer(2) + n * FUSED_ROWS); }

    // The lane's fragments of u are its own, and a warp's lie side by side.
    INLINE Pack& fragment(int step) const {
        return reinterpret_cast<Pack*>(buffer(2) + threadIdx.x / WARP * n * TILE_ROWS)[step * WARP + lane()];
    }

    INLINE Tile(LISTING_PARAMETERS, const float* scalings, const int* all_bins, const int* lengths, int stride,
                const float* all_masses, int m)
        : n(lengths[group_number(height)]), m(m), turn(0) {
        const index_t own_group = group_number(height);
        const int count = counts[own_group];
        const int first = first_row(height) + threadIdx.x / WARP * TILE_ROWS;
        const float* u[2];
        is_idle = first >= count;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            rows[half] = at_most(first + group() + half * TILE_ROWS / 2, count - 1);
            const index_t row = own_group * capacity + rows[half];
            masses[half] = all_masses + index_t(listed_targets[row]) * m + OWN_COLUMNS * member();
            u[half] = scalings + row * stride + 2 * member();
        }
        FOR_OWN(i, n) bins()[i] = all_bins[own_group * stride + i];
#pragma unroll 4
        for (int step = 0; step < n / TILE_SIDE; ++step) {
            const Neighbours upper = *reinterpret_cast<const Neighbours*>(u[0] + step * TILE_SIDE);
            const Neighbours lower = *reinterpret_cast<const Neighbours*>(u[1] + step * TILE_SIDE);
            fragment(step) = Pack{{upper.at[0], lower.at[0], upper.at[1], lower.at[1]}};
        }
        __syncthreads();
    }

    // Begin to fetch the chunk that starts at a `column` of the matrix, if there is one.
    INLINE void fetch(const float* matrix, int column) const {
        if (column >= m) return;
        const int offset = threadIdx.x % (CHUNK / PACK) * PACK;
#pragma unroll 2
        for (int i = threadIdx.x / (CHUNK / PACK); i < n; i += THREADS / (CHUNK / PACK))
            copy_later(buffer(turn) + i * CHUNK_STRIDE + offset, matrix + index_t(bins()[i]) * m + column + offset);
    }

    // Wait for the chunk that is being fetched, and begin to fetch the one after it.
    INLINE const float* chunk_before(const float* matrix, int column) {
        finish_copies();
        __syncthreads();
        turn = 1 - turn;
        fetch(matrix, column);
        return buffer(1 - turn);
    }

    // Add the product of u and a chunk to `t`.
    INLINE void multiply_down(const float* chunk, Columns& t) const {
        if (is_idle) return;
#pragma unroll 1
        for (int band = 0; band < n / CHUNK; ++band) {
            ShortSums<IS_FINE> sums[TILES];
#pragma unroll
            for (int k = 0; k < TILES; ++k) {
                const int step = band * TILES + k;
                const Pack u = fragment(step);
                const Split<4> left = factor_of<IS_FINE>(u.at);
                const float* first = chunk + (step * TILE_SIDE + 2 * member()) * CHUNK_STRIDE + PACK * group();
                const Pack upper = pack_at(first);
                const Pack lower = pack_at(first + CHUNK_STRIDE);
#pragma unroll
                for (int tile = 0; tile < TILES; ++tile) sums[tile].add(left, upper.at[tile], lower.at[tile]);
            }
#pragma unroll
            for (int tile = 0; tile < TILES; ++tile) sums[tile].add_to(t.tiles[tile]);
        }
    }

    // Add the product of v and the chunk's transpose to `s`.
    INLINE void multiply_across(const float* chunk, Columns& v, float (&s)[MAX_BANDS * TILES][4]) const {
        Split<4> left[TILES];
#pragma unroll
        for (int step = 0; step < TILES; ++step)
            left[step] = factor_of<IS_FINE>({v(0, 2 * step), v(1, 2 * step), v(0, 2 * step + 1), v(1, 2 * step + 1)});
#pragma unroll
        for (int band = 0; band < MAX_BANDS; ++band) {
            if (band * CHUNK >= n) break;
#pragma unroll
            for (int tile = band * TILES; tile < (band + 1) * TILES; ++tile) {
                const float* first = chunk + (tile * TILE_SIDE + group()) * CHUNK_STRIDE + OWN_COLUMNS * member();
                const Pack packs[] = {pack_at(first), pack_at(first + PACK)};
                ShortSums<IS_FINE> sums;
#pragma unroll
                for (int step = 0; step < TILES; ++step)
                    sums.add(left[step], packs[step / 2].at[step % 2 * 2], packs[step / 2].at[step % 2 * 2 + 1]);
                sums.add_to(s[tile]);
            }
        }
    }

    // Call `use(half, column, b)` for each of the lane's entries of the chunk that starts at `first_column`.
    template <typename Use> INLINE void each_mass(int first_column, Use use) const {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const Pack packs[] = {pack_at(masses[half] + first_column), pack_at(masses[half] + first_column + PACK)};
#pragma unroll
            for (int column = 0; column < OWN_COLUMNS; ++column) use(half, column, packs[column / PACK].at[column % PACK]);
        }
    }

    // Where a product has one of the lane's rows.
    INLINE index_t result_row(int half, int height) const { return index_t(group_number(height)) * height + rows[half]; }
};

// The total over the four lanes that share a row.
INLINE float row_total(float number) {
    number += __shfl_xor_sync(ALL_LANES, number, 1);
    return number + __shfl_xor_sync(ALL_LANES, number, 2);
}

// Each group's source has `n` places in `bins`, u and s, of which it uses its first `lengths`. The matrices are those of
// `MatrixKernel` in kernels.py.
#define FUSED_PARAMETERS                                                                                               \
    LISTING_PARAMETERS, const float* __restrict__ scalings, const int* __restrict__ bins,                              \
        const int* __restrict__ lengths, int n, const float* __restrict__ masses, int m, float tiny,                   \
        const float* __restrict__ entries, const float* __restrict__ weighted, const float* __restrict__ remainder,    \
        int has_remainder
#define TILE_ARGUMENTS counts, listed, listed_targets, capacity, height, scalings, bins, lengths, n, masses, m
#define FUSED_ARGUMENTS TILE_ARGUMENTS, tiny, entries, weighted, remainder, has_remainder

template <bool IS_FINE> INLINE void iterate(FUSED_PARAMETERS, float* products, float* sums) {
    if (Tile<IS_FINE>::first_row(height) >= counts[Tile<IS_FINE>::group_number(height)]) return;
    Tile<IS_FINE> tile(TILE_ARGUMENTS);
    const float* first_matrix = !IS_FINE && has_remainder ? remainder : entries;
    float s[MAX_BANDS * TILES][4] = {};
    float v_totals[2] = {};
    float noise_squares[2] = {};
    LongSum b_dot_log_t[2];
    tile.fetch(first_matrix, 0);
#pragma unroll 1
    for (int column = 0; column < m; column += CHUNK) {
        Columns t;
        if (!IS_FINE && has_remainder) tile.multiply_down(tile.chunk_before(entries, column), t);
        const float* chunk = tile.chunk_before(first_matrix, column + CHUNK);
        if (tile.is_idle) continue;
        tile.multiply_down(chunk, t);
        float logarithms[2] = {};
        tile.each_mass(column, [&](int half, int own_column, float b) {
            float& entry = t(half, own_column);
            entry = at_least(entry, tiny);
            logarithms[half] += b * __log2f(entry);
            entry = quick_ratio(b, entry);
            v_totals[half] += entry;
            if (!IS_FINE) entry = coarsened(entry, b, noise_squares[half]);
        });
        b_dot_log_t[0].add(logarithms[0]);
        b_dot_log_t[1].add(logarithms[1]);
        tile.multiply_across(chunk, t, s);
    }
    if (tile.is_idle) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const index_t row = tile.result_row(half, height);
#pragma unroll
        for (int k = 0; k < MAX_BANDS * TILES; ++k) {
            Neighbours* place = reinterpret_cast<Neighbours*>(products + row * n + k * TILE_SIDE) + member();
            if (k * TILE_SIDE < tile.n) *place = Neighbours{{s[k][2 * half], s[k][2 * half + 1]}};
        }
        Pack totals = {};
        totals.at[V_SUM] = row_total(v_totals[half]);
        totals.at[B_DOT_G] = row_total(b_dot_log_t[half].total) * (-1 / LOG2_E);
        totals.at[NOISE_SQUARES] = row_total(noise_squares[half]);
        if (member() == 0) reinterpret_cast<Pack*>(sums)[row] = totals;
    }
}

// Here the remainder is that of K * C.
template <bool IS_FINE> INLINE void find_costs(FUSED_PARAMETERS, float* costs) {
    if (Tile<IS_FINE>::first_row(height) >= counts[Tile<IS_FINE>::group_number(height)]) return;
    Tile<IS_FINE> tile(TILE_ARGUMENTS);
    LongSum totals[2];
    tile.fetch(entries, 0);
#pragma unroll 1
    for (int column = 0; column < m; column += CHUNK) {
        Columns t;
        Columns weighted_t;
        tile.multiply_down(tile.chunk_before(weighted, column), t);
        if (has_remainder) tile.multiply_down(tile.chunk_before(remainder, column), weighted_t);
        tile.multiply_down(tile.chunk_before(entries, column + CHUNK), weighted_t);
        float parts[2] = {};
        tile.each_mass(column, [&](int half, int own_column, float b) {
            parts[half] += quick_ratio(b, at_least(t(half, own_column), tiny)) * weighted_t(half, own_column);
        });
        totals[0].add(parts[0]);
        totals[1].add(parts[1]);
    }
    if (tile.is_idle) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const float total = row_total(totals[half].total);
        if (member() == 0) costs[tile.result_row(half, height)] = total;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) iterate_coarse(FUSED_PARAMETERS, float* products, float* sums) {
    iterate<false>(FUSED_ARGUMENTS, products, sums);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) iterate_fine(FUSED_PARAMETERS, float* products, float* sums) {
    iterate<true>(FUSED_ARGUMENTS, products, sums);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) find_costs_coarse(FUSED_PARAMETERS, float* costs) {
    find_costs<false>(FUSED_ARGUMENTS, costs);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) find_costs_fine(FUSED_PARAMETERS, float* costs) {
    find_costs<true>(FUSED_ARGUMENTS, costs);
}
