// Adam and AdamW. AdamUpdate, in base.py, fixes the order of operations.

#ifndef ELEMENTS_ONLY
#include "half.cuh"
#include "steps.cuh"
#endif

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

// A half-precision parameter, `rounded`, with its master weight.
template <typename T, typename G>
struct MasterAdamTensor {
    T* rounded;
    float* weight;
    const G* gradient;
    float* moment1;
    float* moment2;
    long long size;
    long long first_block;
    float beta1;
    float one_minus_beta1;
    float beta2;
    float one_minus_beta2;
    float step_size;
    float epsilon;
    float shrink;
    float decay;
};

// Updates the moments, and returns the new weight.
template <typename Tensor, typename T>
__device__ __forceinline__ T adam_weight(const Tensor& tensor, long long i, T weight, T gradient) {
    T moment1 = tensor.moment1[i], moment2 = tensor.moment2[i];
    if (tensor.decay != 0) gradient = gradient + tensor.decay * weight;
    moment1 = moment1 * tensor.beta1 + tensor.one_minus_beta1 * gradient;
    moment2 = moment2 * tensor.beta2 + (tensor.one_minus_beta2 * gradient) * gradient;
    T step = (tensor.step_size * moment1) / (sqrt(moment2) + tensor.epsilon);
    tensor.moment1[i] = moment1;
    tensor.moment2[i] = moment2;
    return weight * tensor.shrink - step;
}

template <typename T>
__device__ __forceinline__ void step_element(const AdamTensor<T>& tensor, long long i) {
    tensor.weight[i] = adam_weight(tensor, i, tensor.weight[i], tensor.gradient[i]);
}

template <typename T, typename G>
__device__ __forceinline__ void step_element(const MasterAdamTensor<T, G>& tensor, long long i) {
    write_master(tensor, i, adam_weight(tensor, i, read_master(tensor, i), widened(tensor.gradient[i])));
}

// The CPU's kernel is built from the lines above.
#ifndef ELEMENTS_ONLY

// The capacities are the most that fit in 4096 bytes of parameters.
extern "C" __global__ void adam_float(const Table<AdamTensor<float>, 51> table, long long chunk) {
    step_tensors(table, chunk);
}

extern "C" __global__ void adam_double(const Table<AdamTensor<double>, 36> table, long long chunk) {
    step_tensors(table, chunk);
}

extern "C" __global__ void adam_float16_float16(
    const Table<MasterAdamTensor<Float16, Float16>, 46> table, long long chunk) {
    step_tensors(table, chunk);
}

extern "C" __global__ void adam_float16_float(
    const Table<MasterAdamTensor<Float16, float>, 46> table, long long chunk) {
    step_tensors(table, chunk);
}

extern "C" __global__ void adam_bfloat16_bfloat16(
    const Table<MasterAdamTensor<Bfloat16, Bfloat16>, 46> table, long long chunk) {
    step_tensors(table, chunk);
}

extern "C" __global__ void adam_bfloat16_float(
    const Table<MasterAdamTensor<Bfloat16, float>, 46> table, long long chunk) {
    step_tensors(table, chunk);
}

#endif
