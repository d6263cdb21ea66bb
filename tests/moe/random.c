/* Seeded random combinations of all workload and group parameters. */
#include "cases.h"
#include "tests/support/reference_math.h"

enum { WORKLOADS_PER_GROUP = 14 };

static bool random_one_in(uint64_t *state, int denominator) {
    return !random_below(state, denominator);
}

/* From 1 to 2^bits, roughly log-uniform. */
static int random_size(uint64_t *state, int bits) {
    return 1 + random_below(state, 1 << random_below(state, bits + 1));
}

static void randomize_routing(uint64_t *state, struct workload *workload) {
    workload->token_count = random_size(state, 9);
    workload->has_uneven_tokens = random_one_in(state, 2);
    workload->expert_count = random_size(state, 10);
    workload->topk = random_size(state, 5);
    workload->routing = random_below(state, 4);
    workload->unused_percent = random_one_in(state, 2) ? random_below(state, 60) : 0;
    workload->has_duplicates = random_one_in(state, 3);
    workload->index_type = random_below(state, 2);
    workload->weights = random_one_in(state, 5) ? WEIGHTS_ALL_ONE : WEIGHTS_GIVEN;
}

static void randomize_layout(uint64_t *state, struct workload *workload) {
    workload->layout = random_below(state, 2);
    workload->strided = random_one_in(state, 3);
    workload->alignment = !workload->strided && random_one_in(state, 2) ? random_size(state, 5) : 0;
    workload->skips_padding = workload->alignment && random_one_in(state, 2);
    workload->has_extra_capacity = random_one_in(state, 3);
    workload->clear_unused = random_below(state, ferryClearAll + 1);
    workload->memory = random_below(state, MEMORY_PINNED);
    workload->outputs = random_one_in(state, 3) ? OUTPUTS_RANDOM : OUTPUTS_ALL;
    workload->calls_count = random_one_in(state, 3);
}

static void randomize_rows(uint64_t *state, struct workload *workload) {
    workload->type = random_below(state, ferryFloat4 + 1);
    if (workload->type <= ferryFloat16 && random_one_in(state, 2))
        workload->quantize = 1 + random_below(state, 5);
    if (!workload->quantize && random_one_in(state, 2))
        workload->scale_bytes = random_size(state, 7);
    if (random_one_in(state, 2)) workload->scale_bytes &= ~3;

    ferryDataType_t sent_type =
        workload->quantize ? get_quantized_type(workload->quantize) : workload->type;
    int vector_count = random_size(state, workload->token_count * workload->topk > 500 ? 5 : 10);
    workload->hidden = vector_count * (32 / (int)get_row_byte_count(sent_type, 2));
    workload->special_values = random_one_in(state, 4);
    workload->global_scale = workload->quantize == ferryQuantizeNvfp4 && random_one_in(state, 2);
    workload->sends_scale_columns =
        workload->scale_bytes && workload->scale_bytes % 4 == 0 && random_one_in(state, 2);
    workload->column_major_scales =
        (workload->quantize || workload->scale_bytes) && random_one_in(state, 2);
    workload->backward = workload->layout == ferryByExpert && sent_type <= ferryFloat32 &&
                         !workload->scale_bytes && random_one_in(state, 2);
}

static void randomize_combine(uint64_t *state, struct workload *workload) {
    workload->weighting =
        workload->layout == ferryByExpert ? random_below(state, 3) : ferryUnweighted;
    workload->bias[0] = random_one_in(state, 4);
    workload->bias[1] = random_one_in(state, 4);
    workload->single_reduction = random_one_in(state, 3);
    workload->skips_entries = random_one_in(state, 2);
    workload->sum_weights = random_one_in(state, 3);
    workload->weights_only = workload->sum_weights && random_one_in(state, 5);
    if (workload->type != ferryFloat32 && workload->hidden % 16 == 0 && workload->topk <= 16 &&
        random_one_in(state, 4))
        workload->combine_quantize =
            random_one_in(state, 2) ? ferryQuantizeFp8 : ferryQuantizeMxfp8;
    workload->merges_duplicates = workload->layout == ferryByExpert && !workload->sum_weights &&
                                  !workload->backward && random_one_in(state, 2);
}

static void run_random_workloads(struct rank *rank, int split_depth) {
    uint64_t state = hash_combine(hash_combine(get_test_seed(), rank->rank_count), split_depth);
    struct workload_list workloads = {};
    while (workloads.count < WORKLOADS_PER_GROUP) {
        struct workload workload = {};
        randomize_routing(&state, &workload);
        randomize_layout(&state, &workload);
        randomize_rows(&state, &workload);
        randomize_combine(&state, &workload);
        add_workload(&workloads, workload);
    }
    ferryConfig_t config = {.splitDepth = split_depth};
    if (random_one_in(&state, 2)) config.mailboxBytes = (size_t)16 * KIB * random_size(&state, 4);
    uint64_t rank_state = hash_combine(state, rank->id);
    if (random_one_in(&state, 2)) config.sms = random_size(&rank_state, 3);
    run_workloads(rank, config, &workloads);
}

static void test_random_calls(struct rank *rank) {
    run_random_workloads(rank, 0);
}

static void test_random_split_calls(struct rank *rank) {
    run_random_workloads(rank, 1);
}

static const struct test_case random_shapes[] = {
    TEST_CASE(test_random_calls, 1),       TEST_CASE(test_random_calls, 2),
    TEST_CASE(test_random_calls, 3),       TEST_CASE(test_random_calls, 4),
    TEST_CASE(test_random_calls, 5),       TEST_CASE(test_random_calls, 8),
    TEST_CASE(test_random_split_calls, 1), TEST_CASE(test_random_split_calls, 3),
    TEST_CASE(test_random_split_calls, 6),
};

RUN_ON(host, random_shapes)
RUN_ON(cuda, random_shapes)
RUN_ON(vector, random_shapes)
RUN_SIMPLE(host, random_shapes)
RUN_SIMPLE(cuda, random_shapes)
RUN_INTERNODE(host, random_shapes)
RUN_INTERNODE(cuda, random_shapes)
RUN_INTERNODE(vector, random_shapes)
