/* Allocates regions in GPU memory with the driver's virtual memory management API, which exports
 * memory as a file descriptor or a fabric handle, and enables peer access per allocation rather
 * than per device. */
#include "gpu.h"

static_assert(sizeof(struct fabric_handle) == sizeof(CUmemFabricHandle));

/* On success the mapping holds a reference to the memory. Releases `handle`, unless it succeeds
 * and `retains_handle` leaves that to gpu_unmap. */
static ferryResult_t map_handle(CUmemGenericAllocationHandle handle, bool retains_handle,
                                struct mapping *mapping) {
    CUdeviceptr base = (CUdeviceptr)mapping->base;
    ferryResult_t result = mapping->is_released
                               ? ferrySuccess
                               : DRIVER(cuMemAddressReserve, &base, mapping->bytes, 0, 0, 0);
    if (result == ferrySuccess) {
        result = DRIVER(cuMemMap, base, mapping->bytes, 0, handle, 0);
        if (result != ferrySuccess && !mapping->is_released)
            driver.cuMemAddressFree(base, mapping->bytes);
    }
    if (result == ferrySuccess) mapping->is_released = false;
    if (result == ferrySuccess && retains_handle)
        mapping->exported_allocation = handle;
    else
        driver.cuMemRelease(handle);
    mapping->base = (char *)base;
    return result;
}

static ferryResult_t zero_device_memory(const struct gpu *gpu, char *base, size_t bytes) {
    TRY(CUDA(cudaMemsetAsync, base, 0, bytes, gpu->internal_stream));
    return CUDA(cudaStreamSynchronize, gpu->internal_stream);
}

/* With a `descriptor` or a `fabric_handle` the memory is for other processes. Otherwise it is a
 * private region if it has bytes to zero, and else for a NIC. */
static ferryResult_t allocate_device_memory(struct gpu *gpu, size_t zeroed_bytes,
                                            struct mapping *mapping, int *descriptor,
                                            struct fabric_handle *fabric_handle) {
    bool is_for_nic = !descriptor && !fabric_handle && !zeroed_bytes,
         keeps_addresses = mapping->is_released;
    CUmemAllocationProp properties = {
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR |
                                (fabric_handle ? CU_MEM_HANDLE_TYPE_FABRIC : 0),
        .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = gpu->device.ordinal},
    };
    int is_rdma_capable = 0;
    if (is_for_nic)
        TRY(DRIVER(cuDeviceGetAttribute, &is_rdma_capable,
                   CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
                   gpu->device.ordinal));
    properties.allocFlags.gpuDirectRDMACapable = is_rdma_capable;
    CUmemGenericAllocationHandle handle;
    ferryResult_t result = DRIVER(cuMemCreate, &handle, mapping->bytes, &properties, 0);
    if (result != ferrySuccess)
        return FAIL(result, "cannot allocate %zu bytes of GPU memory for %s: %s", mapping->bytes,
                    is_for_nic     ? "the network buffers"
                    : zeroed_bytes ? "config.arenaBytes and the mailboxes"
                                   : "a fabric handle",
                    ferryGetLastError());
    if (descriptor)
        result = DRIVER(cuMemExportToShareableHandle, descriptor, handle,
                        CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    if (result == ferrySuccess && fabric_handle)
        result = DRIVER(cuMemExportToShareableHandle, fabric_handle, handle,
                        CU_MEM_HANDLE_TYPE_FABRIC, 0);
    TRY(map_handle(handle, fabric_handle, mapping));
    if (result == ferrySuccess) result = gpu_enable_peer_access(gpu, mapping);
    if (result == ferrySuccess && zeroed_bytes)
        result = zero_device_memory(gpu, mapping->base, zeroed_bytes);
    if (result != ferrySuccess && keeps_addresses) gpu_release_memory(mapping);
    if (result != ferrySuccess && !keeps_addresses) gpu_unmap(mapping);
    return result;
}

ferryResult_t gpu_create_fabric_region(void *state, size_t zeroed_bytes, struct mapping *mapping,
                                       int *descriptor, struct fabric_handle *fabric_handle) {
    struct gpu *gpu = state;
    ON_DEVICE(gpu->device.ordinal);
    return allocate_device_memory(gpu, zeroed_bytes, mapping, descriptor, fabric_handle);
}

ferryResult_t gpu_create_region(void *state, size_t zeroed_bytes, struct mapping *mapping,
                                int *descriptor) {
    return gpu_create_fabric_region(state, zeroed_bytes, mapping, descriptor, nullptr);
}

ferryResult_t gpu_allocate_rdma_memory(void *state, struct mapping *mapping, int *dma_buf) {
    ON_DEVICE(((struct gpu *)state)->device.ordinal);
    TRY(allocate_device_memory(state, 0, mapping, nullptr, nullptr));
    int descriptor;
    if (dma_buf && !driver.cuMemGetHandleForAddressRange(&descriptor, (CUdeviceptr)mapping->base,
                                                         mapping->bytes,
                                                         CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0))
        *dma_buf = descriptor;
    return ferrySuccess;
}

ferryResult_t gpu_allocate_pinned(void *state, struct mapping *mapping) {
    mapping->ordinal = ((struct gpu *)state)->device.ordinal;
    ON_DEVICE(mapping->ordinal);
    TRY(CUDA(cudaHostAlloc, (void **)&mapping->base, mapping->bytes,
             cudaHostAllocMapped | cudaHostAllocPortable));
    memset(mapping->base, 0, mapping->bytes);
    return ferrySuccess;
}

void gpu_free_pinned(const struct mapping *mapping) {
    ON_DEVICE(mapping->ordinal); /* freeing needs a context, and this thread may have none */
    driver.cuMemFreeHost(mapping->base);
}

ferryResult_t gpu_copy(void *state, void *dst_ptr, const void *src_ptr, size_t bytes) {
    const struct gpu *gpu = state;
    ON_DEVICE(gpu->device.ordinal);
    TRY(CUDA(cudaMemcpyAsync, dst_ptr, src_ptr, bytes, cudaMemcpyDefault, gpu->internal_stream));
    return CUDA(cudaStreamSynchronize, gpu->internal_stream);
}

ferryResult_t gpu_import_region(void *state, int descriptor, struct mapping *mapping) {
    ON_DEVICE(((struct gpu *)state)->device.ordinal);
    CUmemGenericAllocationHandle handle;
    TRY(DRIVER(cuMemImportFromShareableHandle, &handle, (void *)(intptr_t)descriptor,
               CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
    return map_handle(handle, false, mapping);
}

ferryResult_t gpu_import_fabric_region(void *state, const struct fabric_handle *fabric_handle,
                                       struct mapping *mapping) {
    ON_DEVICE(((struct gpu *)state)->device.ordinal);
    CUmemGenericAllocationHandle handle;
    TRY(DRIVER(cuMemImportFromShareableHandle, &handle, (void *)fabric_handle,
               CU_MEM_HANDLE_TYPE_FABRIC));
    gpu_add_remote_peer(state);
    return map_handle(handle, false, mapping);
}

ferryResult_t gpu_enable_peer_access(void *state, const struct mapping *mapping) {
    const CUmemAccessDesc access = {
        .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE,
                     .id = ((struct gpu *)state)->device.ordinal},
        .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
    };
    unsigned long long current_flags = 0;
    CUdeviceptr base = (CUdeviceptr)mapping->base;
    if (!driver.cuMemGetAccess(&current_flags, &access.location, base) &&
        current_flags == access.flags)
        return ferrySuccess;
    return DRIVER(cuMemSetAccess, base, mapping->bytes, &access, 1);
}

void gpu_release_memory(struct mapping *mapping) {
    if (!mapping->is_released) driver.cuMemUnmap((CUdeviceptr)mapping->base, mapping->bytes);
    if (mapping->exported_allocation) driver.cuMemRelease(mapping->exported_allocation);
    mapping->exported_allocation = 0;
    mapping->is_released = true;
}

void gpu_unmap(const struct mapping *mapping) {
    struct mapping released = *mapping;
    gpu_release_memory(&released);
    driver.cuMemAddressFree((CUdeviceptr)mapping->base, mapping->bytes);
}

/* An illegal address in a kernel would invalidate the process's CUDA context. */
ferryResult_t gpu_check_arrays(const struct gpu *gpu, const struct request *request) {
    for (int i = 0; i < request->array_count; i++) {
        const struct named_array *array = &request->arrays[i];
        struct cudaPointerAttributes attributes;
        TRY(CUDA(cudaPointerGetAttributes, &attributes, array->pointer));
        if (attributes.type == cudaMemoryTypeUnregistered)
            return FAIL(ferryInvalidArgument, "%s (%p) is neither GPU memory nor pinned",
                        array->name, array->pointer);
        if (attributes.type == cudaMemoryTypeDevice && attributes.device != gpu->device.ordinal)
            return FAIL(ferryInvalidArgument, "%s is on GPU %d, but the call runs on GPU %d",
                        array->name, attributes.device, gpu->device.ordinal);
    }
    return ferrySuccess;
}
