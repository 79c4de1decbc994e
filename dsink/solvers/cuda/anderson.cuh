// The step on f that acceleration/anderson.py describes. The letters are those of stopping.py.

#include "block.cuh"

// The newest change comes from the current iteration, so one fewer than HISTORY need be stored.
constexpr int STORED = HISTORY - 1;

// The state of one source bin. `plain` and `residual` are those of the last f that was accepted.
// Their changes come newest first, and are indexed only by constants, so that they stay in registers.
struct Bin {
    real a, f, u, plain, residual;
    real plain_changes[STORED], residual_changes[STORED];
};

// The numbers that a pair keeps between iterations. They start as zeros.
struct Scalars {
    double accepted;  // The iterations since the history was cleared.
    double best_dual;
    double gram[STORED][STORED];  // The upper triangle of the stored changes' Gram matrix.
};

// The places among the sums of an iteration. The last two are rows: each change times the newest change, and each
// change times the residual.
enum { ERROR, U_TOTAL, V_TOTAL, WITH_NEW, WITH_RESIDUAL = WITH_NEW + HISTORY, SUMS_USED = WITH_RESIDUAL + HISTORY };

static_assert(SUMS_USED <= SUMS, "HISTORY is too long for one round of sums");
static_assert(sizeof(Scalars) == 8 * SCALARS, "launch.py must know the size of a pair's scalars");

// What one thread has gathered from its bins in an iteration.
struct Partials {
    real sums[SUMS] = {};
    double dual = 0;
};

struct Step {
    real plain, residual;
};

INLINE Step plain_step(const Bin& bin, real s, real tiny) {
    const real plain = -log(at_least(s, tiny));
    return {plain, (plain - bin.f) * sqrt(bin.a)};
}

// Add a bin's terms to the partial sums. Those of the Gram matrix are taken before the step is known to be accepted,
// so that one round of sums serves the whole update.
INLINE void accumulate(const Bin& bin, real s, Step step, Partials& partials) {
    real(&sums)[SUMS] = partials.sums;
    sums[ERROR] += fabs(bin.u * s - bin.a);
    sums[U_TOTAL] += bin.u;
    partials.dual += bin.a * bin.f;
    const real newest = step.residual - bin.residual;
    sums[WITH_NEW] += newest * newest;
    sums[WITH_RESIDUAL] += newest * step.residual;
#pragma unroll
    for (int h = 0; h < STORED; ++h) {
        sums[WITH_NEW + 1 + h] += bin.residual_changes[h] * newest;
        sums[WITH_RESIDUAL + 1 + h] += bin.residual_changes[h] * step.residual;
    }
}

// Move the Gram matrix on by one change, and solve its first `depth` rows. The other weights are 0.
// The ridge makes the matrix positive definite, so elimination needs no pivoting, and only the upper triangle.
INLINE void solve_weights(const real (&totals)[SUMS_USED], int depth, Scalars& scalars, real* weights) {
    double gram[HISTORY][HISTORY];
    double right[HISTORY];
#pragma unroll
    for (int row = 0; row < HISTORY; ++row)
#pragma unroll
        for (int column = row; column < HISTORY; ++column) {
            const double product = row ? scalars.gram[row - 1][column - 1] : totals[WITH_NEW + column];
            gram[row][column] = column < depth ? product : 0;
        }
#pragma unroll
    for (int row = 0; row < HISTORY; ++row) {
#pragma unroll
        for (int column = row; column < STORED; ++column) scalars.gram[row][column] = gram[row][column];
        gram[row][row] = row < depth ? gram[row][row] * (1 + RIDGE) + 1e-300 : 1;
        right[row] = row < depth ? totals[WITH_RESIDUAL + row] : 0;
    }
#pragma unroll
    for (int pivot = 0; pivot < HISTORY; ++pivot) {
        gram[pivot][pivot] = 1 / gram[pivot][pivot];
#pragma unroll
        for (int row = pivot + 1; row < HISTORY; ++row) {
            const double ratio = gram[pivot][row] * gram[pivot][pivot];
            right[row] -= ratio * right[pivot];
#pragma unroll
            for (int column = row; column < HISTORY; ++column) gram[row][column] -= ratio * gram[pivot][column];
        }
    }
#pragma unroll
    for (int row = HISTORY - 1; row >= 0; --row) {
#pragma unroll
        for (int column = row + 1; column < HISTORY; ++column) right[row] -= gram[row][column] * right[column];
        right[row] *= gram[row][row];
        weights[row] = real(right[row]);
    }
}

// If the last step is accepted, add this one to the history, and mix. Otherwise f goes back to the plain step that
// the mixed one replaced.
INLINE void mix(Bin& bin, Step step, bool accept, const real* weights) {
    if (!accept) {
        bin.f = bin.plain;
        return;
    }
    bin.f = step.plain - weights[0] * (step.plain - bin.plain);
#pragma unroll
    for (int h = 0; h < STORED; ++h) bin.f -= weights[h + 1] * bin.plain_changes[h];
#pragma unroll
    for (int h = 1; h < STORED; ++h) {
        bin.plain_changes[STORED - h] = bin.plain_changes[STORED - h - 1];
        bin.residual_changes[STORED - h] = bin.residual_changes[STORED - h - 1];
    }
    bin.plain_changes[0] = step.plain - bin.plain;
    bin.residual_changes[0] = step.residual - bin.residual;
    bin.plain = step.plain;
    bin.residual = step.residual;
}

// A constant in f changes no plan, but left alone it drifts out of range. `mean` is a.f.
INLINE real centred(real f, real mean, real limit) { return at_most(at_least(f - mean, -limit), limit); }
