/* Helper kernels of the tests: delayed copies, a grid barrier, verification and store stress. */
#include "kernels.h"

#include <cuda_runtime.h>
#if __has_include(<cuda_fp4.h>)
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp4.h>
#include <cuda_fp8.h>
#endif

enum { THREAD_COUNT = 512 };

static __device__ uint64_t get_time_ns() {
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
    return now;
}

static __global__ void delayed_copy_kernel(char *dst, const char *src, int byte, size_t bytes,
                                           int delay_ms) {
    for (uint64_t end = get_time_ns() + delay_ms * 1000000ull; get_time_ns() < end;)
        __nanosleep(1000);
    for (size_t i = threadIdx.x; i < bytes; i += THREAD_COUNT) dst[i] = src ? src[i] : byte;
}

static __global__ void __launch_bounds__(THREAD_COUNT) grid_barrier_kernel(unsigned *counters) {
    if (!threadIdx.x) {
        uint64_t deadline = get_time_ns() + 1000000000;
        atomicAdd(&counters[0], 1);
        while (atomicAdd(&counters[0], 0) < gridDim.x) {
            if (get_time_ns() < deadline) continue;
            atomicAdd(&counters[1], 1);
            break;
        }
    }
    __syncthreads();
}

static __global__ void verify_ranges_kernel(const __grid_constant__ struct verify_list ranges,
                                            unsigned poison, struct verify_counters *counters) {
    const struct verify_range &range = ranges.items[blockIdx.y];
    for (size_t offset = (blockIdx.x * blockDim.x + threadIdx.x) * VERIFY_UNIT_BYTES;
         offset < range.bytes; offset += gridDim.x * blockDim.x * VERIFY_UNIT_BYTES) {
        uint4 *data = (uint4 *)(range.data + offset), actual = *data;
        uint4 expected = range.expected ? *(const uint4 *)(range.expected + offset) : actual;
        if (actual.x != expected.x || actual.y != expected.y || actual.z != expected.z ||
            actual.w != expected.w)
            atomicAdd(&counters->mismatch_count, 1);
        *data = range.next_contents ? *(const uint4 *)(range.next_contents + offset)
                                    : uint4{poison, poison, poison, poison};
    }
    if (!blockIdx.x && !blockIdx.y && !threadIdx.x) atomicAdd(&counters->pass_count, 1);
}

static __global__ void store_stress_kernel(uint4 *memory, size_t count) {
    for (uint64_t end = get_time_ns() + 4000000; get_time_ns() < end;)
        for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count;
             i += gridDim.x * blockDim.x)
            __stcs(&memory[i], uint4{});
}

void load_test_kernels(void) {
    cudaFuncAttributes attributes;
    cudaFuncGetAttributes(&attributes, delayed_copy_kernel);
    cudaFuncGetAttributes(&attributes, verify_ranges_kernel);
    cudaFuncGetAttributes(&attributes, store_stress_kernel);
    cudaFuncGetAttributes(&attributes, grid_barrier_kernel);
}

bool launch_delayed_copy(void *dst, const void *src, int byte, size_t bytes, int delay_ms,
                         ferryStream_t stream) {
    delayed_copy_kernel<<<1, THREAD_COUNT, 0, stream>>>((char *)dst, (const char *)src, byte, bytes,
                                                        delay_ms);
    return cudaGetLastError() == cudaSuccess;
}

bool launch_grid_barrier(unsigned *counters, ferryStream_t stream) {
    int gpu = 0, sm_count = 0, blocks_per_sm = 0;
    cudaGetDevice(&gpu);
    cudaDeviceGetAttribute(&sm_count, cudaDevAttrMultiProcessorCount, gpu);
    cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks_per_sm, grid_barrier_kernel, THREAD_COUNT,
                                                  0);
    grid_barrier_kernel<<<sm_count * blocks_per_sm, THREAD_COUNT, 0, stream>>>(counters);
    return cudaGetLastError() == cudaSuccess;
}

bool launch_verify_ranges(const struct verify_list *ranges, int poison,
                          struct verify_counters *counters, ferryStream_t stream) {
    size_t max_bytes = 0, bytes_per_block = 8 * THREAD_COUNT * VERIFY_UNIT_BYTES;
    for (int i = 0; i < ranges->count; i++) max_bytes = max(max_bytes, ranges->items[i].bytes);
    dim3 grid(min(max_bytes / bytes_per_block + 1, (size_t)128), ranges->count);
    verify_ranges_kernel<<<grid, THREAD_COUNT, 0, stream>>>(*ranges, poison * 0x01010101u,
                                                            counters);
    return cudaGetLastError() == cudaSuccess;
}

bool launch_store_stress(void *memory, size_t bytes, ferryStream_t stream) {
    store_stress_kernel<<<4, THREAD_COUNT, 0, stream>>>((uint4 *)memory, bytes / sizeof(uint4));
    return cudaGetLastError() == cudaSuccess;
}

bool has_stream_failed(ferryStream_t stream) {
    return cudaStreamSynchronize(stream) != cudaSuccess;
}

bool reset_gpu(void) {
    return cudaDeviceReset() == cudaSuccess;
}

size_t get_free_gpu_bytes(void) {
    size_t available, total;
    return cudaMemGetInfo(&available, &total) == cudaSuccess ? available : 0;
}

bool convert_with_cuda([[maybe_unused]] float value,
                       [[maybe_unused]] struct cuda_conversions *converted) {
#if __has_include(<cuda_fp4.h>)
    converted->bf16 = __nv_bfloat16_raw(__float2bfloat16_rn(value)).x;
    converted->fp16 = __half_raw(__float2half_rn(value)).x;
    converted->from_fp16 = __half2float(__float2half_rn(value));
    converted->e4m3 = __nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E4M3);
    converted->e2m1 = __nv_cvt_float_to_fp4(value, __NV_E2M1, cudaRoundNearest);
    converted->ue8m0 = __nv_cvt_float_to_e8m0(value, __NV_SATFINITE, cudaRoundPosInf);
    return true;
#else
    return false;
#endif
}
