// Products on tensor cores, in TF32. They need compute capability 8.0.
//
// A warp multiplies a 16 x 8 matrix by an 8 x 8 one. Its lanes form eight *groups* of four, and each lane holds a
// *fragment* of each matrix: the entries at the (row, column) below, for the lane that is `member` of `group`.
//
//     left[4]    (group, member)      (group + 8, member)       (group, member + 4)       (group + 8, member + 4)
//     right[2]   (member, group)      (member + 4, group)
//     sums[4]    (group, 2 member)    (group, 2 member + 1)     (group + 8, 2 member)     (group + 8, 2 member + 1)
//
// A tensor core ignores the last 13 bits of a factor, so a factor must be rounded first. It also rounds each sum
// towards zero, so a long chain of products into one sum ends too low by up to 2^-22 of itself for each product.

#include "block.cuh"

constexpr int TILE_ROWS = 16;
constexpr int TILE_SIDE = 8;  // The number of a tile's columns, and of the terms in each of its sums.

// Two entries that lie side by side, and are loaded or stored as one.
struct __align__(8) Neighbours {
    float at[2];
};

INLINE int group() { return lane() / 4; }
INLINE int member() { return lane() % 4; }

// The CPU emulation has its own versions of these instructions.
#ifdef __CUDA_ARCH__

// The nearest number with 11 significant bits.
INLINE float to_tf32(float number) {
    unsigned bits;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(number));
    return __uint_as_float(bits);
}

// Add the product of two tiles to `sums`. Every lane of the warp must call it.
INLINE void add_tile_product(const float (&left)[4], const float (&right)[2], float (&sums)[4]) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(__float_as_uint(left[0])), "r"(__float_as_uint(left[1])), "r"(__float_as_uint(left[2])),
          "r"(__float_as_uint(left[3])), "r"(__float_as_uint(right[0])), "r"(__float_as_uint(right[1])));
}

// Begin to copy 16 bytes from global memory to shared memory, without passing through registers.
INLINE void copy_later(float* to, const float* from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(unsigned(__cvta_generic_to_shared(to))), "l"(from) : "memory");
}

// Wait for this thread's copies. Other threads see them only after a barrier.
INLINE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

#endif

// A fragment as the sum of two in TF32, which together keep 22 bits of each entry.
template <int COUNT> struct Split {
    float high[COUNT], low[COUNT];

    INLINE void set(int k, float number) {
        high[k] = to_tf32(number);
        low[k] = to_tf32(number - high[k]);
    }
};

// Three products are as accurate as one in float32. The small ones go first, so that less of them is rounded away.
INLINE void add_tile_product(const Split<4>& left, const Split<2>& right, float (&sums)[4]) {
    add_tile_product(left.low, right.high, sums);
    add_tile_product(left.high, right.low, sums);
    add_tile_product(left.high, right.high, sums);
}
