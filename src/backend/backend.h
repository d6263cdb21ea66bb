/* The interface that the CUDA backend and the host backend implement. */
#pragma once
#include "kernels/common/params.h"
#include "kernels/common/router.h"

/* A rank's peer-visible memory, as mapped in this process. */
struct mapping {
    char *base;
    size_t bytes;
    int ordinal;                  /* of the GPU that pinned it, if one has */
    uint64_t exported_allocation; /* the backend's reference that keeps a fabric handle valid */
    bool is_released;             /* the addresses are reserved, and have no memory */
};

typedef void unmap_function(const struct mapping *mapping);

/* Properties of a rank's device. Ranks exchange them during group creation. */
struct device {
    int ordinal; /* in its own process; -1 on the host backend */
    int sm_count;
    int nvlink_gb_per_s;         /* per direction, for the GPU's architecture */
    int max_block_count;         /* per launch */
    int max_warp_count;          /* per block */
    uint32_t max_smem_bytes;     /* per block */
    uint32_t elastic_smem_bytes; /* if not 0, that limit for the kernels of elastic groups */
    bool has_bulk_copies;
    bool has_c2c_link;        /* a coherent interconnect to its CPU */
    bool reorders_nic_writes; /* RDMA writes need a flush before kernels read them */
    char uuid[16], bus_id[16];
};

/* NVLink connects the GPUs of one clique, also across hosts. */
struct clique {
    unsigned char cluster_uuid[16]; /* zero if the GPU is in no clique */
    uint32_t id;
};

/* Identifies a region to the other hosts of a clique. */
struct fabric_handle {
    unsigned char bytes[64];
};

struct launch {
    struct kernel_params params;
    uint32_t block_count, smem_bytes;
    union {                                   /* the kernel's second argument */
        struct kernel_params weights_params;  /* with params.low_latency.replaces_weights */
        struct kernel_params recovery_params; /* with params.elastic.has_recovery_params */
    };
};

struct router_launch {
    struct router_params params;
    uint32_t block_count, smem_bytes; /* a block_count of 0 launches nothing */
};

enum { MAX_REQUEST_ARRAYS = 32 };

struct named_array {
    const char *name;
    const void *pointer;
};

/* The validated launches and stream dependencies of one API call. */
struct request {
    struct router_launch router; /* precedes the other launches */
    struct launch launches[2];
    int launch_count;
    struct named_array arrays[MAX_REQUEST_ARRAYS]; /* outside the arena, to be validated */
    int array_count;
    ferryEvents_t events;
    ferryStream_t stream;
    bool joins_streams; /* as ferryBarrier does */
    bool is_launched;   /* set by submit, which may still fail afterwards */
    bool is_blocking;   /* submit waits until the launches have completed */
};

struct backend {
    bool is_synchronous; /* launches have completed when submit returns */

    /* `ordinal` may be -1 for the current device. *host_status is zeroed, and launches can access
     * it. */
    ferryResult_t (*open)(int ordinal, void **state, struct device *device,
                          struct host_status **host_status);
    /* Waits until all launches have completed. */
    ferryResult_t (*synchronize_device)(void *state);
    void (*close)(void *state);

    /* Allocates mapping->bytes and zeroes the first `zeroed_bytes`. *descriptor lets another
     * process import the memory; it is nullptr for private memory. This and the other functions
     * that map GPU memory keep the addresses of a released mapping, and leave it released if they
     * fail. */
    ferryResult_t (*create_region)(void *state, size_t zeroed_bytes, struct mapping *mapping,
                                   int *descriptor);
    ferryResult_t (*import_region)(void *state, int descriptor, struct mapping *mapping);
    /* Gives this rank's device access to a mapping of this process. */
    ferryResult_t (*enable_peer_access)(void *state, const struct mapping *mapping);
    unmap_function *unmap;
    /* Frees a mapping's memory, unless it is released already, and keeps its addresses reserved. */
    void (*release_memory)(struct mapping *mapping);
    /* Uncaptured launches count their completions in this word of new memory from now on. */
    void (*set_completion_counter)(void *state, uint32_t *counter);
    /* Like create_region, for registration with a NIC. Unless `dma_buf` is nullptr, it receives a
     * dma-buf descriptor, or is left unchanged if none is available. */
    ferryResult_t (*allocate_rdma_memory)(void *state, struct mapping *mapping, int *dma_buf);
    /* Allocates zeroed, device-visible host memory. */
    ferryResult_t (*allocate_pinned)(void *state, struct mapping *mapping);
    unmap_function *free_pinned;
    /* Copies whole words between the host and a region, without waiting for any launch. */
    ferryResult_t (*copy)(void *state, void *dst_ptr, const void *src_ptr, size_t bytes);
    /* *link is ferryLinkNetwork if this device has no peer access to `peer`. */
    ferryResult_t (*get_link)(void *state, const struct device *peer, ferryLink_t *link);

    /* These three are null unless the backend can share memory between hosts. */
    struct clique (*get_clique)(void *state);
    /* Like create_region, and also exports a fabric handle. `descriptor` may be nullptr. */
    ferryResult_t (*create_fabric_region)(void *state, size_t zeroed_bytes, struct mapping *mapping,
                                          int *descriptor, struct fabric_handle *handle);
    ferryResult_t (*import_fabric_region)(void *state, const struct fabric_handle *handle,
                                          struct mapping *mapping);

    /* *capture_id identifies the stream's graph capture, and is 0 if it is not capturing. */
    ferryResult_t (*get_capture_id)(void *state, ferryStream_t stream, uint64_t *capture_id);
    ferryResult_t (*submit)(void *state, struct request *request, uint64_t capture_id);
    ferryStream_t (*get_internal_stream)(void *state);
    ferryResult_t (*add_stream)(void *state, ferryStream_t stream);
    void (*remove_stream)(void *state, ferryStream_t stream);

    /* These two run a request that has only a router launch, and need no group. The first sets
     * ordinal, sm_count and has_bulk_copies. */
    ferryResult_t (*query_current_device)(struct device *device);
    ferryResult_t (*submit_router)(const struct device *device, const struct request *request);
};

extern const struct backend host_backend, cuda_backend;

bool cuda_has_device(void);

/* Replaces ferryBackendAuto in *kind with the backend that it selects. */
ferryResult_t select_backend(ferryBackend_t *kind, const struct backend **backend);
