// Arrays and numbers from Python, through its stable ABI. Declared here, so that no Python headers are needed.

#pragma once

#include <cstddef>
#include <cstring>
#include <type_traits>

extern "C" {
struct PyObject;
struct Py_buffer {
    void* buf;
    PyObject* obj;
    std::ptrdiff_t len, itemsize;
    int readonly, ndim;
    char* format;
    std::ptrdiff_t *shape, *strides, *suboffsets;
    void* internal;
};
int PyObject_GetBuffer(PyObject*, Py_buffer*, int flags);
void PyBuffer_Release(Py_buffer*);
PyObject* PyTuple_GetItem(PyObject*, std::ptrdiff_t);
std::ptrdiff_t PyTuple_Size(PyObject*);
double PyFloat_AsDouble(PyObject*);
unsigned long long PyLong_AsUnsignedLongLongMask(PyObject*);
struct PyMethodDef {
    const char* name;
    PyObject* (*function)(PyObject* self, PyObject* argument);
    int flags;
    const char* doc;
};
PyObject* PyCFunction_NewEx(PyMethodDef*, PyObject* self, PyObject* module);
PyObject* PyBool_FromLong(long);
PyObject* PyErr_Occurred();
void PyErr_Clear();
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
}

// An item of a tuple. It is false unless it is a C-contiguous, aligned array of T, and writable unless T is const.
// An array of half-precision structs is one of uint16.
template <typename T>
class Array {
  public:
    Array(PyObject* tuple, int position) {
        constexpr int writable = 0x1, format = 0x4, c_contiguous = 0x38;
        int flags = format | c_contiguous | (std::is_const_v<T> ? 0 : writable);
        is_held = PyObject_GetBuffer(PyTuple_GetItem(tuple, position), &view, flags) == 0;
        if (!is_held) PyErr_Clear();
    }
    Array(const Array&) = delete;
    ~Array() {
        if (is_held) PyBuffer_Release(&view);
    }

    explicit operator bool() const {
        const char* letters = std::is_floating_point_v<T> ? "fd" : std::is_integral_v<T> ? "lq" : "H";
        return is_held && view.itemsize == sizeof(T) && std::strchr(letters, view.format[0]);
    }
    T* data() const { return static_cast<T*>(view.buf); }
    long long size() const { return view.len / sizeof(T); }
    // Rows lie along the last axis.
    long long width() const { return view.ndim ? view.shape[view.ndim - 1] : 1; }
    bool has_rows() const { return *this && view.ndim && view.len; }
    template <typename Other>
    bool has_rows_like(const Other& other) const {
        return has_rows() && size() == other.size() && width() == other.width();
    }
    template <typename Other>
    bool is_row_of(const Other& other) const {
        return has_rows() && view.ndim == 1 && width() == other.width();
    }
    template <typename Other>
    bool has_shape_of(const Array<Other>& other) const {
        if (view.ndim != other.view.ndim) return false;
        return !view.ndim || !std::memcmp(view.shape, other.view.shape, view.ndim * sizeof *view.shape);
    }

  private:
    template <typename>
    friend class Array;
    Py_buffer view;
    bool is_held;
};

template <int count>
bool read_numbers(PyObject* tuple, int first, double (&numbers)[count]) {
    for (int i = 0; i < count; ++i) numbers[i] = PyFloat_AsDouble(PyTuple_GetItem(tuple, first + i));
    return PyErr_Occurred() ? (PyErr_Clear(), false) : true;
}

// Its low 64 bits.
template <typename T>
bool read_integer(PyObject* tuple, int position, T& integer) {
    integer = T(PyLong_AsUnsignedLongLongMask(PyTuple_GetItem(tuple, position)));
    return PyErr_Occurred() ? (PyErr_Clear(), false) : true;
}

// Other threads run Python meanwhile, unless the work is too short to be worth waiting for the GIL again.
class WithoutTheGil {
  public:
    explicit WithoutTheGil(long long elements) : state(elements > 8192 ? PyEval_SaveThread() : nullptr) {}
    WithoutTheGil(const WithoutTheGil&) = delete;
    ~WithoutTheGil() {
        if (state) PyEval_RestoreThread(state);
    }

  private:
    void* state;
};
