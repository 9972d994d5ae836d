// Loops for the CPU, each with the bits of its definition in NumPy. hatch_build.py compiles this.
// A loop takes a tuple. If the arrays in it do not fit, it changes nothing and returns false.

#include <cmath>
#include <vector>
using std::sqrt;

#include "python_arrays.h"

// The optimizers' arithmetic is the GPU's.
#define ELEMENTS_ONLY
#define __device__
#define __forceinline__ inline __attribute__((always_inline))

template <typename To, typename From>
__forceinline__ To with_bits_of(From value) {
    To result;
    std::memcpy(&result, &value, sizeof result);
    return result;
}
#define __float_as_uint with_bits_of<unsigned, float>
#define __uint_as_float with_bits_of<float, unsigned>

#include "cuda/half.cuh"
#include "cuda/adam.cu"
#include "cuda/sgd.cu"

// A result may be on the memory of an operand, but then element for element.
#if defined(__clang__)
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif
#define FOR_EACH_ELEMENT(count) INDEPENDENT for (long long i = 0, last = (count); i < last; ++i)

#include "cpu_chains.h"
#include "cpu_elements.h"
#include "cpu_rows.h"

// The loader picks the widest that the processor has.
#if defined(__x86_64__) && defined(__GLIBC__)
#define VECTORIZED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORIZED
#endif

template <typename Tensor>
__forceinline__ bool step_all(const Tensor tensor) {
    WithoutTheGil unlocked(tensor.size);
    // The same loop twice, so that the test of `decay` is outside it.
    if (tensor.decay != 0) {
        for (long long i = 0; i < tensor.size; ++i) step_element(tensor, i);
    } else {
        for (long long i = 0; i < tensor.size; ++i) step_element(tensor, i);
    }
    return true;
}

template <typename T>
__forceinline__ AdamTensor<T> adam_tensor(
    const Array<T>& weight, const Array<const T>& gradient, const Array<T>& moment1, const Array<T>& moment2,
    const double (&scalars)[6]
) {
    const auto [beta1, beta2, step_size, epsilon, shrink, decay] = scalars;
    return {
        weight.data(), gradient.data(), moment1.data(), moment2.data(), weight.size(), 0,
        T(beta1), T(1 - beta1), T(beta2), T(1 - beta2), T(step_size), T(epsilon), T(shrink), T(decay),
    };
}

// An AdamUpdate. With a half-precision type H, its weight is a master.
template <typename T, typename H = void, typename G = T>
__forceinline__ bool adam_of(PyObject* update) {
    Array<T> weight(update, 0), moment1(update, 2), moment2(update, 3);
    Array<const G> gradient(update, 1);
    if (!weight || !gradient || !moment1 || !moment2) return false;
    const long long size = weight.size();
    if (gradient.size() != size || moment1.size() != size || moment2.size() != size) return false;
    double scalars[6];
    if (!read_numbers(update, 4, scalars)) return false;
    if constexpr (std::is_void_v<H>) {
        return step_all(adam_tensor(weight, gradient, moment1, moment2, scalars));
    } else {
        const auto [beta1, beta2, step_size, epsilon, shrink, decay] = scalars;
        Array<H> rounded(update, 10);
        return rounded && rounded.size() == size && step_all(MasterAdamTensor<H, G>{
            rounded.data(), weight.data(), gradient.data(), moment1.data(), moment2.data(), size, 0,
            T(beta1), T(1 - beta1), T(beta2), T(1 - beta2), T(step_size), T(epsilon), T(shrink), T(decay),
        });
    }
}

// Adds an AdamUpdate of this type to `tensors`, if it fits. The tuple keeps its memory alive.
template <typename T>
__forceinline__ bool collect_adam(PyObject* update, std::vector<AdamTensor<T>>& tensors) {
    Array<T> weight(update, 0), moment1(update, 2), moment2(update, 3);
    Array<const T> gradient(update, 1);
    double scalars[6];
    if (!weight || !gradient || !moment1 || !moment2 || !read_numbers(update, 4, scalars)) return false;
    if (!gradient.has_shape_of(weight) || !moment1.has_shape_of(weight) || !moment2.has_shape_of(weight)) return false;
    tensors.push_back(adam_tensor(weight, gradient, moment1, moment2, scalars));
    return true;
}

// AdamUpdates, all of which are taken or none.
__forceinline__ bool adam_for_each(PyObject* updates) {
    std::vector<AdamTensor<float>> singles;
    std::vector<AdamTensor<double>> doubles;
    singles.reserve(PyTuple_Size(updates));
    for (std::ptrdiff_t at = 0; at < PyTuple_Size(updates); ++at) {
        PyObject* update = PyTuple_GetItem(updates, at);
        if (!collect_adam(update, singles) && !collect_adam(update, doubles)) return false;
    }
    for (const auto& tensor : singles) step_all(tensor);
    for (const auto& tensor : doubles) step_all(tensor);
    return true;
}

// An SgdUpdate.
template <typename T, typename H, typename G>
__forceinline__ bool sgd_of(PyObject* update) {
    Array<T> weight(update, 0);
    Array<const G> gradient(update, 1);
    Array<H> rounded(update, 4);
    double scalars[2];
    if (!weight || !gradient || !rounded || !read_numbers(update, 2, scalars)) return false;
    const long long size = weight.size();
    return gradient.size() == size && rounded.size() == size && step_all(MasterSgdTensor<H, G>{
        rounded.data(), weight.data(), gradient.data(), size, 0, T(scalars[0]), T(scalars[1]),
    });
}

// Defines a loop, and `builtin_NAME()`, which returns it as a Python function. A call through ctypes would take
// longer than many of the loops do.
#define LOOP(name, expression)                                                                     \
    extern "C" VECTORIZED bool loop_##name(PyObject* arguments) { return expression; }             \
    extern "C" PyObject* builtin_##name() {                                                        \
        constexpr int takes_one_argument = 0x8;                                                    \
        static PyMethodDef definition = {                                                          \
            #name, [](PyObject*, PyObject* tuple) { return PyBool_FromLong(loop_##name(tuple)); }, \
            takes_one_argument, nullptr,                                                           \
        };                                                                                         \
        return PyCFunction_NewEx(&definition, nullptr, nullptr);                                   \
    }

#define FOR_BOTH_TYPES(name) LOOP(name, name##_of<float>(arguments) || name##_of<double>(arguments))

FOR_BOTH_TYPES(adam)
FOR_BOTH_TYPES(chain)
FOR_BOTH_TYPES(relu)
FOR_BOTH_TYPES(relu_gradient)
FOR_BOTH_TYPES(dropout)
FOR_BOTH_TYPES(scatter_add)
FOR_BOTH_TYPES(plus_row)
FOR_BOTH_TYPES(times_row)
FOR_BOTH_TYPES(minus_row_maxima)
FOR_BOTH_TYPES(row_sums)
FOR_BOTH_TYPES(column_sums)
FOR_BOTH_TYPES(over_row_sums)
FOR_BOTH_TYPES(softmax_gradient)
FOR_BOTH_TYPES(standardize)
FOR_BOTH_TYPES(standardize_gradient)
FOR_BOTH_TYPES(layer_norm)
FOR_BOTH_TYPES(layer_norm_gradients)
FOR_BOTH_TYPES(mean_of_losses)
FOR_BOTH_TYPES(cross_entropy_gradient)
FOR_BOTH_TYPES(sum_of_squares)

LOOP(adam_for_all, adam_for_each(arguments))
LOOP(are_allowed, are_allowed(arguments))

// bfloat16 cannot be exported as a buffer, so half-precision arrays come as uint16, and the name has their type.
#define FOR_BOTH_GRADIENTS(name, suffix, H) \
    LOOP(name##_##suffix, (name##_of<float, H, H>(arguments) || name##_of<float, H, float>(arguments)))

FOR_BOTH_GRADIENTS(adam, float16, Float16)
FOR_BOTH_GRADIENTS(adam, bfloat16, Bfloat16)
FOR_BOTH_GRADIENTS(sgd, float16, Float16)
FOR_BOTH_GRADIENTS(sgd, bfloat16, Bfloat16)
