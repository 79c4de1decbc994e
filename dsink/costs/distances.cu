// Distances between points, from their differences, which cannot cancel as a matrix product does.
// The names in capitals that are not defined here come from on_device.py.

constexpr int SIDE_THREADS = TILE_SIDE / 4;  // A block fills a square tile, and each thread 4 x 4 of its entries.
constexpr int PADDED_SIDE = TILE_SIDE + 1;

static_assert(SIDE_THREADS * SIDE_THREADS == THREADS, "on_device.py must know the size of a block");

extern __shared__ __align__(16) unsigned char pool[];

// Copy some coordinates of a tile's points, with a row of `held` for each axis. What is out of range becomes 0.
__device__ __forceinline__ void hold(const double* points, const int* listed, int count, int dimensions, int first_axis,
                                     double* held) {
    for (int entry = threadIdx.x; entry < TILE_SIDE * HELD_AXES; entry += THREADS) {
        const int point = entry / HELD_AXES;
        const int axis = first_axis + entry % HELD_AXES;
        const bool exists = point < count && axis < dimensions;
        held[entry % HELD_AXES * PADDED_SIDE + point] = exists ? points[1LL * listed[point] * dimensions + axis] : 0;
    }
}

// Add the terms of one axis to a thread's sums. It has every SIDE_THREADS-th of the tile's rows, and of its columns.
template <bool CITYBLOCK>
__device__ __forceinline__ void add_axis(const double* of_rows, const double* of_columns, double (&sums)[4][4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            const double difference = of_rows[i * SIDE_THREADS] - of_columns[j * SIDE_THREADS];
            sums[i][j] += CITYBLOCK ? fabs(difference) : difference * difference;
        }
}

// `scale` times the distance from each of the points `rows` to each of the points `columns`.
template <typename T>
__device__ __forceinline__ void fill(const double* points, int dimensions, const int* rows, int height,
                                     const int* columns, int width, int metric, double scale, T* block) {
    const int tiles_across = (width + TILE_SIDE - 1) / TILE_SIDE;
    const int top = blockIdx.x / tiles_across * TILE_SIDE;
    const int left = blockIdx.x % tiles_across * TILE_SIDE;
    const int down = threadIdx.x / SIDE_THREADS;
    const int across = threadIdx.x % SIDE_THREADS;
    double* held_rows = reinterpret_cast<double*>(pool);
    double* held_columns = held_rows + HELD_AXES * PADDED_SIDE;

    double sums[4][4] = {};
    for (int first_axis = 0; first_axis < dimensions; first_axis += HELD_AXES) {
        __syncthreads();
        hold(points, rows + top, height - top, dimensions, first_axis, held_rows);
        hold(points, columns + left, width - left, dimensions, first_axis, held_columns);
        __syncthreads();
#pragma unroll 1
        for (int axis = 0; axis < HELD_AXES && first_axis + axis < dimensions; ++axis) {
            const double* of_rows = held_rows + axis * PADDED_SIDE + down;
            const double* of_columns = held_columns + axis * PADDED_SIDE + across;
            if (metric == CITYBLOCK_METRIC) add_axis<true>(of_rows, of_columns, sums);
            else add_axis<false>(of_rows, of_columns, sums);
        }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i)
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            const int row = top + down + i * SIDE_THREADS;
            const int column = left + across + j * SIDE_THREADS;
            const double distance = metric == EUCLIDEAN_METRIC ? sqrt(sums[i][j]) : sums[i][j];
            if (row < height && column < width) block[1LL * row * width + column] = T(scale * distance);
        }
}

extern "C" __global__ void __launch_bounds__(THREADS)
distances_float32(const double* points, int dimensions, const int* rows, int height, const int* columns, int width,
                  int metric, double scale, float* block) {
    fill(points, dimensions, rows, height, columns, width, metric, scale, block);
}

extern "C" __global__ void __launch_bounds__(THREADS)
distances_float64(const double* points, int dimensions, const int* rows, int height, const int* columns, int width,
                  int metric, double scale, double* block) {
    fill(points, dimensions, rows, height, columns, width, metric, scale, block);
}
