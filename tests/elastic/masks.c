/* ferryGroupSetMask: masks that change in place, on request. */
#include "layer.h"

static const ferryConfig_t manual_config = {.elasticity = ferryElasticManual};

/* Ranks in `mask` wait until the others have replayed the layer without them. */
static void replay_with_mask(struct rank *rank, struct layer *layer, uint64_t mask) {
    if (!(mask >> rank->id & 1)) {
        CHECK_SUCCESS(set_mask(rank, mask));
        EXPECT(read_mask(rank) == mask);
        apply_mask(rank, mask);
        replay_layer(layer);
    }
    wait_for_all_ranks(rank);
}

static void test_graphs_follow_masks(struct rank *rank) {
    create_test_group(rank, configure_layer(manual_config));
    struct layer layer = capture_layer(rank);
    replay_layer(&layer);
    size_t mapped_bytes = get_mapped_file_bytes("ferry");
    uint64_t all_ranks = (1ull << rank->rank_count) - 1;
    const uint64_t masks[] = {1, 1 | 4, 2, all_ranks - 1, 0};
    for (int i = 0; i < ARRAY_SIZE(masks); i++) replay_with_mask(rank, &layer, masks[i]);
    EXPECT(get_mapped_file_bytes("ferry") == mapped_bytes);
    destroy_layer(&layer);
    rank_destroy_group(rank);
}

static void test_every_kind_of_call_with_a_mask(struct rank *rank) {
    ferryConfig_t config = configure_layer(manual_config);
    config.splitRowBytes = (size_t)8 * KIB;
    create_test_group(rank, config);
    if (rank->id != 1) {
        CHECK_SUCCESS(set_mask(rank, 2));
        apply_mask(rank, 2);
        struct workload_list workloads = {};
        struct workload workload = get_default_workload();
        workload.token_count = 33;
        workload.sum_weights = workload.bias[0] = true;
        workload.calls_count = get_group_info(rank).nodes == 1;
        add_workload_variants(&workloads, workload);
        add_backward_and_quantized_workloads(&workloads, workload);
        workload.single_reduction = true;
        add_workload_variants(&workloads, workload);
        for (int i = 0; i < 2 * workloads.count; i++) {
            struct batch *batch = begin_batch(rank, workloads.items[i / 2]);
            run_calls(batch, i % 2);
            end_batch(batch, ALL_ARRAYS);
        }
        EXPECT(rank_get_counters(rank, rank->id ? 0 : 2).sentBytes);
    }
    rank->masked_count = 0;
    rank_destroy_group(rank);
}

/* No call of the library lies between the request and the replay. */
static void test_replay_applies_the_mask(struct rank *rank) {
    create_test_group(rank, configure_layer(manual_config));
    struct layer layer = capture_layer(rank);
    wait_for_all_ranks(rank);
    if (rank->id != 2) {
        CHECK_SUCCESS(set_mask(rank, 4));
        rank->rank_nodes[2] = MASKED;
        rank->masked_count = 1;
        replay_layer(&layer);
    }
    wait_for_all_ranks(rank);
    if (rank->id == 2) {
        EXPECT_ERROR(wait_for_result(rank, batch_combine(layer.batches[0])), ferryRemoteError,
                     "rank");
        expect_invalidated(layer.batches[0], COMBINED);
    }
    rank->masked_count = 0;
    wait_for_all_ranks(rank);
    destroy_layer(&layer);
    rank_destroy_group(rank);
}

static void test_earlier_route_is_discarded(struct rank *rank) {
    create_test_group(rank, configure_layer(manual_config));
    struct workload workload = apply_layout(get_default_workload(), 1);
    workload.token_count = 20;
    struct batch *batch = begin_batch(rank, workload);
    CHECK_SUCCESS(batch_dispatch(batch));
    CHECK_SUCCESS(set_mask(rank, 0));
    ferryBatch_t sent = 0;
    EXPECT_ERROR(wait_for_result(rank, send_combine(batch, &sent)), ferryMaskChanged, "route");
    EXPECT_ERROR(wait_for_result(rank, finish_split_call(rank, sent)), ferryMaskChanged, "route");
    synchronize_ranks(rank);
    expect_invalidated(batch, COMBINED);
    batch_reset(batch, ALL_ARRAYS);
    rank_barrier(rank);
    run_calls(batch, true);
    end_batch(batch, DISPATCH_OUTPUTS | COMBINE_OUTPUTS);
    rank_destroy_group(rank);
}

/* The ranks have made different numbers of calls, and one has a split call that never finishes. */
static void test_set_mask_recovers_from_an_error(struct rank *rank) {
    create_test_group(rank, configure_layer(manual_config));
    struct layer layer = capture_layer(rank);
    struct batch *batch = layer.batches[0];
    wait_for_all_ranks(rank);
    ferryBatch_t sent;
    if (!rank->id) CHECK_SUCCESS(send_dispatch(layer.batches[3], &sent));
    for (int i = 0; i <= rank->id; i++)
        EXPECT_ERROR(wait_for_result(
                         rank, rank->id ? batch_dispatch(batch)
                                        : ferryBarrier(rank->group, true, nullptr, rank->stream)),
                     ferryInvalidUsage, "operation");
    CHECK_SUCCESS(set_mask(rank, 0));
    replay_layer(&layer);
    destroy_layer(&layer);
    rank_destroy_group(rank);
}

static void test_manual_group_masks_only_on_request(struct rank *rank) {
    create_test_group(rank, configure_layer(manual_config));
    struct layer layer = capture_layer(rank);
    if (rank->id == 2) {
        destroy_layer(&layer);
        CHECK_SUCCESS(ferryGroupDestroy(rank->group));
    }
    wait_for_all_ranks(rank);
    if (rank->id == 2) return;
    CHECK_SUCCESS(set_mask(rank, 0));
    EXPECT_ERROR(wait_for_result(rank, ferryBarrier(rank->group, true, nullptr, rank->stream)),
                 ferryRemoteError, "rank 2 is not in the mask");
    CHECK_SUCCESS(set_mask(rank, 4));
    apply_mask(rank, 4);
    replay_layer(&layer);
    destroy_layer(&layer);
    rank_destroy_group(rank);
}

static void test_masked_group_suspends(struct rank *rank) {
    create_test_group(rank, configure_layer(manual_config));
    struct layer layer = capture_layer(rank);
    replay_with_mask(rank, &layer, 1);
    if (rank->id) {
        CHECK_SUCCESS(set_mask(rank, 1));
        EXPECT_ERROR(ferryGroupSuspend(rank->group), ferryInvalidUsage, "ferryBarrier");
        apply_mask(rank, 1);
        CHECK_SUCCESS(ferryGroupSuspend(rank->group));
        EXPECT(!rank->job->use_processes || !get_mapped_file_bytes("ferry"));
        CHECK_SUCCESS(ferryGroupResume(rank->group));
        replay_layer(&layer);
    }
    rank->masked_count = 0;
    wait_for_all_ranks(rank);
    destroy_layer(&layer);
    rank_destroy_group(rank);
}

static void test_invalid_arguments(struct rank *rank) {
    EXPECT_ERROR(rank_create_group(rank, (ferryConfig_t){.maxRanks = 3}), ferryInvalidArgument,
                 "config.elasticity");
    EXPECT_ERROR(rank_create_group(rank, (ferryConfig_t){.elasticity = 1, .maxRanks = 1}),
                 ferryInvalidArgument, "config.maxRanks is 1");
    EXPECT_ERROR(rank_create_group(rank, (ferryConfig_t){.elasticity = 1, .maxNodes = 1}),
                 ferryInvalidUsage, "config.maxNodes is 1");
    EXPECT_ERROR(rank_create_group(rank, (ferryConfig_t){.elasticity = 1 + rank->id}),
                 ferryInvalidUsage, "disagree on config.elasticity");
    create_test_group(rank, (ferryConfig_t){});
    EXPECT_ERROR(set_mask(rank, 0), ferryInvalidUsage, "config.elasticity");
    rank_destroy_group(rank);

    ferryConfig_t config = configure_layer(manual_config);
    create_test_group(rank, config);
    size_t bytes;
    config.size = sizeof config;
    CHECK_SUCCESS(ferryGroupGetBytesOnNodes(&config, 2, 1, &bytes));
    EXPECT(bytes == get_group_info(rank).memoryBytes);
    EXPECT_ERROR(set_mask(rank, 3), ferryInvalidArgument, "cannot mask itself");
    EXPECT_ERROR(ferryGroupGetMask(rank->group, nullptr), ferryInvalidArgument, "mask");
    rank_destroy_group(rank);
}

static const struct test_case masks[] = {
    TEST_CASE(test_graphs_follow_masks, 4),
    TEST_CASE(test_graphs_follow_masks, 5, .nodes = "ababb"),
    TEST_CASE(test_graphs_follow_masks, 6, .nodes = "aabbbc"),
    TEST_CASE(test_every_kind_of_call_with_a_mask, 3),
    TEST_CASE(test_every_kind_of_call_with_a_mask, 5, .nodes = "aabbc"),
    TEST_CASE(test_replay_applies_the_mask, 4, .nodes = "abab"),
    TEST_CASE(test_earlier_route_is_discarded, 2),
    TEST_CASE(test_set_mask_recovers_from_an_error, 3, .nodes = "aab"),
    TEST_CASE(test_manual_group_masks_only_on_request, 3),
    TEST_CASE(test_masked_group_suspends, 4, .nodes = "aabb"),
    TEST_CASE(test_invalid_arguments, 2, .nodes = "ab"),
};

static const struct test_case masks_of_processes[] = {
    TEST_CASE(test_graphs_follow_masks, 4),
    TEST_CASE(test_masked_group_suspends, 4, .nodes = "aabb"),
};

RUN_ON(host, masks)
RUN_ON(shm, masks_of_processes)
RUN_ON(cuda, masks)
