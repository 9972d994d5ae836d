// The sum of squares of many tensors, in float64: a partial sum for each block, then one block adds those.
// The order of the additions depends on the tensors' sizes alone.

constexpr int THREADS = 256;

template <typename Entry, int capacity>
struct Table {
    long long count;
    Entry entries[capacity];
};

template <typename T>
struct SquaredTensor {
    const T* values;
    long long size;
    long long first_block;
};

__device__ void store_block_sum(double value, double* out) {
    __shared__ double sums[THREADS];
    sums[threadIdx.x] = value;
    for (int step = THREADS / 2; step > 0; step /= 2) {
        __syncthreads();
        if (threadIdx.x < step) sums[threadIdx.x] += sums[threadIdx.x + step];
    }
    if (threadIdx.x == 0) *out = sums[0];
}

template <typename T, int capacity>
__device__ __forceinline__ void square_sums(
    const Table<SquaredTensor<T>, capacity>& table, long long chunk, double* partials) {
    // This block's tensor is the last one that starts at or before it.
    int low = 0, high = table.count;
    while (high - low > 1) {
        int middle = (low + high) / 2;
        if (table.entries[middle].first_block <= blockIdx.x) low = middle;
        else high = middle;
    }
    const SquaredTensor<T> tensor = table.entries[low];

    long long start = (blockIdx.x - tensor.first_block) * chunk;
    long long stop = min(start + chunk, tensor.size);
    double sum = 0;
#pragma unroll 8
    for (long long i = start + threadIdx.x; i < stop; i += THREADS) {
        double value = tensor.values[i];
        sum += value * value;
    }
    store_block_sum(sum, partials + blockIdx.x);
}

// Each block takes `chunk` elements. The first block's sum goes to partials[offset].
extern "C" __global__ void square_sums_float(
    const Table<SquaredTensor<float>, 128> table, long long chunk, double* partials, long long offset) {
    square_sums(table, chunk, partials + offset);
}

extern "C" __global__ void square_sums_double(
    const Table<SquaredTensor<double>, 128> table, long long chunk, double* partials, long long offset) {
    square_sums(table, chunk, partials + offset);
}

// One block.
extern "C" __global__ void add_partials(const double* partials, long long count, double* out) {
    double sum = 0;
    for (long long i = threadIdx.x; i < count; i += THREADS) sum += partials[i];
    store_block_sum(sum, out);
}
