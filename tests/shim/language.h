// The part of CUDA C++ that the shim knows. It comes before the source, and like NVRTC it includes nothing.
// Atomics and warp intrinsics are left out on purpose: a kernel that uses one does not build.

#define __global__
#define __device__
#define __forceinline__ inline
// Nothing else in the library is thread-local, so its thread-local block is exactly the shared memory.
#define __shared__ static thread_local
#define __syncthreads() shim::barrier(__LINE__, __COUNTER__)

namespace shim {
void barrier(int line, int site);
}

namespace cuda {

struct dim3 {
    unsigned x, y, z;
};
static dim3 threadIdx, blockIdx, blockDim, gridDim;

#define SHIM_MATH(name)                                            \
    inline float name(float x) { return __builtin_##name##f(x); }  \
    inline double name(double x) { return __builtin_##name(x); }
SHIM_MATH(erf)
SHIM_MATH(exp)
SHIM_MATH(log)
SHIM_MATH(sqrt)

inline float fmax(float a, float b) { return __builtin_fmaxf(a, b); }
inline double fmax(double a, double b) { return __builtin_fmax(a, b); }
inline long long min(long long a, long long b) { return a < b ? a : b; }
inline long long max(long long a, long long b) { return a > b ? a : b; }

inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return (unsigned __int128)a * b >> 64;
}

inline float __uint_as_float(unsigned bits) {
    float value;
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
}

inline unsigned __float_as_uint(float value) {
    unsigned bits;
    __builtin_memcpy(&bits, &value, sizeof bits);
    return bits;
}

// One thread's writes are seen in order here anyway.
inline void __threadfence_system() {}

}  // namespace cuda
