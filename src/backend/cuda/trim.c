/* Shrinks a mapping to some of its pages. The driver frees an allocation only as a whole, so those
 * pages move to allocations of their own, which are then mapped at the same addresses. */
#include <stdlib.h>

#include "gpu.h"

size_t round_ranges_to_pages(struct address_range *ranges, size_t range_count) {
    size_t merged_count = 0;
    for (size_t i = 0; i < range_count; i++) {
        char *start = ranges[i].base - (uintptr_t)ranges[i].base % GPU_PAGE_BYTES,
             *end = (char *)align_u64((uintptr_t)ranges[i].base + ranges[i].bytes, GPU_PAGE_BYTES);
        struct address_range *previous = merged_count ? &ranges[merged_count - 1] : nullptr;
        if (previous && start < previous->base + previous->bytes)
            previous->bytes = end - previous->base;
        else
            ranges[merged_count++] = (struct address_range){start, end - start};
    }
    return merged_count;
}

static ferryResult_t map_range(int ordinal, struct address_range range,
                               CUmemGenericAllocationHandle handle) {
    const CUmemAccessDesc access = {{.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = ordinal},
                                    CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    TRY(DRIVER(cuMemMap, (CUdeviceptr)range.base, range.bytes, 0, handle, 0));
    ferryResult_t result = DRIVER(cuMemSetAccess, (CUdeviceptr)range.base, range.bytes, &access, 1);
    if (result != ferrySuccess) driver.cuMemUnmap((CUdeviceptr)range.base, range.bytes);
    return result;
}

/* Copies `range` to a new allocation, through temporary addresses. */
static ferryResult_t clone_range(int ordinal, struct address_range range,
                                 CUmemGenericAllocationHandle *handle) {
    const CUmemAllocationProp properties = {
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = ordinal}};
    CUdeviceptr clone;
    TRY(DRIVER(cuMemCreate, handle, range.bytes, &properties, 0));
    TRY(DRIVER(cuMemAddressReserve, &clone, range.bytes, 0, 0, 0));
    ferryResult_t result =
        map_range(ordinal, (struct address_range){(char *)clone, range.bytes}, *handle);
    if (result == ferrySuccess) {
        result = CUDA(cudaMemcpyAsync, (void *)clone, range.base, range.bytes, cudaMemcpyDefault,
                      nullptr);
        if (result == ferrySuccess) result = CUDA(cudaStreamSynchronize, nullptr);
        driver.cuMemUnmap(clone, range.bytes);
    }
    driver.cuMemAddressFree(clone, range.bytes);
    return result;
}

ferryResult_t gpu_trim_mapping(int ordinal, struct mapping *mapping,
                               const struct address_range *ranges, size_t range_count) {
    ON_DEVICE(ordinal);
    TRY(check_runtime_result(cudaDeviceSynchronize(), "cudaDeviceSynchronize"));
    CUmemGenericAllocationHandle *handles = calloc(range_count, sizeof *handles);
    if (!handles)
        return FAIL(ferryOutOfMemory, "cannot allocate host memory for %zu ranges", range_count);
    ferryResult_t result = ferrySuccess;
    for (size_t i = 0; !result && i < range_count; i++)
        result = clone_range(ordinal, ranges[i], &handles[i]);
    if (result == ferrySuccess) gpu_release_memory(mapping);
    for (size_t i = 0; i < range_count && handles[i]; i++) {
        if (result == ferrySuccess) result = map_range(ordinal, ranges[i], handles[i]);
        driver.cuMemRelease(handles[i]);
    }
    free(handles);
    return result;
}
