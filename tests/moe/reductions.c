/* Combine's singleReduction, and the entries that its indices leave out. */
#include "cases.h"

static struct workload get_single_reduction_workload(void) {
    struct workload workload = apply_layout(get_default_workload(), 1);
    workload.topk = 8;
    workload.single_reduction = true;
    return workload;
}

static void run_on_all_ring_kinds(struct rank *rank, const struct workload_list *workloads) {
    run_workloads(rank, (ferryConfig_t){}, workloads);
    run_workloads(rank, (ferryConfig_t){.sms = 2, .mailboxBytes = (size_t)16 * KIB}, workloads);
    run_workloads(rank, (ferryConfig_t){.splitDepth = 1}, workloads);
}

static void test_single_reduction_options(struct rank *rank) {
    static const int token_counts[] = {2, 20, 70};
    struct workload_list workloads = {};
    uint64_t state = get_test_seed();
    for (int i = 0; i < 6 * LAYOUT_COUNT; i++) {
        struct workload workload = apply_layout(get_single_reduction_workload(), i);
        workload.token_count = token_counts[i / LAYOUT_COUNT % 3];
        workload.memory = i < 3 * LAYOUT_COUNT ? MEMORY_BY_RANK : MEMORY_USER;
        workload.hidden = i % 5 ? 264 : 1096;
        workload.type = random_below(&state, 3);
        workload.has_duplicates = workload.has_uneven_tokens = i % 3 == 0;
        workload.unused_percent = 10;
        workload.special_values = i % 7 == 0;
        workload.bias[0] = random_below(&state, 2);
        workload.bias[1] = random_below(&state, 2);
        workload.sum_weights = i % 5 < 2;
        if (workload.layout == ferryByExpert) {
            workload.weighting = i / 2 % 3;
            workload.merges_duplicates = !workload.sum_weights && workload.has_duplicates;
        }
        add_workload(&workloads, workload);
    }
    run_on_all_ring_kinds(rank, &workloads);
}

/* Every chunk has FERRY_MAX_TOPK rows, and a token's rows exceed the smallest rings. */
static void test_all_entries_on_one_rank(struct rank *rank) {
    struct workload_list workloads = {};
    struct workload workload = get_single_reduction_workload();
    workload.topk = FERRY_MAX_TOPK;
    workload.routing = ROUTING_ONE_RANK;
    workload.token_count = 5;
    workload.hidden = 1160;
    workload.sum_weights = true;
    add_workload_variants(&workloads, workload);
    run_on_all_ring_kinds(rank, &workloads);
}

/* A row's values depend on its token and top-k position, so every placement has the same inputs. */
static void test_bits_match_those_of_one_rank(struct rank *rank) {
    struct workload workload = get_single_reduction_workload();
    workload.bias[0] = true;
    struct reference one_rank;
    reference_create(&one_rank, &workload, 0, 1, (uint16_t[]){0});
    create_test_group(rank, (ferryConfig_t){});
    for (workload.routing = ROUTING_UNIFORM; workload.routing <= ROUTING_ONE_RANK;
         workload.routing++, workload.expert_count += 37)
        run_round_trip_against_one_rank(rank, workload, &one_rank);
    rank_destroy_group(rank);
    reference_destroy(&one_rank);
}

static void test_given_weights_do_not_replace_route_weights(struct rank *rank) {
    create_test_group(rank, (ferryConfig_t){});
    struct workload workload = get_single_reduction_workload();
    workload.weighting = ferryGivenWeights;
    struct batch *first = begin_batch(rank, workload);
    run_calls(first, false);
    synchronize_ranks(rank);
    workload.weighting = ferryRouteWeights;
    workload.single_reduction = false;
    struct batch *second = begin_batch(rank, workload);
    reuse_route(second, first);
    CHECK_SUCCESS(batch_combine(second));
    end_batch(second, COMBINE_OUTPUTS);
    end_batch(first, ALL_ARRAYS);
    rank_destroy_group(rank);
}

/* Rows with infinities and NaN would reach a sum through a weight of 0. */
static void test_skipped_entries(struct rank *rank) {
    struct workload_list workloads = {};
    struct workload workload = get_single_reduction_workload();
    workload.weighting = ferryGivenWeights;
    workload.skips_entries = workload.special_values = workload.has_duplicates = true;
    workload.unused_percent = 10;
    for (int i = 0; i < 8; i++) {
        workload.single_reduction = i % 2;
        workload.memory = i & 2 ? MEMORY_USER : MEMORY_ARENA;
        workload.token_count = i & 4 ? 40 : 3;
        workload.index_type = i % 3 ? ferryInt64 : ferryInt32;
        add_workload(&workloads, workload);
    }
    run_on_all_ring_kinds(rank, &workloads);
}

static void test_ranks_disagree_on_single_reduction(struct rank *rank) {
    create_test_group(rank, (ferryConfig_t){});
    struct workload workload = get_single_reduction_workload();
#ifdef __SANITIZE_THREAD__
    /* Across nodes, a rank sums rows while it checks the arguments. With a peer's other layout it
     * can read rows that are still arriving, and the failure then overwrites those sums. */
    workload.token_count = 0;
#endif
    struct batch *batch = begin_batch(rank, workload);
    CHECK_SUCCESS(wait_for_result(rank, batch_dispatch(batch)));
    rank_barrier(rank);
    batch->combine.singleReduction = rank->id != 1;
    EXPECT_ERROR(wait_for_result(rank, batch_combine(batch)), ferryInvalidUsage, "singleReduction");
    synchronize_ranks(rank);
    if (workload.token_count) expect_invalidated(batch, COMBINED);
    batch_destroy(batch);
    rank_destroy_group(rank);
}

static const struct test_case reductions[] = {
    TEST_CASE(test_single_reduction_options, 5),
    TEST_CASE(test_all_entries_on_one_rank, 3),
    TEST_CASE(test_all_entries_on_one_rank, 6),
    TEST_CASE(test_bits_match_those_of_one_rank, 2),
    TEST_CASE(test_bits_match_those_of_one_rank, 7),
    TEST_CASE(test_given_weights_do_not_replace_route_weights, 3),
    TEST_CASE(test_skipped_entries, 4),
    TEST_CASE(test_ranks_disagree_on_single_reduction, 3),
};

RUN_ON(host, reductions)
RUN_ON(cuda, reductions)
RUN_ON(vector, reductions)
RUN_SIMPLE(host, reductions)
RUN_SMALL(host, reductions)
RUN_SMALL(cuda, reductions)
RUN_INTERNODE(host, reductions)
RUN_INTERNODE(cuda, reductions)
