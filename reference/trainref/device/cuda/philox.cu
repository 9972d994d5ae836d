// Philox4x64-10 (Salmon and others, 2011), laid out as NumPy lays it out, and dropout on it.

constexpr int THREADS = 256;
constexpr int WORDS_PER_COUNTER = 8;
constexpr int WORDS_PER_BLOCK = THREADS * WORDS_PER_COUNTER;

constexpr unsigned long long MULTIPLIER0 = 0xD2E7470EE14C6C93ULL, MULTIPLIER1 = 0xCA5A826395121157ULL;
constexpr unsigned long long KEY_STEP0 = 0x9E3779B97F4A7C15ULL, KEY_STEP1 = 0xBB67AE8584CAA73BULL;

// Writes the words for the counter (counter, 0, 0, 0) and the key (key0, 0).
__device__ void philox(unsigned long long counter, unsigned long long key0, unsigned int* words) {
    unsigned long long state[4] = {counter, 0, 0, 0}, key1 = 0;
    for (int round = 0; round < 10; round++) {
        unsigned long long high0 = __umul64hi(MULTIPLIER0, state[0]), low0 = MULTIPLIER0 * state[0];
        unsigned long long high1 = __umul64hi(MULTIPLIER1, state[2]), low1 = MULTIPLIER1 * state[2];
        state[0] = high1 ^ state[1] ^ key0;
        state[1] = low1;
        state[2] = high0 ^ state[3] ^ key1;
        state[3] = low0;
        key0 += KEY_STEP0;
        key1 += KEY_STEP1;
    }
    for (int i = 0; i < 4; i++) {
        words[2 * i] = (unsigned int)state[i];
        words[2 * i + 1] = (unsigned int)(state[i] >> 32);
    }
}

// Calls use(i, word i) for this block's share of `count` words. They pass through shared memory, so that
// neighbouring threads get neighbouring elements.
template <typename Use>
__device__ void for_each_word(unsigned long long key, long long count, Use use) {
    __shared__ unsigned int words[WORDS_PER_BLOCK];
    long long start = (long long)blockIdx.x * WORDS_PER_BLOCK;
    int own = threadIdx.x * WORDS_PER_COUNTER;
    if (start + own < count) philox((start + own) / WORDS_PER_COUNTER + 1, key, words + own);
    __syncthreads();
    for (int i = threadIdx.x; i < WORDS_PER_BLOCK && start + i < count; i += THREADS) {
        use(start + i, words[i]);
    }
}

template <typename T>
__device__ void dropout(
    const T* x, long long count, unsigned long long key, unsigned int threshold, T scale, T* out) {
    // A product and not a choice, as on the CPU: a dropped NaN stays NaN, and a dropped -1 becomes -0.
    for_each_word(key, count, [=](long long i, unsigned int word) {
        out[i] = x[i] * T(word >= threshold) * scale;
    });
}

extern "C" __global__ void random_words(long long count, unsigned long long key, unsigned int* out) {
    for_each_word(key, count, [=](long long i, unsigned int word) { out[i] = word; });
}

extern "C" __global__ void dropout_float(
    const float* x, long long count, unsigned long long key, unsigned int threshold,
    float scale, float* out) {
    dropout(x, count, key, threshold, scale, out);
}

extern "C" __global__ void dropout_double(
    const double* x, long long count, unsigned long long key, unsigned int threshold,
    double scale, double* out) {
    dropout(x, count, key, threshold, scale, out);
}
