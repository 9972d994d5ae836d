// The error function, with a thread for each element.

template <typename T>
__device__ void error_function(const T* x, long long count, T* out) {
    long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) out[i] = erf(x[i]);
}

extern "C" __global__ void erf_float(const float* x, long long count, float* out) {
    error_function(x, count, out);
}

extern "C" __global__ void erf_double(const double* x, long long count, double* out) {
    error_function(x, count, out);
}
