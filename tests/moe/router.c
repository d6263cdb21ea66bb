/* ferrySelectExperts, and dispatch with a router. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cases.h"
#include "kernels.h"
#include "kernels/common/portable.h"
#include "tests/support/reference_math.h"
#include "tests/support/router_batch.h"

static struct router_batch *begin_router(struct rank *rank, const struct router_model *model,
                                         int token_count) {
    char context[128];
    snprintf(context, sizeof context, "%s, tokens=%d hidden=%d experts=%d topk=%d sms=%d",
             model->name, token_count, model->router.hidden, model->router.experts,
             model->router.topk, model->router.sms);
    set_test_context(rank, context);
    reset_watchdog();
    return router_batch_create(rank, model, token_count, get_test_seed(), MEMORY_KIND_USER);
}

static void run_and_check(struct router_batch *batch) {
    router_batch_upload(batch);
    CHECK_SUCCESS(router_batch_select(batch));
    EXPECT(router_batch_check(batch) == 0);
}

static void check_model(struct rank *rank, const struct router_model *model, int token_count) {
    struct router_batch *batch = begin_router(rank, model, token_count);
    run_and_check(batch);
    EXPECT(batch->ambiguous_token_count <= 1 + token_count / 20);
    router_batch_destroy(batch);
}

/* DeepSeek-V3's selection, with two slices of which the last ends inside a step. */
static struct router_model get_small_model(void) {
    struct router_model model = router_models[0];
    model.router.hidden = 2104;
    model.router.experts = 72;
    return model;
}

static void test_open_models_match_the_reference(struct rank *rank) {
    for (int i = 0; i < ROUTER_MODEL_COUNT; i++)
        for (int token_count = 3; token_count <= (is_on_gpu(rank) ? 5000 : 40); token_count *= 11)
            check_model(rank, &router_models[i], token_count);
}

static void test_random_shapes_match_the_reference(struct rank *rank) {
    uint64_t state = get_test_seed();
    for (int round = 0; round < (is_on_gpu(rank) ? 300 : 40); round++) {
        struct router_model model = {
            "random", {}, random_below(&state, 2), random_below(&state, 2)};
        ferryRouter_t *router = &model.router;
        int group_size = 1 + (int)random_below(&state, 1 << random_below(&state, 7));
        router->groups = 1 + (int)random_below(&state, 1 << random_below(&state, 7));
        router->topkGroups = 1 + (int)random_below(&state, router->groups);
        router->groupScore = random_below(&state, 2);
        router->experts = router->groups * group_size;
        router->topk =
            1 + (int)random_below(&state, min_u32(router->topkGroups * group_size, FERRY_MAX_TOPK));
        router->hidden = round % 4 ? 8 + 8 * (int)random_below(&state, 1 << round % 10) : 0;
        router->dataType = random_below(&state, router->hidden ? 2 : 3);
        router->biasInDataType = (int)random_below(&state, 2);
        router->selectionBiasInDataType = (int)random_below(&state, 2);
        router->scoring = random_below(&state, 3);
        router->renormalize = (int)random_below(&state, 2);
        router->scale = (float)random_below(&state, 4) / 2;
        router->indexType = random_below(&state, 2);
        router->sms = (int)random_below(&state, 9);
        check_model(rank, &model, (int)random_below(&state, 2 << random_below(&state, 7)));
    }
}

static void test_limits_of_the_shape(struct rank *rank) {
    static const ferryRouter_t routers[] = {
        {.hidden = 8, .experts = 1, .topk = 1},
        {.hidden = 8, .experts = FERRY_MAX_TOPK, .topk = FERRY_MAX_TOPK, .renormalize = 1},
        {.hidden = 24, .experts = FERRY_MAX_EXPERTS, .topk = FERRY_MAX_TOPK, .sms = 1},
        {.experts = FERRY_MAX_EXPERTS, .topk = 3, .groups = 256, .topkGroups = 2, .sms = 1},
        {.hidden = 16384, .experts = 9, .topk = 2, .dataType = ferryFloat16},
        {.hidden = 18440, .experts = 9, .topk = 2},
    };
    for (int i = 0; i < ARRAY_SIZE(routers); i++)
        for (int token_count = 16; token_count <= 17; token_count++)
            check_model(rank, &(struct router_model){"limit", routers[i], true, true}, token_count);
}

/* The batch sizes and SM counts select every tile. */
static void test_bits_do_not_depend_on_batch_or_sms(struct rank *rank) {
    enum { TOKEN_COUNT = 140 };
    static const struct {
        int first_token, token_count, sm_count;
    } calls[] = {{0, 1, 0},  {139, 1, 0}, {5, 16, 1},  {3, 17, 0},
                 {7, 64, 4}, {9, 100, 8}, {0, 140, 1}, {12, 128, 2}};
    struct router_model model = get_small_model();
    struct router_batch *whole = begin_router(rank, &model, TOKEN_COUNT);
    struct router_batch *part = begin_router(rank, &model, TOKEN_COUNT);
    run_and_check(whole);
    for (int i = 0; i < ARRAY_SIZE(calls); i++) {
        size_t first_token = calls[i].first_token;
        part->router.input =
            (const char *)whole->router.input + 2 * first_token * model.router.hidden;
        part->router.tokens = calls[i].token_count;
        part->router.sms = calls[i].sm_count;
        router_batch_upload(part);
        CHECK_SUCCESS(router_batch_select(part));
        router_batch_download(part);
        for (int id = ROUTER_INDICES; id <= ROUTER_LOGITS; id++) {
            size_t row_bytes = whole->buffers[id].array.row_bytes;
            EXPECT(!memcmp(part->host_copies[id],
                           (char *)whole->host_copies[id] + first_token * row_bytes,
                           calls[i].token_count * row_bytes));
        }
    }
    router_batch_destroy(part);
    router_batch_destroy(whole);
}

static void test_host_selects_the_same_bits_from_the_same_logits(struct rank *rank) {
    enum { TOKEN_COUNT = 64, TOPK = 8 };
    for (ferryScoring_t scoring = ferrySoftmax; scoring <= ferrySqrtSoftplus; scoring++) {
        struct router_model model = router_models[0];
        model.router.hidden = 64, model.router.scoring = scoring, model.router.renormalize = 0;
        struct router_batch *batch = begin_router(rank, &model, TOKEN_COUNT);
        run_and_check(batch);
        int64_t indices[TOKEN_COUNT * TOPK];
        uint32_t weight_bits[TOKEN_COUNT * TOPK];
        ferryRouter_t router = model.router;
        router.size = sizeof router, router.tokens = TOKEN_COUNT;
        router.hidden = 0, router.dataType = ferryFloat32;
        router.input = batch->host_copies[ROUTER_LOGITS];
        router.selectionBias = batch->host_copies[ROUTER_SELECTION_BIAS];
        router.indices = indices, router.weights = (float *)weight_bits;
        CHECK_SUCCESS(ferrySelectExperts(ferryBackendHost, &router, nullptr));
        EXPECT(!memcmp(indices, batch->host_copies[ROUTER_INDICES], sizeof indices));
        EXPECT(!memcmp(weight_bits, batch->host_copies[ROUTER_WEIGHTS], sizeof weight_bits));
        router_batch_destroy(batch);
    }
}

static struct router_batch *begin_with_logits(struct rank *rank, ferryRouter_t router,
                                              int token_count) {
    router.dataType = ferryFloat32;
    return begin_router(rank, &(struct router_model){"logits", .router = router}, token_count);
}

static bool has_indices(const struct router_batch *batch, size_t token, const int64_t *expected) {
    size_t row_bytes = batch->buffers[ROUTER_INDICES].array.row_bytes;
    return !memcmp((char *)batch->host_copies[ROUTER_INDICES] + token * row_bytes, expected,
                   row_bytes);
}

static void test_lowest_index_wins_a_tie(struct rank *rank) {
    enum { EXPERT_COUNT = 192 };
    for (int topk_groups = 0; topk_groups <= 2; topk_groups += 2) {
        struct router_batch *batch = begin_with_logits(
            rank,
            (ferryRouter_t){
                .experts = EXPERT_COUNT, .topk = 5, .groups = 3, .topkGroups = topk_groups},
            4);
        float (*logits)[EXPERT_COUNT] = batch->host_copies[ROUTER_INPUT];
        for (int expert = 0; expert < EXPERT_COUNT; expert++) {
            logits[0][expert] = expert % 2 ? 0.0f : -0.0f;
            logits[1][expert] = expert % 32 == 7; /* all in one lane of a GPU */
            logits[2][expert] = expert == 3 || expert == 70 || expert == 128 || expert == 160;
            logits[3][expert] = expert == 191 ? 0 : -INFINITY;
        }
        run_and_check(batch);
        EXPECT(has_indices(batch, 0, (int64_t[]){0, 1, 2, 3, 4}));
        EXPECT(has_indices(batch, 1, (int64_t[]){7, 39, 71, 103, topk_groups ? 0 : 135}));
        EXPECT(has_indices(batch, 2,
                           topk_groups ? (int64_t[]){3, 128, 160, 0, 1}
                                       : (int64_t[]){3, 70, 128, 160, 0}));
        EXPECT(has_indices(batch, 3, (int64_t[]){191, 0, 1, 2, 3}));
        router_batch_destroy(batch);
    }
}

static void test_scores_of_extreme_logits(struct rank *rank) {
    enum { TOKEN_COUNT = 64, EXPERT_COUNT = 32 };
    for (int variant = 0; variant < 6; variant++) {
        struct router_batch *batch = begin_with_logits(rank,
                                                       (ferryRouter_t){.experts = EXPERT_COUNT,
                                                                       .topk = EXPERT_COUNT,
                                                                       .scoring = variant % 3,
                                                                       .renormalize = variant / 3},
                                                       TOKEN_COUNT);
        float (*logits)[EXPERT_COUNT] = batch->host_copies[ROUTER_INPUT];
        for (int token = 0; token < TOKEN_COUNT; token++)
            for (int expert = 0; expert < EXPERT_COUNT; expert++)
                logits[token][expert] = ldexpf(logits[token][expert], 2 * (token - 8));
        logits[0][5] = INFINITY, logits[1][5] = -INFINITY;
        for (int expert = 0; expert < EXPERT_COUNT; expert++) logits[2][expert] = -INFINITY;
        run_and_check(batch);
        router_batch_destroy(batch);
    }
}

static void test_nan_and_padding_tokens_select_no_expert(struct rank *rank) {
    static const int64_t no_experts[] = {-1, -1, -1, -1, -1, -1, -1, -1};
    for (int token_count = 6; token_count < 100; token_count *= 6) {
        struct router_model model = get_small_model();
        struct router_batch *batch = begin_router(rank, &model, token_count);
        uint16_t *input = batch->host_copies[ROUTER_INPUT];
        reference_narrow(ferryBfloat16, &(float){NAN}, &input[2 * model.router.hidden - 1], 1);
        reference_narrow(ferryBfloat16, &(float){NAN}, &input[3L * model.router.hidden], 1);
        batch->router.validTokens = batch->buffers[ROUTER_VALID_TOKENS].data;
        const int32_t valid_counts[] = {INT32_MAX, 5, 0, -1};
        for (int i = 0; i < ARRAY_SIZE(valid_counts); i++) {
            *(int32_t *)batch->host_copies[ROUTER_VALID_TOKENS] = valid_counts[i];
            run_and_check(batch);
            for (int token = 0; token < token_count; token++)
                EXPECT(has_indices(batch, token, no_experts) ==
                       (token == 1 || token == 3 || token >= valid_counts[i]));
        }
        router_batch_destroy(batch);
    }
}

static void test_given_indices_replace_the_selection(struct rank *rank) {
    for (ferryScoring_t scoring = ferrySoftmax; scoring <= ferrySqrtSoftplus; scoring++) {
        struct router_model model = get_small_model();
        model.router.scoring = scoring;
        struct router_batch *batch = begin_router(rank, &model, 5);
        int64_t *given_indices = batch->host_copies[ROUTER_GIVEN_INDICES];
        for (int entry = 0; entry < 5 * model.router.topk; entry++)
            given_indices[entry] = entry * 13 % model.router.experts;
        given_indices[1] = -1, given_indices[9] = model.router.experts,
        given_indices[20] = 1L << 32;
        batch->router.givenIndices = batch->buffers[ROUTER_GIVEN_INDICES].data;
        run_and_check(batch);
        EXPECT(has_indices(batch, 0, given_indices));
        router_batch_destroy(batch);
    }
}

#define EXPECT_REJECTED(field, value, substring)                                       \
    do {                                                                               \
        ferryRouter_t router = batch->router;                                          \
        router.field = (value);                                                        \
        EXPECT_ERROR(ferrySelectExperts(rank->device->backend, &router, rank->stream), \
                     ferryInvalidArgument, substring);                                 \
    } while (0)

static void test_invalid_arguments_are_named(struct rank *rank) {
    struct router_model model = get_small_model();
    struct router_batch *batch = begin_router(rank, &model, 2);
    EXPECT_REJECTED(size, 0, "router.size");
    EXPECT_REJECTED(tokens, -1, "router.tokens is -1");
    EXPECT_REJECTED(tokens, 3, "router.workspaceBytes");
    EXPECT_REJECTED(hidden, 12, "multiple of 8");
    EXPECT_REJECTED(hidden, 0, "router.weight is set");
    EXPECT_REJECTED(experts, FERRY_MAX_EXPERTS + 1, "router.experts");
    EXPECT_REJECTED(topk, FERRY_MAX_TOPK + 1, "router.topk");
    EXPECT_REJECTED(groups, 7, "multiple of router.groups");
    EXPECT_REJECTED(groups, 72, "only 4 of the 72 experts");
    EXPECT_REJECTED(topkGroups, 9, "router.topkGroups");
    EXPECT_REJECTED(dataType, ferryFloat32, "router.dataType");
    EXPECT_REJECTED(scale, NAN, "router.scale");
    EXPECT_REJECTED(sms, -1, "router.sms");
    EXPECT_REJECTED(weight, nullptr, "router.weight is NULL");
    EXPECT_REJECTED(input, (const char *)batch->router.input + 2, "not aligned to 16");
    EXPECT_REJECTED(weights, nullptr, "router.weights is NULL");
    EXPECT_REJECTED(workspace, nullptr, "router.workspace is NULL");
    if (is_on_gpu(rank)) EXPECT_REJECTED(input, batch->host_copies[ROUTER_INPUT], "nor pinned");
    EXPECT_ERROR(ferrySelectExperts(ferryBackendHost, nullptr, nullptr), ferryInvalidArgument,
                 "router is NULL");
    router_batch_destroy(batch);
}

/* Loads from pinned memory lag far behind the arithmetic, more so beside other PCIe traffic. Each
 * replay has other inputs, and reuses the workspace. */
static void test_replays_with_slow_loads(struct rank *rank) {
#if FERRY_CUDA
    enum { TRAFFIC_BYTES = 16 * MIB };
    const struct device *device = rank->device;
    void *traffic = device->allocate(TRAFFIC_BYTES, true);
    ferryStream_t traffic_stream = device->stream_create();
    struct router_model model = get_small_model();
    for (int token_count = 5; token_count < 3000; token_count *= 8) {
        model.router.sms = token_count > 1000 ? 16 : 32;
        struct router_batch *batch =
            router_batch_create(rank, &model, token_count, get_test_seed(), MEMORY_KIND_PINNED);
        device->capture_begin(rank->stream);
        for (int i = 0; i < 3; i++) CHECK_SUCCESS(router_batch_select(batch));
        graph_t graph = device->capture_end(rank->stream);
        for (int replay = 0; replay < 4; replay++) {
            uint16_t *input = batch->host_copies[ROUTER_INPUT];
            for (int i = replay; i < token_count * model.router.hidden; i += 3) input[i] ^= 0x8000;
            router_batch_upload(batch);
            EXPECT(launch_store_stress(traffic, TRAFFIC_BYTES, traffic_stream));
            device->graph_launch(graph, rank->stream);
            EXPECT(router_batch_check(batch) == 0);
            reset_watchdog();
        }
        device->graph_destroy(graph);
        router_batch_destroy(batch);
    }
    device->synchronize(traffic_stream);
    device->stream_destroy(traffic_stream);
    device->release(traffic, TRAFFIC_BYTES, true);
#else
    (void)rank;
#endif
}

static uint64_t dispatch_with_router(struct batch *batch, struct router_batch *router_batch,
                                     bool is_fused, bool is_split) {
    router_batch_upload(router_batch);
    batch_reset(batch, DISPATCH_OUTPUTS);
    attach_router(batch, router_batch, is_fused);
    synchronize_ranks(batch->rank);
    if (!is_fused) CHECK_SUCCESS(router_batch_select(router_batch));
    CHECK_SUCCESS(wait_for_result(batch->rank, run_dispatch(batch, is_split)));
    synchronize_ranks(batch->rank);
    EXPECT(router_batch_check(router_batch) == 0);
    return hash_dispatch_outputs(batch);
}

static void test_dispatch_with_a_router_equals_the_two_calls(struct rank *rank) {
    static const int token_counts[][2] = {{1, 1}, {16, 0}, {5, 70}, {32, 9}};
    struct router_model model = get_small_model();
    model.router.hidden = 1184;
    struct workload workload = get_default_workload();
    workload.token_count = 70, workload.hidden = model.router.hidden;
    workload.expert_count = model.router.experts, workload.topk = model.router.topk;
    workload.capacity = 2L * workload.token_count * workload.topk;
    ferryConfig_t config = {.arenaBytes = (size_t)16 * MIB};
    workload_configure_split(&workload, 1, &config);
    create_test_group(rank, config);
    for (int i = 0; i < 2 * ARRAY_SIZE(token_counts); i++) {
        workload = apply_layout(workload, i % 2);
        workload.tokens_per_rank = token_counts[i / 2];
        workload.quantize = i % 3 ? ferryQuantizeFp8 : ferryQuantizeNone;
        struct batch *batch = begin_batch(rank, workload);
        uint64_t poison_hash = hash_dispatch_outputs(batch);
        struct router_batch *router_batch = begin_router(rank, &model, batch->route.tokens);
        uint64_t expected_hash = dispatch_with_router(batch, router_batch, false, false);
        EXPECT(expected_hash != poison_hash);
        EXPECT(dispatch_with_router(batch, router_batch, true, false) == expected_hash);
        EXPECT(dispatch_with_router(batch, router_batch, true, true) == expected_hash);
        router_batch->router.topk--;
        EXPECT_ERROR(batch_dispatch(batch), ferryInvalidArgument, "but the dispatch has");
        batch->dispatch.keptRoute = 1;
        EXPECT_ERROR(batch_dispatch(batch), ferryInvalidArgument, "with args.router");
        router_batch_destroy(router_batch);
        end_batch(batch, 0);
    }
    rank_destroy_group(rank);
}

static const struct test_case router[] = {
    TEST_CASE(test_random_shapes_match_the_reference, 1),
    TEST_CASE(test_limits_of_the_shape, 1),
    TEST_CASE(test_bits_do_not_depend_on_batch_or_sms, 1),
    TEST_CASE(test_host_selects_the_same_bits_from_the_same_logits, 1, GPU_BACKENDS),
    TEST_CASE(test_lowest_index_wins_a_tie, 1),
    TEST_CASE(test_scores_of_extreme_logits, 1),
    TEST_CASE(test_nan_and_padding_tokens_select_no_expert, 1),
    TEST_CASE(test_given_indices_replace_the_selection, 1),
    TEST_CASE(test_invalid_arguments_are_named, 1),
    TEST_CASE(test_replays_with_slow_loads, 1, GPU_BACKENDS),
    TEST_CASE(test_dispatch_with_a_router_equals_the_two_calls, 2),
    TEST_CASE(test_dispatch_with_a_router_equals_the_two_calls, 2, .nodes = "ab"),
};

/* A separate suite, since these shapes are too large for the emulator. */
static const struct test_case router_of_models[] = {
    TEST_CASE(test_open_models_match_the_reference, 1),
};

RUN_ON(host, router)
RUN_ON(cuda, router)
RUN_ON(vector, router)
RUN_ON(host, router_of_models)
RUN_ON(cuda, router_of_models)
