// A grid's product along an axis, on tensor cores. It is for two axes, in float32.
//
// An array that has the axis k and another axis x is kept in *bands* of TILE_SIDE values of k, as [band][x][k in the
// band]. The axis's matrix is kept in the same way. A lane takes two neighbouring values of k for the two that its
// fragment has, which changes no sum since both factors do so. Each load and each store of a warp then covers 64
// neighbouring words, so no two lanes meet in a bank, and nothing is padded for that.

#include "pair/arena.cuh"
#include "tensor.cuh"

struct TensorAxes {
    static constexpr int MULTIPLE = TILE_SIDE;

    INLINE static int place_of(int bin, const int* lengths, int) {
        const int k = bin / lengths[1];
        return (k / TILE_SIDE * round_up(lengths[1], MULTIPLE) + bin % lengths[1]) * TILE_SIDE + k % TILE_SIDE;
    }

    // A warp computes 16 x 16 outputs at a time, in two tiles. At an edge, a half that is missing repeats the other.
    INLINE static void multiply(const float* matrix, int length, int lines, const float* input, float factor,
                                float* output) {
        const int across = (lines + TILE_ROWS - 1) / TILE_ROWS;
#pragma unroll 1
        for (int piece = threadIdx.x / WARP; piece / across * TILE_ROWS < length; piece += warp_count()) {
            const int j = piece / across * TILE_ROWS;
            const int line = piece % across * TILE_ROWS;
            const int j_to_half = j + TILE_SIDE < length ? TILE_SIDE : 0;
            const int line_to_half = line + TILE_SIDE < lines ? TILE_SIDE : 0;
            const Neighbours* entries = own_part(matrix, j);
            const Neighbours* inputs = own_part(input, line);
            float sums[2][4] = {};
#pragma unroll 1
            for (int k = 0; k < length; k += TILE_SIDE) {
                Split<4> left;
                Split<2> right[2];
#pragma unroll
                for (int half = 0; half < 2; ++half) {
                    const Neighbours entry = entries[half * j_to_half * PER_LINE];
                    const Neighbours scaling = inputs[half * line_to_half * PER_LINE];
#pragma unroll
                    for (int which = 0; which < 2; ++which) {
                        split(entry.at[which], left, 2 * which + half);
                        split(scaling.at[which], right[half], which);
                    }
                }
#pragma unroll
                for (int half = 0; half < 2; ++half) add_product(left, right[half], sums[half]);
                entries += unsigned(length * PER_LINE);
                inputs += unsigned(lines * PER_LINE);
            }
#pragma unroll
            for (int quarter = 0; quarter < 4; ++quarter) {
                const int half = quarter / 2;
                const float* own = sums[half] + quarter % 2 * 2;
                float* band = output + (line + half * line_to_half) * length;
                *own_part(band, j + quarter % 2 * j_to_half) = {factor * own[0], factor * own[1]};
            }
        }
    }

    static constexpr int PER_LINE = TILE_SIDE / 2;  // A band has this many `Neighbours` for each x.

    // This lane's two of the 64 entries that a band has from `x` on.
    INLINE static Neighbours* own_part(const float* band, int x) {
        return reinterpret_cast<Neighbours*>(const_cast<float*>(band)) + x * PER_LINE + lane();
    }

    // This takes three instructions where `Split::set` takes eight. The tensor core cuts the low half short, by at most
    // 2^-21 of the number, and that half has either sign, so the errors do not add up. It also keeps a NaN.
    template <int COUNT> INLINE static void split(float number, Split<COUNT>& fragment, int k) {
        fragment.high[k] = coarsened(number);
        fragment.low[k] = number - fragment.high[k];
    }

    // A tensor core rounds towards zero, so it adds only eight terms, and float32 adds up those sums.
    INLINE static void add_product(const Split<4>& left, const Split<2>& right, float (&sums)[4]) {
        float short_sums[4] = {};
        add_tile_product(left, right, short_sums);
#pragma unroll
        for (int k = 0; k < 4; ++k) sums[k] += short_sums[k];
    }
};
