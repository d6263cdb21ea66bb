/* A mock libcuda.so.1 with the least favourable behaviour that CUDA permits. CPU accesses to its
 * device memory fault, and a copy executes only in cuEventQuery, after a random number of queries.
 * Calls fail unless the plugin uses its own context, the relaxed capture mode and pinned host
 * memory. */
#include "rma/driver.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/queue.h>

#define DECLARE_FUNCTION(name, ...) int name(__VA_ARGS__);
DRIVER_FUNCTIONS(DECLARE_FUNCTION)

enum { INVALID_VALUE = 1, INVALID_CONTEXT = 201, LAUNCH_FAILED = 719, CAPTURE_UNSUPPORTED = 900 };

/* Device memory is a PROT_NONE range, followed directly by its backing storage. */
struct range {
    char *base;
    size_t bytes;
    bool on_gpu;
    LIST_ENTRY(range) entry;
};

struct copy {
    void *dst;
    const void *src;
    size_t bytes;
    uint64_t value;
    STAILQ_ENTRY(copy) entry;
};

struct stream {
    STAILQ_HEAD(, copy) copies;
    long enqueued_count, executed_count;
};

struct event {
    struct stream *stream;
    long copy_count;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, range) ranges;
static unsigned seed;
static thread_local int context_depth, capture_mode;

/* A test sets this to simulate a kernel fault. */
_Atomic bool fake_gpu_has_crashed;

/* A test sets this to simulate NVIDIA's open kernel modules. */
_Atomic bool fake_gpu_has_dma_buf;

static void unlock_mutex(pthread_mutex_t **mutex) {
    pthread_mutex_unlock(*mutex);
}

#define LOCK_SCOPE                                                                 \
    __attribute__((cleanup(unlock_mutex), unused)) pthread_mutex_t *mutex = &lock; \
    pthread_mutex_lock(&lock)

static struct range *find_range(const void *memory, size_t bytes, bool on_gpu) {
    const char *address = memory;
    struct range *range = LIST_FIRST(&ranges);
    while (range && (range->on_gpu != on_gpu || address < range->base ||
                     address + bytes > range->base + range->bytes))
        range = LIST_NEXT(range, entry);
    return range;
}

static char *get_backing_address(const void *memory, size_t bytes) {
    const struct range *range = find_range(memory, bytes, true);
    return (char *)memory + (range ? range->bytes : 0);
}

static int add_range(void *base, size_t bytes, bool on_gpu) {
    LOCK_SCOPE;
    struct range *range = malloc(sizeof *range);
    *range = (struct range){.base = base, .bytes = bytes, .on_gpu = on_gpu};
    LIST_INSERT_HEAD(&ranges, range, entry);
    return 0;
}

static int remove_range(void *base, bool on_gpu) {
    LOCK_SCOPE;
    struct range *range = find_range(base, 1, on_gpu);
    if (!range) return INVALID_VALUE;
    if (on_gpu) munmap(base, 2 * range->bytes);
    LIST_REMOVE(range, entry);
    free(range);
    return 0;
}

/* Entry points for the tests */

int cuDevicePrimaryCtxRetain(void **context, int device) {
    *context = &ranges;
    return device ? INVALID_VALUE : 0;
}

int cuInit(unsigned flags) {
    return flags ? INVALID_VALUE : 0;
}

int cuCtxSetCurrent(void *context) {
    return context == &ranges ? 0 : INVALID_CONTEXT;
}

int cuStreamSynchronize(void *stream) {
    return stream ? INVALID_VALUE : 0;
}

int cuMemAlloc_v2(char **memory, size_t bytes) {
    bytes = (bytes + 0xffff) & ~(size_t)0xffff;
    *memory = mmap(nullptr, 2 * bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return mprotect(*memory, bytes, PROT_NONE) ? INVALID_VALUE : add_range(*memory, bytes, true);
}

int cuMemFree_v2(void *memory) {
    return remove_range(memory, true);
}

int cuMemsetD8_v2(void *memory, unsigned char byte, size_t bytes) {
    LOCK_SCOPE;
    memset(get_backing_address(memory, bytes), byte, bytes);
    return 0;
}

int cuMemcpy(void *dst, const void *src, size_t bytes) {
    LOCK_SCOPE;
    memcpy(get_backing_address(dst, bytes), get_backing_address(src, bytes), bytes);
    return 0;
}

/* Entry points for the plugin */

int cuGetErrorString(int error, const char **text) {
    *text = error == LAUNCH_FAILED ? "a kernel crashed" : "the mock driver rejected the call";
    return 0;
}

int cuPointerGetAttribute(void *value, int attribute, const void *memory) {
    LOCK_SCOPE;
    *(int *)value = 0;
    return attribute == DRIVER_POINTER_DEVICE && find_range(memory, 1, true) ? 0 : INVALID_VALUE;
}

int cuCtxGetDevice(int *device) {
    *device = 0;
    return 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = fake_gpu_has_dma_buf;
    return attribute != DRIVER_DEVICE_HAS_DMA_BUF || device ? INVALID_VALUE : 0;
}

/* A nested push means that a plugin call returned without popping its context. */
int cuCtxPushCurrent_v2(void *context) {
    return context_depth++ || context == &ranges ? INVALID_CONTEXT : 0;
}

int cuCtxCreate_v2(void **context, unsigned flags, int device) {
    *context = malloc(1);
    return flags || device ? INVALID_VALUE : cuCtxPushCurrent_v2(*context);
}

int cuCtxDestroy_v2(void *context) {
    free(context);
    return 0;
}

int cuCtxSetLimit(int limit, size_t value) {
    return limit != DRIVER_LIMIT_STACK || value ? INVALID_VALUE : 0;
}

int cuCtxPopCurrent_v2(void **context) {
    *context = &ranges;
    context_depth--;
    return 0;
}

int cuThreadExchangeStreamCaptureMode(int *mode) {
    int previous_mode = capture_mode;
    capture_mode = *mode;
    *mode = previous_mode;
    return 0;
}

static int check_thread_state(void) {
    return fake_gpu_has_crashed                     ? LAUNCH_FAILED
           : !context_depth                         ? INVALID_CONTEXT
           : capture_mode != DRIVER_CAPTURE_RELAXED ? CAPTURE_UNSUPPORTED
                                                    : 0;
}

int cuMemHostRegister_v2(void *memory, size_t bytes, unsigned flags) {
    return flags ? INVALID_VALUE : add_range(memory, bytes, false);
}

int cuMemHostUnregister(void *memory) {
    return remove_range(memory, false);
}

int cuStreamCreate(void **stream_out, unsigned flags) {
    struct stream *stream = *stream_out = calloc(1, sizeof *stream);
    STAILQ_INIT(&stream->copies);
    return flags != DRIVER_STREAM_NON_BLOCKING ? INVALID_VALUE : check_thread_state();
}

static void execute_oldest_copy(struct stream *stream) {
    struct copy *copy = STAILQ_FIRST(&stream->copies);
    STAILQ_REMOVE_HEAD(&stream->copies, entry);
    if (!fake_gpu_has_crashed) memcpy(copy->dst, copy->src, copy->bytes);
    stream->executed_count++;
    free(copy);
}

int cuStreamDestroy_v2(void *handle) {
    LOCK_SCOPE;
    struct stream *stream = handle;
    while (!STAILQ_EMPTY(&stream->copies)) execute_oldest_copy(stream);
    free(stream);
    return 0;
}

int cuEventCreate(void **event, unsigned flags) {
    *event = calloc(1, sizeof(struct event));
    return flags != DRIVER_EVENT_DISABLE_TIMING ? INVALID_VALUE : check_thread_state();
}

int cuEventDestroy_v2(void *event) {
    free(event);
    return 0;
}

int cuEventRecord(void *event, void *stream) {
    LOCK_SCOPE;
    *(struct event *)event = (struct event){stream, ((struct stream *)stream)->enqueued_count};
    return check_thread_state();
}

int cuEventQuery(void *handle) {
    LOCK_SCOPE;
    const struct event *event = handle;
    if (check_thread_state()) return check_thread_state();
    int copy_count = rand_r(&seed) % 2 ? 0 : 1 << rand_r(&seed) % 8;
    while (copy_count-- && event->stream->executed_count < event->copy_count)
        execute_oldest_copy(event->stream);
    return event->stream->executed_count < event->copy_count ? DRIVER_NOT_READY : 0;
}

/* If request.src is null, the copy writes request.value. */
static int enqueue_copy(struct stream *stream, struct copy request, bool to_gpu) {
    LOCK_SCOPE;
    if (!find_range(request.dst, request.bytes, to_gpu) ||
        (request.src && !find_range(request.src, request.bytes, !to_gpu)))
        return INVALID_VALUE;
    struct copy *copy = malloc(sizeof *copy);
    *copy = request;
    copy->dst = get_backing_address(request.dst, request.bytes);
    copy->src =
        request.src ? get_backing_address(request.src, request.bytes) : (char *)&copy->value;
    STAILQ_INSERT_TAIL(&stream->copies, copy, entry);
    stream->enqueued_count++;
    return check_thread_state();
}

int cuMemcpyDtoHAsync_v2(void *dst, const void *src, size_t bytes, void *stream) {
    return enqueue_copy(stream, (struct copy){.dst = dst, .src = src, .bytes = bytes}, false);
}

int cuMemcpyHtoDAsync_v2(void *dst, const void *src, size_t bytes, void *stream) {
    return enqueue_copy(stream, (struct copy){.dst = dst, .src = src, .bytes = bytes}, true);
}

int cuMemcpy2DAsync_v2(const struct driver_memcpy2d *copy, void *stream) {
    if (copy->src.pitch != copy->row_bytes || copy->dst.pitch != copy->row_bytes)
        return INVALID_VALUE;
    return cuMemcpyHtoDAsync_v2((void *)copy->dst.gpu, copy->src.host,
                                copy->row_count * copy->row_bytes, stream);
}

int cuStreamWriteValue64_v2(void *stream, void *address, uint64_t value, unsigned flags) {
    struct copy copy = {.dst = address, .bytes = sizeof value, .value = value};
    return flags || (uintptr_t)address % sizeof value ? INVALID_VALUE
                                                      : enqueue_copy(stream, copy, true);
}
