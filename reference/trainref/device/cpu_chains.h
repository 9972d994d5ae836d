// Runs a chain of element-wise operations in one pass, a tile at a time, so that intermediate values stay in
// the cache. chains.py encodes the chain. Each operation rounds as NumPy's does; a bool is 0 or 1 in a tile.

#pragma once

#include <cmath>

#include "cpu_elements.h"
#include "python_arrays.h"

namespace chains {

enum Operation : long long {
    load, load_bool, store, store_bool,
    copy, add, subtract, multiply, divide, negative, absolute, sqrt, relu,
    greater, greater_equal, less, less_equal, equal, not_equal, where,
};

constexpr int max_links = 32, max_axes = 6, tile_bytes = 2048;

struct Link {
    Operation operation;
    long long operands[3];  // earlier links
    // Where element i is: at `address`, plus the strides times the digits of i. The innermost axis is first.
    // With no axes the elements are contiguous. An operation that has an address writes its result there.
    long long address, axes, sizes[max_axes], strides[max_axes];
    long long period;  // after so many elements, the same ones come again
};

// Copies `count` elements, from number `start` on, between a tile and the link's memory.
template <bool is_store, typename Stored, typename T>
__forceinline__ void transfer(const Link& link, long long start, long long count, T* tile) {
    long long digits[max_axes];
    char* place = reinterpret_cast<char*>(link.address);
    for (int axis = 0; axis < link.axes; ++axis) {
        digits[axis] = start % link.sizes[axis];
        start /= link.sizes[axis];
        place += digits[axis] * link.strides[axis];
    }
    const long long width = link.sizes[0], stride = link.strides[0];
    for (long long column = digits[0];; column = 0) {
        const long long run = width - column < count ? width - column : count;
        Stored* memory = reinterpret_cast<Stored*>(place);
        const long long step = stride / static_cast<long long>(sizeof(Stored));
        if constexpr (is_store) {
            if (step == 1) {
                FOR_EACH_ELEMENT(run) memory[i] = tile[i];
            } else {
                FOR_EACH_ELEMENT(run) memory[i * step] = tile[i];
            }
        } else if (step == 1) {
            FOR_EACH_ELEMENT(run) tile[i] = memory[i];
        } else if (step == 0) {
            const T value = *memory;
            FOR_EACH_ELEMENT(run) tile[i] = value;
        } else {
            FOR_EACH_ELEMENT(run) tile[i] = memory[i * step];
        }
        tile += run;
        if (!(count -= run)) return;
        place -= column * stride;
        for (int axis = 1; axis < link.axes; ++axis) {
            place += link.strides[axis];
            if (++digits[axis] < link.sizes[axis]) break;
            place -= digits[axis] * link.strides[axis];
            digits[axis] = 0;
        }
    }
}

// NumPy takes any byte but 0 as true.
struct Bool {
    unsigned char byte;
    template <typename T>
    operator T() const {
        return byte != 0;
    }
};

template <typename T>
__forceinline__ void run(const Link* links, int length, long long size) {
    constexpr long long tile_size = tile_bytes / sizeof(T);
    alignas(64) T tiles[max_links][tile_size];
    T* values[max_links] = {};
    for (long long start = 0; start < size; start += tile_size) {
        const long long count = size - start < tile_size ? size - start : tile_size;
        for (int at = 0; at < length; ++at) {
            const Link& link = links[at];
            T *x = values[link.operands[0]], *y = values[link.operands[1]], *z = values[link.operands[2]];
            T* out = values[at] = link.address && !link.axes ? reinterpret_cast<T*>(link.address) + start : tiles[at];
#define EACH(expression)                           \
    FOR_EACH_ELEMENT(count) out[i] = (expression); \
    break
            switch (link.operation) {
                case load:
                    if (link.axes && (!start || link.period > tile_size || tile_size % link.period)) {
                        transfer<false, T>(link, start, count, out);
                    }
                    break;
                case load_bool: transfer<false, Bool>(link, start, count, out); break;
                case store: transfer<true, T>(link, start, count, x); break;
                case store_bool: transfer<true, bool>(link, start, count, x); break;
                case copy: EACH(x[i]);
                case add: EACH(x[i] + y[i]);
                case subtract: EACH(x[i] - y[i]);
                case multiply: EACH(x[i] * y[i]);
                case divide: EACH(x[i] / y[i]);
                case negative: EACH(-x[i]);
                case absolute: EACH(std::abs(x[i]));
                case sqrt: EACH(std::sqrt(x[i]));
                case relu: EACH(rectified(x[i]));
                case greater: EACH(x[i] > y[i]);
                case greater_equal: EACH(x[i] >= y[i]);
                case less: EACH(x[i] < y[i]);
                case less_equal: EACH(x[i] <= y[i]);
                case equal: EACH(x[i] == y[i]);
                case not_equal: EACH(x[i] != y[i]);
                case where:
                    FOR_EACH_ELEMENT(count) {
                        const T chosen = y[i], otherwise = z[i];
                        out[i] = x[i] != 0 ? chosen : otherwise;
                    }
                    break;
            }
#undef EACH
        }
    }
}

}  // namespace chains

// One int64 array: the size of the type to compute in, the number of elements, and the links.
template <typename T>
__forceinline__ bool chain_of(PyObject* arguments) {
    Array<const long long> code(arguments, 0);
    if (!code || code.size() < 2 || code.data()[0] != sizeof(T)) return false;
    const long long length = (code.size() - 2) * sizeof(long long) / sizeof(chains::Link);
    if (length > chains::max_links) return false;
    WithoutTheGil unlocked(code.data()[1]);
    chains::run<T>(reinterpret_cast<const chains::Link*>(code.data() + 2), length, code.data()[1]);
    return true;
}
