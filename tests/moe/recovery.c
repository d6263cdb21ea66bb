/* Recovery after ranks hang, exit or are killed. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cases.h"
#include "util/clock.h"

static struct workload make_mixed_workload(int index) {
    struct workload workload = get_default_workload();
    workload.seed += index;
    workload.token_count = index % 3 ? 90 : 2;
    workload.expert_count = 37;
    workload.topk = 6;
    workload.calls_count = workload.sum_weights = workload.bias[0] = workload.has_duplicates = true;
    workload.memory = index / LAYOUT_COUNT % 3;
    if (index % 5 == 0) workload.weighting = ferryGivenWeights;
    return apply_layout(workload, index);
}

static void create_small_group(struct rank *rank, int timeout_ms) {
    ferryConfig_t config = {.timeoutMs = timeout_ms, .mailboxBytes = (size_t)16 * KIB};
    struct workload workload = make_mixed_workload(1);
    workload_configure_split(&workload, 1, &config);
    create_test_group(rank, config);
}

static bool is_masked(const struct rank *rank, int peer) {
    return rank->rank_nodes[peer] == MASKED;
}

static void expect_peer_error(ferryResult_t error) {
    EXPECT(error == ferryTimeout || error == ferryRemoteError);
    EXPECT(strstr(ferryGetLastError(), "rank") && strstr(ferryGetLastError(), "phase"));
}

/* Expects exactly `failing_ranks` to be reported as failed, and resets the group without them.
 * Destroys the batch. */
static void recover_without_ranks(struct batch *batch, uint64_t failing_ranks) {
    struct rank *rank = batch->rank;
    uint8_t failed[FERRY_MAX_RANKS];
    CHECK_SUCCESS(ferryGroupFindFailed(rank->group, failed));
    for (int peer = 0; peer < rank->rank_count; peer++)
        if (failed[peer] != (failing_ranks >> peer & 1 || is_masked(rank, peer)))
            exit_with_error("failed[%d] is %d; expected %d", peer, failed[peer], !failed[peer]);

    struct rank old_rank = *rank;
    CHECK_SUCCESS(ferryGroupReset(old_rank.group, failed, nullptr, &rank->group));
    rank_query_nodes(rank);
    for (int peer = 0; peer < rank->rank_count; peer++) {
        ferryLink_t link;
        CHECK_SUCCESS(ferryGroupGetLink(rank->group, peer, &link));
        EXPECT(is_masked(rank, peer) == failed[peer] && (link == ferryLinkMasked) == failed[peer]);
    }
    rank_barrier(rank);
    batch->rank = &old_rank;
    batch_destroy(batch);
    CHECK_SUCCESS(ferryGroupDestroy(old_rank.group));
    rank_barrier(rank);
}

static void run_every_layout(struct rank *rank) {
    for (int i = 0; i < 3 * LAYOUT_COUNT; i++) {
        struct batch *batch = begin_batch(rank, make_mixed_workload(i));
        run_calls(batch, i % 3 == i / LAYOUT_COUNT);
        end_batch(batch, ALL_ARRAYS);
    }
}

/* Returns whether this rank survives. `failing_ranks` hang or, with `should_exit`, destroy their
 * group. */
static bool fail_ranks_and_recover(struct rank *rank, uint64_t failing_ranks, bool should_exit) {
    struct batch *batch = begin_batch(rank, make_mixed_workload(1));
    bool is_failing = failing_ranks >> rank->id & 1;
    if (is_failing) batch_destroy(batch);
    if (is_failing && should_exit) CHECK_SUCCESS(ferryGroupDestroy(rank->group));
    if (is_failing && should_exit) rank->group = nullptr;
    rank_barrier(rank);
    if (is_failing) return false;
    expect_peer_error(wait_for_result(rank, batch_dispatch(batch)));
    recover_without_ranks(batch, failing_ranks);
    run_every_layout(rank);
    return true;
}

static int get_timeout_ms(const struct rank *rank) {
    return is_on_gpu(rank) ? 300 : 1500;
}

/* A rank that hung observes the failure only here. */
static void rejoin_and_destroy_group(struct rank *rank, bool survived) {
    rank->masked_count = 0;
    rank_barrier(rank);
    ferryResult_t result = ferryGroupDestroy(rank->group);
    EXPECT(result == ferrySuccess || (!survived && result == ferryTimeout));
}

/* With several nodes, rank 0 is its node's first forwarder. */
static void test_reset_after_rank_exit_and_rank_hang(struct rank *rank) {
    create_small_group(rank, get_timeout_ms(rank));
    rejoin_and_destroy_group(rank,
                             fail_ranks_and_recover(rank, 1, true) &&
                                 fail_ranks_and_recover(rank, 1 << (rank->rank_count - 2), false));
}

static void test_reset_after_node_exit(struct rank *rank) {
    uint64_t failing_ranks = 0;
    for (int peer = 0; peer < rank->rank_count; peer++)
        failing_ranks |= (uint64_t)!rank->rank_nodes[peer] << peer;
    create_small_group(rank, get_timeout_ms(rank));
    rejoin_and_destroy_group(rank, fail_ranks_and_recover(rank, failing_ranks, true));
}

static void test_reset_without_failed_ranks(struct rank *rank) {
    create_small_group(rank, get_timeout_ms(rank));
    struct batch *batch = begin_batch(rank, make_mixed_workload(1));
    EXPECT_ERROR(wait_for_result(rank, rank->id ? batch_dispatch(batch) : batch_count(batch)),
                 ferryInvalidUsage, "operation");
    recover_without_ranks(batch, 0);
    run_every_layout(rank);
    rank_destroy_group(rank);
}

/* A failed reset leaves the old group unchanged, so it can be retried. */
static void test_invalid_reset_masks(struct rank *rank) {
    create_small_group(rank, 0);
    uint8_t mask[FERRY_MAX_RANKS] = {};
    ferryGroup_t new_group = nullptr;
    mask[rank->id] = 1;
    EXPECT_ERROR(ferryGroupReset(rank->group, mask, nullptr, &new_group), ferryInvalidArgument,
                 "this rank");
    EXPECT_ERROR(ferryGroupFindFailed(rank->group, nullptr), ferryInvalidArgument, "failed");
    run_round_trip(rank, make_mixed_workload(1));

    memset(mask, 0, sizeof mask);
    mask[2] = rank->id == 1;
    EXPECT_ERROR(ferryGroupReset(rank->group, mask, nullptr, &new_group), ferryInvalidUsage,
                 "disagree");
    rank_barrier(rank);
    if (rank->id == 2) CHECK_SUCCESS(ferryGroupDestroy(rank->group));
    rank_barrier(rank);
    if (rank->id == 2) return;
    EXPECT_ERROR(ferryGroupReset(rank->group, nullptr, nullptr, &new_group), ferryRemoteError,
                 "rank 2");
    EXPECT(!new_group);
    mask[2] = 1;
    ferryConfig_t new_config = {sizeof new_config, ferryBackendHost, .arenaBytes = (size_t)2 * MIB};
    CHECK_SUCCESS(ferryGroupReset(rank->group, mask, &new_config, &new_group));
    CHECK_SUCCESS(ferryGroupDestroy(rank->group));
    rank->group = new_group;
    rank_query_nodes(rank);
    EXPECT(get_group_info(rank).arenaFreeBytes == new_config.arenaBytes);
    run_round_trip(rank, make_mixed_workload(1));
    rank_destroy_group(rank);
}

static void reset_and_use_group(struct rank *rank, const uint8_t *mask) {
    CHECK_SUCCESS(ferryGroupReset(rank->group, mask, nullptr, &rank->group));
    rank_query_nodes(rank);
    run_round_trip(rank, make_mixed_workload(1));
}

/* Rank 3 exits after two of the others have begun to reset. Rank 2 detects it first. */
static void test_rank_exit_during_reset(struct rank *rank) {
    create_small_group(rank, 5000);
    ferryGroup_t old_group = rank->group, new_group;
    uint8_t failed[FERRY_MAX_RANKS];
    if (rank->id >= 2) usleep(rank->id == 3 ? 20000 : 60000);
    if (rank->id != 3) {
        EXPECT_ERROR(ferryGroupReset(old_group, nullptr, nullptr, &new_group), ferryRemoteError,
                     "not masked");
        CHECK_SUCCESS(ferryGroupFindFailed(old_group, failed));
        EXPECT(!memcmp(failed, (uint8_t[]){0, 0, 0, 1}, 4));
        reset_and_use_group(rank, failed);
        rank_destroy_group(rank);
    }
    CHECK_SUCCESS(ferryGroupDestroy(old_group));
}

/* The others still hold the old group, so their liveness check messages remain readable. */
static void test_late_rank_finds_all_peers_failed(struct rank *rank) {
    create_small_group(rank, get_timeout_ms(rank));
    ferryGroup_t old_group = rank->group;
    uint8_t failed[FERRY_MAX_RANKS];
    if (rank->id != 2) CHECK_SUCCESS(ferryGroupFindFailed(old_group, failed));
    if (rank->id != 2) reset_and_use_group(rank, failed);
    rank->masked_count = 0;
    rank_barrier(rank);
    if (rank->id == 2) CHECK_SUCCESS(ferryGroupFindFailed(old_group, failed));
    EXPECT(!memcmp(failed, rank->id == 2 ? (uint8_t[]){1, 1, 0} : (uint8_t[]){0, 0, 1}, 3));
    rank_destroy_group(rank);
    if (rank->id != 2) CHECK_SUCCESS(ferryGroupDestroy(old_group));
}

static const struct test_case recovery[] = {
    TEST_CASE(test_rank_exit_during_reset, 4, .backend_mask = HOST_BACKENDS),
    TEST_CASE(test_rank_exit_during_reset, 4, .ranks_per_node = 2, .backend_mask = HOST_BACKENDS),
    TEST_CASE(test_late_rank_finds_all_peers_failed, 3, .backend_mask = HOST_BACKENDS),
    TEST_CASE(test_reset_after_rank_exit_and_rank_hang, 4),
    TEST_CASE(test_reset_after_rank_exit_and_rank_hang, 6, .ranks_per_node = 3),
    TEST_CASE(test_reset_after_node_exit, 5, .nodes = "ababb"),
    TEST_CASE(test_reset_after_node_exit, 4, .nodes = "aabc"),
    TEST_CASE(test_reset_without_failed_ranks, 3),
    TEST_CASE(test_invalid_reset_masks, 3, .backend_mask = HOST_BACKENDS),
};

RUN_ON(host, recovery)
RUN_ON(cuda, recovery)

/* ---- SIGKILL at random times ---- */

static ferryResult_t try_calls(struct batch *batch, bool split) {
    ferryResult_t result = batch_count(batch);
    if (!result) result = run_dispatch(batch, split);
    return result ? result : run_combine(batch, split);
}

/* Every successful round is checked. The killed rank spends nearly all its time inside calls. */
static void run_until_rank_is_killed(struct rank *rank, uint64_t *state) {
    enum { MAX_KILL_DELAY_US = 20000 };
    int killed_rank, index = random_below(state, 60),
                     delay_us = random_below(state, MAX_KILL_DELAY_US);
    do killed_rank = random_below(state, rank->rank_count);
    while (is_masked(rank, killed_rank));
    bool split = !random_below(state, 3);
    struct batch *batch = begin_batch(rank, make_mixed_workload(index));
    if (rank->id == killed_rank) schedule_sigkill(delay_us);

    int64_t start_ms = get_time_ms();
    ferryResult_t error;
    for (; !(error = try_calls(batch, split)); start_ms = get_time_ms()) {
        if (rank->id == killed_rank) continue;
        batch_check(batch, COUNT_OUTPUTS | DISPATCH_OUTPUTS | COMBINE_OUTPUTS);
        batch_reset(batch, COUNT_OUTPUTS | DISPATCH_OUTPUTS | COMBINE_OUTPUTS);
    }
    while (rank->id == killed_rank) pause();
    expect_peer_error(error);
    EXPECT(get_time_ms() - start_ms <= 2 * (int64_t)get_group_info(rank).timeoutMs);
    recover_without_ranks(batch, 1ull << killed_rank);
    run_round_trip(rank, make_mixed_workload(index + 1));
}

enum { KILLS_PER_JOB = 4 };

static int finished_job_count;

static void test_random_kills(struct rank *rank) {
    uint64_t state =
        hash_combine(hash_combine(get_test_seed(), finished_job_count), rank->rank_count);
    bool uses_verbs = choose_soft_roce_port(rank);
    create_small_group(rank, uses_verbs ? 5000 : 1000);
    for (int kill = 0; kill < KILLS_PER_JOB; kill++) run_until_rank_is_killed(rank, &state);
    rank_destroy_group(rank);
}

static const struct test_case on_one_node[] = {
    TEST_CASE(test_random_kills, 5, .allows_sigkill = true)};
static const struct test_case on_three_nodes[] = {
    TEST_CASE(test_random_kills, 6, .nodes = "aabbbc", .allows_sigkill = true)};

static void run_kill_jobs(struct test_suite suite) {
    for (; finished_job_count * KILLS_PER_JOB < get_env_count("FERRY_TEST_KILLS", KILLS_PER_JOB);
         finished_job_count++)
        assert_suite_passes(suite);
    fprintf(stderr, "survived %d kills\n", finished_job_count * KILLS_PER_JOB);
}

Test(shm, kills) {
    run_kill_jobs(SUITE(shm, on_one_node));
}

Test(shm, kills_internode) {
    run_kill_jobs(SUITE(shm, on_three_nodes));
}

Test(verbs, kills) {
    skip_unless_on_soft_roce();
    run_kill_jobs(SUITE(shm, on_three_nodes));
}

/* The link between the VM's devices drops all packets, with no notification. */
static void test_link_down_after_100_rounds(struct rank *rank) {
    enum { TIMEOUT_MS = 5000 };
    choose_soft_roce_port(rank);
    create_small_group(rank, TIMEOUT_MS);
    struct batch *batch = begin_batch(rank, make_mixed_workload(3));
    for (int round = 0; round < 100; round++) run_calls(batch, false);
    rank_barrier(rank);
    if (!rank->id) EXPECT(!system("ip link set veth0 down"));
    rank_barrier(rank);
    int64_t start_ms = get_time_ms();
    expect_peer_error(try_calls(batch, false));
    batch_destroy(batch);
    CHECK_SUCCESS(ferryGroupDestroy(rank->group));
    EXPECT(get_time_ms() - start_ms <= 2 * TIMEOUT_MS);
}

Test(verbs, link_goes_down) {
    static const struct test_case link_down[] = {
        TEST_CASE(test_link_down_after_100_rounds, 4, .ranks_per_node = 2)};
    skip_unless_on_soft_roce();
    assert_suite_passes(SUITE(shm, link_down));
}
