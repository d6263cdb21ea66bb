/* Rank, token and expert counts and row sizes, in every layout and memory kind. */
#include "cases.h"
#include "kernels.h"

static void test_rank_count(struct rank *rank) {
    struct workload_list workloads = {};
    struct workload workload = get_default_workload();
    workload.calls_count = true;
    workload.expert_count = 240;
    workload.topk = 8;
    workload.token_count = 1;
    if (rank->rank_count <= 8) add_workload_variants(&workloads, workload);
    workload.token_count = 77;
    workload.has_uneven_tokens = true;
    add_workload_variants(&workloads, workload);
    run_workloads(rank, (ferryConfig_t){.mailboxBytes = rank->rank_count > 8 ? 16 * KIB : 0},
                  &workloads);
}

static void test_token_counts(struct rank *rank) {
    static const int counts[] = {1,  2,  3,  4,   5,   8,   9,   16,  17,  31,   32,   33,  48,
                                 49, 64, 65, 127, 128, 129, 256, 257, 513, 1024, 2049, 4100};
    struct workload_list workloads = {};
    struct workload workload = get_default_workload();
    for (int i = 0; i < ARRAY_SIZE(counts); i++) {
        workload.token_count = counts[i];
        workload.calls_count = i % 2;
        workload.index_type = i % 3 ? ferryInt64 : ferryInt32;
        add_workload_variants(&workloads, workload);
    }
    workload.tokens_per_rank = (const int[]){3000, 1, 0, 40};
    add_workload_variants(&workloads, workload);
    run_workloads(rank, (ferryConfig_t){}, &workloads);
}

static void test_row_sizes(struct rank *rank) {
    static const int bytes[] = {16, 48, 496, 4 * KIB + 16, 16 * KIB, 100 * KIB + 16, MIB};
    struct workload_list workloads = {};
    struct workload workload = get_default_workload();
    for (int i = 0; i < ARRAY_SIZE(bytes); i++) {
        workload.hidden = bytes[i] / 2;
        workload.token_count = bytes[i] > 16 * KIB ? 3 : 50;
        add_workload_variants(&workloads, workload);
    }
    run_workloads(rank, (ferryConfig_t){}, &workloads);
}

static void test_expert_counts(struct rank *rank) {
    static const struct {
        int expert_count, topk;
    } shapes[] = {{FERRY_MAX_EXPERTS, FERRY_MAX_TOPK},
                  {FERRY_MAX_EXPERTS, 1},
                  {32, 32},
                  {7, 3},
                  {2, 2},
                  {1, 1},
                  {1, FERRY_MAX_TOPK}};
    struct workload_list workloads = {};
    struct workload workload = get_default_workload();
    workload.calls_count = true;
    workload.hidden = 64;
    for (int i = 0; i < ARRAY_SIZE(shapes); i++) {
        workload.expert_count = shapes[i].expert_count;
        workload.topk = shapes[i].topk;
        add_workload_variants(&workloads, workload);
    }
    run_workloads(rank, (ferryConfig_t){}, &workloads);
}

static void test_padding(struct rank *rank) {
    struct workload_list workloads = {};
    struct workload workload = get_default_workload();
    workload.calls_count = workload.has_extra_capacity = true;
    workload.scale_bytes = 8;
    workload.routing = ROUTING_SKEWED;
    workload.token_count = 200;
    workload.alignment = 3;
    add_workload_variants(&workloads, workload);
    workload.alignment = 128;
    add_workload_variants(&workloads, workload);
    workload = (struct workload){
        .token_count = 2, .hidden = 8, .expert_count = 5, .topk = 1, .alignment = 65536};
    add_workload_variants(&workloads, workload);
    run_workloads(rank, (ferryConfig_t){}, &workloads);
}

static void test_empty_ranks(struct rank *rank) {
    struct workload_list workloads = {};
    struct workload workload = get_default_workload();
    workload.calls_count = workload.sum_weights = true;
    workload.tokens_per_rank = (const int[]){0, 1, 0, 64};
    add_workload_variants(&workloads, workload);
    workload.tokens_per_rank = (const int[]){0, 0, 0, 0};
    add_workload_variants(&workloads, workload);
    workload.tokens_per_rank = nullptr;
    workload.routing = ROUTING_ONE_RANK;
    add_workload_variants(&workloads, workload);
    workload.routing = ROUTING_UNIFORM;
    workload.unused_percent = 100;
    add_workload_variants(&workloads, workload);
    workload.unused_percent = 70;
    add_workload_variants(&workloads, workload);
    run_workloads(rank, (ferryConfig_t){}, &workloads);
}

static void test_memory_kinds(struct rank *rank) {
    struct workload_list workloads = {};
    struct workload workload = get_default_workload();
    workload.calls_count = workload.sum_weights = workload.bias[0] = workload.has_extra_capacity =
        true;
    workload.scale_bytes = 12;
    for (workload.memory = MEMORY_MIXED; workload.memory <= MEMORY_PINNED; workload.memory++) {
        for (int layout = 0; layout < LAYOUT_COUNT; layout++) {
            workload.token_count = (layout + workload.memory) % 3 ? 150 : 2;
            add_workload(&workloads, apply_layout(workload, layout));
        }
    }
    run_workloads(rank, (ferryConfig_t){}, &workloads);
}

static void test_smallest_mailboxes(struct rank *rank) {
    static const struct {
        int token_count, hidden;
    } sizes[] = {{2000, 8}, {300, 1024}, {40, 7168}, {3, 100000}};
    struct workload_list workloads = {};
    struct workload workload = get_default_workload();
    for (int i = 0; i < ARRAY_SIZE(sizes) * LAYOUT_COUNT; i++) {
        workload.token_count = sizes[i / LAYOUT_COUNT].token_count;
        workload.hidden = sizes[i / LAYOUT_COUNT].hidden;
        workload.routing = (i + i / LAYOUT_COUNT) % 4;
        workload.memory = i % 3 ? MEMORY_USER : MEMORY_BY_RANK;
        add_workload(&workloads, apply_layout(workload, i));
    }
    run_workloads(rank, (ferryConfig_t){.mailboxBytes = (size_t)16 * KIB}, &workloads);
}

/* With few SMs, so that warps specialize, steal work, and batch combine's sends. */
static void test_long_calls(struct rank *rank) {
    struct workload_list workloads = {};
    struct workload workload = get_default_workload();
    workload.tokens_per_rank = (const int[]){301, 290, 5};
    for (int i = 0; i < 6; i++) {
        workload.topk = (const int[]){1, 8, 2}[i % 3];
        workload.hidden = workload.topk == 8 ? 1032 : 24;
        workload.routing = i < 3 ? ROUTING_SKEWED : ROUTING_UNIFORM;
        workload.memory = i < 3 ? MEMORY_BY_RANK : MEMORY_USER;
        workload.sum_weights = i % 2;
        add_workload_variants(&workloads, workload);
    }
    run_workloads(rank, (ferryConfig_t){.sms = 1 + rank->id % 2, .mailboxBytes = (size_t)64 * KIB},
                  &workloads);
}

static const int sm_counts[] = {1, 2, 7};

static void test_group_sm_counts(struct rank *rank) {
    struct workload_list workloads = {};
    struct workload workload = get_default_workload();
    workload.calls_count = true;
    workload.expert_count = 1024;
    workload.token_count = 150;
    add_workload_variants(&workloads, workload);
    for (int i = 0; i < ARRAY_SIZE(sm_counts); i++)
        run_workloads(rank, (ferryConfig_t){.sms = sm_counts[i]}, &workloads);
    run_workloads(rank, (ferryConfig_t){.sms = sm_counts[rank->id]}, &workloads);
}

static void test_per_call_sm_counts(struct rank *rank) {
    create_test_group(rank, (ferryConfig_t){.sms = 4});
    struct workload workload = get_default_workload();
    for (int i = 0; i < 12; i++, workload.seed++) {
        workload.memory = i % 3;
        workload.token_count = i < 6 ? 5 : 300;
        struct batch *batch = begin_batch(rank, apply_layout(workload, i));
        batch->dispatch.sms = sm_counts[(i + rank->id) % ARRAY_SIZE(sm_counts)];
        batch->combine.sms = sm_counts[(i / 2 + 2 * rank->id) % ARRAY_SIZE(sm_counts)];
        run_calls(batch, false);
        end_batch(batch, ALL_ARRAYS);
    }
    rank_destroy_group(rank);
}

static const struct test_case shapes[] = {
    TEST_CASE(test_rank_count, 1),         TEST_CASE(test_rank_count, 2),
    TEST_CASE(test_rank_count, 3),         TEST_CASE(test_rank_count, 8),
    TEST_CASE(test_token_counts, 4),       TEST_CASE(test_row_sizes, 3),
    TEST_CASE(test_expert_counts, 3),      TEST_CASE(test_padding, 4),
    TEST_CASE(test_empty_ranks, 4),        TEST_CASE(test_memory_kinds, 4),
    TEST_CASE(test_smallest_mailboxes, 4), TEST_CASE(test_group_sm_counts, ARRAY_SIZE(sm_counts)),
    TEST_CASE(test_per_call_sm_counts, 4), TEST_CASE(test_long_calls, 3),
};

RUN_ON(host, shapes)
RUN_ON(cuda, shapes)
RUN_ON(vector, shapes)
RUN_SMALL(host, shapes)
RUN_SMALL(cuda, shapes)
RUN_SIMPLE(host, shapes)
RUN_INTERNODE(host, shapes)
RUN_INTERNODE(cuda, shapes)

static const struct test_case many_ranks[] = {
    TEST_CASE(test_rank_count, 33),
    TEST_CASE(test_rank_count, FERRY_MAX_NODE_RANKS),
};

RUN_ON(host, many_ranks)
RUN_ON(cuda, many_ranks)

/* The last of each rank's 32 row segments begins beyond 2^31 values and 2^32 bytes. */
static void test_output_beyond_4_gib(struct rank *rank) {
    struct workload workload = apply_layout(get_default_workload(), 3);
    workload.hidden = 32768;
    workload.expert_count = 64;
    workload.capacity = 2120;
    workload.memory = rank->id ? MEMORY_USER : MEMORY_ARENA;
    create_test_group(rank, (ferryConfig_t){.arenaBytes = batch_get_arena_bytes(rank, &workload)});
    struct batch *batch = begin_batch(rank, workload);
    run_calls(batch, false);
    end_batch(batch, DISPATCH_OUTPUTS | COMBINE_OUTPUTS);
    rank_destroy_group(rank);
}

Test(cuda, wide_offsets) {
    if (count_gpus(false) && get_free_gpu_bytes() < (size_t)20 << 30)
        skip_test("the GPU has less than 20 GiB free");
    static const struct test_case wide_offsets[] = {TEST_CASE(test_output_beyond_4_gib, 2)};
    assert_suite_passes(SUITE(cuda, wide_offsets));
}
