/* See eviction_kernel.h. */
#include "eviction_kernel.h"

enum { THREAD_COUNT = 1024 };

/* The store is never executed, but keeps the compiler from removing the loads. */
static __global__ __launch_bounds__(THREAD_COUNT) void read_vectors(ulonglong2 *vectors,
                                                                    size_t vector_count) {
    uint64_t bits = 0;
    size_t stride = (size_t)gridDim.x * THREAD_COUNT;
#pragma unroll 8
    for (size_t i = blockIdx.x * THREAD_COUNT + threadIdx.x; i < vector_count; i += stride)
        bits |= vectors[i].x | vectors[i].y;
    if (bits) vectors->x = bits;
}

int launch_eviction_kernel(uint64_t *words, size_t bytes, int sm_count, ferryStream_t stream) {
    read_vectors<<<sm_count, THREAD_COUNT, 0, stream>>>((ulonglong2 *)words,
                                                        bytes / sizeof(ulonglong2));
    return cudaGetLastError();
}
