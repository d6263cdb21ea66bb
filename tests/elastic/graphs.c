/* See graphs.h. */
#include "graphs.h"

#include <stdio.h>
#include <stdlib.h>

#include "tests/support/report.h"

/* The library and the harness both have a struct of this name. */
#define device backend_device
#include "backend/host/run.h"
#undef device

enum { MAX_GRAPH_LAUNCHES = 24 };

struct CUgraphExec_st {
    struct launch launches[MAX_GRAPH_LAUNCHES];
    int launch_count;
};

static thread_local graph_t capturing_graph;

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's --wrap defines these names */
void __real_run_host_launch(const struct launch *launch, char *smem_base);

void __wrap_run_host_launch(const struct launch *launch, char *smem_base) {
    if (!capturing_graph)
        __real_run_host_launch(launch, smem_base);
    else if (capturing_graph->launch_count < MAX_GRAPH_LAUNCHES)
        capturing_graph->launches[capturing_graph->launch_count++] = *launch;
    else
        exit_with_error("a graph has more than %d launches", MAX_GRAPH_LAUNCHES);
}

static void launch_graph(graph_t graph, ferryStream_t) {
    alignas(128) static thread_local char smem[HOST_SMEM_BYTES];
    for (int i = 0; i < graph->launch_count; i++) __real_run_host_launch(&graph->launches[i], smem);
}
/* NOLINTEND(bugprone-reserved-identifier) */

static void begin_capture(ferryStream_t) {
    capturing_graph = allocate_zeroed(1, sizeof *capturing_graph);
}

static graph_t end_capture(ferryStream_t) {
    graph_t graph = capturing_graph;
    capturing_graph = nullptr;
    return graph;
}

static void destroy_graph(graph_t graph) {
    free(graph);
}

void enable_graphs(struct rank *rank) {
    static thread_local struct device recording_device;
    if (rank->device->capture_begin) return;
    recording_device = *rank->device;
    recording_device.capture_begin = begin_capture;
    recording_device.capture_end = end_capture;
    recording_device.graph_launch = launch_graph;
    recording_device.graph_destroy = destroy_graph;
    rank->device = &recording_device;
}

size_t get_mapped_file_bytes(const char *name) {
    char line[512], suffix[64];
    snprintf(suffix, sizeof suffix, "/memfd:%s ", name);
    FILE *maps = fopen("/proc/self/maps", "r");
    if (!maps) exit_with_error("cannot open /proc/self/maps: %m");
    size_t bytes = 0;
    while (fgets(line, sizeof line, maps)) {
        char *separator;
        size_t start = strtoull(line, &separator, 16);
        if (strstr(line, suffix)) bytes += strtoull(separator + 1, nullptr, 16) - start;
    }
    fclose(maps);
    return bytes;
}
