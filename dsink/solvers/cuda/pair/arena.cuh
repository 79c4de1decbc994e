// The memory that a block works in.

#include "block.cuh"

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
        if (scratch_left < 0) __trap();  // The host's `pair_size` is wrong.
        scratch += packs;
        return reinterpret_cast<T*>(scratch - packs);
    }

    // Whether an array takes no more than one part in `parts` of what is left of shared memory.
    template <typename T> INLINE bool has_shared(index_t count, int parts = 1) const {
        return packs_for<T>(count) * parts <= shared_left();
    }

    template <typename T> INLINE T* in_shared(index_t count) {
        const index_t packs = packs_for<T>(count);
        shared_used += int(packs);
        return reinterpret_cast<T*>(reinterpret_cast<Pack*>(pool) + shared_used - packs);
    }

    template <typename T> INLINE T* take(index_t count, int parts = 1) {
        return has_shared<T>(count, parts) ? in_shared<T>(count) : in_scratch<T>(count);
    }
};
