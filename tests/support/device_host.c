/* struct device for the host backend. Calls are synchronous, so a stream is null and an event is a
 * timestamp. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "device.h"
#include "report.h"

static void ignore_gpu(int) {}

static void describe_device(int, char *text, size_t bytes) {
    snprintf(text, bytes, "CPU, %ld cores", sysconf(_SC_NPROCESSORS_ONLN));
}

static void *allocate_memory(size_t bytes, bool) {
    void *memory;
    if (posix_memalign(&memory, 256, bytes))
        exit_with_error("cannot allocate %zu bytes of host memory", bytes);
    return memory;
}

static void release_memory(void *memory, size_t, bool) {
    free(memory);
}

static void fill_memory(void *memory, int byte, size_t bytes, ferryStream_t) {
    memset(memory, byte, bytes);
}

static void copy_memory(void *dst, const void *src, size_t bytes, ferryStream_t) {
    memcpy(dst, src, bytes);
}

static ferryStream_t create_null_stream(void) {
    return nullptr;
}

static void ignore_stream(ferryStream_t) {}

static ferryEvent_t event_create(void) {
    return allocate_zeroed(1, sizeof(double));
}

static void event_destroy(ferryEvent_t event) {
    free(event);
}

static void record_event(ferryEvent_t event, ferryStream_t) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    *(double *)event = now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static void ignore_event(ferryEvent_t, ferryStream_t) {}

static double get_elapsed_us(ferryEvent_t start, ferryEvent_t end) {
    return *(double *)end - *(double *)start;
}

const struct device host_device = {
    .backend = ferryBackendHost,
    .select = ignore_gpu,
    .describe = describe_device,
    .allocate = allocate_memory,
    .release = release_memory,
    .fill = fill_memory,
    .copy = copy_memory,
    .stream_create = create_null_stream,
    .stream_destroy = ignore_stream,
    .synchronize = ignore_stream,
    .event_create = event_create,
    .event_destroy = event_destroy,
    .record = record_event,
    .wait = ignore_event,
    .get_elapsed_us = get_elapsed_us,
};
