// Runs CUDA source unchanged on the CPU, for tests. Each thread of a block is a fiber.
//
// A warp runs as far as it can before the next begins, and so does a lane within it, in either order. A missing
// barrier then shows as a wrong result. Shared memory starts as NaN, and denormals are flushed as they are by CuPy.

#include <math.h>
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#include <string>
#include <type_traits>
#include <utility>
#include <vector>
#if defined(__SSE__)
#include <xmmintrin.h>
#endif

#define __global__
#define __device__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

struct Dimension {
    unsigned x;
};
static Dimension threadIdx, blockIdx, blockDim, gridDim;

namespace {  // so that two libraries in one process share nothing
namespace shim {

constexpr int MOST = 1024, STACK = 1 << 16, POOL = 1 << 18, MARGIN = 4096;
enum State { AT_SHUFFLE, AT_BARRIER, DONE };

struct Fiber {
    jmp_buf place;  // swapcontext would make a system call at every switch
    State state;
    unsigned shuffles;
    unsigned long long offered[2];  // two, so that a lane may run on before its partner has read
    float fragments[2][6];          // the same, for a product on tensor cores
    bool made;
};

static Fiber fibers[MOST];
alignas(16) static char stacks[MOST][STACK];
static jmp_buf scheduler;
static void (*body)(void**);
static void** arguments;
static bool trapped;

__attribute__((noinline)) static void wait_as(State state) {
    Fiber& self = fibers[threadIdx.x];
    self.state = state;
    if (!_setjmp(self.place)) _longjmp(scheduler, 1);
}

static void live() {
    for (;;) {
        body(arguments);
        wait_as(DONE);
    }
}

__attribute__((noinline)) static void resume(unsigned thread) {
    threadIdx.x = thread;
    if (_setjmp(scheduler)) return;
    Fiber& fiber = fibers[thread];
    if (fiber.made) _longjmp(fiber.place, 1);
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stacks[thread];
    context.uc_stack.ss_size = STACK;
    makecontext(&context, live, 0);
    fiber.made = true;
    setcontext(&context);
}

static unsigned count(unsigned first, unsigned end, State state) {
    unsigned found = 0;
    for (unsigned thread = first; thread < end; ++thread) found += fibers[thread].state == state;
    return found;
}

static const char* run_block(bool backwards) {
    const unsigned warps = blockDim.x / 32;
    for (unsigned thread = 0; thread < blockDim.x; ++thread) fibers[thread].shuffles = 0;
    for (;;) {
        for (unsigned w = 0; w < warps; ++w) {
            const unsigned first = 32 * (backwards ? warps - 1 - w : w);
            unsigned shuffling;
            do {
                for (unsigned lane = 0; lane < 32; ++lane) resume(first + (backwards ? 31 - lane : lane));
                if (std::exchange(trapped, false)) return "a thread trapped";
                shuffling = count(first, first + 32, AT_SHUFFLE);
                if (shuffling % 32) return "only some lanes of a warp reached a shuffle";
            } while (shuffling);
        }
        const unsigned done = count(0, blockDim.x, DONE);
        if (done == blockDim.x) return nullptr;
        if (done) return "only some threads of a block reached a barrier";
    }
}

template <typename T> std::string describe() {
    using Plain = std::remove_cv_t<std::remove_pointer_t<T>>;
    const std::string kind = std::is_floating_point_v<Plain> ? "float" : std::is_unsigned_v<Plain> ? "uint" : "int";
    return (std::is_pointer_v<T> ? "*" : "") + kind + std::to_string(8 * sizeof(Plain)) + " ";
}

template <auto kernel> struct Entry;
template <typename... Parameters, void (*kernel)(Parameters...)> struct Entry<kernel> {
    template <size_t... I> static void unpack(void** given, std::index_sequence<I...>) {
        kernel(*static_cast<Parameters*>(given[I])...);
    }
    static void call(void** given) { unpack(given, std::index_sequence_for<Parameters...>()); }
    static const char* parameters() {
        static const std::string text = (describe<Parameters>() + ...);
        return text.c_str();
    }
};

}  // namespace shim
}  // namespace

__align__(16) unsigned char pool[shim::POOL + shim::MARGIN];

inline void __syncthreads() { shim::wait_as(shim::AT_BARRIER); }

template <typename T> T __shfl_sync(unsigned, T number, int lane) {
    shim::Fiber& self = shim::fibers[threadIdx.x];
    const unsigned turn = self.shuffles++ % 2;
    memcpy(&self.offered[turn], &number, sizeof(T));
    shim::wait_as(shim::AT_SHUFFLE);
    memcpy(&number, &shim::fibers[threadIdx.x / 32 * 32 + lane % 32].offered[turn], sizeof(T));
    return number;
}

template <typename T> T __shfl_xor_sync(unsigned lanes, T number, int distance) {
    return __shfl_sync(lanes, number, (threadIdx.x ^ distance) % 32);
}

inline float without_last_bits(float number, unsigned half) {
    unsigned bits;
    memcpy(&bits, &number, sizeof(bits));
    bits = (bits + half) >> 13 << 13;
    memcpy(&number, &bits, sizeof(bits));
    return number;
}

// cvt.rna.tf32.f32, which rounds a tie away from zero.
inline float to_tf32(float number) { return isnan(number) ? NAN : without_last_bits(number, 1 << 12); }

// mma.sync.aligned.m16n8k8 in TF32, with the fragments of the PTX manual. As on an A100, the addends are cut one bit
// below the last place of the largest, and their sum is cut to float32.
inline void add_tile_product(const float (&left)[4], const float (&right)[2], float (&sums)[4]) {
    shim::Fiber* warp = shim::fibers + threadIdx.x / 32 * 32;
    const unsigned lane = threadIdx.x % 32;
    const unsigned turn = warp[lane].shuffles++ % 2;
    for (int k = 0; k < 6; ++k) warp[lane].fragments[turn][k] = without_last_bits(k < 4 ? left[k] : right[k - 4], 0);
    shim::wait_as(shim::AT_SHUFFLE);
    for (int entry = 0; entry < 4; ++entry) {
        const int row = lane / 4 + 8 * (entry / 2), column = 2 * (lane % 4) + entry % 2;
        double addends[9] = {sums[entry]}, largest = fabs(sums[entry]), plain = sums[entry], total = 0;
        for (int k = 0; k < 8; ++k) {
            addends[1 + k] = double(warp[4 * (row % 8) + k % 4].fragments[turn][row / 8 + 2 * (k / 4)]) *
                             warp[4 * column + k % 4].fragments[turn][4 + k / 4];
            if (fabs(addends[1 + k]) > largest) largest = fabs(addends[1 + k]);
            plain += addends[1 + k];
        }
        if (!(largest > 0 && fabs(plain) < 3e38)) {
            sums[entry] = float(plain);
            continue;
        }
        unsigned long long bits;
        memcpy(&bits, &largest, sizeof(bits));
        bits = ((bits >> 52) - 24) << 52;
        double unit;
        memcpy(&unit, &bits, sizeof(bits));
        const double inverse = 1 / unit;
        for (double addend : addends) total += double((long long)(addend * inverse));
        total *= unit;
        memcpy(&bits, &total, sizeof(bits));
        bits = bits >> 29 << 29;
        memcpy(&total, &bits, sizeof(bits));
        sums[entry] = float(total);
    }
}

// cp.async. What a copy will overwrite is NaN until its thread has waited for it.
static std::vector<std::pair<float*, const float*>> pending_copies[shim::MOST];

inline void copy_later(float* to, const float* from) {
    if (size_t(to) % 16 || size_t(from) % 16) shim::trapped = true;
    memset(to, 0xff, 16);
    pending_copies[threadIdx.x].push_back({to, from});
}

inline void finish_copies() {
    for (auto [to, from] : pending_copies[threadIdx.x]) memcpy(to, from, 16);
    pending_copies[threadIdx.x].clear();
}

[[noreturn]] inline void __trap() {
    shim::trapped = true;
    for (;;) shim::wait_as(shim::DONE);
}

inline void __syncwarp() { __shfl_sync(0, 0, 0); }

// Only one fiber runs at a time, so every operation is atomic.
template <typename T> T atomicAdd(T* place, T number) { return std::exchange(*place, *place + number); }

template <typename T> T __ldg(const T* place) { return *place; }

// A card's logarithm may be off by 2^-22, or by two units in the last place. This one always is.
inline float rough_log2(float number) {
    const float exact = log2f(number);
    return exact + 0x1p-22f * fmaxf(fabsf(exact), 1);
}
#define __log2f rough_log2

inline float __fdividef(float dividend, float divisor) { return dividend * (1 / divisor); }

template <typename T> T rsqrt(T number) { return 1 / sqrt(number); }

inline unsigned __float_as_uint(float number) { return __builtin_bit_cast(unsigned, number); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }

inline double __longlong_as_double(long long bits) {
    double number;
    memcpy(&number, &bits, sizeof(number));
    return number;
}

// Returns what went wrong, or null.
static const char* launch(void (*body)(void**), void** arguments, int blocks, int threads, int shared, int backwards) {
    shim::body = body;
    shim::arguments = arguments;
    blockDim.x = threads;
    gridDim.x = blocks;
#if defined(__SSE__)
    const unsigned control = _mm_getcsr();
    _mm_setcsr(control | 0x8040);
#endif
    const char* fault = nullptr;
    for (int block = 0; block < blocks && !fault; ++block) {
        blockIdx.x = backwards ? blocks - 1 - block : block;
        memset(pool, 0xff, shared + shim::MARGIN);
        fault = shim::run_block(backwards);
        if (fault)
            for (shim::Fiber& fiber : shim::fibers) fiber.made = false;
        for (int byte = shared; byte < shared + shim::MARGIN; ++byte)
            if (pool[byte] != 0xff) fault = "a block wrote past its shared memory";
    }
#if defined(__SSE__)
    _mm_setcsr(control);
#endif
    return fault;
}

#define EXPORT(kernel)                                                                                       \
    extern "C" const char* parameters_of_##kernel() { return shim::Entry<kernel>::parameters(); }            \
    extern "C" const char* launch_##kernel(void** given, int blocks, int threads, int shared, int backwards) { \
        return launch(shim::Entry<kernel>::call, given, blocks, threads, shared, backwards);                 \
    }
