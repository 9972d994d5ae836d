// SGD on master weights. SgdUpdate, in base.py, fixes the order of operations.

#ifndef ELEMENTS_ONLY
#include "half.cuh"
#include "steps.cuh"
#endif

template <typename T, typename G>
struct MasterSgdTensor {
    T* rounded;
    float* weight;
    const G* gradient;
    long long size;
    long long first_block;
    float rate;
    float decay;
};

template <typename T, typename G>
__device__ __forceinline__ void step_element(const MasterSgdTensor<T, G>& tensor, long long i) {
    float weight = read_master(tensor, i), gradient = widened(tensor.gradient[i]);
    if (tensor.decay != 0) gradient = gradient + tensor.decay * weight;
    write_master(tensor, i, weight - tensor.rate * gradient);
}

// The CPU's kernel is built from the lines above.
#ifndef ELEMENTS_ONLY

// The capacity is the most that fits in 4096 bytes of parameters.
extern "C" __global__ void sgd_float16_float16(
    const Table<MasterSgdTensor<Float16, Float16>, 85> table, long long chunk) {
    step_tensors(table, chunk);
}

extern "C" __global__ void sgd_float16_float(
    const Table<MasterSgdTensor<Float16, float>, 85> table, long long chunk) {
    step_tensors(table, chunk);
}

extern "C" __global__ void sgd_bfloat16_bfloat16(
    const Table<MasterSgdTensor<Bfloat16, Bfloat16>, 85> table, long long chunk) {
    step_tensors(table, chunk);
}

extern "C" __global__ void sgd_bfloat16_float(
    const Table<MasterSgdTensor<Bfloat16, float>, 85> table, long long chunk) {
    step_tensors(table, chunk);
}

#endif
