/* Row contents: number formats, scales, combine's arithmetic and the backward pass. */
#include "cases.h"
#include "tests/support/reference_math.h"

static void test_published_models(struct rank *rank) {
    static const struct {
        int hidden, expert_count, topk;
        enum routing routing;
    } models[] = {
        {7168, 256, 8, ROUTING_GROUPED},  /* DeepSeek-V3 */
        {4096, 256, 6, ROUTING_UNIFORM},  /* DeepSeek-V4-Flash */
        {7168, 384, 8, ROUTING_UNIFORM},  /* Kimi K2 */
        {3584, 896, 16, ROUTING_UNIFORM}, /* Kimi K3 */
        {2048, 128, 8, ROUTING_UNIFORM},  /* Qwen3 30B */
        {4096, 128, 8, ROUTING_SKEWED},   /* Qwen3 235B */
        {4096, 512, 10, ROUTING_UNIFORM}, /* Qwen3.5-397B */
        {2880, 32, 4, ROUTING_UNIFORM},   /* gpt-oss 20B */
        {2880, 128, 4, ROUTING_SKEWED},   /* gpt-oss 120B */
        {5120, 16, 1, ROUTING_UNIFORM},   /* Llama 4 Scout */
        {5120, 128, 1, ROUTING_UNIFORM},  /* Llama 4 Maverick */
        {4096, 8, 2, ROUTING_UNIFORM},    /* Mixtral 8x7B */
        {5120, 160, 8, ROUTING_UNIFORM},  /* GLM-4.5 */
        {6144, 256, 8, ROUTING_UNIFORM},  /* GLM-5 */
        {2816, 128, 8, ROUTING_UNIFORM},  /* Gemma 4 26B */
        {2688, 128, 6, ROUTING_UNIFORM},  /* Nemotron 3 Nano */
        {1024, 512, 22, ROUTING_UNIFORM}, /* Nemotron 3 Super */
        {2048, 512, 22, ROUTING_UNIFORM}, /* Nemotron 3 Ultra */
    };
    struct workload_list workloads = {};
    for (int i = 0; i < ARRAY_SIZE(models); i++) {
        struct workload workload = {.hidden = models[i].hidden,
                                    .expert_count = models[i].expert_count,
                                    .topk = models[i].topk,
                                    .routing = models[i].routing,
                                    .memory = i % 3};
        struct workload prefill = workload, decode = apply_layout(workload, 3);
        prefill.token_count = is_on_gpu(rank) ? 96 : 12;
        add_workload(&workloads, apply_layout(prefill, i % 2));
        decode.token_count = 4;
        decode.quantize = ferryQuantizeFp8;
        decode.column_major_scales = true;
        add_workload(&workloads, decode);
    }
    run_workloads(rank, (ferryConfig_t){}, &workloads);
}

static void test_quantization_formats(struct rank *rank) {
    static const int hidden_sizes[] = {32, 160, 2880, 7168};
    struct workload_list workloads = {};
    struct workload workload = get_default_workload();
    uint64_t state = get_test_seed();
    for (workload.quantize = ferryQuantizeFp8; workload.quantize <= ferryQuantizeNvfp4;
         workload.quantize++) {
        for (int i = 0; i < 3 * ARRAY_SIZE(hidden_sizes); i++) {
            workload.hidden = hidden_sizes[i / 3];
            /* Ends in half of an MXFP8 block, which is not a valid NVFP4 row size. */
            if (workload.hidden == 160 && workload.quantize != ferryQuantizeNvfp4)
                workload.hidden += 16;
            workload.type = i % 2 ? ferryFloat16 : ferryBfloat16;
            workload.special_values = i % 3;
            workload.token_count = random_below(&state, 3) ? 50 : 2;
            workload.column_major_scales = random_below(&state, 2);
            workload.global_scale =
                workload.quantize == ferryQuantizeNvfp4 && random_below(&state, 3);
            workload.alignment = 4 * random_below(&state, 2);
            workload.memory = random_below(&state, 2) ? MEMORY_ARENA : MEMORY_USER;
            add_workload(&workloads, apply_layout(workload, random_below(&state, LAYOUT_COUNT)));
        }
    }
    run_workloads(rank, (ferryConfig_t){}, &workloads);
}

static void test_prequantized_rows(struct rank *rank) {
    struct workload_list workloads = {};
    struct workload workload = get_default_workload();
    workload.token_count = 21;
    for (ferryQuantize_t format = ferryQuantizeFp8Pow2; format <= ferryQuantizeNvfp4; format++) {
        for (int i = 0; i < 2 * LAYOUT_COUNT; i++) {
            workload.hidden = i % 3 ? 2880 : 1024;
            workload.type = get_quantized_type(format);
            workload.scale_bytes = get_quantized_scale_bytes(format, workload.hidden);
            workload.sends_scale_columns = workload.scale_bytes % 4 == 0 && (i + format) % 2;
            workload.column_major_scales = i >= LAYOUT_COUNT;
            workload.memory = (i + format) % 3 ? MEMORY_ARENA : MEMORY_USER;
            add_workload(&workloads, apply_layout(workload, i));
        }
    }
    run_workloads(rank, (ferryConfig_t){}, &workloads);
}

static void test_skipped_padding(struct rank *rank) {
    struct workload_list workloads = {};
    struct workload workload = get_default_workload();
    workload.alignment = 16;
    workload.skips_padding = workload.has_extra_capacity = true;
    workload.quantize = ferryQuantizeFp8;
    for (workload.token_count = 1; workload.token_count < 100; workload.token_count *= 70) {
        add_workload_variants(&workloads, workload);
        workload.clear_unused = ferryClearAll;
        workload.column_major_scales = true;
    }
    run_unsplit_and_split(rank, workloads, 0);
}

static void test_combine_arithmetic(struct rank *rank) {
    struct workload_list workloads = {};
    struct workload workload = get_default_workload();
    workload.topk = 8;
    workload.has_duplicates = true;
    workload.unused_percent = 10;
    for (workload.type = ferryBfloat16; workload.type <= ferryFloat32; workload.type++) {
        for (int i = 0; i < 16; i++) {
            workload.layout = i % 4 ? ferryByExpert : ferryByRank;
            workload.weighting = i % 4 ? i % 4 - 1 : ferryUnweighted;
            workload.memory = i & 4 ? MEMORY_USER : MEMORY_ARENA;
            workload.special_values = i & 8;
            workload.bias[0] = (i + workload.type) % 3 == 0;
            workload.bias[1] = (i + workload.type) % 5 < 2;
            workload.weights = i % 7 == 6 ? WEIGHTS_ALL_ONE : WEIGHTS_GIVEN;
            add_workload(&workloads, workload);
        }
    }
    run_workloads(rank, (ferryConfig_t){}, &workloads);
}

static void test_router_gradients(struct rank *rank) {
    struct workload_list workloads = {};
    struct workload workload = get_default_workload();
    workload.sum_weights = workload.has_duplicates = true;
    workload.unused_percent = 20;
    add_workload_variants(&workloads, workload);
    workload.weights_only = true;
    add_workload_variants(&workloads, workload);
    run_workloads(rank, (ferryConfig_t){}, &workloads);
}

static void test_weighted_dispatch(struct rank *rank) {
    static const int hidden_sizes[] = {8, 264, 7168};
    struct workload_list workloads = {};
    struct workload workload = get_default_workload();
    workload.backward = workload.has_duplicates = true;
    workload.token_count = 20;
    for (int i = 0; i < 18; i++) {
        workload.type = i % 3;
        workload.hidden = hidden_sizes[i / 6];
        workload.memory = i % 2 ? MEMORY_USER : MEMORY_ARENA;
        workload.special_values = i % 5 == 4;
        workload.alignment = 8;
        add_workload(&workloads, apply_layout(workload, i % 4 ? 1 : 3));
    }
    run_workloads(rank, (ferryConfig_t){}, &workloads);
}

static void run_with_cached_route(const struct batch *forward, struct workload workload) {
    workload.row_set++;
    struct batch *batch = begin_batch(forward->rank, workload);
    reuse_route(batch, forward);
    run_calls(batch, false);
    end_batch(batch, ALL_ARRAYS);
}

/* Each step expects the weights that the previous step must have stored in the route table. */
static void run_cached_route_variants(const struct batch *forward) {
    struct workload workload = forward->reference.plan.workload;
    workload.weights = WEIGHTS_CACHED;
    workload.backward = workload.layout == ferryByExpert;
    workload.sum_weights = true;
    run_with_cached_route(forward, workload);

    workload.hidden = 72;
    workload.type = ferryFloat32;
    workload.memory = MEMORY_BY_RANK;
    workload.weights = WEIGHTS_GIVEN;
    workload.weight_set++;
    run_with_cached_route(forward, workload);

    workload.weights = WEIGHTS_CACHED;
    if (workload.layout == ferryByExpert) {
        workload.weighting = ferryGivenWeights;
        run_with_cached_route(forward, workload);
        workload.weighting = ferryRouteWeights;
        workload.weight_set++;
    }
    run_with_cached_route(forward, workload);
}

static void test_cached_routes(struct rank *rank) {
    create_test_group(rank, (ferryConfig_t){});
    enum { ROUTE_COUNT = 2 * LAYOUT_COUNT };
    struct batch *forwards[ROUTE_COUNT];
    struct workload workload = get_default_workload();
    workload.has_duplicates = true;
    workload.unused_percent = 10;
    workload.alignment = 4;
    for (int i = 0; i < ROUTE_COUNT; i++, workload.seed++) {
        workload.has_uneven_tokens = i % 3 == 0;
        workload.memory = i < LAYOUT_COUNT ? MEMORY_ARENA : MEMORY_USER;
        forwards[i] = begin_batch(rank, apply_layout(workload, i));
        run_calls(forwards[i], false);
        synchronize_ranks(rank);
    }
    for (int i = ROUTE_COUNT; i--;) {
        run_cached_route_variants(forwards[i]);
        end_batch(forwards[i], ALL_ARRAYS);
    }
    rank_destroy_group(rank);
}

static const struct test_case formats[] = {
    TEST_CASE(test_published_models, 8),  TEST_CASE(test_quantization_formats, 3),
    TEST_CASE(test_prequantized_rows, 3), TEST_CASE(test_combine_arithmetic, 4),
    TEST_CASE(test_router_gradients, 4),  TEST_CASE(test_weighted_dispatch, 3),
    TEST_CASE(test_cached_routes, 4),     TEST_CASE(test_skipped_padding, 3),
};

RUN_ON(host, formats)
RUN_ON(cuda, formats)
RUN_ON(vector, formats)
RUN_SMALL(host, formats)
RUN_SMALL(cuda, formats)
RUN_INTERNODE(host, formats)
RUN_INTERNODE(cuda, formats)
