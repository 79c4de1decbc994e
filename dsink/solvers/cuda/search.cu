// A search's lower bounds, as array/bounds.py describes them, and the selection of array/smallest.py.
//
// Every kernel has one block for each row. All work in float64, whatever the job's precision.

#include "block.cuh"

constexpr int DIGIT_BITS = 8;
constexpr int DIGITS = 1 << DIGIT_BITS;

// The shared memory of `take_smallest`, after the block's own.
struct Selection {
    int with_digit[DIGITS];
    int smaller[DIGITS], equal[DIGITS];  // One for each thread, of which there are at most DIGITS.
    int digit, wanted;
};

static_assert(Block::BYTES + sizeof(Selection) <= SHARED_BYTES, "search.py must leave room");

INLINE double averaged_step(double f, double t) {
    return at_most(at_least((f - log(t + TINY_ENTRY)) / 2, -double(MAX_POTENTIAL)), double(MAX_POTENTIAL));
}

INLINE double safe_g(double t, double u_total, int bins) { return -log(t + TINY_ENTRY * (u_total + bins)); }

struct RowSums {
    double a_dot_f, u_total;
};

// Over the entries from `first` up to `end`.
INLINE RowSums row_sums(const double* a, const double* f, const double* u, index_t first, index_t end) {
    double sums[2] = {};
    for (index_t i = first + threadIdx.x; i < end; i += blockDim.x) {
        sums[0] += a[i] * f[i];
        sums[1] += u[i];
    }
    const double totals = Block().totals(sums);
    return {from_lane(totals, 0), from_lane(totals, 1)};
}

// One averaged iteration of dense rows against themselves. It replaces t by the next u.
extern "C" __global__ void dense_self_step(const double* __restrict__ a, int bins, int is_first, double* __restrict__ f,
                                           double* __restrict__ t) {
    const index_t first = index_t(blockIdx.x) * bins;
    for (index_t i = first + threadIdx.x; i < first + bins; i += blockDim.x) {
        f[i] = averaged_step(is_first ? 0 : f[i], t[i]);
        t[i] = a[i] * exp(f[i]);
    }
}

// Each dense row's g + a.f, lowered by what a float32 product can add, and its masses in float32.
extern "C" __global__ void dense_planes(const double* __restrict__ a, const double* __restrict__ f,
                                        const double* __restrict__ u, const double* __restrict__ t, int bins,
                                        double rounding, float* __restrict__ coefficients, float* __restrict__ masses) {
    const index_t first = index_t(blockIdx.x) * bins;
    const RowSums sums = row_sums(a, f, u, first, first + bins);
    for (index_t i = first + threadIdx.x; i < first + bins; i += blockDim.x) {
        const double coefficient = sums.a_dot_f + safe_g(t[i], sums.u_total, bins);
        coefficients[i] = float(coefficient - rounding * fabs(coefficient));
        masses[i] = float(a[i]);
    }
}

// All the iterations of sparse rows against themselves. The cost from an entry to another is at
// `down * its place + across * the other's place`. `sums` gets each row's `RowSums`.
extern "C" __global__ void sparse_self_scaling(const double* __restrict__ cost, index_t down, index_t across,
                                               const index_t* __restrict__ indptr, const int* __restrict__ places,
                                               const double* __restrict__ a, double* f, double* u,
                                               double* __restrict__ sums) {
    const index_t first = indptr[blockIdx.x];
    const index_t end = indptr[blockIdx.x + 1];
    for (index_t i = first + threadIdx.x; i < end; i += blockDim.x) {
        f[i] = 0;
        u[i] = a[i];
    }
#pragma unroll 1
    for (int done = 0; done < SELF_ITERATIONS; ++done) {
        __syncthreads();
        for (index_t j = first + threadIdx.x; j < end; j += blockDim.x) {
            const double* column = cost + across * places[j];
            double t = 0;
#pragma unroll 1
            for (index_t i = first; i < end; ++i) t += u[i] * exp(-column[down * places[i]]);
            f[j] = averaged_step(f[j], t);
        }
        __syncthreads();
        for (index_t i = first + threadIdx.x; i < end; i += blockDim.x) u[i] = a[i] * exp(f[i]);
    }
    const RowSums own = row_sums(a, f, u, first, end);
    if (threadIdx.x == 0) reinterpret_cast<RowSums*>(sums)[blockIdx.x] = own;
}

// K between some places of the cost and `width` others.
extern "C" __global__ void kernel_block(const double* __restrict__ cost, index_t down, index_t across,
                                        const int* __restrict__ own_places, const int* __restrict__ other_places,
                                        int width, double* __restrict__ kernel) {
    const double* row = cost + down * own_places[blockIdx.x];
    FOR_OWN(j, width)
        kernel[index_t(blockIdx.x) * width + j] = exp(-row[across * other_places[j]]);
}

// Find a sparse row's g on the `width` bins from `start` on, and add its product with each of the other rows to
// their bounds. `kernel` holds K for those bins. Each side numbers its bins among those that it uses.
extern "C" __global__ void add_sparse_bounds(const index_t* __restrict__ indptr, const int* __restrict__ bins,
                                             const double* __restrict__ u, const double* __restrict__ sums, int n_bins,
                                             const double* __restrict__ kernel, int start, int width,
                                             const index_t* __restrict__ other_indptr,
                                             const int* __restrict__ other_bins, const double* __restrict__ b,
                                             int n_others, double* __restrict__ bounds) {
    double* g = reinterpret_cast<double*>(pool);
    const index_t row = blockIdx.x;
    const RowSums& own = reinterpret_cast<const RowSums*>(sums)[row];
    FOR_OWN(j, width) {
        double t = 0;
#pragma unroll 4
        for (index_t i = indptr[row]; i < indptr[row + 1]; ++i) t += u[i] * kernel[index_t(bins[i]) * width + j];
        g[j] = safe_g(t, own.u_total, n_bins);
    }
    __syncthreads();
    FOR_OWN(other, n_others) {
        const index_t end = other_indptr[other + 1];
        index_t j = other_indptr[other];
        for (index_t high = end; j < high;) {  // A row's bins ascend, so bisection finds its first in this block.
            const index_t middle = (j + high) / 2;
            if (other_bins[middle] < start) j = middle + 1;
            else high = middle;
        }
        double bound = start ? bounds[row * n_others + other] : own.a_dot_f;
#pragma unroll 1
        for (; j < end && other_bins[j] < start + width; ++j) bound += b[j] * g[other_bins[j] - start];
        bounds[row * n_others + other] = bound;
    }
}

// `numbers` holds the sources' offsets, the targets' offsets, and the target that each source skips.
template <typename T>
INLINE void combine(const T* from_sources, const T* from_targets, const double* numbers, int n, int m, double* bounds) {
    const index_t source = blockIdx.x;
    const int skipped = int(numbers[n + m + source]);
    FOR_OWN(target, m) {
        double bound = at_least(from_sources[source * m + target], from_targets[index_t(target) * n + source]);
        bound -= BOUND_ROUNDING * (fabs(bound) + 1);
        bounds[source * m + target] = target == skipped ? infinity() : bound - numbers[source] - numbers[n + target];
    }
}

extern "C" __global__ void combine_float32(const float* from_sources, const float* from_targets, const double* numbers,
                                           int n, int m, double* bounds) {
    combine(from_sources, from_targets, numbers, n, m, bounds);
}

extern "C" __global__ void combine_float64(const double* from_sources, const double* from_targets, const double* numbers,
                                           int n, int m, double* bounds) {
    combine(from_sources, from_targets, numbers, n, m, bounds);
}

// An integer that is ordered as the number is. Adding 0 makes the two zeros one.
INLINE unsigned long long key_of(double number) {
    number += 0.0;
    unsigned long long bits;
    memcpy(&bits, &number, sizeof(bits));
    return bits >> 63 ? ~bits : bits | 1ULL << 63;
}

// The key of the `wanted`-th smallest entry below the limit, found a digit at a time. It leaves in `wanted` how many
// of the entries with that key are among the smallest.
INLINE unsigned long long nth_key(const double* row, int width, double limit, int& wanted, Selection& shared) {
    unsigned long long prefix = 0;
#pragma unroll 1
    for (int shift = 64 - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        FOR_OWN(digit, DIGITS) shared.with_digit[digit] = 0;
        __syncthreads();
        FOR_OWN(j, width) {
            const unsigned long long head = key_of(row[j]) >> shift;
            if (row[j] < limit && head >> DIGIT_BITS == prefix) atomicAdd(&shared.with_digit[head % DIGITS], 1);
        }
        __syncthreads();
        if (threadIdx.x == 0) {
            int digit = 0;
            while (shared.with_digit[digit] < wanted) wanted -= shared.with_digit[digit++];
            shared.digit = digit;
            shared.wanted = wanted;
        }
        __syncthreads();
        prefix = prefix << DIGIT_BITS | shared.digit;
        wanted = shared.wanted;
    }
    return prefix;
}

// `numbers` holds the rows, and then their limits. Each row's `count` places in `columns` end with -1s if it is short.
extern "C" __global__ void take_smallest(double* matrix, int width, const double* __restrict__ numbers, int count,
                                         int* __restrict__ columns) {
    Selection& shared = *reinterpret_cast<Selection*>(pool + Block::BYTES);
    double* row = matrix + index_t(numbers[blockIdx.x]) * width;
    int* taken = columns + index_t(blockIdx.x) * count;
    const double limit = numbers[gridDim.x + blockIdx.x];
    int below = 0;
    FOR_OWN(j, width) below += row[j] < limit;
    below = Block().combined(below, Add());
    for (int place = below + threadIdx.x; place < count; place += blockDim.x) taken[place] = -1;
    if (!below) return;

    int ties = below > count ? count : 0;
    const unsigned long long cut = below > count ? nth_key(row, width, limit, ties, shared) : key_of(limit);

    // Each thread takes a run of columns, so that they come out in order.
    const int run = (width + blockDim.x - 1) / blockDim.x;
    const int first = threadIdx.x * run;
    const int end = at_most(first + run, width);
    int smaller = 0;
    int equal = 0;
#pragma unroll 1
    for (int j = first; j < end; ++j) {
        smaller += row[j] < limit && key_of(row[j]) < cut;
        equal += row[j] < limit && key_of(row[j]) == cut;
    }
    shared.smaller[threadIdx.x] = smaller;
    shared.equal[threadIdx.x] = equal;
    __syncthreads();
    smaller = 0;
    equal = 0;
#pragma unroll 1
    for (int thread = 0; thread < threadIdx.x; ++thread) {
        smaller += shared.smaller[thread];
        equal += shared.equal[thread];
    }
    int place = smaller + at_most(equal, ties);
#pragma unroll 1
    for (int j = first; j < end; ++j) {
        const unsigned long long key = key_of(row[j]);
        if (row[j] < limit && (key < cut || (key == cut && equal++ < ties))) {
            taken[place++] = j;
            row[j] = infinity();
        }
    }
}
