// A source's slow modes, and the products with them. acceleration/preconditioner.py has the method.

#include "pair/state.cuh"

static_assert(MODES == SUMS, "one round of sums must project on every mode");

// A place's entries in eight modes, with 16 bits for each. A large grid's modes are read from global memory twice in an
// iteration, and are most of what it reads there. They only guide a step, so they need no more bits than these.
struct __align__(16) ShortModes {
    static constexpr int COUNT = 8;
    unsigned words[COUNT / 2];

    INLINE float operator[](int k) const { return __uint_as_float(words[k / 2] << (k % 2 * 16) & 0xffff0000); }

    // The entry must be 0 until then.
    INLINE void set(int k, float entry) { words[k / 2] |= (__float_as_uint(entry) + 0x8000) >> 16 << (16 - k % 2 * 16); }
};

constexpr int SHORT_MODE_ROWS = MODES / ShortModes::COUNT;
constexpr int SHORT_MODE_FIELDS = HAS_SHORT_MODES * MODES / 2;  // A kernel leaves them room after the rare fields.

struct Modes {
    static constexpr int BYTES = 2 * MODES * MODES * sizeof(real);

    // Row k is what a unit of mode k in a step adds to each mode. A second matrix follows it, for the elimination.
    INLINE static real* gains() { return reinterpret_cast<real*>(pool + Block::BYTES); }

    INLINE static ShortModes& short_modes(const State& state, int row, int i) {
        return reinterpret_cast<ShortModes*>(&state.other(RARE_FIELDS, 0))[row * state.stride + i];
    }

    // Call `use(mode, entry)` with the entry at place i of each of the first `count` modes, or of every short one.
    template <bool IS_SHORT, typename Use> INLINE static void read(const State& state, int count, int i, Use use) {
        ShortModes row;
#pragma unroll
        for (int mode = 0; mode < MODES; ++mode) {
            if constexpr (IS_SHORT) {
                if (mode % row.COUNT == 0) row = short_modes(state, mode / row.COUNT, i);
                use(mode, row[mode % row.COUNT]);
            } else if (mode < count) {
                use(mode, state.other(MODE_VECTORS + mode, i));
            }
        }
    }

    INLINE static void shorten(const State& state) {
        FOR_OWN(i, state.n) {
            ShortModes rows[SHORT_MODE_ROWS] = {};
            read<false>(state, MODES, i, [&](int mode, real entry) {
                rows[mode / ShortModes::COUNT].set(mode % ShortModes::COUNT, entry);
            });
#pragma unroll
            for (int row = 0; row < SHORT_MODE_ROWS; ++row) short_modes(state, row, i) = rows[row];
        }
    }

    // Lane k gets the part of `number(i)` in mode k, with the weights a. Only the first `count` modes are read.
    template <bool IS_SHORT = false, typename Number>
    INLINE static real project(Block& block, const State& state, int count, Number number) {
        real parts[MODES] = {};
        FOR_OWN(i, state.n) {
            const real weighted = state(A, i) * number(i);
            read<IS_SHORT>(state, count, i, [&](int mode, real entry) { parts[mode] += weighted * entry; });
        }
        return block.totals(parts);
    }

    // Add the first `count` modes to `number(i)`. Lane k has the amount of mode k.
    template <bool IS_SHORT = false, typename Number>
    INLINE static void add(const State& state, int count, real lane_amount, Number number) {
        real amounts[MODES];
#pragma unroll
        for (int mode = 0; mode < MODES; ++mode) amounts[mode] = from_lane(lane_amount, mode);
        FOR_OWN(i, state.n) {
            real sum = 0;
            read<IS_SHORT>(state, count, i, [&](int mode, real entry) { sum += amounts[mode] * entry; });
            number(i) += sum;
        }
    }

    // Lengthen the step that is in the field S.
    INLINE static void precondition(Block& block, const State& state) {
        const auto move = [&](int i) { return state(S, i) - state(F, i); };
        const real part = project<HAS_SHORT_MODES>(block, state, MODES, move);
        real amount = 0;
#pragma unroll
        for (int mode = 0; mode < MODES; ++mode) amount += gains()[mode * MODES + lane() % MODES] * from_lane(part, mode);
        add<HAS_SHORT_MODES>(state, MODES, amount, [&](int i) -> real& { return state(S, i); });
    }

    // Make the basis orthonormal on the source, and orthogonal to a constant. A vector that adds nothing becomes 0.
    INLINE static void place_basis(Block& block, const State& state, const real* basis, index_t width) {
#pragma unroll 1
        for (int mode = 0; mode < MODES; ++mode) {
            const auto vector = [&](int i) -> real& { return state.other(MODE_VECTORS + mode, i); };
            const auto squared_length = [&] {
                real sum = 0;
                FOR_OWN(i, state.n) sum += state(A, i) * vector(i) * vector(i);
                return block.total(sum);
            };
            real mean = 0;
            FOR_OWN(i, state.n) {
                vector(i) = state(A, i) > 0 ? basis[mode * width + state.bins[i]] : 0;
                mean += state(A, i) * vector(i);
            }
            mean = block.total(mean);
            const real least = real(MIN_SQUARED_LENGTH) * squared_length();
            FOR_OWN(i, state.n) vector(i) -= mean;
            // All the earlier modes are taken out at once, which is accurate only if it is done twice.
#pragma unroll 1
            for (int round = 0; round < 2; ++round) add(state, mode, -project(block, state, mode, vector), vector);
            const real left = squared_length();
            const real factor = left > least ? 1 / sqrt(left) : 0;
            FOR_OWN(i, state.n) vector(i) *= factor;
        }
    }

    // Replace the matrix J by inverse(I - J / (1 + DAMPING)) - I, by Gauss-Jordan elimination. Each pivot's step reads
    // one matrix and writes the other, and an even number of steps ends in the first.
    INLINE static void rates_to_gains() {
        const auto identity = [](int entry) { return real(entry / MODES == entry % MODES); };
        __syncthreads();
        FOR_OWN(entry, MODES * MODES) gains()[entry] = identity(entry) - gains()[entry] / real(1 + DAMPING);
#pragma unroll 1
        for (int pivot = 0; pivot < MODES; ++pivot) {
            const real* old = gains() + pivot % 2 * MODES * MODES;
            real* next = gains() + (1 - pivot % 2) * MODES * MODES;
            __syncthreads();
            FOR_OWN(entry, MODES * MODES) {
                const int row = entry / MODES;
                const int column = entry % MODES;
                const real scaled = (column == pivot ? 1 : old[pivot * MODES + column]) / old[pivot * MODES + pivot];
                const real kept = column == pivot ? 0 : old[entry];
                next[entry] = row == pivot ? scaled : kept - old[row * MODES + pivot] * scaled;
            }
        }
        FOR_OWN(entry, MODES * MODES) gains()[entry] -= identity(entry);
        __syncthreads();
    }

    // Set the modes and their gains, from a pair that has converged. It leaves f as it is, and spends u.
    template <typename Kernel>
    INLINE static void find(Block& block, const Kernel& kernel, const State& state, const real* basis, index_t width,
                            const Rule& rule) {
        place_basis(block, state, basis, width);
        if (HAS_SHORT_MODES) shorten(state);
#pragma unroll 1
        for (int mode = -1; mode < MODES; ++mode) {  // The first round does not move f.
            const auto vector = [&](int i) { return mode < 0 ? 0 : state.other(MODE_VECTORS + mode, i); };
            real highest = 1;
            FOR_OWN(i, state.n) highest = fmax(highest, fabs(vector(i)));
            const real move = real(PROBE_MOVE) / block.largest(highest);
            FOR_OWN(i, state.n) state.u[i] = state(A, i) * exp(state(F, i) + move * vector(i));
            kernel.iterate(state, rule);
            if (mode < 0) {
                FOR_OWN(i, state.n) state(PLAIN, i) = at_least(state(S, i), rule.tiny);
                continue;
            }
            const real rate = project<HAS_SHORT_MODES>(block, state, MODES, [&](int i) {
                return log(at_least(state(S, i), rule.tiny) / state(PLAIN, i)) * (-rule.exponent / move);
            });
            if (threadIdx.x < MODES) gains()[mode * MODES + threadIdx.x] = rate;
        }
        rates_to_gains();
    }
};
