/* ferryGroupSuspend and ferryGroupResume. */
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>

#include "layer.h"
#include "util/clock.h"

static void suspend_and_resume(struct rank *rank) {
    CHECK_SUCCESS(ferryGroupSuspend(rank->group));
    rank_barrier(rank);
    EXPECT(!get_mapped_file_bytes("ferry"));
    rank_barrier(rank);
    CHECK_SUCCESS(ferryGroupResume(rank->group));
}

static void test_graphs_survive_suspension(struct rank *rank) {
    create_test_group(rank, configure_layer((ferryConfig_t){}));
    struct layer layer = capture_layer(rank);
    replay_layer(&layer);
    EXPECT(is_on_gpu(rank) || get_mapped_file_bytes("ferry"));
    for (int cycle = 0; cycle < 2; cycle++) {
        int peer = (rank->id + 1) % rank->rank_count;
        ferryCounters_t before = rank_get_counters(rank, peer);
        suspend_and_resume(rank);
        ferryCounters_t after = rank_get_counters(rank, peer);
        EXPECT(before.sentBytes && after.sentBytes == before.sentBytes);
        EXPECT(after.networkBytes >= before.networkBytes);
        replay_layer(&layer);
        run_round_trip(rank, get_default_workload());
    }
    destroy_layer(&layer);
    rank_destroy_group(rank);
}

static void test_route_survives_suspension(struct rank *rank) {
    create_test_group(rank, (ferryConfig_t){});
    struct workload workload = apply_layout(get_default_workload(), 1);
    workload.memory = MEMORY_USER;
    struct batch *batch = begin_batch(rank, workload);
    CHECK_SUCCESS(batch_dispatch(batch));
    suspend_and_resume(rank);
    CHECK_SUCCESS(batch_combine(batch));
    end_batch(batch, DISPATCH_OUTPUTS | COMBINE_OUTPUTS);
    rank_destroy_group(rank);
}

static void test_suspended_group_rejects_calls(struct rank *rank) {
    create_test_group(rank, configure_layer((ferryConfig_t){}));
    struct workload workload = get_default_workload();
    workload.token_count = 8;
    struct batch *batch = begin_batch(rank, workload);
    ferryBatch_t sent;
    CHECK_SUCCESS(send_dispatch(batch, &sent));
    EXPECT_ERROR(ferryGroupSuspend(rank->group), ferryInvalidUsage, "ferryFinish");
    CHECK_SUCCESS(finish_split_call(rank, sent));
    CHECK_SUCCESS(ferryGroupResume(rank->group));
    for (int i = 0; i < 2; i++) CHECK_SUCCESS(ferryGroupSuspend(rank->group));
    void *block;
    EXPECT_ERROR(batch_dispatch(batch), ferryInvalidUsage, "suspended");
    EXPECT_ERROR(ferryMemAlloc(rank->group, 1, &block), ferryInvalidUsage, "suspended");
    batch_destroy(batch);
    rank_destroy_group(rank);
}

/* Rank 1 cannot allocate, since its memory is a file of limited size. */
static void test_failed_resume_can_be_repeated(struct rank *rank) {
    create_test_group(rank, configure_layer((ferryConfig_t){}));
    struct layer layer = capture_layer(rank);
    CHECK_SUCCESS(ferryGroupSuspend(rank->group));
    struct rlimit limit;
    getrlimit(RLIMIT_FSIZE, &limit);
    signal(SIGXFSZ, SIG_IGN);
    if (rank->id == 1) setrlimit(RLIMIT_FSIZE, &(struct rlimit){MIB, limit.rlim_max});
    EXPECT_ERROR(ferryGroupResume(rank->group), rank->id == 1 ? ferrySystemError : ferryRemoteError,
                 rank->id == 1 ? "shared memory" : "rank 1 could not resume");
    EXPECT(!get_mapped_file_bytes("ferry"));
    setrlimit(RLIMIT_FSIZE, &limit);
    CHECK_SUCCESS(ferryGroupResume(rank->group));
    replay_layer(&layer);
    destroy_layer(&layer);
    rank_destroy_group(rank);
}

static void test_resume_8_ranks(struct rank *rank) {
    create_test_group(rank, (ferryConfig_t){.arenaBytes = (size_t)1024 * MIB});
    CHECK_SUCCESS(ferryGroupSuspend(rank->group));
    rank_barrier(rank);
    int64_t start_ms = get_time_ms();
    CHECK_SUCCESS(ferryGroupResume(rank->group));
    if (!rank->id) fprintf(stderr, "8 ranks resumed in %" PRId64 " ms\n", get_time_ms() - start_ms);
    run_round_trip(rank, get_default_workload());
    rank_destroy_group(rank);
}

static const struct test_case suspend[] = {
    TEST_CASE(test_graphs_survive_suspension, 3),
    TEST_CASE(test_graphs_survive_suspension, 4, .nodes = "abab"),
    TEST_CASE(test_route_survives_suspension, 3),
    TEST_CASE(test_suspended_group_rejects_calls, 2),
    TEST_CASE(test_failed_resume_can_be_repeated, 3, .nodes = "aab", .backend_mask = BACKEND_shm),
    TEST_CASE(test_resume_8_ranks, 8, .backend_mask = BACKEND_shm | BACKEND_cuda),
};

RUN_ON(host, suspend)
RUN_ON(shm, suspend)
RUN_ON(cuda, suspend)
