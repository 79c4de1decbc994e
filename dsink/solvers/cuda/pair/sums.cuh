// Sums over a block, and the memory that a block works in.

#include "block.cuh"

// A thread's sum of any number of terms. Compensation keeps its error to that of one addition, as the stopping rule
// assumes. A plain float32 sum of 4,096 terms drifts by three times what the rule allows.
struct LongSum {
    real total = 0;
    real excess = 0;

    INLINE void add(real term) {
        const real corrected = term - excess;
        const real next = total + corrected;
        excess = (next - total) - corrected;
        total = next;
    }
};

INLINE int lane() { return threadIdx.x % WARP; }

// Every thread of a warp gets the `number` of one lane.
INLINE real from_lane(real number, int which) { return __shfl_sync(ALL_LANES, number, which); }

// A lane sends half of its first 2 * KEPT numbers to its partner, and adds the partner's to the other half. That is
// repeated until one is left, so 16 sums take 15 shuffles where one at a time would take 64.
template <int KEPT, int COUNT> INLINE void fold(real (&sums)[COUNT]) {
    if constexpr (KEPT > 0) {
        const bool upper = threadIdx.x & KEPT;
#pragma unroll
        for (int k = 0; k < KEPT; ++k) {
            const real low = sums[k];
            const real high = sums[k + KEPT];
            sums[k] = (upper ? high : low) + __shfl_xor_sync(ALL_LANES, upper ? low : high, KEPT);
        }
        fold<KEPT / 2>(sums);
    }
}

// Combines numbers from all the threads of a block, with one barrier a call. Every warp gets the same bits, so all may
// branch on them. Calls use two areas of shared memory in turn, so that none overwrites what a slow warp has yet to read.
struct Block {
    static constexpr int BYTES = 2 * MAX_WARPS * SUMS * sizeof(real);
    int turn = 0;

    INLINE real* next_area() {
        turn = 1 - turn;
        return reinterpret_cast<real*>(pool) + turn * MAX_WARPS * SUMS;
    }

    // Lane k of every warp gets the block's total of `sums[k % COUNT]`. COUNT is a power of two. It overwrites `sums`.
    template <int COUNT> INLINE real totals(real (&sums)[COUNT]) {
        fold<COUNT / 2>(sums);
        real total = sums[0];
#pragma unroll
        for (int distance = COUNT; distance < WARP; distance *= 2) total += __shfl_xor_sync(ALL_LANES, total, distance);
        real* parts = next_area();
        if (lane() < COUNT) parts[threadIdx.x / WARP * COUNT + lane()] = total;
        __syncthreads();
        total = 0;
#pragma unroll 1
        for (int warp = 0; warp < warp_count(); ++warp) total += parts[warp * COUNT + lane() % COUNT];
        return total;
    }

    INLINE real total(real number) {
        real sums[] = {number};
        return totals(sums);
    }

    INLINE real largest(real number) {
        number = over_warp(number, Larger());
        real* parts = next_area();
        if (lane() == 0) parts[threadIdx.x / WARP] = number;
        __syncthreads();
        number = parts[0];
#pragma unroll 1
        for (int warp = 1; warp < warp_count(); ++warp) number = at_least(number, parts[warp]);
        return number;
    }

    // Every thread gets the `number` of thread 0.
    INLINE int from_first_thread(int number) {
        int* place = reinterpret_cast<int*>(next_area());
        if (threadIdx.x == 0) *place = number;
        __syncthreads();
        return *place;
    }
};

// A loop in which the threads share out `count` places. A thread gets the same places in every such loop, so it needs
// no barrier to read what it wrote in an earlier one.
#define FOR_OWN(index, count) _Pragma("unroll 1") for (int index = threadIdx.x; index < (count); index += blockDim.x)

// 16 bytes, which a thread loads with one instruction.
constexpr int PACK = 16 / sizeof(real);

struct __align__(16) Pack {
    real at[PACK];
};

INLINE int round_up(int count, int multiple) { return (count + multiple - 1) / multiple * multiple; }

// Hands out a block's shared memory while it lasts, and otherwise the block's own scratch in global memory.
// What a copy of an arena hands out is free again when the copy is dropped.
struct Arena {
    int shared_used, shared_size;  // All four count packs.
    index_t scratch_left;
    Pack* scratch;

    INLINE int shared_left() const { return shared_size - shared_used; }

    template <typename T> INLINE static index_t packs_for(index_t count) { return (count * sizeof(T) + 15) / 16; }

    template <typename T> INLINE T* in_scratch(index_t count) {
        const index_t packs = packs_for<T>(count);
        scratch_left -= packs;
        if (scratch_left < 0) __trap();  // The host's `scratch_entries` is wrong.
        scratch += packs;
        return reinterpret_cast<T*>(scratch - packs);
    }

    // The array is in shared memory if it takes no more than one part in `parts` of what is left there.
    template <typename T> INLINE T* take(index_t count, int parts = 1) {
        const index_t packs = packs_for<T>(count);
        if (packs * parts > shared_left()) return in_scratch<T>(count);
        shared_used += int(packs);
        return reinterpret_cast<T*>(reinterpret_cast<Pack*>(pool) + shared_used - packs);
    }
};
