// What the threads of one block do together. No system header is included, so NVRTC needs no toolkit on disk.
// REAL, and the other names in capitals that no file here defines, come from launch.py.

typedef REAL real;
typedef long long index_t;

#define INLINE __device__ __forceinline__

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;
constexpr int MAX_WARPS = MAX_THREADS / WARP;
constexpr int SUMS = 16;  // A block adds up at most this many numbers at once.

// All shared memory is in this one array, whose size each launch gives.
extern __shared__ __align__(16) unsigned char pool[];

INLINE double infinity() { return __longlong_as_double(0x7ff0000000000000LL); }
INLINE double not_a_number() { return __longlong_as_double(0x7ff8000000000000LL); }
INLINE bool is_finite(double number) { return fabs(number) < infinity(); }

// Unlike fmax and fmin, these keep a NaN in their first argument, so that a failure cannot go unseen.
template <typename T> INLINE T at_least(T number, T bound) { return number < bound ? bound : number; }
template <typename T> INLINE T at_most(T number, T bound) { return number > bound ? bound : number; }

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

// Combine one number from each thread of the block. Every thread gets the same bits, so all may branch on them.
// `scratch` has a place for each warp. The first barrier lets one call follow another at once.
template <typename T, typename Combine> INLINE T over_block(T number, double* scratch, Combine combine) {
    T* parts = reinterpret_cast<T*>(scratch);
    number = over_warp(number, combine);
    __syncthreads();
    if (threadIdx.x % WARP == 0) parts[threadIdx.x / WARP] = number;
    __syncthreads();
    number = parts[0];
    for (int warp = 1; warp < warp_count(); ++warp) number = combine(number, parts[warp]);
    return number;
}
