// What the threads of one block do together. No system header is included, so NVRTC needs no toolkit on disk.
// REAL, and the other names in capitals that no file here defines, are defined in Python, and passed by launch.py.

typedef REAL real;
typedef long long index_t;

#define INLINE __device__ __forceinline__

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;
constexpr int MAX_WARPS = MAX_THREADS / WARP;
constexpr int WARP_GROUP = 8;  // The sums of this many warps are loaded at once.
constexpr int SUMS = 16;  // A block adds up at most this many numbers at once.

// All shared memory is in this one array, whose size each launch gives.
extern __shared__ __align__(16) unsigned char pool[];

INLINE double infinity() { return __longlong_as_double(0x7ff0000000000000LL); }
INLINE double not_a_number() { return __longlong_as_double(0x7ff8000000000000LL); }
INLINE bool is_finite(double number) { return fabs(number) < infinity(); }

// Unlike fmax and fmin, these keep a NaN in their first argument, so that a failure cannot go unseen.
template <typename T> INLINE T at_least(T number, T bound) { return number < bound ? bound : number; }
template <typename T> INLINE T at_most(T number, T bound) { return number > bound ? bound : number; }

// The nearest number in TF32, on any card. A NaN may become 0, so the caller's sums must take the number as it was.
INLINE float coarsened(float number) { return __uint_as_float((__float_as_uint(number) + 0x1000) & 0xffffe000); }
INLINE double coarsened(double number) { return number; }

// In float32 each of these takes two instructions or so. The library's functions take many more, for their last bit.
constexpr real LOG2_E = real(1.4426950408889634);
INLINE real quick_exp(real number) { return exp2(LOG2_E * number); }
INLINE real quick_root(real square) { return square * rsqrt(square + real(1e-36)); }
INLINE float quick_ratio(float dividend, float divisor) { return __fdividef(dividend, divisor); }
INLINE double quick_ratio(double dividend, double divisor) { return dividend / divisor; }

struct Add {
    template <typename T> INLINE T operator()(T left, T right) const { return left + right; }
};
struct Larger {
    template <typename T> INLINE T operator()(T left, T right) const { return at_least(left, right); }
};
struct Smaller {
    template <typename T> INLINE T operator()(T left, T right) const { return at_most(left, right); }
};

INLINE int warp_count() { return blockDim.x / WARP; }

// Combine one number from each thread of a warp.
template <typename T, typename Combine> INLINE T over_warp(T number, Combine combine) {
#pragma unroll
    for (int distance = WARP / 2; distance > 0; distance /= 2)
        number = combine(number, __shfl_xor_sync(ALL_LANES, number, distance));
    return number;
}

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
        for (int first = 0; first < warp_count(); first += WARP_GROUP) {
#pragma unroll
            for (int warp = first; warp < first + WARP_GROUP; ++warp)
                total += warp < warp_count() ? parts[warp * COUNT + lane() % COUNT] : 0;
        }
        return total;
    }

    INLINE real total(real number) {
        real sums[] = {number};
        return totals(sums);
    }

    // Combine one number from each thread.
    template <typename T, typename Combine> INLINE T combined(T number, Combine combine) {
        number = over_warp(number, combine);
        T* parts = reinterpret_cast<T*>(next_area());
        if (lane() == 0) parts[threadIdx.x / WARP] = number;
        __syncthreads();
        number = parts[0];
#pragma unroll 1
        for (int warp = 1; warp < warp_count(); ++warp) number = combine(number, parts[warp]);
        return number;
    }

    INLINE real largest(real number) { return combined(number, Larger()); }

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
