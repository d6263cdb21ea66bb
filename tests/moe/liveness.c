/* Processes that exit, fork or are suspended. */
#include <signal.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cases.h"
#include "util/clock.h"

/* Rank 1 exits before dispatch or before combine, and leaves a child that holds its descriptors. */
static void expect_exit_detected(struct rank *rank, bool sends_first) {
    struct workload workload = get_default_workload();
    ferryConfig_t config = {};
    workload_configure_split(&workload, 1, &config);
    create_test_group(rank, config);
    struct batch *batch = begin_batch(rank, workload);
    if (sends_first) CHECK_SUCCESS(batch_dispatch(batch));
    synchronize_ranks(rank);
    if (rank->id == 1) {
        if (!fork()) sleep(2);
        _exit(0);
    }
    int64_t start_ms = get_time_ms();
    ferryResult_t result = sends_first ? run_combine(batch, true) : batch_dispatch(batch);
    EXPECT_ERROR(wait_for_result(rank, result), ferryRemoteError, "rank 1 has exited");
    EXPECT(get_time_ms() - start_ms < 1000);
    expect_invalidated(batch, sends_first ? COMBINED : RECV_COUNTS);
    uint8_t failed[FERRY_MAX_RANKS];
    if (!sends_first) CHECK_SUCCESS(ferryGroupFindFailed(rank->group, failed));
    if (!sends_first)
        EXPECT(!failed[0] && failed[1] && !failed[2] && get_time_ms() - start_ms < 1900);
    batch_destroy(batch);
    CHECK_SUCCESS(ferryGroupDestroy(rank->group));
}

static void test_exit_before_dispatch(struct rank *rank) {
    expect_exit_detected(rank, false);
}

static void test_exit_before_split_combine(struct rank *rank) {
    expect_exit_detected(rank, true);
}

static void test_remote_rank_exits(struct rank *rank) {
    create_test_group(rank, (ferryConfig_t){.timeoutMs = 1000});
    struct batch *batch = begin_batch(rank, get_default_workload());
    if (rank->id == 1) _exit(0);
    ferryResult_t error = wait_for_result(rank, batch_dispatch(batch));
    EXPECT(error == ferryTimeout || error == ferryRemoteError);
    EXPECT_ERROR(error, error, "rank 1");
    batch_destroy(batch);
    CHECK_SUCCESS(ferryGroupDestroy(rank->group));
}

static void wait_for_success(pid_t child) {
    int status = -1;
    EXPECT(waitpid(child, &status, 0) == child && !status);
}

/* The child's exit handlers may still destroy the group. */
static void test_forked_child_is_rejected(struct rank *rank) {
    create_test_group(rank, (ferryConfig_t){});
    pid_t child = fork();
    if (!child) {
        bool is_rejected = ferryBarrier(rank->group, 1, nullptr, nullptr) == ferryInvalidUsage &&
                           strstr(ferryGetLastError(), "forked child");
        _exit(!is_rejected || ferryGroupDestroy(rank->group));
    }
    wait_for_success(child);
    run_round_trip(rank, get_default_workload());
    rank_destroy_group(rank);
}

/* Rank 0 is stopped inside its call, and rank 1 makes the call only some time after it resumes. */
static void test_suspension_longer_than_timeout(struct rank *rank) {
    enum { TIMEOUT_MS = 1000, DELAY_MS = 200 };
    create_test_group(rank, (ferryConfig_t){.timeoutMs = TIMEOUT_MS});
    struct batch *batch = begin_batch(rank, get_default_workload());
    pid_t child = fork();
    if (!child) {
        usleep(DELAY_MS / 2 * 1000);
        kill(getppid(), SIGSTOP);
        usleep(2 * TIMEOUT_MS * 1000);
        _exit(kill(getppid(), SIGCONT));
    }
    if (rank->id) wait_for_success(child);
    if (rank->id) usleep(DELAY_MS * 1000);
    run_calls(batch, false);
    end_batch(batch, ALL_ARRAYS);
    if (!rank->id) wait_for_success(child);
    rank_destroy_group(rank);
}

static const struct test_case liveness[] = {
    TEST_CASE(test_exit_before_dispatch, 3),
    TEST_CASE(test_exit_before_split_combine, 3),
    TEST_CASE(test_exit_before_split_combine, 3, .nodes = "aab"),
    TEST_CASE(test_remote_rank_exits, 3, .nodes = "aba"),
    TEST_CASE(test_forked_child_is_rejected, 2),
    TEST_CASE(test_forked_child_is_rejected, 2, .nodes = "ab"),
    TEST_CASE(test_suspension_longer_than_timeout, 2),
    TEST_CASE(test_suspension_longer_than_timeout, 2, .nodes = "ab"),
};

RUN_ON(shm, liveness)
RUN_ON(nccl, liveness)
RUN_SMALL(shm, liveness)
