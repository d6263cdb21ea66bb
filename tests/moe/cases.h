/* Helpers that test cases are built from. Those that take a rank are collective unless noted. */
#pragma once
#include "fixture.h"

enum { MAX_WORKLOADS = 160, LAYOUT_COUNT = 4, KIB = 1 << 10, MIB = 1 << 20 };

struct workload_list {
    struct workload items[MAX_WORKLOADS];
    int count;
};

/* 64 tokens (12 in a _small suite) of 256 BF16 values, top-4 of 32 experts, packed by rank in the
 * arena. */
struct workload get_default_workload(void);

/* Sets layout `index % LAYOUT_COUNT` of: by rank, by expert, strided by rank, strided by expert.
 * Combine applies the weights in the by-expert layouts. */
struct workload apply_layout(struct workload workload, int layout_index);

/* Appends the workload with a unique seed. */
void add_workload(struct workload_list *workloads, struct workload workload);

/* Appends two small workloads: a backward pass, and a quantizing dispatch into scattered memory. */
void add_backward_and_quantized_workloads(struct workload_list *workloads,
                                          struct workload workload);

/* Appends four variants: by rank and by expert, each inside and outside the arena. Some are
 * strided. */
void add_workload_variants(struct workload_list *workloads, struct workload workload);

/* Runs the workloads in order in one new group, with split calls if config.splitDepth is set. */
void run_workloads(struct rank *rank, ferryConfig_t config, const struct workload_list *workloads);

/* Runs all workloads through the smallest rings, then the last and the second with split calls. */
void run_unsplit_and_split(struct rank *rank, struct workload_list workloads, int split_sms);

/* If config.arenaBytes is 0, the arena holds a few default workloads. */
void create_test_group(struct rank *rank, ferryConfig_t config);

ferryGroupInfo_t get_group_info(const struct rank *rank);

/* Creates a batch and sets it as the context of later failure messages. Calls may follow at
 * once. */
struct batch *begin_batch(struct rank *rank, struct workload workload);

/* Waits for all ranks' calls, checks the arrays in `array_sets` and destroys the batch. */
void end_batch(struct batch *batch, int array_sets);

/* Calls ferryCount if workload.calls_count is set, then dispatch and combine. */
void run_calls(struct batch *batch, bool split);

/* begin_batch, run_calls and end_batch. */
void run_round_trip(struct rank *rank, struct workload workload);

/* The same, and rank 0's combined tokens must also equal those of a group of one rank. */
void run_round_trip_against_one_rank(struct rank *rank, struct workload workload,
                                     struct reference *one_rank);

/* Makes the batch's dispatch reuse the route that `route_batch` wrote. */
void reuse_route(struct batch *batch, const struct batch *route_batch);

/* Only the send launch of a split call. */
ferryResult_t send_dispatch(struct batch *batch, ferryBatch_t *sent);
ferryResult_t send_combine(struct batch *batch, ferryBatch_t *sent);

ferryResult_t finish_split_call(struct rank *rank, ferryBatch_t sent);

/* An unsplit call or, with `split`, the send and finish launches. */
ferryResult_t run_dispatch(struct batch *batch, bool split);
ferryResult_t run_combine(struct batch *batch, bool split);

/* Synchronizes the stream. Returns `result` if it is an error, or else the group's async error. */
ferryResult_t wait_for_result(struct rank *rank, ferryResult_t result);

/* Checks that a count output is all zero, or a combine output all NaN. Not collective. */
void expect_invalidated(struct batch *batch, enum array_id id);

graph_t capture_calls(struct batch *batch, bool split);

/* Replays the graph with the routing and data of `seed`, and checks the results. */
void replay_with_seed(graph_t graph, struct batch *batch, uint64_t seed);

/* Creates a second buffer with the initial contents of array `id`. */
struct buffer clone_buffer(struct batch *batch, enum array_id id);

/* In stream order: waits `delay_ms`, then copies `src` to `dst`, or poisons `dst` if `src` is null.
 * Not collective, and safe while other ranks' calls are running. */
void copy_after_delay(struct rank *rank, const struct buffer *dst, const struct buffer *src,
                      int delay_ms, ferryStream_t stream);

/* Stalls this rank's stream. */
void delay_stream(struct rank *rank, int delay_ms);
