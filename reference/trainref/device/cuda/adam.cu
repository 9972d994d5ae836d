// Adam and AdamW for many tensors in one launch. AdamUpdate, in base.py, fixes the order of operations.
// Elements are independent, so every launch shape gives the same bits.

template <typename Entry, int capacity>
struct Table {
    long long count;
    Entry entries[capacity];
};

template <typename T>
struct AdamTensor {
    T* weight;
    const T* gradient;
    T* moment1;
    T* moment2;
    long long size;
    long long first_block;
    T beta1;
    T one_minus_beta1;
    T beta2;
    T one_minus_beta2;
    T step_size;
    T epsilon;
    T shrink;
    T decay;
};

template <typename T>
__device__ __forceinline__ void adam_element(const AdamTensor<T>& tensor, long long i) {
    T weight = tensor.weight[i], gradient = tensor.gradient[i];
    T moment1 = tensor.moment1[i], moment2 = tensor.moment2[i];
    if (tensor.decay != 0) gradient = gradient + tensor.decay * weight;
    moment1 = moment1 * tensor.beta1 + tensor.one_minus_beta1 * gradient;
    moment2 = moment2 * tensor.beta2 + (tensor.one_minus_beta2 * gradient) * gradient;
    T step = (tensor.step_size * moment1) / (sqrt(moment2) + tensor.epsilon);
    tensor.weight[i] = weight * tensor.shrink - step;
    tensor.moment1[i] = moment1;
    tensor.moment2[i] = moment2;
}

// The CPU's kernel is built from the lines above.
#ifndef ELEMENTS_ONLY

template <typename T, int capacity>
__device__ __forceinline__ void adam(const Table<AdamTensor<T>, capacity>& table, long long chunk) {
    // This block's tensor is the last one that starts at or before it.
    int low = 0, high = table.count;
    while (high - low > 1) {
        int middle = (low + high) / 2;
        if (table.entries[middle].first_block <= blockIdx.x) low = middle;
        else high = middle;
    }
    const AdamTensor<T> tensor = table.entries[low];

    long long start = (blockIdx.x - tensor.first_block) * chunk;
    long long stop = min(start + chunk, tensor.size);
    for (long long i = start + threadIdx.x; i < stop; i += blockDim.x) adam_element(tensor, i);
}

// Each block takes `chunk` elements. The capacities are the most that fit in 4096 bytes of parameters.
extern "C" __global__ void adam_float(const Table<AdamTensor<float>, 51> table, long long chunk) {
    adam(table, chunk);
}

extern "C" __global__ void adam_double(const Table<AdamTensor<double>, 36> table, long long chunk) {
    adam(table, chunk);
}

#endif
