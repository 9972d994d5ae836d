// The mean cross-entropy of logits (rows x classes) and labels, and its gradient.
//
// A team of `lanes` neighbouring threads takes each row: one thread for a few classes, a whole block for a
// vocabulary. `lanes` is a power of two. The order of the additions depends on the shape alone.
// A label out of range is never used as an index. It makes the mean NaN, and its row's gradient 0.

constexpr int THREADS = 256;

enum Reduction { SUM, MAXIMUM };

// Gives every thread its team's result. The whole block must call it.
__device__ double across_team(Reduction reduction, double value, int lanes) {
    __shared__ double values[THREADS];
    if (lanes == 1) return value;
    int lane = threadIdx.x % lanes;
    values[threadIdx.x] = value;
    for (int step = lanes / 2; step > 0; step /= 2) {
        __syncthreads();
        if (lane < step) {
            double other = values[threadIdx.x + step];
            value = reduction == SUM ? value + other : fmax(value, other);
            values[threadIdx.x] = value;
        }
    }
    __syncthreads();
    value = values[threadIdx.x - lane];
    __syncthreads();  // The next call writes `values` again.
    return value;
}

__device__ double block_sum(double value) { return across_team(SUM, value, THREADS); }

// A thread's row. Its softmax is exp(logits[i] - peak) / total.
template <typename T>
struct Row {
    long long index, label;
    int lane;
    bool counts, valid;
    const T* logits;
    T peak, total;
};

// The whole block must call it, threads past the last row too.
template <typename T>
__device__ Row<T> read_row(
    const T* logits, const long long* labels, long long rows, long long classes, long long ignored,
    int lanes) {
    Row<T> row;
    row.index = (long long)blockIdx.x * (THREADS / lanes) + threadIdx.x / lanes;
    row.lane = threadIdx.x % lanes;
    row.label = row.index < rows ? labels[row.index] : ignored;
    row.counts = row.label != ignored;
    row.valid = row.counts && 0 <= row.label && row.label < classes;
    row.logits = logits + (row.valid ? row.index * classes : 0);
    long long stop = row.valid ? classes : 0;

    T peak = __uint_as_float(0xFF800000);  // -infinity
#pragma unroll 4
    for (long long i = row.lane; i < stop; i += lanes) peak = fmax(peak, row.logits[i]);
    row.peak = across_team(MAXIMUM, peak, lanes);

    T total = 0;
#pragma unroll 4
    for (long long i = row.lane; i < stop; i += lanes) total += exp(row.logits[i] - row.peak);
    row.total = across_team(SUM, total, lanes);
    return row;
}

// Each block writes its summed loss and its count of rows to `partials`. A lone block writes the mean too.
template <typename T>
__device__ void row_losses(
    const T* logits, const long long* labels, long long rows, long long classes, long long ignored, int lanes,
    double* partials, T* mean) {
    Row<T> row = read_row(logits, labels, rows, classes, ignored, lanes);
    bool reports = row.counts && row.lane == 0;
    T loss = 0;
    if (reports && row.valid) loss = log(row.total) - (row.logits[row.label] - row.peak);
    if (reports && !row.valid) loss = __uint_as_float(0x7FC00000);  // NaN

    double sum = block_sum(loss), count = block_sum(reports);
    if (threadIdx.x != 0) return;
    partials[2LL * blockIdx.x] = sum;
    partials[2LL * blockIdx.x + 1] = count;
    if (gridDim.x == 1) *mean = sum / fmax(count, 1.0);
}

// One block.
template <typename T>
__device__ void mean_loss(const double* partials, long long blocks, T* mean) {
    double sum = 0, count = 0;
    for (long long i = threadIdx.x; i < blocks; i += THREADS) {
        sum += partials[2 * i];
        count += partials[2 * i + 1];
    }
    sum = block_sum(sum);
    count = block_sum(count);
    if (threadIdx.x == 0) *mean = sum / fmax(count, 1.0);
}

__device__ long long count_rows(
    const long long* labels, long long start, long long rows, long long stride, long long ignored) {
    long long count = 0;
    for (long long i = start; i < rows; i += stride) count += labels[i] != ignored;
    return count;
}

// The gradient is divided by the number of rows that count, which is the sum of `counts`. A short batch
// saves the launch of count_labels: `parts` is 0, and each block counts the labels itself.
template <typename T>
__device__ void logits_gradient(
    const T* logits, const long long* labels, long long rows, long long classes, long long ignored, int lanes,
    const long long* counts, long long parts, const T* mean_gradient, T* gradient) {
    long long count = parts == 0 ? count_rows(labels, threadIdx.x, rows, THREADS, ignored) : 0;
    for (long long i = threadIdx.x; i < parts; i += THREADS) count += counts[i];
    T scale = *mean_gradient / T(fmax(block_sum(count), 1.0));

    Row<T> row = read_row(logits, labels, rows, classes, ignored, lanes);
    if (row.index >= rows) return;
    for (long long i = row.lane; i < classes; i += lanes) {
        T value = 0;
        if (row.valid) value = (exp(row.logits[i] - row.peak) / row.total - T(i == row.label)) * scale;
        gradient[row.index * classes + i] = value;
    }
}

extern "C" __global__ void count_labels(
    const long long* labels, long long rows, long long ignored, long long* counts) {
    long long start = (long long)blockIdx.x * THREADS + threadIdx.x;
    double count = block_sum(count_rows(labels, start, rows, (long long)gridDim.x * THREADS, ignored));
    if (threadIdx.x == 0) counts[blockIdx.x] = (long long)count;
}

extern "C" __global__ void row_losses_float(
    const float* logits, const long long* labels, long long rows, long long classes, long long ignored,
    int lanes, double* partials, float* mean) {
    row_losses(logits, labels, rows, classes, ignored, lanes, partials, mean);
}

extern "C" __global__ void row_losses_double(
    const double* logits, const long long* labels, long long rows, long long classes, long long ignored,
    int lanes, double* partials, double* mean) {
    row_losses(logits, labels, rows, classes, ignored, lanes, partials, mean);
}

extern "C" __global__ void mean_loss_float(const double* partials, long long blocks, float* mean) {
    mean_loss(partials, blocks, mean);
}

extern "C" __global__ void mean_loss_double(const double* partials, long long blocks, double* mean) {
    mean_loss(partials, blocks, mean);
}

extern "C" __global__ void logits_gradient_float(
    const float* logits, const long long* labels, long long rows, long long classes, long long ignored,
    int lanes, const long long* counts, long long parts, const float* mean_gradient, float* gradient) {
    logits_gradient(logits, labels, rows, classes, ignored, lanes, counts, parts, mean_gradient, gradient);
}

extern "C" __global__ void logits_gradient_double(
    const double* logits, const long long* labels, long long rows, long long classes, long long ignored,
    int lanes, const long long* counts, long long parts, const double* mean_gradient, double* gradient) {
    logits_gradient(logits, labels, rows, classes, ignored, lanes, counts, parts, mean_gradient, gradient);
}
