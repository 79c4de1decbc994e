// Rounding a factor of a coarse product.

#include "block.cuh"

constexpr real COARSE_STEP = real(0x1p-11);  // Rounding to TF32 moves a number by at most this share of itself.

// Round a target's scaling, and add its bin's mass times the squared share by which that moved it to `noise_squares`.
INLINE real coarsened(real v, real b, real& noise_squares) {
    const real rounded = coarsened(v);
    const real share = quick_ratio(rounded - v, at_least(v, real(1e-37)));
    noise_squares += b * share * share;
    return rounded;
}

// What the products of an iteration give beside s. Each listed pair has TARGET_SUMS numbers.
enum { V_SUM, B_DOT_G, NOISE_SQUARES, TARGET_SUMS = 4 };
