// A search's lower bounds, as array/bounds.py describes them, and the selection of array/smallest.py.
//
// Every kernel has one block for each row. All work in float64, whatever the job's precision.

#include "block.cuh"

// The constants of array/bounds.py.
struct BoundRules {
    double self_iterations, tiny_entry, max_potential, bound_rounding;
};

constexpr int DIGIT_BITS = 8;
constexpr int DIGITS = 1 << DIGIT_BITS;

// The shared memory of `take_smallest`.
struct Selection {
    double scratch[WARP];
    int with_digit[DIGITS];
    int smaller[DIGITS], equal[DIGITS];  // One for each thread, of which there are at most DIGITS.
    int digit, wanted;
};

static_assert(sizeof(Selection) <= 4096, "search.py must leave room");

INLINE const BoundRules& bound_rules(const double* given) { return *reinterpret_cast<const BoundRules*>(given); }

INLINE double block_total(double number) { return over_block(number, reinterpret_cast<double*>(pool), Add()); }

INLINE double averaged_step(const BoundRules& rules, double f, double t) {
    return at_most(at_least((f - log(t + rules.tiny_entry)) / 2, -rules.max_potential), rules.max_potential);
}

INLINE double safe_g(const BoundRules& rules, double t, double u_total, int bins) {
    return -log(t + rules.tiny_entry * (u_total + bins));
}

// One averaged iteration of dense rows against themselves. It replaces t by the next u.
extern "C" __global__ void dense_self_step(const double* __restrict__ given, const double* __restrict__ a, int bins,
                                           int is_first, double* __restrict__ f, double* __restrict__ t) {
    const index_t first = index_t(blockIdx.x) * bins;
    for (index_t i = first + threadIdx.x; i < first + bins; i += blockDim.x) {
        f[i] = averaged_step(bound_rules(given), is_first ? 0 : f[i], t[i]);
        t[i] = a[i] * exp(f[i]);
    }
}

// Each dense row's g + a.f, lowered by what a float32 product can add, and its masses in float32.
extern "C" __global__ void dense_planes(const double* __restrict__ given, const double* __restrict__ a,
                                        const double* __restrict__ f, const double* __restrict__ u,
                                        const double* __restrict__ t, int bins, double rounding,
                                        float* __restrict__ coefficients, float* __restrict__ masses) {
    const index_t first = index_t(blockIdx.x) * bins;
    double a_dot_f = 0;
    double u_total = 0;
    for (index_t i = first + threadIdx.x; i < first + bins; i += blockDim.x) {
        a_dot_f += a[i] * f[i];
        u_total += u[i];
    }
    a_dot_f = block_total(a_dot_f);
    u_total = block_total(u_total);
    for (index_t i = first + threadIdx.x; i < first + bins; i += blockDim.x) {
        const double coefficient = a_dot_f + safe_g(bound_rules(given), t[i], u_total, bins);
        coefficients[i] = float(coefficient - rounding * fabs(coefficient));
        masses[i] = float(a[i]);
    }
}

// All the iterations of sparse rows against themselves. The cost from an entry to another is at
// `down * its place + across * the other's place`. `sums` gets each row's a.f and the total of its u.
extern "C" __global__ void sparse_self_scaling(const double* __restrict__ given, const double* __restrict__ cost,
                                               index_t down, index_t across, const index_t* __restrict__ indptr,
                                               const int* __restrict__ places, const double* __restrict__ a, double* f,
                                               double* u, double* __restrict__ sums) {
    const BoundRules& rules = bound_rules(given);
    const index_t first = indptr[blockIdx.x];
    const index_t end = indptr[blockIdx.x + 1];
    for (index_t i = first + threadIdx.x; i < end; i += blockDim.x) {
        f[i] = 0;
        u[i] = a[i];
    }
#pragma unroll 1
    for (int done = 0; done < rules.self_iterations; ++done) {
        __syncthreads();
        for (index_t j = first + threadIdx.x; j < end; j += blockDim.x) {
            const double* column = cost + across * places[j];
            double t = 0;
#pragma unroll 1
            for (index_t i = first; i < end; ++i) t += u[i] * exp(-column[down * places[i]]);
            f[j] = averaged_step(rules, f[j], t);
        }
        __syncthreads();
        for (index_t i = first + threadIdx.x; i < end; i += blockDim.x) u[i] = a[i] * exp(f[i]);
    }
    double a_dot_f = 0;
    double u_total = 0;
    for (index_t i = first + threadIdx.x; i < end; i += blockDim.x) {
        a_dot_f += a[i] * f[i];
        u_total += u[i];
    }
    a_dot_f = block_total(a_dot_f);
    u_total = block_total(u_total);
    if (threadIdx.x == 0) {
        sums[2 * blockIdx.x] = a_dot_f;
        sums[2 * blockIdx.x + 1] = u_total;
    }
}

// K between some places of the cost and `width` others.
extern "C" __global__ void kernel_block(const double* __restrict__ cost, index_t down, index_t across,
                                        const int* __restrict__ own_places, const int* __restrict__ other_places,
                                        int width, double* __restrict__ kernel) {
    const double* row = cost + down * own_places[blockIdx.x];
    for (int j = threadIdx.x; j < width; j += blockDim.x)
        kernel[index_t(blockIdx.x) * width + j] = exp(-row[across * other_places[j]]);
}

// Find a sparse row's g on the `width` bins from `start` on, and add its product with each of the other rows to
// their bounds. `kernel` holds K for those bins. Each side numbers its bins among those that it uses.
extern "C" __global__ void add_sparse_bounds(const double* __restrict__ given, const index_t* __restrict__ indptr,
                                             const int* __restrict__ bins, const double* __restrict__ u,
                                             const double* __restrict__ sums, int n_bins,
                                             const double* __restrict__ kernel, int start, int width,
                                             const index_t* __restrict__ other_indptr,
                                             const int* __restrict__ other_bins, const double* __restrict__ b,
                                             int n_others, double* __restrict__ bounds) {
    double* g = reinterpret_cast<double*>(pool);
    const index_t row = blockIdx.x;
    for (int j = threadIdx.x; j < width; j += blockDim.x) {
        double t = 0;
#pragma unroll 4
        for (index_t i = indptr[row]; i < indptr[row + 1]; ++i) t += u[i] * kernel[index_t(bins[i]) * width + j];
        g[j] = safe_g(bound_rules(given), t, sums[2 * row + 1], n_bins);
    }
    __syncthreads();
    for (int other = threadIdx.x; other < n_others; other += blockDim.x) {
        const index_t end = other_indptr[other + 1];
        index_t j = other_indptr[other];
        for (index_t high = end; j < high;) {  // A row's bins ascend, so bisection finds its first in this block.
            const index_t middle = (j + high) / 2;
            if (other_bins[middle] < start) j = middle + 1;
            else high = middle;
        }
        double bound = start ? bounds[row * n_others + other] : sums[2 * row];
#pragma unroll 1
        for (; j < end && other_bins[j] < start + width; ++j) bound += b[j] * g[other_bins[j] - start];
        bounds[row * n_others + other] = bound;
    }
}

// `numbers` holds the sources' offsets, the targets' offsets, and the target that each source skips.
template <typename T>
INLINE void combine(const double* given, const T* from_sources, const T* from_targets, const double* numbers, int n,
                    int m, double* bounds) {
    const index_t source = blockIdx.x;
    const int skipped = int(numbers[n + m + source]);
    for (int target = threadIdx.x; target < m; target += blockDim.x) {
        double bound = at_least(from_sources[source * m + target], from_targets[index_t(target) * n + source]);
        bound -= bound_rules(given).bound_rounding * (fabs(bound) + 1);
        bounds[source * m + target] = target == skipped ? infinity() : bound - numbers[source] - numbers[n + target];
    }
}

extern "C" __global__ void combine_float32(const double* given, const float* from_sources, const float* from_targets,
                                           const double* numbers, int n, int m, double* bounds) {
    combine(given, from_sources, from_targets, numbers, n, m, bounds);
}

extern "C" __global__ void combine_float64(const double* given, const double* from_sources, const double* from_targets,
                                           const double* numbers, int n, int m, double* bounds) {
    combine(given, from_sources, from_targets, numbers, n, m, bounds);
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
        for (int digit = threadIdx.x; digit < DIGITS; digit += blockDim.x) shared.with_digit[digit] = 0;
        __syncthreads();
        for (int j = threadIdx.x; j < width; j += blockDim.x) {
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
    Selection& shared = *reinterpret_cast<Selection*>(pool);
    double* row = matrix + index_t(numbers[blockIdx.x]) * width;
    int* taken = columns + index_t(blockIdx.x) * count;
    const double limit = numbers[gridDim.x + blockIdx.x];
    int below = 0;
    for (int j = threadIdx.x; j < width; j += blockDim.x) below += row[j] < limit;
    below = over_block(below, shared.scratch, Add());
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
