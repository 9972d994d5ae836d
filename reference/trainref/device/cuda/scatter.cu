// target[rows[i]] += values[i], for i in order. Atomic additions would come in a different order each time,
// so the rows are sorted, stably, and one thread makes all the additions to an element.

__device__ long long thread_index() { return (long long)blockIdx.x * blockDim.x + threadIdx.x; }

// Returns where the rows below `row`, or also those equal to it, end in the sorted rows[low:high].
__device__ long long search(
    const long long* rows, long long low, long long high, long long row, bool or_equal) {
    while (low < high) {
        long long middle = low + (high - low) / 2;
        if (rows[middle] < row || (or_equal && rows[middle] == row)) low = middle + 1;
        else high = middle;
    }
    return low;
}

// One pass of a merge sort, with a thread for each row: every `ways` sorted runs of `length` become one.
// `origins` says where each row was at first. The first pass has length 1, and does not read it.
extern "C" __global__ void merge_runs(
    const long long* rows, const long long* origins, long long count, long long length, long long ways,
    long long* merged_rows, long long* merged_origins) {
    long long i = thread_index();
    if (i >= count) return;
    long long row = rows[i], own_run = i - i % length;
    long long start = i - i % (length * ways), stop = min(start + length * ways, count);

    // A row's place is the number of rows that go before it. Of equal rows, an earlier run's go first.
    long long place = start + (i - own_run);
    for (long long run = start; run < stop; run += length) {
        if (run != own_run) place += search(rows, run, min(run + length, stop), row, run < own_run) - run;
    }
    merged_rows[place] = row;
    merged_origins[place] = length == 1 ? i : origins[i];
}

// A thread for each element of `values`. Those of the first of several equal rows work for them all.
template <typename T>
__device__ void add_sorted(
    T* target, long long height, long long width, const long long* rows, const long long* origins,
    long long count, const T* values) {
    long long first = thread_index() / width, column = thread_index() % width;
    if (first >= count) return;
    long long row = rows[first];
    if (row < 0 || row >= height || (first > 0 && rows[first - 1] == row)) return;

    // With the end known, the loads of a long run need not wait for one another.
    long long stop = first + 1;
    if (stop < count && rows[stop] == row) stop = search(rows, stop, count, row, true);
    T sum = target[row * width + column];
#pragma unroll 8
    for (long long i = first; i < stop; i++) sum += values[origins[i] * width + column];
    target[row * width + column] = sum;
}

extern "C" __global__ void add_sorted_float(
    float* target, long long height, long long width, const long long* rows, const long long* origins,
    long long count, const float* values) {
    add_sorted(target, height, width, rows, origins, count, values);
}

extern "C" __global__ void add_sorted_double(
    double* target, long long height, long long width, const long long* rows, const long long* origins,
    long long count, const double* values) {
    add_sorted(target, height, width, rows, origins, count, values);
}
