// Finds an index out of range without making the host wait. The finding goes straight to host memory.

// Page-locked host memory, which has the same address on the GPU.
template <typename T>
using Pinned = volatile T*;

// A thread for each index. `record` is (serial, index), and an earlier check's finding stays in it.
// Of several bad indices any one may be recorded.
extern "C" __global__ void flag_bad_index(
    const long long* indices, long long count, long long start, long long stop, int has_ignored,
    long long ignored, Pinned<long long> record, long long serial) {
    long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count) return;
    long long index = indices[i];
    if ((start <= index && index < stop) || (has_ignored && index == ignored)) return;

    long long recorded = record[0];
    if (recorded != 0 && recorded != serial) return;
    record[1] = index;
    __threadfence_system();  // A host that sees the serial must see the index too.
    record[0] = serial;
}
