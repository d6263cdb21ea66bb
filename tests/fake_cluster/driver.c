/* The fake CUDA driver: virtual memory management on memfds. A fabric handle names a descriptor of
 * the exporting process, and so is valid only until that process releases the allocation. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "backend/cuda/gpu.h"
#include "fake_cluster.h"

enum { GRANULARITY_BYTES = 2 << 20 };

struct fake_host fake_host;
atomic_int fake_resource_count, fake_allocation_count;

struct allocation {
    int descriptor;
    unsigned handle_types;
};

struct exported_handle {
    int imex_domain, pid, descriptor;
    ino_t inode;
};

static struct stat get_file_status(int descriptor) {
    struct stat status = {};
    if (descriptor >= 0) fstat(descriptor, &status);
    return status;
}

static CUresult create_handle(CUmemGenericAllocationHandle *handle, int descriptor,
                              unsigned handle_types) {
    struct allocation *allocation = descriptor < 0 ? nullptr : malloc(sizeof *allocation);
    if (!allocation) return CUDA_ERROR_INVALID_VALUE;
    *allocation = (struct allocation){descriptor, handle_types};
    *handle = (uintptr_t)allocation;
    fake_resource_count++;
    fake_allocation_count++;
    return CUDA_SUCCESS;
}

static CUresult create_allocation(CUmemGenericAllocationHandle *handle, size_t bytes,
                                  const CUmemAllocationProp *properties, unsigned long long) {
    check_implicit_synchronization("cuMemCreate");
    if (bytes % GRANULARITY_BYTES) return CUDA_ERROR_INVALID_VALUE;
    if (properties->requestedHandleTypes & CU_MEM_HANDLE_TYPE_FABRIC && !fake_host.has_imex_channel)
        return CUDA_ERROR_NOT_PERMITTED;
    int descriptor = memfd_create("fake-gpu", MFD_CLOEXEC);
    if (descriptor < 0 || ftruncate(descriptor, (off_t)bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
    return create_handle(handle, descriptor, properties->requestedHandleTypes);
}

static CUresult release_allocation(CUmemGenericAllocationHandle handle) {
    close(((struct allocation *)handle)->descriptor);
    free((void *)handle);
    fake_resource_count--;
    fake_allocation_count--;
    return CUDA_SUCCESS;
}

static CUresult export_allocation(void *output, CUmemGenericAllocationHandle handle,
                                  CUmemAllocationHandleType type, unsigned long long) {
    const struct allocation *allocation = (struct allocation *)handle;
    if (!(allocation->handle_types & type)) return CUDA_ERROR_INVALID_VALUE;
    struct exported_handle exported = {fake_host.imex_domain, getpid(), allocation->descriptor,
                                       get_file_status(allocation->descriptor).st_ino};
    if (type == CU_MEM_HANDLE_TYPE_FABRIC)
        memcpy(output, &exported, sizeof exported);
    else
        *(int *)output = fcntl(allocation->descriptor, F_DUPFD_CLOEXEC, 0);
    return CUDA_SUCCESS;
}

static CUresult import_allocation(CUmemGenericAllocationHandle *handle, void *input,
                                  CUmemAllocationHandleType type) {
    if (type != CU_MEM_HANDLE_TYPE_FABRIC)
        return create_handle(handle, fcntl((int)(intptr_t)input, F_DUPFD_CLOEXEC, 0), 0);
    struct exported_handle exported;
    memcpy(&exported, input, sizeof exported);
    if (!fake_host.has_imex_channel || exported.imex_domain != fake_host.imex_domain)
        return CUDA_ERROR_NOT_PERMITTED;
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", exported.pid, exported.descriptor);
    int descriptor = open(path, O_RDWR | O_CLOEXEC);
    if (get_file_status(descriptor).st_ino != exported.inode) return CUDA_ERROR_INVALID_VALUE;
    return create_handle(handle, descriptor, 0);
}

static CUresult reserve_addresses(CUdeviceptr *base, size_t bytes, size_t, CUdeviceptr,
                                  unsigned long long) {
    char *memory =
        mmap(nullptr, bytes + GRANULARITY_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
    *base = align_u64((uintptr_t)memory, GRANULARITY_BYTES);
    fake_resource_count++;
    return CUDA_SUCCESS;
}

static CUresult free_addresses(CUdeviceptr base, size_t bytes) {
    fake_resource_count--;
    return munmap((void *)base, bytes) ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

/* A mapping is inaccessible until cuMemSetAccess. */
static CUresult map_allocation(CUdeviceptr base, size_t bytes, size_t,
                               CUmemGenericAllocationHandle handle, unsigned long long) {
    int descriptor = ((struct allocation *)handle)->descriptor;
    if (!bytes || (size_t)get_file_status(descriptor).st_size != bytes ||
        mmap((void *)base, bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, descriptor, 0) == MAP_FAILED)
        return CUDA_ERROR_INVALID_VALUE;
    fake_resource_count++;
    return CUDA_SUCCESS;
}

static CUresult unmap_allocation(CUdeviceptr base, size_t bytes) {
    fake_resource_count--;
    void *memory =
        mmap((void *)base, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    return memory == MAP_FAILED ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

static CUresult set_access(CUdeviceptr base, size_t bytes, const CUmemAccessDesc *, size_t) {
    check_implicit_synchronization("cuMemSetAccess");
    return mprotect((void *)base, bytes, PROT_READ | PROT_WRITE) ? CUDA_ERROR_INVALID_VALUE
                                                                 : CUDA_SUCCESS;
}

static CUresult get_access(unsigned long long *flags, const CUmemLocation *, CUdeviceptr) {
    *flags = CU_MEM_ACCESS_FLAGS_PROT_NONE;
    return CUDA_SUCCESS;
}

static CUresult get_context(CUcontext *context) {
    *context = (CUcontext)&fake_host;
    return CUDA_SUCCESS;
}

static CUresult set_context(CUcontext) {
    return CUDA_SUCCESS;
}

static CUresult get_uuid(CUuuid *uuid, CUdevice ordinal) {
    *uuid = (CUuuid){{(char)fake_host.index, (char)ordinal}};
    return CUDA_SUCCESS;
}

static CUresult get_attribute(int *value, CUdevice_attribute, CUdevice) {
    *value = 0;
    return CUDA_SUCCESS;
}

static CUresult get_error_string(CUresult error, const char **text) {
    *text = error == CUDA_ERROR_NOT_PERMITTED ? "operation not permitted" : "invalid argument";
    return CUDA_SUCCESS;
}

static CUresult free_host_memory(void *memory) {
    free(memory);
    return CUDA_SUCCESS;
}

static CUresult reject_call(void) {
    return CUDA_ERROR_NOT_SUPPORTED;
}

static const struct driver fake_driver = {
    .cuCtxGetCurrent = get_context,
    .cuCtxSetCurrent = set_context,
    .cuDeviceGetAttribute = get_attribute,
    .cuDeviceGetUuid = get_uuid,
    .cuGetErrorString = get_error_string,
    .cuMemAddressFree = free_addresses,
    .cuMemAddressReserve = reserve_addresses,
    .cuMemCreate = create_allocation,
    .cuMemExportToShareableHandle = export_allocation,
    .cuMemFreeHost = free_host_memory,
    .cuMemGetAccess = get_access,
    .cuMemImportFromShareableHandle = import_allocation,
    .cuMemMap = map_allocation,
    .cuMemRelease = release_allocation,
    .cuMemSetAccess = set_access,
    .cuMemUnmap = unmap_allocation,
};

#define LIST_FUNCTION(name) {#name, fake_driver.name},

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned,
                                             unsigned long long,
                                             enum cudaDriverEntryPointQueryResult *) {
    const struct {
        const char *name;
        void *function;
    } functions[] = {DRIVER_CALLS(LIST_FUNCTION)};
    *function = reject_call;
    for (size_t i = 0; i < sizeof functions / sizeof *functions; i++)
        if (functions[i].function && !strcmp(name, functions[i].name))
            *function = functions[i].function;
    return cudaSuccess;
}
