/* Keeps a group's calls in order across streams.
 *
 * Each uncaptured launch increments a counter when it completes. A call on another stream waits
 * for the counter, so the earlier stream may already be destroyed, and a caller that uses one
 * stream records no events. During capture an event orders the calls, and adds no graph node. */
#include <stdlib.h>

#include "gpu.h"

ferryResult_t gpu_get_capture_id(void *state, ferryStream_t stream, uint64_t *capture_id) {
    ON_DEVICE(((struct gpu *)state)->device.ordinal);
    enum cudaStreamCaptureStatus status;
    TRY(CUDA(cudaStreamIsCapturing, stream, &status));
    unsigned long long id = 0;
    if (status != cudaStreamCaptureStatusNone)
#if CUDART_VERSION >= 13000
        TRY(CUDA(cudaStreamGetCaptureInfo, stream, &status, &id, nullptr, nullptr, nullptr,
                 nullptr));
#else
        TRY(CUDA(cudaStreamGetCaptureInfo, stream, &status, &id, nullptr, nullptr, nullptr));
#endif
    *capture_id = status == cudaStreamCaptureStatusNone ? 0 : id + 1;
    return ferrySuccess;
}

static ferryResult_t wait_for_previous_call(struct gpu *gpu, cudaStream_t stream,
                                            uint64_t capture_id) {
    if (capture_id)
        return capture_id == gpu->capture_id && stream != gpu->capture_stream
                   ? CUDA(cudaStreamWaitEvent, stream, gpu->capture_event, 0)
                   : ferrySuccess;
    unsigned long long stream_id;
    TRY(CUDA(cudaStreamGetId, stream, &stream_id));
    if (stream_id != gpu->uncaptured_stream_id)
        TRY(DRIVER(cuStreamWaitValue32, stream, gpu->completed_launch_count,
                   gpu->uncaptured_launch_count, CU_STREAM_WAIT_VALUE_GEQ));
    gpu->uncaptured_stream_id = stream_id;
    return ferrySuccess;
}

static size_t find_stream(const struct gpu *gpu, cudaStream_t stream) {
    size_t i = 0;
    while (i < gpu->stream_count && gpu->streams[i] != stream) i++;
    return i;
}

ferryResult_t gpu_add_stream(void *state, ferryStream_t stream) {
    struct gpu *gpu = state;
    if (find_stream(gpu, stream) < gpu->stream_count) return ferrySuccess;
    cudaStream_t *streams = reallocarray(gpu->streams, gpu->stream_count + 1, sizeof(cudaStream_t));
    if (!streams)
        return FAIL(ferryOutOfMemory, "cannot allocate host memory for a list of %zu streams",
                    gpu->stream_count + 1);
    gpu->streams = streams;
    streams[gpu->stream_count++] = stream;
    return ferrySuccess;
}

void gpu_remove_stream(void *state, ferryStream_t stream) {
    struct gpu *gpu = state;
    size_t i = find_stream(gpu, stream);
    if (i < gpu->stream_count) gpu->streams[i] = gpu->streams[--gpu->stream_count];
}

static ferryResult_t order_streams(struct gpu *gpu, cudaStream_t first, cudaStream_t second) {
    TRY(CUDA(cudaEventRecord, gpu->join_event, first));
    return CUDA(cudaStreamWaitEvent, second, gpu->join_event, 0);
}

/* Makes `stream` wait for the added streams if `waits_for_others`, else makes them wait for it. */
static ferryResult_t join_streams(struct gpu *gpu, cudaStream_t stream, uint64_t capture_id,
                                  bool waits_for_others) {
    for (size_t i = 0; i < gpu->stream_count; i++) {
        cudaStream_t other = gpu->streams[i];
        if (other == stream || (capture_id && (!other || other == cudaStreamLegacy))) continue;
        uint64_t other_capture_id;
        TRY(gpu_get_capture_id(gpu, other, &other_capture_id));
        if (other_capture_id != capture_id) continue;
        TRY(waits_for_others ? order_streams(gpu, other, stream)
                             : order_streams(gpu, stream, other));
    }
    return ferrySuccess;
}

ferryResult_t gpu_submit(void *state, struct request *request, uint64_t capture_id) {
    struct gpu *gpu = state;
    cudaStream_t stream = request->stream;
    ON_DEVICE(gpu->device.ordinal);
    /* During capture, memory from the graph's allocation nodes is not mapped yet. */
    if (!capture_id) TRY(gpu_check_arrays(gpu, request));
    for (int i = 0; i < request->events.waitCount; i++)
        TRY(CUDA(cudaStreamWaitEvent, stream, request->events.wait[i], 0));
    TRY(wait_for_previous_call(gpu, stream, capture_id));
    if (request->joins_streams) TRY(join_streams(gpu, stream, capture_id, true));

    if (request->router.block_count) TRY(gpu_launch_router(&request->router, stream));
    for (int i = 0; i < request->launch_count; i++) {
        request->launches[i].params.exit.counts_completion = !capture_id;
        TRY(gpu_launch(gpu, &request->launches[i], stream));
        request->is_launched = true;
        gpu->uncaptured_launch_count += !capture_id;
    }

    if (request->joins_streams) TRY(join_streams(gpu, stream, capture_id, false));
    if (capture_id) {
        TRY(CUDA(cudaEventRecord, gpu->capture_event, stream));
        gpu->capture_id = capture_id;
        gpu->capture_stream = stream;
    }
    if (request->events.done) TRY(CUDA(cudaEventRecord, request->events.done, stream));
    return request->is_blocking ? CUDA(cudaStreamSynchronize, stream) : ferrySuccess;
}
