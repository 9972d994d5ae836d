// Loops that treat each element alone. Each takes its result, and then the arguments of its `Loop` in Python.

#pragma once

#include "python_arrays.h"

// NaN stays NaN.
template <typename T>
__forceinline__ T rectified(T x) {
    return x <= 0 ? 0 : x;
}

template <typename T>
__forceinline__ bool relu_of(PyObject* arguments) {
    Array<T> result(arguments, 0);
    Array<const T> x(arguments, 1);
    if (!x.has_rows() || !result.has_rows_like(x)) return false;
    WithoutTheGil unlocked(x.size());
    FOR_EACH_ELEMENT(x.size()) result.data()[i] = rectified(x.data()[i]);
    return true;
}

template <typename T>
__forceinline__ bool relu_gradient_of(PyObject* arguments) {
    Array<T> result(arguments, 0);
    Array<const T> g(arguments, 1), out(arguments, 2);
    if (!g.has_rows() || !out.has_rows_like(g) || !result.has_rows_like(g)) return false;
    WithoutTheGil unlocked(g.size());
    FOR_EACH_ELEMENT(g.size()) result.data()[i] = g.data()[i] * T(out.data()[i] > 0);
    return true;
}

#ifdef __SIZEOF_INT128__

// Eight words of the stream that `Kernels.random_words` describes.
__forceinline__ void philox_block(unsigned long long key, unsigned long long counter, unsigned* words) {
    unsigned long long state[4] = {counter, 0, 0, 0}, second_key = 0;
#pragma GCC unroll 10
    for (int round = 0; round < 10; ++round) {
        const unsigned __int128 first = static_cast<unsigned __int128>(0xD2E7470EE14C6C93) * state[0];
        const unsigned __int128 second = static_cast<unsigned __int128>(0xCA5A826395121157) * state[2];
        state[0] = static_cast<unsigned long long>(second >> 64) ^ state[1] ^ key;
        state[1] = second;
        state[2] = static_cast<unsigned long long>(first >> 64) ^ state[3] ^ second_key;
        state[3] = first;
        key += 0x9E3779B97F4A7C15;
        second_key += 0xBB67AE8584CAA73B;
    }
    for (int i = 0; i < 4; ++i) words[2 * i] = state[i], words[2 * i + 1] = state[i] >> 32;
}

template <typename T>
__forceinline__ bool dropout_of(PyObject* arguments) {
    Array<T> result(arguments, 0);
    Array<const T> x(arguments, 1);
    unsigned long long key;
    double p[1];
    if (!x.has_rows() || !result.has_rows_like(x) || !read_integer(arguments, 2, key)) return false;
    if (!read_numbers(arguments, 3, p) || !(0 <= p[0] && p[0] < 1)) return false;
    const unsigned least_kept = p[0] * 4294967296.0;
    const T scale = 1 / (1 - p[0]);
    constexpr long long batch = 256;
    unsigned words[batch];
    WithoutTheGil unlocked(x.size());
    for (long long at = 0; at < x.size(); at += batch) {
        const long long count = x.size() - at < batch ? x.size() - at : batch;
        for (long long i = 0; i < count; i += 8) philox_block(key, (at + i) / 8 + 1, words + i);
        FOR_EACH_ELEMENT(count) result.data()[at + i] = x.data()[at + i] * T(words[i] >= least_kept) * scale;
    }
    return true;
}

#else

template <typename T>
bool dropout_of(PyObject*) {
    return false;
}

#endif

// The arguments of `Kernels.scatter_add`.
template <typename T>
__forceinline__ bool scatter_add_of(PyObject* arguments) {
    Array<T> target(arguments, 0);
    Array<const long long> rows(arguments, 1);
    Array<const T> values(arguments, 2);
    if (!target.has_rows() || !rows || !values || values.size() != rows.size() * target.width()) return false;
    const long long width = target.width(), height = target.size() / width;
    for (long long at = 0; at < rows.size(); ++at) {
        if (rows.data()[at] < 0 || rows.data()[at] >= height) return false;
    }
    WithoutTheGil unlocked(values.size());
    for (long long at = 0; at < rows.size(); ++at) {
        T* row = target.data() + rows.data()[at] * width;
        FOR_EACH_ELEMENT(width) row[i] += values.data()[at * width + i];
    }
    return true;
}

// Indices, the start and the stop of their range, and one more that is allowed. It is false for any other index.
__forceinline__ bool are_allowed(PyObject* arguments) {
    Array<const long long> indices(arguments, 0);
    long long start, stop, ignored, outside = 0;
    if (!indices || !read_integer(arguments, 1, start) || !read_integer(arguments, 2, stop)) return false;
    if (!read_integer(arguments, 3, ignored)) return false;
    for (long long i = 0, size = indices.size(); i < size; ++i) {
        const long long index = indices.data()[i];
        outside += (index < start || index >= stop) && index != ignored;
    }
    return !outside;
}
