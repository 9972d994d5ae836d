// float16 and bfloat16 as bits, and a float32 master weight beside them.
// The conversions have no branches and no intrinsics, so one source vectorizes on the CPU and runs on any GPU.

struct Float16 {
    unsigned short bits;
};

struct Bfloat16 {
    unsigned short bits;
};

// A compiler turns `?:` into a branch, which ends vectorizing, if one side has float arithmetic.
__device__ __forceinline__ unsigned either(bool condition, unsigned if_true, unsigned if_false) {
    unsigned mask = 0u - condition;
    return (if_true & mask) | (if_false & ~mask);
}

__device__ __forceinline__ float widened(float value) { return value; }

__device__ __forceinline__ float widened(Bfloat16 value) { return __uint_as_float(unsigned(value.bits) << 16); }

__device__ __forceinline__ float widened(Float16 value) {
    int size = value.bits & 0x7FFF;
    unsigned subnormal = __float_as_uint(float(size) * 0x1p-24f);
    // The exponent's bias goes from 15 to 127. Infinity and NaN need twice that to keep all its bits set.
    unsigned normal = (size << 13) + either(size >= 0x7C00, 224 << 23, 112 << 23);
    return __uint_as_float(either(size < 0x0400, subnormal, normal) | (value.bits & 0x8000u) << 16);
}

// Both round to nearest, and a tie to even. The bits are returned in a whole word.
__device__ __forceinline__ unsigned rounded_bits(float value, Bfloat16) {
    unsigned bits = __float_as_uint(value);
    return either(int(bits & 0x7FFFFFFF) > 0x7F800000, 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

__device__ __forceinline__ unsigned rounded_bits(float value, Float16) {
    int size = __float_as_uint(value) & 0x7FFFFFFF;
    // Beside 0.5 a float32's last bit is worth 2 ** -24, so the addition does the rounding.
    unsigned subnormal = __float_as_uint(__uint_as_float(size) + 0.5f) - __float_as_uint(0.5f);
    unsigned normal = (unsigned(size) - (112u << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    unsigned in_range = either(size < 113 << 23, subnormal, normal);
    unsigned beyond = either(size > 0x7F800000, 0x7E00, 0x7C00);
    return either(size < 143 << 23, in_range, beyond) | (__float_as_uint(value) >> 16 & 0x8000);
}

// If the parameter is not its master rounded, then something else has written it since the last step.
template <typename Tensor>
__device__ __forceinline__ float read_master(const Tensor& tensor, long long i) {
    const auto stored = tensor.rounded[i];
    float master = tensor.weight[i];
    bool is_current = rounded_bits(master, stored) == stored.bits;
    return __uint_as_float(either(is_current, __float_as_uint(master), __float_as_uint(widened(stored))));
}

template <typename Tensor>
__device__ __forceinline__ void write_master(const Tensor& tensor, long long i, float master) {
    tensor.weight[i] = master;
    tensor.rounded[i].bits = rounded_bits(master, tensor.rounded[i]);
}
