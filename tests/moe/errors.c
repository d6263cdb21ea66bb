/* Errors that only a running call detects: overflow, invalid indices, argument mismatches and
 * timeouts. */
#include <stdio.h>
#include <string.h>

#include "cases.h"

/* Every token goes to rank 0, which has capacity for twice the mean row count. */
static struct workload make_overflow_workload(int layout) {
    struct workload workload = apply_layout(get_default_workload(), layout);
    workload.routing = ROUTING_ONE_RANK;
    workload.capacity = workload.strided ? workload.token_count - 1 : 2 * workload.token_count;
    return workload;
}

static void expect_overflow(struct rank *rank, struct workload workload, bool split) {
    struct plan rank0_plan;
    plan_create(&rank0_plan, &workload, 0, rank->rank_count, rank->rank_nodes);
    char capacity_text[32];
    snprintf(capacity_text, sizeof capacity_text, " %d", (int)rank0_plan.min_capacity);
    plan_destroy(&rank0_plan);

    struct batch *batch = begin_batch(rank, workload);
    plan_expect_failure(&batch->reference.plan);
    batch_reset(batch, INPUTS);
    rank_barrier(rank);
    ferryBatch_t sent = 0;
    if (split) CHECK_SUCCESS(send_dispatch(batch, &sent));
    EXPECT_ERROR(
        wait_for_result(rank, split ? finish_split_call(rank, sent) : batch_dispatch(batch)),
        ferryOverflow, capacity_text);
    if (split) CHECK_SUCCESS(wait_for_result(rank, send_combine(batch, &sent)));
    EXPECT_ERROR(
        wait_for_result(rank, split ? finish_split_call(rank, sent) : batch_combine(batch)),
        ferryOverflow, "");
    reuse_route(batch, batch);
    if (split) CHECK_SUCCESS(send_dispatch(batch, &sent));
    EXPECT_ERROR(
        wait_for_result(rank, split ? finish_split_call(rank, sent) : batch_dispatch(batch)),
        ferryOverflow, capacity_text);
    end_batch(batch, INPUTS | DISPATCH_OUTPUTS | COMBINE_OUTPUTS);

    workload.capacity = 0;
    run_round_trip(rank, workload);
}

static void test_overflow(struct rank *rank) {
    ferryConfig_t config = {};
    struct workload workload = get_default_workload();
    workload_configure_split(&workload, 1, &config);
    create_test_group(rank, config);
    for (int i = 0; i < 3 * LAYOUT_COUNT; i++) {
        workload = make_overflow_workload(i);
        workload.memory = i < LAYOUT_COUNT ? MEMORY_ARENA : MEMORY_USER;
        workload.clear_unused = i % 3;
        workload.sum_weights = i % 2;
        expect_overflow(rank, workload, i >= 2 * LAYOUT_COUNT);
    }
    rank_destroy_group(rank);
}

/* In the by-rank layout with no unused indices, rank 0's capacity is exactly one row too small. */
static void test_overflow_by_one_row(struct rank *rank) {
    create_test_group(rank, (ferryConfig_t){});
    struct workload workload = make_overflow_workload(0);
    workload.capacity = rank->rank_count * workload.token_count - 1;
    expect_overflow(rank, workload, false);
    rank_destroy_group(rank);
}

/* With several nodes, the other nodes receive rows before they learn of rank 0's overflow. */
static void test_overflow_clears_received_rows(struct rank *rank) {
    create_test_group(rank, (ferryConfig_t){});
    for (int layout = 0; layout < LAYOUT_COUNT; layout++) {
        struct workload workload = apply_layout(get_default_workload(), layout);
        workload.clear_unused = ferryClearAll;
        workload.capacity = !rank->id;
        struct batch *batch = begin_batch(rank, workload);
        plan_expect_failure(&batch->reference.plan);
        EXPECT_ERROR(wait_for_result(rank, batch_dispatch(batch)), ferryOverflow, "rank 0 needs");
        end_batch(batch, DISPATCH_OUTPUTS);
    }
    rank_destroy_group(rank);
}

/* A small batch is sent eagerly, before the overflow is known, up to the ring's capacity. */
static void test_overflow_with_full_ring(struct rank *rank) {
    create_test_group(rank, (ferryConfig_t){.mailboxBytes = (size_t)16 * KIB});
    struct workload workload = make_overflow_workload(1);
    workload.token_count = 16;
    workload.hidden = 7168;
    workload.capacity = 2;
    workload.weighting = ferryGivenWeights;
    expect_overflow(rank, workload, false);
    rank_destroy_group(rank);
}

static void test_invalid_indices(struct rank *rank) {
    struct workload workload = get_default_workload();
    ferryConfig_t config = {};
    workload_configure_split(&workload, 1, &config);
    create_test_group(rank, config);
    workload.calls_count = true;
    for (int i = 0; i < 6; i++, workload.seed++) {
        int invalid_rank = i / 2;
        workload.invalid_index_ranks = 1 << invalid_rank;
        workload.token_count =
            i == 4 ? 700 : get_default_token_count(); /* counted in several tiles */
        workload.index_type = i < 3 ? ferryInt64 : ferryInt32;
        struct batch *batch = begin_batch(rank, apply_layout(workload, i));
        char substring[32] = "indices[0][3]";
        if (rank->id != invalid_rank)
            snprintf(substring, sizeof substring, "rank %d's indices", invalid_rank);
        EXPECT_ERROR(wait_for_result(rank, batch_count(batch)), ferryInvalidIndex, substring);
        EXPECT_ERROR(wait_for_result(rank, run_dispatch(batch, i == 3)), ferryInvalidIndex,
                     substring);
        CHECK_SUCCESS(batch_combine(batch));
        end_batch(batch, ALL_ARRAYS);
    }
    rank_destroy_group(rank);
}

/* The host backend returns errors synchronously. On a GPU, a call that does not block never
 * does. */
static void test_unretrieved_async_errors(struct rank *rank) {
    create_test_group(rank, (ferryConfig_t){});
    struct batch *overflow_batch = begin_batch(rank, make_overflow_workload(0));
    struct batch *next = begin_batch(rank, get_default_workload());
    ferryResult_t first_result = batch_dispatch(overflow_batch);
    synchronize_ranks(rank);
    EXPECT(first_result == (is_on_gpu(rank) ? ferrySuccess : ferryOverflow));
    run_calls(next, false);
    EXPECT_ERROR(wait_for_result(rank, first_result), ferryOverflow, "capacity");
    end_batch(next, ALL_ARRAYS);

    rank_barrier(rank);
    first_result = batch_dispatch(overflow_batch);
    synchronize_ranks(rank);
    batch_destroy(overflow_batch);
    EXPECT_ERROR(ferryGroupDestroy(rank->group), first_result ? ferrySuccess : ferryOverflow, "");
}

static void expect_fatal_error(struct batch *batch, ferryResult_t error) {
    struct rank *rank = batch->rank;
    synchronize_ranks(rank);
    batch_reset(batch, DISPATCH_OUTPUTS | COMBINE_OUTPUTS);
    rank_barrier(rank);
    EXPECT_ERROR(batch_dispatch(batch), error, "");
    EXPECT_ERROR(batch_combine(batch), error, "");
    EXPECT_ERROR(ferryBarrier(rank->group, 1, nullptr, rank->stream), error, "");
    synchronize_ranks(rank);
    batch_check(batch, INPUTS);
    plan_expect_failure(&batch->reference.plan);
    batch_check(batch, DISPATCH_OUTPUTS | COMBINE_OUTPUTS);
    batch_destroy(batch);
    rank_destroy_group(rank);
}

static void expect_argument_mismatch(struct rank *rank, struct workload mismatched,
                                     const char *field) {
    create_test_group(rank, (ferryConfig_t){});
    struct batch *batch = begin_batch(rank, rank->id == 1 ? mismatched : get_default_workload());
    ferryResult_t result =
        rank->id == 1 && mismatched.calls_count ? batch_count(batch) : batch_dispatch(batch);
    EXPECT_ERROR(wait_for_result(rank, result), ferryInvalidUsage, field);
    expect_fatal_error(batch, ferryInvalidUsage);
}

#define EXPECT_MISMATCH(change, field)                       \
    do {                                                     \
        struct workload mismatched = get_default_workload(); \
        mismatched.change;                                   \
        expect_argument_mismatch(rank, mismatched, field);   \
    } while (0)

static void test_dispatch_argument_mismatch(struct rank *rank) {
    EXPECT_MISMATCH(hidden = 512, "hidden");
    EXPECT_MISMATCH(topk = 5, "topk");
    EXPECT_MISMATCH(expert_count = 33, "experts");
    EXPECT_MISMATCH(layout = ferryByExpert, "layout");
    EXPECT_MISMATCH(scale_bytes = 4, "scale");
    EXPECT_MISMATCH(calls_count = true, "operation");
}

static void test_combine_argument_mismatch(struct rank *rank) {
    create_test_group(rank, (ferryConfig_t){});
    struct batch *batch = begin_batch(rank, get_default_workload());
    CHECK_SUCCESS(wait_for_result(rank, batch_dispatch(batch)));
    rank_barrier(rank);
    if (rank->id == 1) batch->combine.dataType = ferryFloat16; /* which has the same NaN encoding */
    EXPECT_ERROR(wait_for_result(rank, batch_combine(batch)), ferryInvalidUsage, "dataType");
    expect_fatal_error(batch, ferryInvalidUsage);
}

static void test_max_tokens_mismatch(struct rank *rank) {
    create_test_group(rank, (ferryConfig_t){});
    struct batch *batch = begin_batch(rank, get_default_workload());
    batch->dispatch.maxTokens = rank->id == 1 ? 128 : 64;
    EXPECT_ERROR(wait_for_result(rank, batch_dispatch(batch)), ferryInvalidUsage, "maxTokens");
    expect_fatal_error(batch, ferryInvalidUsage);
}

static void test_config_mismatch(struct rank *rank) {
    ferryConfig_t config = {.mailboxBytes = (size_t)(rank->id == 1 ? 64 : 32) * KIB};
    EXPECT_ERROR(rank_create_group(rank, config), ferryInvalidUsage, "mailboxBytes");
    config = (ferryConfig_t){
        .splitDepth = 1, .splitTokens = 8 + (rank->id == 1), .splitTopk = 2, .splitRowBytes = 64};
    EXPECT_ERROR(rank_create_group(rank, config), ferryInvalidUsage, "splitTokens");
}

static void test_late_rank_within_timeout(struct rank *rank) {
    create_test_group(rank, (ferryConfig_t){});
    struct batch *batch = begin_batch(rank, get_default_workload());
    if (rank->id == 2) delay_stream(rank, 100);
    run_calls(batch, false);
    end_batch(batch, ALL_ARRAYS);
    rank_destroy_group(rank);
}

/* Rank 2 calls only after the others have timed out. Rank 0 has the shortest timeout. */
static void expect_timeout(struct rank *rank, ferryResult_t (*call)(struct batch *),
                           enum memory_policy memory) {
    int timeout_ms = is_on_gpu(rank) ? 200 : 700;
    create_test_group(rank,
                      (ferryConfig_t){.timeoutMs = rank->id ? timeout_ms * 3 / 2 : timeout_ms});
    struct workload workload = get_default_workload();
    workload.memory = memory;
    struct batch *batch = begin_batch(rank, workload);
    if (call == batch_combine) CHECK_SUCCESS(batch_dispatch(batch));
    synchronize_ranks(rank);

    ferryResult_t error = ferrySuccess;
    if (rank->id != 2) error = wait_for_result(rank, call(batch));
    if (!rank->id) EXPECT_ERROR(error, ferryTimeout, "rank 2");
    if (!rank->id) EXPECT(strstr(ferryGetLastError(), "phase"));
    rank_barrier(rank);
    if (rank->id == 2) error = wait_for_result(rank, call(batch));
    EXPECT(error == ferryTimeout || error == ferryRemoteError);
    synchronize_ranks(rank);
    expect_invalidated(batch, call == batch_combine ? COMBINED : RECV_COUNTS);
    expect_fatal_error(batch, error);
}

static void test_late_rank_exceeds_timeout(struct rank *rank) {
    expect_timeout(rank, batch_dispatch, MEMORY_ARENA);
    expect_timeout(rank, batch_combine, MEMORY_USER);
}

static const struct test_case errors[] = {
    TEST_CASE(test_overflow, 4),
    TEST_CASE(test_overflow_by_one_row, 3),
    TEST_CASE(test_overflow_with_full_ring, 2),
    TEST_CASE(test_overflow_clears_received_rows, 4),
    TEST_CASE(test_invalid_indices, 3),
    TEST_CASE(test_unretrieved_async_errors, 4),
    TEST_CASE(test_dispatch_argument_mismatch, 3),
    TEST_CASE(test_combine_argument_mismatch, 3),
    TEST_CASE(test_max_tokens_mismatch, 3),
    TEST_CASE(test_config_mismatch, 3),
    TEST_CASE(test_late_rank_within_timeout, 3),
    TEST_CASE(test_late_rank_exceeds_timeout, 3),
};

RUN_ON(host, errors)
RUN_ON(cuda, errors)
RUN_SMALL(host, errors)
RUN_SMALL(cuda, errors)
RUN_SIMPLE(host, errors)
RUN_INTERNODE(host, errors)
RUN_INTERNODE(cuda, errors)
