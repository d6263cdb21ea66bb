/* ferry-perf's command line. */
#pragma once
#include "tests/support/workload.h"

enum { MAX_SIZE_COUNT = 64 };

enum split_calls { SPLIT_NONE = 0, SPLIT_DISPATCH = 1, SPLIT_COMBINE = 2, SPLIT_BOTH = 3 };

/* These are null-terminated. */
extern const char *const split_names[], *const weights_at_names[];

/* Where zero is not a valid value, it selects the default. */
struct options {
    ferryBackend_t backend;
    int rank_count;
    int thread_count, gpus_per_thread, ranks_per_process; /* -t, -g and their product */
    bool use_processes;
    int node_count, node_sizes[FERRY_MAX_RANKS]; /* simulated; the sizes are 0 for equal nodes */

    int sizes[MAX_SIZE_COUNT], size_count; /* tokens of each rank */
    struct workload workload;
    int spare_slot_count;                    /* -1 for no placement */
    const struct router_model *router_model; /* or null */

    int sm_count;
    size_t mailbox_bytes;
    int timeout_ms;
    enum split_calls split_calls;
    bool backward;

    int iterations, warmup; /* a warmup of -1 is one loop */
    int replay_count, check_count;
    int min_rate_percent; /* -1 for the default */
    bool checks_cluster, round_trip, cold, eager, json;
};

/* Exits after --help, and with a message after an invalid option. */
struct options parse_options(int argc, char **argv);

/* The fields that options set directly. */
ferryConfig_t get_group_config(const struct options *options);

/* As in DeepEP's low-latency calls, dispatch then gets no weights and returns none. */
void defer_weights_to_combine(struct workload *workload);
