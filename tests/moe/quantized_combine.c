/* Combine's quantize. */
#include "cases.h"

static struct workload get_quantized_workload(void) {
    struct workload workload = apply_layout(get_default_workload(), 1);
    workload.combine_quantize = ferryQuantizeFp8;
    return workload;
}

static void test_random_quantized_combines(struct rank *rank) {
    /* Part of a block, one group, a partial last group, and several slices. */
    static const int hidden_sizes[] = {16, 512, 1072, 5008}, token_counts[] = {2, 20, 45};
    struct workload_list workloads = {};
    uint64_t state = hash_combine(get_test_seed(), rank->rank_count);
    for (int i = 0; i < 3 * LAYOUT_COUNT; i++) {
        struct workload workload = apply_layout(get_default_workload(), i);
        workload.combine_quantize = random_below(&state, 2) ? ferryQuantizeFp8 : ferryQuantizeMxfp8;
        workload.hidden = hidden_sizes[(i + i / LAYOUT_COUNT) % 4];
        workload.token_count = token_counts[workload.hidden > 2048 ? i % 2 : i % 3];
        workload.topk = 1 + random_below(&state, 8);
        workload.memory = random_below(&state, MEMORY_PINNED);
        workload.type = random_below(&state, 2);
        workload.has_duplicates = workload.has_uneven_tokens = i % 5 == 0;
        workload.unused_percent = 10;
        workload.special_values = i % 3 == 0;
        workload.bias[0] = random_below(&state, 2);
        workload.bias[1] = random_below(&state, 2);
        workload.sum_weights = i % 5 == 1;
        workload.single_reduction = !random_below(&state, 3);
        workload.skips_entries = random_below(&state, 2);
        if (workload.layout == ferryByExpert) {
            workload.weighting = i / 2 % 3;
            workload.merges_duplicates = workload.has_duplicates;
        }
        add_workload(&workloads, workload);
    }
    run_workloads(rank, (ferryConfig_t){}, &workloads);
    run_workloads(rank, (ferryConfig_t){.sms = 2, .mailboxBytes = (size_t)16 * KIB}, &workloads);
    run_workloads(rank, (ferryConfig_t){.splitDepth = 1}, &workloads);
    workloads.count = 2;
    run_workloads(rank, (ferryConfig_t){.elasticity = ferryElasticManual}, &workloads);
}

/* One group of every input exceeds a staging buffer, and an unreduced chunk fills a ring. */
static void test_quantized_entries_on_one_rank(struct rank *rank) {
    struct workload_list workloads = {};
    struct workload workload = get_quantized_workload();
    workload.topk = FERRY_MAX_TOPK;
    workload.routing = ROUTING_ONE_RANK;
    workload.token_count = 3;
    workload.hidden = 1040;
    add_workload(&workloads, workload);
    workload.single_reduction = true;
    add_workload(&workloads, workload);
    run_workloads(rank, (ferryConfig_t){.mailboxBytes = (size_t)32 * KIB}, &workloads);
    run_workloads(rank, (ferryConfig_t){.splitDepth = 1}, &workloads);
}

/* Many short rows, which a GPU sends in batches while its sending warps also reduce. */
static void test_large_quantized_batch(struct rank *rank) {
    struct workload_list workloads = {};
    struct workload workload = get_quantized_workload();
    workload.token_count = is_on_gpu(rank) ? 4096 : 150;
    workload.hidden = 1024;
    add_workload(&workloads, workload);
    add_workload(&workloads, apply_layout(workload, 0));
    run_workloads(rank, (ferryConfig_t){}, &workloads);
}

static void test_quantized_combine_after_overflow(struct rank *rank) {
    struct workload workload = get_quantized_workload();
    workload.capacity = 1;
    create_test_group(rank, (ferryConfig_t){});
    struct batch *batch = begin_batch(rank, workload);
    EXPECT_ERROR(wait_for_result(rank, batch_dispatch(batch)), ferryOverflow, "capacity");
    EXPECT_ERROR(wait_for_result(rank, batch_combine(batch)), ferryOverflow, "capacity");
    end_batch(batch, COMBINE_OUTPUTS);
    rank_destroy_group(rank);
}

static void test_invalid_quantize_arguments(struct rank *rank) {
    struct workload workload = get_quantized_workload();
    workload.topk = FERRY_MAX_TOPK;
    workload.token_count = 2;
    create_test_group(rank, (ferryConfig_t){.mailboxBytes = (size_t)16 * KIB});
    struct batch *batch = begin_batch(rank, workload), changed = *batch;
    CHECK_SUCCESS(wait_for_result(rank, batch_dispatch(batch)));
    changed.combine.singleReduction = true;
    EXPECT_ERROR(batch_combine(&changed), ferryInvalidArgument, "config.mailboxBytes");
    changed.combine.hidden = 24;
    EXPECT_ERROR(batch_combine(&changed), ferryInvalidArgument, "multiple of 16");
    changed.combine.dataType = ferryFloat32;
    EXPECT_ERROR(batch_combine(&changed), ferryInvalidArgument, "BF16 or FP16");
    changed.combine.quantize = ferryQuantizeNvfp4;
    EXPECT_ERROR(batch_combine(&changed), ferryInvalidArgument, "args.quantize is 5");
    rank_barrier(rank);
    if (rank->id == 1) batch->combine.quantize = ferryQuantizeMxfp8;
    EXPECT_ERROR(wait_for_result(rank, batch_combine(batch)), ferryInvalidUsage, "quantize");
    synchronize_ranks(rank);
    expect_invalidated(batch, COMBINED);
    batch_destroy(batch);
    rank_destroy_group(rank);
}

static const struct test_case quantized_combine[] = {
    TEST_CASE(test_random_quantized_combines, 4),
    TEST_CASE(test_quantized_entries_on_one_rank, 3),
    TEST_CASE(test_large_quantized_batch, 2),
    TEST_CASE(test_quantized_combine_after_overflow, 2),
    TEST_CASE(test_invalid_quantize_arguments, 2),
};

RUN_ON(host, quantized_combine)
RUN_ON(cuda, quantized_combine)
RUN_ON(vector, quantized_combine)
RUN_INTERNODE(host, quantized_combine)
RUN_INTERNODE(cuda, quantized_combine)

/* Three nodes or more have compact split buffer sets. */
static const struct test_case quantized_nodes[] = {
    TEST_CASE(test_random_quantized_combines, 5, .nodes = "abacb"),
};

RUN_ON(host, quantized_nodes)
RUN_ON(cuda, quantized_nodes)
