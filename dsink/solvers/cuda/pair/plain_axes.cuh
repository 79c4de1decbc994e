// A grid's product along an axis, by plain multiplications. A bin's place is its index in the padded grid.

#include "pair/arena.cuh"

constexpr int AXIS_SHORT_SUM = 32;  // The terms along an axis are added this many at a time, to limit the rounding.

struct PlainAxes {
    static constexpr int MULTIPLE = PACK;

    INLINE static int place_of(int bin, const int* lengths, int axes) {
        int place = 0;
        int stride = 1;
#pragma unroll 1
        for (int axis = axes - 1; axis > 0; --axis) {
            place += bin % lengths[axis] * stride;
            bin /= lengths[axis];
            stride *= round_up(lengths[axis], MULTIPLE);
        }
        return place + bin * stride;
    }

    // A thread computes PACK x PACK outputs at a time, so that two loads serve that many multiplications.
    INLINE static void multiply(const real* matrix, int length, int lines, const real* input, real factor,
                                real* output) {
        FOR_OWN(piece, length * lines / (PACK * PACK)) {
            const int line = piece / (length / PACK) * PACK;
            const int j = piece % (length / PACK) * PACK;
            const Pack* entries = reinterpret_cast<const Pack*>(matrix + j);
            const Pack* inputs = reinterpret_cast<const Pack*>(input + line);
            Pack totals[PACK] = {};
#pragma unroll 1
            for (int first = 0; first < length; first += AXIS_SHORT_SUM) {
                Pack sums[PACK] = {};
#pragma unroll 1
                for (int left = at_most(length - first, AXIS_SHORT_SUM); left > 0; left -= MULTIPLE) {
#pragma unroll
                    for (int k = 0; k < MULTIPLE; ++k) {
                        add_products(*inputs, *entries, sums);
                        entries += unsigned(length) / PACK;
                        inputs += unsigned(lines) / PACK;
                    }
                }
#pragma unroll
                for (int place = 0; place < PACK * PACK; ++place)
                    totals[place / PACK].at[place % PACK] += sums[place / PACK].at[place % PACK];
            }
#pragma unroll
            for (int place = 0; place < PACK * PACK; ++place) totals[place / PACK].at[place % PACK] *= factor;
#pragma unroll
            for (int k = 0; k < PACK; ++k) *reinterpret_cast<Pack*>(output + (line + k) * length + j) = totals[k];
        }
    }

    INLINE static void add_products(Pack inputs, Pack entries, Pack (&sums)[PACK]) {
#pragma unroll
        for (int place = 0; place < PACK * PACK; ++place)
            sums[place / PACK].at[place % PACK] += inputs.at[place / PACK] * entries.at[place % PACK];
    }
};
