/* The low-latency protocol, and calls in which only some ranks are within its limits. The `_small`
 * variants of other suites run on it too. */
#include "kernels/common/low_latency.h"
#include "cases.h"

enum { LIMIT = MAX_LOW_LATENCY_TOKENS, RANK_COUNT = 4 };

static const int token_counts_by_rank[][RANK_COUNT] = {
    {1, 1, 1, 1},          {0, 0, 0, 0},        {LIMIT, 0, 1, LIMIT - 1},
    {17, LIMIT + 1, 0, 1}, {300, 0, LIMIT, 60}, {LIMIT + 1, 40, 70, 2},
};

static struct workload get_uneven_workload(size_t count_index, int layout_index) {
    struct workload workload = apply_layout(get_default_workload(), layout_index);
    workload.tokens_per_rank = token_counts_by_rank[count_index];
    for (int rank = workload.token_count = 0; rank < RANK_COUNT; rank++)
        workload.token_count = max_u32(workload.token_count, workload.tokens_per_rank[rank]);
    workload.topk = 6;
    workload.hidden = 1184;
    return workload;
}

static void run_unsplit_then_split(struct rank *rank, const struct workload_list *workloads) {
    /* Ranks differ in their block counts, and rings wrap. */
    run_workloads(rank, (ferryConfig_t){.sms = 1 + rank->id, .mailboxBytes = (size_t)16 * KIB},
                  workloads);
    run_workloads(rank, (ferryConfig_t){.splitDepth = 1}, workloads);
}

static void test_token_counts_on_both_sides_of_the_limit(struct rank *rank) {
    struct workload_list workloads = {};
    uint64_t state = get_test_seed();
    for (size_t counts = 0; counts < ARRAY_SIZE(token_counts_by_rank); counts++)
        for (int layout = 0; layout < LAYOUT_COUNT; layout++) {
            struct workload workload = get_uneven_workload(counts, layout);
            workload.memory = random_below(&state, MEMORY_PINNED);
            workload.quantize = random_below(&state, 2) ? ferryQuantizeFp8 : ferryQuantizeNone;
            workload.has_duplicates = random_below(&state, 2);
            workload.bias[1] = random_below(&state, 2);
            workload.single_reduction = layout < 2 && counts % 2;
            if (layout == 3) workload.weighting = ferryGivenWeights;
            add_workload(&workloads, workload);
        }
    run_unsplit_then_split(rank, &workloads);
}

/* Each buffer set carries escapes, and then ordinary rows at the same addresses. */
static void test_payloads_that_collide_with_the_mark(struct rank *rank) {
    struct workload_list workloads = {};
    for (int i = 0; i < 2 * LAYOUT_COUNT; i++) {
        struct workload workload = get_uneven_workload(i < LAYOUT_COUNT ? 2 : 3, i);
        workload.type = i % (ferryFloat4 + 1);
        workload.scale_bytes = workload.type > ferryFloat32 ? 48 : 0;
        workload.special_values = true;
        add_workload(&workloads, workload);
        workload.special_values = false;
        add_workload(&workloads, workload);
    }
    run_unsplit_then_split(rank, &workloads);
}

/* sumWeights selects the Simple protocol, which applies the weights that the destinations hold. */
static void test_given_weights_replace_route_weights(struct rank *rank) {
    create_test_group(rank, (ferryConfig_t){});
    for (int i = 0; i < 4; i++) {
        struct workload workload = get_uneven_workload(2 + i % 2, 1);
        workload.weighting = ferryGivenWeights;
        struct batch *first = begin_batch(rank, workload);
        run_calls(first, false);
        synchronize_ranks(rank);
        workload.weighting = ferryRouteWeights;
        workload.weight_set++;
        workload.sum_weights = i / 2;
        struct batch *second = begin_batch(rank, workload);
        reuse_route(second, first);
        CHECK_SUCCESS(batch_combine(second));
        end_batch(second, COMBINE_OUTPUTS);
        end_batch(first, ALL_ARRAYS);
    }
    rank_destroy_group(rank);
}

/* A chunk that an overflowing call left in its buffer set would pass for one of a later call.
 * Rank 0 is late and has long rows to quantise, so the others poll before its chunks arrive. */
static void test_overflow_leaves_no_chunk_behind(struct rank *rank) {
    create_test_group(rank, (ferryConfig_t){.arenaBytes = (size_t)64 * MIB});
    for (int i = 0; i < 4 * LAYOUT_COUNT; i++) {
        struct workload workload = get_uneven_workload(2 + i / 2 % 2, i % 2);
        workload.hidden = 7168;
        workload.quantize = ferryQuantizeFp8;
        workload.capacity = 1;
        struct batch *batch = begin_batch(rank, workload);
        for (int buffer_set = 0; buffer_set < 2; buffer_set++)
            EXPECT_ERROR(wait_for_result(rank, batch_dispatch(batch)), ferryOverflow, "capacity");
        end_batch(batch, INPUTS);
        workload.capacity = 0;
        workload.row_set++;
        batch = begin_batch(rank, workload);
        if (rank->id == 0) delay_stream(rank, 20);
        run_calls(batch, false);
        end_batch(batch, ALL_ARRAYS);
    }
    rank_destroy_group(rank);
}

static const struct test_case low_latency[] = {
    TEST_CASE(test_token_counts_on_both_sides_of_the_limit, RANK_COUNT),
    TEST_CASE(test_payloads_that_collide_with_the_mark, RANK_COUNT),
    TEST_CASE(test_given_weights_replace_route_weights, RANK_COUNT),
    TEST_CASE(test_overflow_leaves_no_chunk_behind, RANK_COUNT),
};

RUN_ON(host, low_latency)
RUN_ON(cuda, low_latency)
