/* One measurement of a plugin, with a thread per endpoint. Failures terminate the process. */
#pragma once
#include <sched.h>

#include "net_plugin.h"

enum case_kind {
    CASE_MESSAGE,    /* ping-pong */
    CASE_STREAM,     /* eight messages in flight */
    CASE_PUT,        /* one put with a signal at a time */
    CASE_PUT_STREAM, /* 64 puts in flight */
    CASE_COLLNET,    /* one allreduce at a time */
    CASE_NCCL,       /* ncclAllReduce */
    CASE_KIND_COUNT,
};

struct benchmark_case {
    enum case_kind kind;
    size_t bytes;
};

struct benchmark_config {
    struct net_plugin plugin;
    void *library; /* nullptr for NCCL's socket plugin */
    int devices[2];
    int rank_count; /* of an allreduce */
    const char *nccl_path;
    double seconds; /* approximate duration of a measurement */
};

/* Each returns the seconds per operation, or NaN if the library lacks the required plugin. */
double measure_messages(struct benchmark_config *config, struct benchmark_case bench_case);
double measure_group(const struct benchmark_config *config, struct benchmark_case bench_case);
double measure_nccl(const struct benchmark_config *config, struct benchmark_case bench_case);

/* Shared utilities */

void check_nccl(nccl_status status, const char *operation);
nccl_logger print_warning;

/* Returns the seconds per operation of `run`, which performs `count` operations. Earlier runs warm
 * up and calibrate `count`. */
double measure_seconds_per_op(const struct benchmark_config *config,
                              void (*run)(void *argument, long count), void *argument);

enum { POLLS_PER_YIELD = 256 };

struct poll_state {
    long empty_poll_count;
    int64_t wait_start_ms;
};

/* Call after each poll. After repeated empty polls it yields, and later sleeps, to free the core
 * for another thread or for Soft-RoCE. */
void back_off_after_poll(struct poll_state *poll_state, bool has_progress);

static inline size_t get_float_count(struct benchmark_case bench_case) {
    return (bench_case.bytes + sizeof(float) - 1) / sizeof(float);
}

/* Allocates a rank's allreduce input of `count` floats, followed by an output of the same size. */
char *allocate_reduce_buffer(int rank, size_t count, int kind);
void check_and_free_sums(char *memory, int rank_count, size_t count, int kind);
