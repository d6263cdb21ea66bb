/* Memory, streams, events and graphs, with one interface for both backends. Any failure is fatal.
 *
 * Ranks that are threads on one GPU have kernels that wait for each other, and allocating, freeing
 * or building a graph can wait for those kernels. Do such things only while every rank is idle:
 * after synchronize_ranks, and with a rank_barrier before the next collective call. */
#pragma once
#include "ferry.h"

typedef struct CUgraphExec_st *graph_t;

struct device {
    ferryBackend_t backend;
    void (*select)(int gpu);
    void (*describe)(int gpu, char *text, size_t bytes);
    void (*get_uuid)(int gpu, char uuid[16]); /* null on the host backend */

    void *(*allocate)(size_t bytes, bool pinned); /* 256-byte aligned */
    void (*release)(void *memory, size_t bytes, bool pinned);
    void (*fill)(void *memory, int byte, size_t bytes, ferryStream_t stream);
    void (*copy)(void *dst, const void *src, size_t bytes, ferryStream_t stream);

    ferryStream_t (*stream_create)(void);
    void (*stream_destroy)(ferryStream_t stream);
    void (*synchronize)(ferryStream_t stream);

    ferryEvent_t (*event_create)(void);
    void (*event_destroy)(ferryEvent_t event);
    void (*record)(ferryEvent_t event, ferryStream_t stream);
    void (*wait)(ferryEvent_t event, ferryStream_t stream);
    double (*get_elapsed_us)(ferryEvent_t start, ferryEvent_t end);

    /* Null on the host backend. */
    void (*capture_begin)(ferryStream_t stream);
    graph_t (*capture_end)(ferryStream_t stream); /* instantiated and uploaded */
    void (*graph_launch)(graph_t graph, ferryStream_t stream);
    void (*graph_destroy)(graph_t graph);
};

extern const struct device host_device;

/* Null in a build without CUDA. */
extern const struct device *const cuda_device;

/* Call this before anything else that initializes CUDA. A process that has initialized CUDA cannot
 * fork ranks, so with `will_fork` a child process counts the GPUs. */
int count_gpus(bool will_fork);
