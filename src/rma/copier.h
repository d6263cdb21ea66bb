/* Copies between GPU memory and a host staging buffer, on the GPU's copy engines. They need no SM,
 * so they proceed while a kernel waits for them.
 *
 * They run in a private CUDA context. In the application's context they would block on that kernel
 * as soon as the application did: in cudaFree, in a blocking copy, while loading a kernel, or with
 * work queued behind it on a stream that shares their hardware queue.
 *
 * The CUDA driver is loaded when it is first needed. Any thread may call these
 * functions. The first failure is fatal: later copies do nothing. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#include "ferry.h"

enum { COPY_STREAM_COUNT = 2 };

/* Copies on one stream execute in order. */
struct copy_stream {
    struct copier *copier;
    void *handle, *event;
    bool has_new_copies; /* since the event was last recorded */
    bool is_event_pending;
};

/* Must be zero-initialised. */
struct copier {
    ferryResult_t failure;
    int device;
    void *context, *pinned_buffer;
    bool is_context_current;
    int capture_mode; /* the thread's previous mode, while the context is current */
    struct copy_stream streams[COPY_STREAM_COUNT];
};

/* Whether the calling thread has a CUDA context, whose GPU can export memory as a dma-buf. */
bool current_gpu_has_dma_buf(void);

/* Checks that `memory` is GPU memory. The first call selects that GPU and pins `staging`. */
ferryResult_t copier_attach_memory(struct copier *copier, const void *memory, void *staging,
                                   size_t bytes);
void copier_close(struct copier *copier);

/* Both use memcpy unless `on_gpu` says that `user_ptr` is GPU memory. */
void copy_to_staging(struct copy_stream *stream, void *staging, const void *user_ptr, size_t bytes,
                     bool on_gpu);
void copy_from_staging(struct copy_stream *stream, void *user_ptr, const void *staging,
                       size_t bytes, bool on_gpu);

/* Writes an aligned 64-bit value to GPU memory atomically. */
void write_gpu_u64(struct copy_stream *stream, uint64_t *address, uint64_t value);

/* Whether all copies on `stream` have completed. Call it right after the last copy of a batch. */
bool are_copies_done(struct copy_stream *stream);

/* Waits for the copies on all streams, for at most FERRY_TIMEOUT_MS. */
void copier_synchronize(struct copier *copier);

/* The functions above change the thread's CUDA context and capture mode. This restores both, and
 * returns the copier's error, if any. */
ferryResult_t copier_pop_context(struct copier *copier);
