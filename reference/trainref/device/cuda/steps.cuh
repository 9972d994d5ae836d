// An optimizer's step on many tensors in one launch. `step_element` says what it does to one element.
// Elements are independent, so every launch shape gives the same bits.

template <typename Entry, int capacity>
struct Table {
    long long count;
    Entry entries[capacity];
};

// Each block takes `chunk` elements.
template <typename Entry, int capacity>
__device__ __forceinline__ void step_tensors(const Table<Entry, capacity>& table, long long chunk) {
    // This block's tensor is the last one that starts at or before it.
    int low = 0, high = table.count;
    while (high - low > 1) {
        int middle = (low + high) / 2;
        if (table.entries[middle].first_block <= blockIdx.x) low = middle;
        else high = middle;
    }
    const Entry tensor = table.entries[low];

    long long start = (blockIdx.x - tensor.first_block) * chunk;
    long long stop = min(start + chunk, tensor.size);
    for (long long i = start + threadIdx.x; i < stop; i += blockDim.x) step_element(tensor, i);
}
