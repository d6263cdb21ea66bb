/* Errors in graph replays, which no call can return. Each rank is a process, since a trap ends its
 * CUDA context and the tests read its stderr. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "cases.h"
#include "kernels.h"

enum { TIMEOUT_MS = 500 };

struct replay {
    struct batch *batch;
    graph_t graph;
    int log_descriptor, stderr_descriptor;
};

/* Replays once without an error, so that the outputs hold a result, and then redirects stderr. */
static struct replay create_replay(struct rank *rank, bool is_fault_tolerant) {
    setenv("FERRY_DEBUG", "warn", 1);
    create_test_group(rank,
                      (ferryConfig_t){.timeoutMs = TIMEOUT_MS, .faultTolerant = is_fault_tolerant});
    struct workload workload = apply_layout(get_default_workload(), 3);
    workload.capacity = (int64_t)rank->rank_count * workload.token_count;
    struct replay replay = {.batch = begin_batch(rank, workload)};
    replay.graph = capture_calls(replay.batch, false);
    replay_with_seed(replay.graph, replay.batch, workload.seed + 1);
    rank_barrier(rank);
    replay.log_descriptor = memfd_create("log", 0);
    replay.stderr_descriptor = dup(STDERR_FILENO);
    if (replay.log_descriptor < 0 || replay.stderr_descriptor < 0)
        exit_with_error("cannot redirect stderr: %m");
    dup2(replay.log_descriptor, STDERR_FILENO);
    return replay;
}

/* Restores stderr. */
static void expect_logged(const struct replay *replay, const char *substring, int timeout_ms) {
    char log[1024] = "";
    for (int waited_ms = 0; waited_ms <= timeout_ms && !strstr(log, substring);
         waited_ms++, usleep(1000))
        if (pread(replay->log_descriptor, log, sizeof log - 1, 0) < 0) break;
    dup2(replay->stderr_descriptor, STDERR_FILENO);
    if (!strstr(log, substring))
        report_failure("expected '%s' in the log, but it is '%s'", substring, log);
}

/* Rank 1 replays only after rank 0 has timed out. Returns whether the stream has failed. */
static bool replay_with_late_rank(struct rank *rank, const struct replay *replay) {
    if (rank->id) rank_barrier(rank);
    rank->device->graph_launch(replay->graph, rank->stream);
    bool has_failed = has_stream_failed(rank->stream);
    if (!rank->id) rank_barrier(rank);
    return has_failed;
}

static void expect_no_result(struct replay *replay, ferryResult_t error, const char *substring) {
    struct rank *rank = replay->batch->rank;
    expect_invalidated(replay->batch, RECV_COUNTS);
    expect_invalidated(replay->batch, COMBINED);
    EXPECT_ERROR(ferryGroupGetAsyncError(rank->group), error, substring);
}

static void destroy_replay(struct replay *replay) {
    struct rank *rank = replay->batch->rank;
    synchronize_ranks(rank);
    rank->device->graph_destroy(replay->graph);
    batch_destroy(replay->batch);
    rank_destroy_group(rank);
}

static void test_timeout_traps_after_logging(struct rank *rank) {
    struct replay replay = create_replay(rank, false);
    bool has_failed = replay_with_late_rank(rank, &replay);
    expect_logged(&replay, "timed out waiting for rank 1", 0);
    EXPECT(has_failed);
    rank_barrier(rank);
    EXPECT_ERROR(ferryGroupDestroy(rank->group), ferryTimeout, "rank 1");
    _exit(get_failure_count() != 0); /* the harness cannot clean up without a context */
}

static void test_timeout_when_fault_tolerant(struct rank *rank) {
    struct replay replay = create_replay(rank, true);
    bool has_failed = replay_with_late_rank(rank, &replay);
    expect_logged(&replay, "timed out waiting for rank 1", 1000);
    EXPECT(!has_failed);
    expect_no_result(&replay, ferryTimeout, "rank 1");
    destroy_replay(&replay);
}

static void test_overflow_and_recovery(struct rank *rank) {
    struct replay replay = create_replay(rank, false);
    const struct buffer *indices = &replay.batch->buffers[INDICES];
    rank->device->fill(indices->data, 0, array_get_bytes(&indices->array), rank->stream);
    rank->device->graph_launch(replay.graph, rank->stream);
    expect_logged(&replay, "rank 0 needs a route.capacity of 512", 1000);
    synchronize_ranks(rank);
    expect_no_result(&replay, ferryOverflow, "512");
    replay_with_seed(replay.graph, replay.batch, get_test_seed() + 2);
    destroy_replay(&replay);
}

static const struct test_case replays[] = {
    TEST_CASE(test_timeout_traps_after_logging, 2),
    TEST_CASE(test_timeout_when_fault_tolerant, 2),
    TEST_CASE(test_overflow_and_recovery, 2),
};

RUN_ON(nccl, replays)
RUN_SMALL(nccl, replays)
RUN_INTERNODE(nccl, replays)
