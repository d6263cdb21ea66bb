/* State and internal interface of the CUDA backend. */
#pragma once
#include <cuda.h>
#include <cuda_runtime_api.h>

#include "backend/backend.h"
#include "util/log.h"

struct gpu {
    struct device device;
    bool has_dependent_launch;
    bool uses_remote_domain;                                 /* see launch_attributes.c */
    struct host_status *host_status, *host_status_on_device; /* two addresses of one page */
    cudaStream_t internal_stream;

    /* Ordering of calls across streams; see stream_order.c. */
    uint32_t uncaptured_launch_count;
    unsigned long long uncaptured_stream_id;
    uint64_t capture_id;
    cudaStream_t capture_stream;
    cudaEvent_t capture_event, join_event;
    cudaStream_t *streams; /* from ferryGroupAddStream */
    size_t stream_count;
    CUdeviceptr completed_launch_count;
};

/* Driver API functions with no runtime equivalent, bound when the first group is created. */
// clang-format off
#define DRIVER_CALLS(X)                                                                      \
    X(cuCtxGetCurrent) X(cuCtxSetCurrent) X(cuDeviceGetUuid) X(cuGetErrorString)             \
    X(cuMemAddressFree) X(cuMemAddressReserve) X(cuMemCreate) X(cuMemExportToShareableHandle) \
    X(cuMemGetAccess) X(cuMemImportFromShareableHandle) X(cuMemMap) X(cuMemRelease)          \
    X(cuMemSetAccess) X(cuMemUnmap) X(cuStreamWaitValue32)                                   \
    X(cuDeviceGetAttribute) X(cuMemFreeHost) X(cuMemGetHandleForAddressRange)
// clang-format on

#define DECLARE_DRIVER_CALL(name) typeof(name) *name;
extern struct driver {
    DRIVER_CALLS(DECLARE_DRIVER_CALL)
} driver;

ferryResult_t bind_driver(void);
ferryResult_t check_runtime_result(cudaError_t error, const char *function_name);
ferryResult_t check_driver_result(CUresult error, const char *function_name);

#define CUDA(function, ...) check_runtime_result(function(__VA_ARGS__), #function)
#define DRIVER(function, ...) check_driver_result(driver.function(__VA_ARGS__), #function)

/* Makes a GPU current until the end of the scope. */
struct device_scope {
    CUcontext context;
    bool is_switched;
};

struct device_scope enter_device(int ordinal);
void leave_device(const struct device_scope *scope);
#define ON_DEVICE(ordinal)                                                            \
    __attribute__((cleanup(leave_device), unused)) const struct device_scope scope_ = \
        enter_device(ordinal)

/* memory.c */
ferryResult_t gpu_create_region(void *state, size_t zeroed_bytes, struct mapping *mapping,
                                int *descriptor);
ferryResult_t gpu_import_region(void *state, int descriptor, struct mapping *mapping);
ferryResult_t gpu_create_fabric_region(void *state, size_t zeroed_bytes, struct mapping *mapping,
                                       int *descriptor, struct fabric_handle *fabric_handle);
ferryResult_t gpu_import_fabric_region(void *state, const struct fabric_handle *fabric_handle,
                                       struct mapping *mapping);
ferryResult_t gpu_enable_peer_access(void *state, const struct mapping *mapping);
void gpu_unmap(const struct mapping *mapping);
void gpu_release_memory(struct mapping *mapping);
ferryResult_t gpu_allocate_rdma_memory(void *state, struct mapping *mapping, int *dma_buf);
ferryResult_t gpu_allocate_pinned(void *state, struct mapping *mapping);
void gpu_free_pinned(const struct mapping *mapping);
ferryResult_t gpu_copy(void *state, void *dst_ptr, const void *src_ptr, size_t bytes);
ferryResult_t gpu_check_arrays(const struct gpu *gpu, const struct request *request);

/* trim.c */

enum { GPU_PAGE_BYTES = 2 << 20 };

struct address_range {
    char *base;
    size_t bytes;
};

/* Extends sorted ranges to whole pages and merges those that then overlap. Returns their count. */
size_t round_ranges_to_pages(struct address_range *ranges, size_t range_count);

/* Releases a mapping on GPU `ordinal`, except for `ranges`: disjoint whole pages, which keep their
 * contents and addresses. Each is then to be freed with cuMemUnmap. Nothing may access the mapping
 * during the call. Unless mapping->is_released afterwards, a failure has changed nothing. */
ferryResult_t gpu_trim_mapping(int ordinal, struct mapping *mapping,
                               const struct address_range *ranges, size_t range_count);

/* links.c */
ferryResult_t gpu_get_link(void *state, const struct device *peer, ferryLink_t *link);
struct clique gpu_get_clique(void *state);

/* Records that kernels will write to the memory of another GPU. */
void gpu_add_remote_peer(struct gpu *gpu);

/* launch_attributes.c */
enum { MAX_LAUNCH_ATTRIBUTES = 2 };

/* Returns the number of attributes that it stores. */
int get_launch_attributes(const struct gpu *gpu,
                          cudaLaunchAttribute attributes[MAX_LAUNCH_ATTRIBUTES]);

/* launch.c */
ferryResult_t gpu_load_kernels(struct gpu *gpu);
ferryResult_t gpu_launch(const struct gpu *gpu, struct launch *launch, cudaStream_t stream);
ferryResult_t gpu_launch_router(const struct router_launch *launch, cudaStream_t stream);
ferryResult_t gpu_submit_router(const struct device *device, const struct request *request);

/* stream_order.c */
ferryResult_t gpu_get_capture_id(void *state, ferryStream_t stream, uint64_t *capture_id);
ferryResult_t gpu_submit(void *state, struct request *request, uint64_t capture_id);
ferryResult_t gpu_add_stream(void *state, ferryStream_t stream);
void gpu_remove_stream(void *state, ferryStream_t stream);
