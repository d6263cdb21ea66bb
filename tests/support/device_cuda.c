/* struct device for the CUDA backend, on the CUDA runtime API. */
#include "device.h"

#if FERRY_CUDA
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <sys/wait.h>
#include <unistd.h>

#include "report.h"

#define CUDA(call) check_cuda((call), #call)

static void check_cuda(cudaError_t error, const char *call) {
    if (error != cudaSuccess) exit_with_error("%s: %s", call, cudaGetErrorString(error));
}

static void select_gpu(int gpu) {
    CUDA(cudaSetDevice(gpu));
}

static void describe_device(int gpu, char *text, size_t bytes) {
    struct cudaDeviceProp properties;
    CUDA(cudaGetDeviceProperties(&properties, gpu));
    snprintf(text, bytes, "GPU %d, %s, %d SMs", gpu, properties.name,
             properties.multiProcessorCount);
}

static void get_uuid(int gpu, char uuid[16]) {
    struct cudaDeviceProp properties;
    CUDA(cudaGetDeviceProperties(&properties, gpu));
    memcpy(uuid, properties.uuid.bytes, sizeof properties.uuid.bytes);
}

/* The tests allocate tens of thousands of arrays, and the driver takes up to a millisecond for
 * each. Small ones are therefore rounded up to a power of two, and cached when released. */
enum { MIN_SIZE_CLASS = 12, SIZE_CLASS_COUNT = 25 };

struct cached_block {
    void *memory;
    int gpu;
    LIST_ENTRY(cached_block) node;
};

static LIST_HEAD(free_list, cached_block) free_lists[2][SIZE_CLASS_COUNT];
static pthread_mutex_t free_lists_lock = PTHREAD_MUTEX_INITIALIZER;

static int get_size_class(size_t bytes) {
    int size_class = MIN_SIZE_CLASS;
    while (size_class < SIZE_CLASS_COUNT && (size_t)1 << size_class < bytes) size_class++;
    return size_class;
}

static int get_current_gpu(void) {
    int gpu;
    CUDA(cudaGetDevice(&gpu));
    return gpu;
}

static void *pop_cached_block(struct free_list *list) {
    int gpu = get_current_gpu();
    pthread_mutex_lock(&free_lists_lock);
    struct cached_block *block = LIST_FIRST(list);
    while (block && block->gpu != gpu) block = LIST_NEXT(block, node);
    if (block) LIST_REMOVE(block, node);
    pthread_mutex_unlock(&free_lists_lock);
    void *memory = block ? block->memory : nullptr;
    free(block);
    return memory;
}

static void *allocate_memory(size_t bytes, bool pinned) {
    int size_class = get_size_class(bytes);
    void *memory = nullptr;
    if (size_class < SIZE_CLASS_COUNT) {
        bytes = (size_t)1 << size_class;
        memory = pop_cached_block(&free_lists[pinned][size_class]);
    }
    if (!memory) CUDA(pinned ? cudaMallocHost(&memory, bytes) : cudaMalloc(&memory, bytes));
    return memory;
}

static void release_memory(void *memory, size_t bytes, bool pinned) {
    int size_class = get_size_class(bytes);
    if (size_class == SIZE_CLASS_COUNT) {
        CUDA(pinned ? cudaFreeHost(memory) : cudaFree(memory));
        return;
    }
    struct cached_block *block = allocate_zeroed(1, sizeof *block);
    *block = (struct cached_block){.memory = memory, .gpu = get_current_gpu()};
    pthread_mutex_lock(&free_lists_lock);
    LIST_INSERT_HEAD(&free_lists[pinned][size_class], block, node);
    pthread_mutex_unlock(&free_lists_lock);
}

static void fill_memory(void *memory, int byte, size_t bytes, ferryStream_t stream) {
    CUDA(cudaMemsetAsync(memory, byte, bytes, stream));
}

static void copy_memory(void *dst, const void *src, size_t bytes, ferryStream_t stream) {
    CUDA(cudaMemcpyAsync(dst, src, bytes, cudaMemcpyDefault, stream));
}

static ferryStream_t stream_create(void) {
    cudaStream_t stream;
    CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return stream;
}

static void stream_destroy(ferryStream_t stream) {
    CUDA(cudaStreamDestroy(stream));
}

static void synchronize_stream(ferryStream_t stream) {
    CUDA(cudaStreamSynchronize(stream));
}

static ferryEvent_t event_create(void) {
    cudaEvent_t event;
    CUDA(cudaEventCreate(&event));
    return event;
}

static void event_destroy(ferryEvent_t event) {
    CUDA(cudaEventDestroy(event));
}

static void record_event(ferryEvent_t event, ferryStream_t stream) {
    CUDA(cudaEventRecord(event, stream));
}

static void wait_for_event(ferryEvent_t event, ferryStream_t stream) {
    CUDA(cudaStreamWaitEvent(stream, event, 0));
}

static double get_elapsed_us(ferryEvent_t start, ferryEvent_t end) {
    float elapsed_ms;
    CUDA(cudaEventElapsedTime(&elapsed_ms, start, end));
    return elapsed_ms * 1e3;
}

static void capture_begin(ferryStream_t stream) {
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
}

static graph_t capture_end(ferryStream_t stream) {
    cudaGraph_t captured;
    graph_t graph;
    CUDA(cudaStreamEndCapture(stream, &captured));
    CUDA(cudaGraphInstantiateWithFlags(&graph, captured, 0));
    CUDA(cudaGraphDestroy(captured));
    CUDA(cudaGraphUpload(graph, stream));
    synchronize_stream(stream);
    return graph;
}

static void graph_launch(graph_t graph, ferryStream_t stream) {
    CUDA(cudaGraphLaunch(graph, stream));
}

static void graph_destroy(graph_t graph) {
    CUDA(cudaGraphExecDestroy(graph));
}

const struct device *const cuda_device = &(const struct device){
    .backend = ferryBackendCuda,
    .select = select_gpu,
    .describe = describe_device,
    .get_uuid = get_uuid,
    .allocate = allocate_memory,
    .release = release_memory,
    .fill = fill_memory,
    .copy = copy_memory,
    .stream_create = stream_create,
    .stream_destroy = stream_destroy,
    .synchronize = synchronize_stream,
    .event_create = event_create,
    .event_destroy = event_destroy,
    .record = record_event,
    .wait = wait_for_event,
    .get_elapsed_us = get_elapsed_us,
    .capture_begin = capture_begin,
    .capture_end = capture_end,
    .graph_launch = graph_launch,
    .graph_destroy = graph_destroy,
};

int count_gpus(bool will_fork) {
    /* Streams that share a hardware queue can block each other's kernels. */
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
    int gpu_count, status;
    if (!will_fork) return cudaGetDeviceCount(&gpu_count) == cudaSuccess ? gpu_count : 0;
    pid_t child = fork();
    if (!child) _exit(count_gpus(false));
    if (child < 0 || waitpid(child, &status, 0) < 0 || !WIFEXITED(status))
        exit_with_error("could not count the GPUs in a child process");
    return WEXITSTATUS(status);
}

#else

const struct device *const cuda_device = nullptr;

int count_gpus(bool) {
    return 0;
}

#endif
