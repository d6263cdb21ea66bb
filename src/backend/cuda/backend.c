/* The CUDA backend: opening and closing a rank's GPU. */
#include <stdlib.h>
#include <sys/mman.h>

#include "gpu.h"
#include "kernels/cuda/kernels.h"
#include "util/settings.h"

enum { MOVERS_VECTOR = 1 };

bool cuda_has_device(void) {
    int device_count = 0;
    cudaError_t error = cudaGetDeviceCount(&device_count);
    if (error != cudaSuccess)
        log_info("no CUDA device is available: %s", cudaGetErrorString(error));
    return device_count > 0;
}

static ferryResult_t query_multiprocessors(struct device *device, int *major) {
    int ordinal = device->ordinal;
    TRY(CUDA(cudaDeviceGetAttribute, major, cudaDevAttrComputeCapabilityMajor, ordinal));
    if (*major < 8)
        return FAIL(ferryUnsupported,
                    "GPU %d has compute capability %d.x; the minimum is 8.0 (SM80)", ordinal,
                    *major);
    device->has_bulk_copies = setting_get_or_default(SETTING_MOVERS) != MOVERS_VECTOR;
    return CUDA(cudaDeviceGetAttribute, &device->sm_count, cudaDevAttrMultiProcessorCount, ordinal);
}

static ferryResult_t check_device_exists(void) {
    if (cuda_has_device()) return ferrySuccess;
    return FAIL(ferryUnsupported, "the backend is CUDA, but no GPU or driver is available");
}

static ferryResult_t gpu_query_current_device(struct device *device) {
    int major;
    TRY(check_device_exists());
    TRY(CUDA(cudaGetDevice, &device->ordinal));
    return query_multiprocessors(device, &major);
}

static ferryResult_t query_device(struct gpu *gpu, int ordinal) {
    struct device *device = &gpu->device;
    int major, smem_bytes;
    TRY(query_multiprocessors(device, &major));
    TRY(CUDA(cudaDeviceGetAttribute, &smem_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin,
             ordinal));
    TRY(CUDA(cudaDeviceGetPCIBusId, device->bus_id, sizeof device->bus_id, ordinal));
    TRY(DRIVER(cuDeviceGetUuid, (CUuuid *)device->uuid, ordinal));
    /* Flush where NCCL does: before Hopper, and with a coherent CPU-GPU interconnect. Also flush if
     * the driver does not guarantee the order of GPUDirect RDMA writes. */
    int is_coherent, ordering;
    TRY(CUDA(cudaDeviceGetAttribute, &is_coherent, cudaDevAttrHostNativeAtomicSupported, ordinal));
    TRY(CUDA(cudaDeviceGetAttribute, &ordering, cudaDevAttrGPUDirectRDMAWritesOrdering, ordinal));
    device->has_c2c_link = is_coherent;
    device->reorders_nic_writes =
        major < 9 || is_coherent || ordering < cudaGPUDirectRDMAWritesOrderingOwner;
    device->nvlink_gb_per_s = major < 9 ? 300 : major == 9 ? 450 : 900;
    device->max_block_count = MAX_BLOCKS;
    device->max_warp_count = KERNEL_MAX_WARPS;
    device->max_smem_bytes = smem_bytes;
    return ferrySuccess;
}

/* The monitor thread uses this memory for as long as the group exists. Memory from cudaHostAlloc
 * would be unmapped under it by cudaDeviceReset, or when the process exits. The mapping is shared
 * so that a fork does not make the pinned page copy-on-write. */
static ferryResult_t allocate_host_status(struct gpu *gpu) {
    size_t bytes = sizeof *gpu->host_status;
    void *memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        return FAIL(ferryOutOfMemory, "cannot map %zu bytes for the group's status: %m", bytes);
    gpu->host_status = memory;
    TRY(CUDA(cudaHostRegister, memory, bytes, cudaHostRegisterMapped));
    return CUDA(cudaHostGetDevicePointer, (void **)&gpu->host_status_on_device, memory, 0);
}

static ferryResult_t gpu_open(int ordinal, void **state, struct device *device,
                              struct host_status **host_status) {
    TRY(check_device_exists());
    if (ordinal < 0) TRY(CUDA(cudaGetDevice, &ordinal));
    TRY(bind_driver());
    struct gpu *gpu = *state = calloc(1, sizeof *gpu);
    if (!gpu)
        return FAIL(ferryOutOfMemory,
                    "cannot allocate %zu bytes of host memory for the CUDA backend", sizeof *gpu);
    gpu->device.ordinal = ordinal;
    ON_DEVICE(ordinal);
    TRY(query_device(gpu, ordinal));
    TRY(gpu_load_kernels(gpu));
    TRY(CUDA(cudaStreamCreateWithFlags, &gpu->internal_stream, cudaStreamNonBlocking));
    TRY(CUDA(cudaEventCreateWithFlags, &gpu->capture_event, cudaEventDisableTiming));
    TRY(CUDA(cudaEventCreateWithFlags, &gpu->join_event, cudaEventDisableTiming));
    TRY(allocate_host_status(gpu));
    *host_status = gpu->host_status;
    *device = gpu->device;
    return ferrySuccess;
}

/* Synchronizes the whole device, since graphs may be replaying on streams unknown to the group. */
static ferryResult_t gpu_synchronize_device(void *state) {
    ON_DEVICE(((struct gpu *)state)->device.ordinal);
    return check_runtime_result(cudaDeviceSynchronize(), "cudaDeviceSynchronize");
}

static void gpu_close(void *state) {
    struct gpu *gpu = state;
    ON_DEVICE(gpu->device.ordinal);
    if (gpu->internal_stream) cudaStreamDestroy(gpu->internal_stream);
    if (gpu->capture_event) cudaEventDestroy(gpu->capture_event);
    if (gpu->join_event) cudaEventDestroy(gpu->join_event);
    if (gpu->host_status_on_device) cudaHostUnregister(gpu->host_status);
    if (gpu->host_status) munmap(gpu->host_status, sizeof *gpu->host_status);
    free(gpu->streams);
    free(gpu);
}

static void gpu_set_completion_counter(void *state, uint32_t *counter) {
    struct gpu *gpu = state;
    gpu->completed_launch_count = (CUdeviceptr)counter;
    gpu->uncaptured_launch_count = 0;
}

static ferryStream_t gpu_get_internal_stream(void *state) {
    return ((struct gpu *)state)->internal_stream;
}

const struct backend cuda_backend = {
    .open = gpu_open,
    .synchronize_device = gpu_synchronize_device,
    .close = gpu_close,
    .create_region = gpu_create_region,
    .import_region = gpu_import_region,
    .enable_peer_access = gpu_enable_peer_access,
    .unmap = gpu_unmap,
    .release_memory = gpu_release_memory,
    .set_completion_counter = gpu_set_completion_counter,
    .allocate_rdma_memory = gpu_allocate_rdma_memory,
    .allocate_pinned = gpu_allocate_pinned,
    .free_pinned = gpu_free_pinned,
    .copy = gpu_copy,
    .get_link = gpu_get_link,
    .get_clique = gpu_get_clique,
    .create_fabric_region = gpu_create_fabric_region,
    .import_fabric_region = gpu_import_fabric_region,
    .get_capture_id = gpu_get_capture_id,
    .submit = gpu_submit,
    .get_internal_stream = gpu_get_internal_stream,
    .add_stream = gpu_add_stream,
    .remove_stream = gpu_remove_stream,
    .query_current_device = gpu_query_current_device,
    .submit_router = gpu_submit_router,
};
