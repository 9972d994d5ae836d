// Loops over the rows of an array. Each takes its result, and then the arguments of its `Loop` in Python.

#pragma once

#include <cmath>
#include <vector>

#include "python_arrays.h"

// Beyond the size of its buffer, how NumPy splits a sum depends on its version.
constexpr long long longest_sum = 8192;
constexpr long long pairwise_block = 128;

template <typename T>
__forceinline__ T sum_of_block(const T* terms, long long count) {
    typedef T Lanes __attribute__((vector_size(8 * sizeof(T))));
    T sum = 0;
    long long i = 0;
    if (count >= 8) {
        Lanes sums = {}, next;
        for (; i + 8 <= count; i += 8) {
            std::memcpy(&next, terms + i, sizeof next);
            sums += next;
        }
        sum = ((sums[0] + sums[1]) + (sums[2] + sums[3])) + ((sums[4] + sums[5]) + (sums[6] + sums[7]));
    }
    for (; i < count; ++i) sum += terms[i];
    return sum;
}

template <typename T>
T sum_of_halves(const T* terms, long long count) {
    if (count <= pairwise_block) return sum_of_block(terms, count);
    const long long half = count / 16 * 8;
    return sum_of_halves(terms, half) + sum_of_halves(terms + half, count - half);
}

// In the order of NumPy's pairwise sum.
template <typename T>
__forceinline__ T sum_of(const T* terms, long long count) {
    return count <= pairwise_block ? sum_of_block(terms, count) : sum_of_halves(terms, count);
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

// Declares `width`, and runs the statement after it with `at` at the start of each row.
#define FOR_EACH_ROW(array)                                    \
    const long long width = array.width(), end = array.size(); \
    WithoutTheGil unlocked(end);                               \
    for (long long at = 0; at < end; at += width)

// An array, and one whose shape is the end of its shape.
template <typename T, bool is_product>
__forceinline__ bool with_row(PyObject* arguments) {
    Array<T> result(arguments, 0);
    Array<const T> x(arguments, 1), row(arguments, 2);
    if (!x.has_rows() || !result.has_rows_like(x) || !row.has_rows() || x.size() % row.size()) return false;
    WithoutTheGil unlocked(x.size());
    for (long long at = 0, end = x.size(), width = row.size(); at < end; at += width) {
        const T *first = x.data() + at, *second = row.data();
        FOR_EACH_ELEMENT(width) result.data()[at + i] = is_product ? first[i] * second[i] : first[i] + second[i];
    }
    return true;
}

template <typename T>
__forceinline__ bool plus_row_of(PyObject* arguments) {
    return with_row<T, false>(arguments);
}

template <typename T>
__forceinline__ bool times_row_of(PyObject* arguments) {
    return with_row<T, true>(arguments);
}

template <typename T>
__forceinline__ bool minus_row_maxima_of(PyObject* arguments) {
    Array<T> result(arguments, 0);
    Array<const T> x(arguments, 1);
    if (!x.has_rows() || !result.has_rows_like(x)) return false;
    FOR_EACH_ROW(x) {
        const T maximum = maximum_of(x.data() + at, width);
        FOR_EACH_ELEMENT(width) result.data()[at + i] = x.data()[at + i] - maximum;
    }
    return true;
}

template <typename T>
__forceinline__ bool row_sums_of(PyObject* arguments) {
    Array<T> result(arguments, 0);
    Array<const T> x(arguments, 1);
    if (!x.has_rows() || x.width() > longest_sum || !result || result.size() != x.size() / x.width()) return false;
    T* sum = result.data();
    FOR_EACH_ROW(x) *sum++ = sum_of(x.data() + at, width);
    return true;
}

// NumPy adds row after row, unless there is only one column.
template <typename T>
__forceinline__ bool column_sums_of(PyObject* arguments) {
    Array<T> result(arguments, 0);
    Array<const T> x(arguments, 1);
    if (!x.has_rows() || x.width() == 1 || !result || result.size() != x.width()) return false;
    const long long width = x.width();
    const T *row = x.data(), *end = row + x.size();
    T* sums = result.data();
    WithoutTheGil unlocked(x.size());
    std::memset(sums, 0, width * sizeof(T));
    for (; end - row >= 4 * width; row += 4 * width) {
        FOR_EACH_ELEMENT(width) sums[i] = sums[i] + row[i] + row[width + i] + row[2 * width + i] + row[3 * width + i];
    }
    for (; row < end; row += width) {
        FOR_EACH_ELEMENT(width) sums[i] += row[i];
    }
    return true;
}

template <typename T>
__forceinline__ bool over_row_sums_of(PyObject* arguments) {
    Array<T> result(arguments, 0);
    Array<const T> x(arguments, 1);
    if (!x.has_rows() || x.width() > longest_sum || !result.has_rows_like(x)) return false;
    FOR_EACH_ROW(x) {
        const T sum = sum_of(x.data() + at, width);
        FOR_EACH_ELEMENT(width) result.data()[at + i] = x.data()[at + i] / sum;
    }
    return true;
}

template <typename T>
__forceinline__ bool softmax_gradient_of(PyObject* arguments) {
    Array<T> result(arguments, 0);
    Array<const T> g(arguments, 1), out(arguments, 2);
    if (!g.has_rows() || g.width() > longest_sum || !out.has_rows_like(g) || !result.has_rows_like(g)) return false;
    FOR_EACH_ROW(g) {
        T* row = result.data() + at;
        FOR_EACH_ELEMENT(width) row[i] = g.data()[at + i] * out.data()[at + i];
        const T sum = sum_of(row, width);
        FOR_EACH_ELEMENT(width) row[i] = out.data()[at + i] * (g.data()[at + i] - sum);
    }
    return true;
}

template <typename T>
struct Moments {
    T mean, deviation;
};

template <typename T>
__forceinline__ Moments<T> moments_of(const T* row, long long width, T epsilon, T* scratch) {
    const T mean = sum_of(row, width) / T(width);
    FOR_EACH_ELEMENT(width) scratch[i] = (row[i] - mean) * (row[i] - mean);
    return {mean, std::sqrt(sum_of(scratch, width) / T(width) + epsilon)};
}

template <typename T>
__forceinline__ bool standardize_of(PyObject* arguments) {
    Array<T> result(arguments, 0);
    Array<const T> x(arguments, 1);
    double epsilon[1];
    if (!x.has_rows() || x.width() > longest_sum || !result.has_rows_like(x)) return false;
    if (!read_numbers(arguments, 2, epsilon)) return false;
    FOR_EACH_ROW(x) {
        T* row = result.data() + at;
        const Moments<T> moments = moments_of(x.data() + at, width, T(epsilon[0]), row);
        FOR_EACH_ELEMENT(width) row[i] = (x.data()[at + i] - moments.mean) / moments.deviation;
    }
    return true;
}

template <typename T>
__forceinline__ bool standardize_gradient_of(PyObject* arguments) {
    Array<T> result(arguments, 0);
    Array<const T> g(arguments, 1), out(arguments, 2), x(arguments, 3);
    double epsilon[1];
    if (!g.has_rows() || g.width() > longest_sum || !read_numbers(arguments, 4, epsilon)) return false;
    if (!out.has_rows_like(g) || !x.has_rows_like(g) || !result.has_rows_like(g)) return false;
    FOR_EACH_ROW(g) {
        T* row = result.data() + at;
        const T deviation = moments_of(x.data() + at, width, T(epsilon[0]), row).deviation;
        FOR_EACH_ELEMENT(width) row[i] = g.data()[at + i] * out.data()[at + i];
        const T mean = sum_of(g.data() + at, width) / T(width), slope = sum_of(row, width) / T(width);
        FOR_EACH_ELEMENT(width) row[i] = (g.data()[at + i] - mean - out.data()[at + i] * slope) / deviation;
    }
    return true;
}

// `standardize`, times a weight, plus a bias.
template <typename T>
__forceinline__ bool layer_norm_of(PyObject* arguments) {
    Array<T> result(arguments, 0);
    Array<const T> x(arguments, 1), weight(arguments, 2), bias(arguments, 3);
    double epsilon[1];
    if (!x.has_rows() || x.width() > longest_sum || !result.has_rows_like(x)) return false;
    if (!weight.is_row_of(x) || !bias.is_row_of(x) || !read_numbers(arguments, 4, epsilon)) return false;
    FOR_EACH_ROW(x) {
        T* row = result.data() + at;
        const auto [mean, deviation] = moments_of(x.data() + at, width, T(epsilon[0]), row);
        FOR_EACH_ELEMENT(width) row[i] = (x.data()[at + i] - mean) / deviation * weight.data()[i] + bias.data()[i];
    }
    return true;
}

// The gradient of `x`. That of the weight is added to the last argument.
template <typename T>
__forceinline__ bool layer_norm_gradients_of(PyObject* arguments) {
    Array<T> result(arguments, 0), of_weight(arguments, 5);
    Array<const T> g(arguments, 1), x(arguments, 2), weight(arguments, 3);
    double epsilon[1];
    if (!g.has_rows() || g.width() == 1 || g.width() > longest_sum) return false;
    if (!x.has_rows_like(g) || !result.has_rows_like(g) || !weight.is_row_of(g) || !of_weight.is_row_of(g)) return false;
    if (!read_numbers(arguments, 4, epsilon)) return false;
    std::vector<T> scratch(2 * g.width());
    FOR_EACH_ROW(g) {
        T *row = result.data() + at, *standardized = scratch.data(), *scaled = standardized + width;
        const auto [center, deviation] = moments_of(x.data() + at, width, T(epsilon[0]), row);
        FOR_EACH_ELEMENT(width) {
            standardized[i] = (x.data()[at + i] - center) / deviation;
            of_weight.data()[i] += g.data()[at + i] * standardized[i];
            scaled[i] = g.data()[at + i] * weight.data()[i];
            row[i] = scaled[i] * standardized[i];
        }
        const T mean = sum_of(scaled, width) / T(width), slope = sum_of(row, width) / T(width);
        FOR_EACH_ELEMENT(width) row[i] = (scaled[i] - mean - standardized[i] * slope) / deviation;
    }
    return true;
}

// A label that is no class has been refused before this. Here it only must not be used as an index.
template <typename T>
__forceinline__ bool mean_of_losses_of(PyObject* arguments) {
    Array<T> result(arguments, 0);
    Array<const T> shifted(arguments, 1), logarithms(arguments, 2);
    Array<const long long> labels(arguments, 3);
    long long ignored;
    if (!shifted.has_rows() || !logarithms || !labels || !result || result.size() != 1) return false;
    const long long width = shifted.width(), rows = shifted.size() / width;
    if (rows > longest_sum || logarithms.size() != rows || labels.size() != rows) return false;
    if (!read_integer(arguments, 4, ignored)) return false;
    T losses[longest_sum];
    long long counted = 0;
    for (long long row = 0; row < rows; ++row) {
        const long long label = labels.data()[row];
        if (label == ignored) continue;
        const bool is_class = 0 <= label && label < width;
        losses[counted++] = is_class ? logarithms.data()[row] - shifted.data()[row * width + label] : NAN;
    }
    *result.data() = sum_of(losses, counted) / T(counted ? counted : 1);
    return true;
}

template <typename T>
__forceinline__ bool cross_entropy_gradient_of(PyObject* arguments) {
    Array<T> result(arguments, 0);
    Array<const T> powers(arguments, 1), sums(arguments, 2), of_loss(arguments, 4);
    Array<const long long> labels(arguments, 3);
    long long ignored;
    if (!powers.has_rows() || !result.has_rows_like(powers) || !sums || !labels || !of_loss) return false;
    const long long width = powers.width(), rows = powers.size() / width;
    if (sums.size() != rows || labels.size() != rows || of_loss.size() != 1) return false;
    if (!read_integer(arguments, 5, ignored)) return false;
    long long counted = 0;
    for (long long row = 0; row < rows; ++row) counted += labels.data()[row] != ignored;
    const T scale = *of_loss.data() / T(counted ? counted : 1);
    WithoutTheGil unlocked(powers.size());
    for (long long row = 0; row < rows; ++row) {
        const T *given = powers.data() + row * width, sum = sums.data()[row];
        T* gradient = result.data() + row * width;
        const long long label = labels.data()[row];
        if (label == ignored) {
            std::memset(gradient, 0, width * sizeof(T));
            continue;
        }
        const bool is_class = 0 <= label && label < width;
        const T labels_power = is_class ? given[label] : 0;
        FOR_EACH_ELEMENT(width) gradient[i] = given[i] / sum * scale;
        if (is_class) gradient[label] = (labels_power / sum - 1) * scale;
    }
    return true;
}

template <typename T>
double sum_of_squares_in(const T* x, long long count) {
    if (count > pairwise_block) {
        const long long half = count / 16 * 8;
        return sum_of_squares_in(x, half) + sum_of_squares_in(x + half, count - half);
    }
    double squares[pairwise_block];
    FOR_EACH_ELEMENT(count) squares[i] = double(x[i]) * double(x[i]);
    return sum_of_block(squares, count);
}

// Adds each block's sum to the float64 that it is given first.
template <typename T>
__forceinline__ bool sum_of_squares_of(PyObject* arguments) {
    Array<double> total(arguments, 0);
    Array<const T> x(arguments, 1);
    if (!total || total.size() != 1 || !x) return false;
    WithoutTheGil unlocked(x.size());
    for (long long at = 0, left = x.size(); left > 0; at += longest_sum, left -= longest_sum) {
        *total.data() += sum_of_squares_in(x.data() + at, left < longest_sum ? left : longest_sum);
    }
    return true;
}
