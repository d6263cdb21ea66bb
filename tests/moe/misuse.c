/* API misuse, and GPU usage patterns that have deadlocked other libraries. */
#include <stdlib.h>
#include <string.h>

#include "cases.h"

static void test_route_from_another_group(struct rank *rank) {
    create_test_group(rank, (ferryConfig_t){});
    struct workload workload = get_default_workload();
    workload.memory = MEMORY_USER;
    struct batch *batch = begin_batch(rank, apply_layout(workload, 1));
    CHECK_SUCCESS(batch_dispatch(batch));
    rank_destroy_group(rank);

    create_test_group(rank, (ferryConfig_t){});
    EXPECT_ERROR(wait_for_result(rank, batch_combine(batch)), ferryInvalidUsage, "route.table");
    synchronize_ranks(rank);
    batch_check(batch, INPUTS | DISPATCH_OUTPUTS);
    expect_invalidated(batch, COMBINED);
    batch_destroy(batch);
    rank_destroy_group(rank);
}

static void test_pageable_pointers_are_rejected(struct rank *rank) {
    create_test_group(rank, (ferryConfig_t){});
    struct batch *batch = begin_batch(rank, get_default_workload()), invalid_batch = *batch;
    invalid_batch.dispatch.tokens = invalid_batch.combine.tokens = aligned_alloc(16, MIB);
    EXPECT_ERROR(batch_dispatch(&invalid_batch), ferryInvalidArgument, "args.tokens");
    EXPECT_ERROR(batch_combine(&invalid_batch), ferryInvalidArgument,
                 "neither GPU memory nor pinned");
    free(invalid_batch.combine.tokens);
    run_calls(batch, false);
    end_batch(batch, ALL_ARRAYS);
    rank_destroy_group(rank);
}

static void test_one_rank_exceeds_split_tokens(struct rank *rank) {
    struct workload workload = get_default_workload();
    workload.token_count = 128;
    ferryConfig_t config = {.timeoutMs = is_on_gpu(rank) ? 200 : 700};
    workload_configure_split(&workload, 1, &config);
    create_test_group(rank, config);
    workload.tokens_per_rank = (const int[]){128, 129, 128, 128};
    struct batch *batch = begin_batch(rank, workload);
    ferryResult_t result = wait_for_result(rank, run_dispatch(batch, true));
    if (rank->id == 1)
        EXPECT_ERROR(result, ferryInvalidArgument, "config.splitTokens is 128");
    else
        EXPECT_ERROR(result, ferryTimeout, "rank 1");
    synchronize_ranks(rank);
    batch_destroy(batch);
    ferryGroupDestroy(rank->group);
}

/* The other kernel is another group's barrier, which waits for its peers as an NCCL kernel does. */
static void test_different_launch_orders(struct rank *rank) {
    create_test_group(rank, (ferryConfig_t){});
    ferryGroup_t other = rank->group;
    ferryStream_t stream = rank->device->stream_create();
    create_test_group(rank, (ferryConfig_t){});
    struct batch *batch = begin_batch(rank, get_default_workload());
    if (rank->id % 2 == 0) CHECK_SUCCESS(ferryBarrier(other, 1, nullptr, stream));
    CHECK_SUCCESS(batch_dispatch(batch));
    if (rank->id % 2) CHECK_SUCCESS(ferryBarrier(other, 1, nullptr, stream));
    CHECK_SUCCESS(batch_combine(batch));
    end_batch(batch, ALL_ARRAYS);
    rank_destroy_group(rank);
    CHECK_SUCCESS(ferryGroupDestroy(other));
    rank->device->stream_destroy(stream);
}

static const struct test_case misuse[] = {
    TEST_CASE(test_route_from_another_group, 4),
    TEST_CASE(test_pageable_pointers_are_rejected, 2, .backend_mask = GPU_BACKENDS),
    TEST_CASE(test_one_rank_exceeds_split_tokens, 4),
    TEST_CASE(test_different_launch_orders, 4, .backend_mask = GPU_BACKENDS),
};

RUN_ON(host, misuse)
RUN_ON(cuda, misuse)
RUN_INTERNODE(host, misuse)
RUN_INTERNODE(cuda, misuse)

static void test_launch_blocking_works_or_is_reported(struct rank *rank) {
    ferryResult_t result = rank_create_group(rank, (ferryConfig_t){.arenaBytes = MIB});
    if (result != ferrySuccess) {
        EXPECT(strstr(ferryGetLastError(), "CUDA_LAUNCH_BLOCKING"));
        return;
    }
    run_round_trip(rank, get_default_workload());
    rank_destroy_group(rank);
}

Test(cuda, blocking_launches) {
    static const struct test_case threads[] = {
        TEST_CASE(test_launch_blocking_works_or_is_reported, 2)};
    setenv("CUDA_LAUNCH_BLOCKING", "1", 1);
    assert_suite_passes(SUITE(cuda, threads));
}
