/* The fake CUDA runtime, in which every stream is synchronous, and the launches on it. */
#include <stdio.h>
#include <stdlib.h>

#include "backend/cuda/gpu.h"
#include "backend/host/run.h"
#include "fake_cluster.h"

enum { GPUS_PER_HOST = 4 };

#define IGNORE_CALL(function, ...)      \
    cudaError_t function(__VA_ARGS__) { \
        return cudaSuccess;             \
    }

IGNORE_CALL(cudaDeviceSynchronize, void)
IGNORE_CALL(cudaEventCreateWithFlags, cudaEvent_t *, unsigned)
IGNORE_CALL(cudaEventDestroy, cudaEvent_t)
IGNORE_CALL(cudaHostUnregister, void *)
IGNORE_CALL(cudaPointerGetAttributes, struct cudaPointerAttributes *, const void *)
IGNORE_CALL(cudaStreamCreateWithFlags, cudaStream_t *, unsigned)
IGNORE_CALL(cudaStreamDestroy, cudaStream_t)
IGNORE_CALL(cudaStreamQuery, cudaStream_t)
IGNORE_CALL(cudaStreamSynchronize, cudaStream_t)

thread_local bool was_launched_in_remote_domain;
static thread_local int current_ordinal;

const char *cudaGetErrorString(cudaError_t) {
    return "an error of the fake runtime";
}

cudaError_t cudaGetDeviceCount(int *count) {
    *count = GPUS_PER_HOST;
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *ordinal) {
    *ordinal = current_ordinal;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int ordinal) {
    current_ordinal = ordinal;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int) {
    *value = attribute == cudaDevAttrComputeCapabilityMajor ? 10 : 0;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char *bus_id, int capacity, int ordinal) {
    snprintf(bus_id, capacity, "FFF%d:01:00.0", ordinal);
    return cudaSuccess;
}

cudaError_t cudaDeviceGetByPCIBusId(int *ordinal, const char *bus_id) {
    *ordinal = bus_id[3] - '0';
    return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int *has_access, int, int) {
    *has_access = true;
    return cudaSuccess;
}

cudaError_t cudaMallocAsync(void **memory, size_t bytes, cudaStream_t) {
    *memory = malloc(bytes);
    fake_resource_count++;
    return *memory ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaFreeAsync(void *memory, cudaStream_t) {
    free(memory);
    fake_resource_count--;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **memory, size_t bytes) {
    return cudaMallocAsync(memory, bytes, nullptr);
}

cudaError_t cudaFree(void *memory) {
    return cudaFreeAsync(memory, nullptr);
}

cudaError_t cudaHostAlloc(void **memory, size_t bytes, unsigned) {
    check_implicit_synchronization("cudaHostAlloc");
    return posix_memalign(memory, 4096, bytes) ? cudaErrorMemoryAllocation : cudaSuccess;
}

cudaError_t cudaHostRegister(void *, size_t, unsigned) {
    check_implicit_synchronization("cudaHostRegister");
    return cudaSuccess;
}

cudaError_t cudaHostGetDevicePointer(void **device_pointer, void *host_pointer, unsigned) {
    *device_pointer = host_pointer;
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t bytes, enum cudaMemcpyKind,
                            cudaStream_t) {
    memcpy(dst, src, bytes);
    return cudaSuccess;
}

/* The library clears only new memory, which is already zero. Writing it would commit every ring. */
cudaError_t cudaMemsetAsync(void *memory, int byte, size_t bytes, cudaStream_t) {
    if (byte) memset(memory, byte, bytes);
    return cudaSuccess;
}

/* The rest replaces launch.c and stream_order.c. */

ferryResult_t gpu_load_kernels(struct gpu *gpu) {
    struct device host_device = get_host_device();
    gpu->device.sm_count = host_device.sm_count;
    gpu->device.max_block_count = host_device.max_block_count;
    gpu->device.max_warp_count = host_device.max_warp_count;
    gpu->device.max_smem_bytes = host_device.max_smem_bytes;
    gpu->device.has_bulk_copies = false;
    gpu->has_dependent_launch = true;
    return ferrySuccess;
}

ferryResult_t gpu_submit_router(const struct device *, const struct request *) {
    return FAIL(ferryUnsupported, "the fake driver has no router kernels");
}

ferryResult_t gpu_submit(void *state, struct request *request, uint64_t) {
    alignas(128) static thread_local char smem[HOST_SMEM_BYTES];
    cudaLaunchAttribute attributes[MAX_LAUNCH_ATTRIBUTES];
    was_launched_in_remote_domain = false;
    for (int i = get_launch_attributes(state, attributes); i--;)
        if (attributes[i].id == cudaLaunchAttributeMemSyncDomain)
            was_launched_in_remote_domain =
                attributes[i].val.memSyncDomain == cudaLaunchMemSyncDomainRemote;
    request->is_launched = request->launch_count;
    for (int i = 0; i < request->launch_count; i++) run_host_launch(&request->launches[i], smem);
    return ferrySuccess;
}

ferryResult_t gpu_get_capture_id(void *state, ferryStream_t stream, uint64_t *capture_id) {
    return host_backend.get_capture_id(state, stream, capture_id);
}

ferryResult_t gpu_add_stream(void *, ferryStream_t) {
    return ferrySuccess;
}

void gpu_remove_stream(void *, ferryStream_t) {}
