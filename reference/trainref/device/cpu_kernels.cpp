// Loops for the CPU, each with the bits of its NumPy twin in cpu_kernels.py. hatch_build.py compiles this.
// A loop takes a tuple. If the arrays in it do not fit, it changes nothing and returns false.

#include <cmath>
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

// The loader picks the widest that the processor has.
#if defined(__x86_64__) && defined(__GLIBC__)
#define VECTORIZED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORIZED
#endif

template <int count>
__forceinline__ bool read_numbers(PyObject* tuple, int first, double (&numbers)[count]) {
    for (int i = 0; i < count; ++i) numbers[i] = PyFloat_AsDouble(PyTuple_GetItem(tuple, first + i));
    return PyErr_Occurred() ? (PyErr_Clear(), false) : true;
}

template <typename Tensor>
__forceinline__ bool step_all(const Tensor tensor) {
    WithoutTheGil unlocked;
    // The same loop twice, so that the test of `decay` is outside it.
    if (tensor.decay != 0) {
        for (long long i = 0; i < tensor.size; ++i) step_element(tensor, i);
    } else {
        for (long long i = 0; i < tensor.size; ++i) step_element(tensor, i);
    }
    return true;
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
    const auto [beta1, beta2, step_size, epsilon, shrink, decay] = scalars;
    if constexpr (std::is_void_v<H>) {
        return step_all(AdamTensor<T>{
            weight.data(), gradient.data(), moment1.data(), moment2.data(), size, 0,
            T(beta1), T(1 - beta1), T(beta2), T(1 - beta2), T(step_size), T(epsilon), T(shrink), T(decay),
        });
    } else {
        Array<H> rounded(update, 10);
        return rounded && rounded.size() == size && step_all(MasterAdamTensor<H, G>{
            rounded.data(), weight.data(), gradient.data(), moment1.data(), moment2.data(), size, 0,
            T(beta1), T(1 - beta1), T(beta2), T(1 - beta2), T(step_size), T(epsilon), T(shrink), T(decay),
        });
    }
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

// It may pass over a NaN, which then spoils the row's sum anyway.
template <typename T>
__forceinline__ T maximum_of(const T* row, long long width) {
    typedef T Lanes __attribute__((vector_size(32)));
    constexpr int count = sizeof(Lanes) / sizeof(T);
    T maximum = -INFINITY;
    Lanes maxima = Lanes{} + maximum, next;
    long long i = 0;
    for (; i + count <= width; i += count) {
        std::memcpy(&next, row + i, sizeof next);
        maxima = next > maxima ? next : maxima;
    }
    for (; i < width; ++i) maximum = row[i] > maximum ? row[i] : maximum;
    for (int lane = 0; lane < count; ++lane) maximum = maxima[lane] > maximum ? maxima[lane] : maximum;
    return maximum;
}

// A matrix, and one for the result.
template <typename T>
__forceinline__ bool subtract_row_maxima_of(PyObject* arguments) {
    Array<const T> matrix(arguments, 0);
    Array<T> result(arguments, 1);
    if (!matrix || !result || !matrix.size() || result.size() != matrix.size()) return false;
    const long long width = matrix.size() / matrix.rows();
    WithoutTheGil unlocked;
    for (long long start = 0; start < matrix.size(); start += width) {
        const T* row = matrix.data() + start;
        const T maximum = maximum_of(row, width);
        for (long long i = 0; i < width; ++i) result.data()[start + i] = row[i] - maximum;
    }
    return true;
}

// The powers, which become the gradient; their rows' sums; the labels; the loss's gradient; the ignored label.
template <typename T>
__forceinline__ bool finish_cross_entropy_gradient_of(PyObject* arguments) {
    Array<T> powers(arguments, 0);
    Array<const T> sums(arguments, 1), of_loss(arguments, 3);
    Array<const long long> labels(arguments, 2);
    if (!powers || !sums || !labels || !of_loss || !powers.size() || of_loss.size() != 1) return false;
    const long long rows = powers.rows(), width = powers.size() / rows;
    const long long ignored = PyLong_AsLongLong(PyTuple_GetItem(arguments, 4));
    if (PyErr_Occurred()) return PyErr_Clear(), false;
    if (sums.size() != rows || labels.size() != rows) return false;
    long long counted = 0;
    for (long long row = 0; row < rows; ++row) counted += labels.data()[row] != ignored;
    const T scale = *of_loss.data() / T(counted ? counted : 1);
    WithoutTheGil unlocked;
    for (long long row = 0; row < rows; ++row) {
        T* values = powers.data() + row * width;
        const T sum = sums.data()[row];
        const long long label = labels.data()[row];
        if (label == ignored) {
            std::memset(values, 0, width * sizeof(T));
            continue;
        }
        const bool is_class = 0 <= label && label < width;
        const T labels_power = is_class ? values[label] : 0;
        for (long long i = 0; i < width; ++i) values[i] = values[i] / sum * scale;
        if (is_class) values[label] = (labels_power / sum - 1) * scale;
    }
    return true;
}

#define FOR_BOTH_TYPES(name)                                                  \
    extern "C" VECTORIZED bool name(PyObject* arguments) {                    \
        return name##_of<float>(arguments) || name##_of<double>(arguments);   \
    }

FOR_BOTH_TYPES(adam)
FOR_BOTH_TYPES(subtract_row_maxima)
FOR_BOTH_TYPES(finish_cross_entropy_gradient)

// bfloat16 cannot be exported as a buffer, so half-precision arrays come as uint16, and the name has their type.
#define FOR_BOTH_GRADIENTS(name, suffix, H)                                                  \
    extern "C" VECTORIZED bool name##_##suffix(PyObject* update) {                           \
        return name##_of<float, H, H>(update) || name##_of<float, H, float>(update);         \
    }

FOR_BOTH_GRADIENTS(adam, float16, Float16)
FOR_BOTH_GRADIENTS(adam, bfloat16, Bfloat16)
FOR_BOTH_GRADIENTS(sgd, float16, Float16)
FOR_BOTH_GRADIENTS(sgd, bfloat16, Bfloat16)
