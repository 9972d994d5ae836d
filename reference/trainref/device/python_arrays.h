// Arrays and numbers from Python, through its stable ABI. Declared here, so that no Python headers are needed.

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
double PyFloat_AsDouble(PyObject*);
long long PyLong_AsLongLong(PyObject*);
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
    long long rows() const { return view.ndim ? view.shape[0] : 1; }

  private:
    Py_buffer view;
    bool is_held;
};

// Other threads run Python meanwhile.
class WithoutTheGil {
  public:
    ~WithoutTheGil() { PyEval_RestoreThread(state); }

  private:
    void* state = PyEval_SaveThread();
};
