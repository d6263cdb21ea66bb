/* Asynchronous copies and signal writes through the CUDA driver API. */
#include "copier.h"

#include <dlfcn.h>

#include "driver.h"
#include "mesh.h"
#include "util/check.h"
#include "util/dynamic_library.h"

#define DECLARE_FUNCTION(name, ...) int (*name)(__VA_ARGS__);
static struct driver_api {
    DRIVER_FUNCTIONS(DECLARE_FUNCTION)
} cuda;

static const char *missing_name;

#define BIND_FUNCTION(name, ...) BIND_MEMBER(cuda, name),

static void load_driver(void) {
    static const struct symbol_binding bindings[] = {DRIVER_FUNCTIONS(BIND_FUNCTION){}};
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    missing_name = library ? bind_symbols(dlsym, library, bindings) : "libcuda.so.1";
}

static bool has_driver(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_driver);
    return !missing_name;
}

bool current_gpu_has_dma_buf(void) {
    int device, is_supported;
    return has_driver() && !cuda.cuCtxGetDevice(&device) &&
           !cuda.cuDeviceGetAttribute(&is_supported, DRIVER_DEVICE_HAS_DMA_BUF, device) &&
           is_supported;
}

static ferryResult_t check_driver_result(int error, const char *function_name) {
    if (!error) return ferrySuccess;
    const char *text = "unknown error";
    cuda.cuGetErrorString(error, &text);
    return FAIL(ferryCudaError, "cannot access GPU memory: %s: %s", function_name, text);
}

#define CALL_DRIVER(name, ...) check_driver_result(cuda.name(__VA_ARGS__), #name)

/* Unless this thread's capture mode is relaxed, an event query would invalidate another thread's
 * graph capture. */
static ferryResult_t push_context(struct copier *copier) {
    if (copier->is_context_current) return ferrySuccess;
    TRY(CALL_DRIVER(cuCtxPushCurrent_v2, copier->context));
    copier->is_context_current = true;
    copier->capture_mode = DRIVER_CAPTURE_RELAXED;
    return CALL_DRIVER(cuThreadExchangeStreamCaptureMode, &copier->capture_mode);
}

ferryResult_t copier_pop_context(struct copier *copier) {
    if (copier->is_context_current) {
        cuda.cuThreadExchangeStreamCaptureMode(&copier->capture_mode);
        cuda.cuCtxPopCurrent_v2(&(void *){nullptr});
        copier->is_context_current = false;
    }
    return copier->failure;
}

enum { DEVICES_MAX = 64 };

/* A context is large, so all copiers of a GPU share one. */
static pthread_mutex_t contexts_lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
    void *context;
    int reference_count;
} contexts[DEVICES_MAX];

/* The context runs no kernels, and their stack reservation would double its size. */
static ferryResult_t create_context(int device, void **context) {
    TRY(CALL_DRIVER(cuCtxCreate_v2, context, 0, device));
    cuda.cuCtxSetLimit(DRIVER_LIMIT_STACK, 0);
    return CALL_DRIVER(cuCtxPopCurrent_v2, &(void *){nullptr});
}

static ferryResult_t retain_context(struct copier *copier) {
    TRY(check_range("the CUDA device ordinal", copier->device, 0, DEVICES_MAX - 1));
    pthread_mutex_lock(&contexts_lock);
    void **shared_context = &contexts[copier->device].context;
    int *reference_count = &contexts[copier->device].reference_count;
    ferryResult_t result =
        *reference_count ? ferrySuccess : create_context(copier->device, shared_context);
    if (result == ferrySuccess) {
        ++*reference_count;
        copier->context = *shared_context;
    }
    pthread_mutex_unlock(&contexts_lock);
    return result;
}

static void release_context(const struct copier *copier) {
    pthread_mutex_lock(&contexts_lock);
    if (!--contexts[copier->device].reference_count) cuda.cuCtxDestroy_v2(copier->context);
    pthread_mutex_unlock(&contexts_lock);
}

static ferryResult_t create_streams(struct copier *copier, void *staging, size_t bytes) {
    TRY(retain_context(copier));
    TRY(push_context(copier));
    TRY(CALL_DRIVER(cuMemHostRegister_v2, staging, bytes, 0));
    copier->pinned_buffer = staging;
    for (struct copy_stream *stream = copier->streams; stream < copier->streams + COPY_STREAM_COUNT;
         stream++) {
        stream->copier = copier;
        TRY(CALL_DRIVER(cuStreamCreate, &stream->handle, DRIVER_STREAM_NON_BLOCKING));
        TRY(CALL_DRIVER(cuEventCreate, &stream->event, DRIVER_EVENT_DISABLE_TIMING));
    }
    return ferrySuccess;
}

ferryResult_t copier_attach_memory(struct copier *copier, const void *memory, void *staging,
                                   size_t bytes) {
    if (!has_driver())
        return FAIL(ferryUnsupported, "cannot access GPU memory without CUDA's %s", missing_name);
    int device;
    if (cuda.cuPointerGetAttribute(&device, DRIVER_POINTER_DEVICE, memory))
        return FAIL(ferryInvalidArgument, "%p is not GPU memory", memory);
    if (!copier->context && !copier->failure) {
        copier->device = device;
        copier->failure = create_streams(copier, staging, bytes);
    }
    return copier_pop_context(copier);
}

void copier_close(struct copier *copier) {
    if (!copier->context) return;
    copier_synchronize(copier);
    if (push_context(copier) == ferrySuccess) {
        for (struct copy_stream *stream = copier->streams;
             stream < copier->streams + COPY_STREAM_COUNT; stream++) {
            if (stream->event) cuda.cuEventDestroy_v2(stream->event);
            if (stream->handle) cuda.cuStreamDestroy_v2(stream->handle);
        }
        if (copier->pinned_buffer) cuda.cuMemHostUnregister(copier->pinned_buffer);
    }
    copier_pop_context(copier);
    release_context(copier);
}

static bool try_push_context(struct copier *copier) {
    if (!copier->failure) copier->failure = push_context(copier);
    return !copier->failure;
}

void copy_to_staging(struct copy_stream *stream, void *staging, const void *user_ptr, size_t bytes,
                     bool on_gpu) {
    if (!bytes) return;
    if (!on_gpu) {
        memcpy(staging, user_ptr, bytes);
    } else if (try_push_context(stream->copier)) {
        stream->copier->failure =
            CALL_DRIVER(cuMemcpyDtoHAsync_v2, staging, user_ptr, bytes, stream->handle);
        stream->has_new_copies = true;
    }
}

static ferryResult_t copy_two_rows_to_device(char *user_ptr, const char *staging, size_t row_bytes,
                                             void *stream) {
    struct driver_memcpy2d copy = {
        .src = {.memory_type = DRIVER_HOST_MEMORY, .host = staging, .pitch = row_bytes},
        .dst = {.memory_type = DRIVER_GPU_MEMORY, .gpu = user_ptr, .pitch = row_bytes},
        .row_bytes = row_bytes,
        .row_count = 2};
    return CALL_DRIVER(cuMemcpy2DAsync_v2, &copy, stream);
}

/* The driver runs a small host-to-device copy on the compute engine, where it waits for the end of
 * the application's time slice: 2.4 ms. A 2D copy of two rows runs on a copy engine. A single byte
 * cannot be split into two rows, so it waits. */
static ferryResult_t copy_to_device(char *user_ptr, const char *staging, size_t bytes,
                                    void *stream) {
    enum { LARGE_COPY_BYTES = 64 << 10 };
    if (bytes >= LARGE_COPY_BYTES || bytes == 1)
        return CALL_DRIVER(cuMemcpyHtoDAsync_v2, user_ptr, staging, bytes, stream);
    if (bytes % 2)
        TRY(copy_two_rows_to_device(user_ptr + bytes - 2, staging + bytes - 2, 1, stream));
    return copy_two_rows_to_device(user_ptr, staging, bytes / 2, stream);
}

void copy_from_staging(struct copy_stream *stream, void *user_ptr, const void *staging,
                       size_t bytes, bool on_gpu) {
    if (!bytes) return;
    if (!on_gpu) {
        memcpy(user_ptr, staging, bytes);
    } else if (try_push_context(stream->copier)) {
        stream->copier->failure = copy_to_device(user_ptr, staging, bytes, stream->handle);
        stream->has_new_copies = true;
    }
}

void write_gpu_u64(struct copy_stream *stream, uint64_t *address, uint64_t value) {
    if (!try_push_context(stream->copier)) return;
    stream->copier->failure =
        CALL_DRIVER(cuStreamWriteValue64_v2, stream->handle, address, value, 0);
    stream->has_new_copies = true;
}

/* After a failure this never returns true, so that no signal can follow data that was not
 * written. */
bool are_copies_done(struct copy_stream *stream) {
    struct copier *copier = stream->copier;
    if (!stream->has_new_copies && !stream->is_event_pending) return !copier || !copier->failure;
    if (!try_push_context(copier)) return false;
    if (stream->has_new_copies) {
        copier->failure = CALL_DRIVER(cuEventRecord, stream->event, stream->handle);
        stream->has_new_copies = false;
        stream->is_event_pending = true;
        return false;
    }
    int status = cuda.cuEventQuery(stream->event);
    if (status != DRIVER_NOT_READY) copier->failure = check_driver_result(status, "cuEventQuery");
    stream->is_event_pending = status != 0;
    return !stream->is_event_pending;
}

void copier_synchronize(struct copier *copier) {
    int64_t deadline_ms = get_time_ms() + setting_get_or_default(SETTING_TIMEOUT_MS);
    int poll_count = 0;
    for (struct copy_stream *stream = copier->streams; stream < copier->streams + COPY_STREAM_COUNT;
         stream++)
        while (!are_copies_done(stream) && !copier->failure)
            if (!backoff_until(deadline_ms, &poll_count))
                copier->failure =
                    FAIL(ferryTimeout, "a GPU copy timed out (FERRY_TIMEOUT_MS=%" PRId64 ")",
                         setting_get_or_default(SETTING_TIMEOUT_MS));
}
