// The GPU's arithmetic in loops for the CPU. hatch_build.py compiles this, and compiled.py calls it.

#include <cmath>
using std::sqrt;

#define ELEMENTS_ONLY
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#include "cuda/adam.cu"

// The loader picks the widest that the processor has.
#if defined(__x86_64__) && defined(__GLIBC__)
#define VECTORIZED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORIZED
#endif

template <typename T>
__forceinline__ void adam(const AdamTensor<T>* tensors, long long count) {
    for (long long number = 0; number < count; ++number) {
        const AdamTensor<T> tensor = tensors[number];
        // The same loop twice, so that the test of `decay` is outside it.
        if (tensor.decay != 0) {
            for (long long i = 0; i < tensor.size; ++i) adam_element(tensor, i);
        } else {
            for (long long i = 0; i < tensor.size; ++i) adam_element(tensor, i);
        }
    }
}

extern "C" VECTORIZED void adam_float(const AdamTensor<float>* tensors, long long count) {
    adam(tensors, count);
}

extern "C" VECTORIZED void adam_double(const AdamTensor<double>* tensors, long long count) {
    adam(tensors, count);
}
