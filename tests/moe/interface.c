/* Argument validation, settings, the arena allocator and group queries. */
#include <stdlib.h>
#include <string.h>

#include "cases.h"

/* Applies `change` to a copy of the batch, and expects an error that names `argument`. */
#define EXPECT_REJECTED(call, change, argument)                             \
    do {                                                                    \
        struct batch invalid_batch = *batch;                                \
        invalid_batch.change;                                               \
        EXPECT_ERROR(call(&invalid_batch), ferryInvalidArgument, argument); \
    } while (0)

static void *offset_pointer(const void *pointer, int bytes) {
    return (char *)pointer + bytes;
}

static void check_invalid_routes(const struct batch *batch) {
    EXPECT_REJECTED(batch_dispatch, route.size = 0, "size");
    EXPECT_REJECTED(batch_dispatch, route.tokens = -1, "tokens");
    EXPECT_REJECTED(batch_dispatch, route.tokens = FERRY_MAX_TOKENS + 1, "tokens");
    EXPECT_REJECTED(batch_dispatch, route.topk = 0, "topk");
    EXPECT_REJECTED(batch_dispatch, route.topk = FERRY_MAX_TOPK + 1, "topk");
    EXPECT_REJECTED(batch_dispatch, route.experts = 0, "experts");
    EXPECT_REJECTED(batch_dispatch, route.experts = FERRY_MAX_EXPERTS + 1, "experts");
    EXPECT_REJECTED(batch_dispatch, route.layout = 3, "layout");
    EXPECT_REJECTED(batch_dispatch, route.alignment = -1, "alignment");
    EXPECT_REJECTED(batch_dispatch, route.alignment = 65537, "alignment");
    EXPECT_REJECTED(batch_dispatch, route.capacity = -1, "capacity");
    EXPECT_REJECTED(batch_dispatch, route.capacity = 1LL << 31, "capacity");
    EXPECT_REJECTED(batch_dispatch, route.table = nullptr, "table");
    EXPECT_REJECTED(batch_dispatch, route.table = offset_pointer(batch->route.table, 8), "table");
    EXPECT_REJECTED(batch_dispatch, route.tableBytes--, "tableBytes");
    EXPECT_REJECTED(batch_combine, route.table = nullptr, "table");
    EXPECT_REJECTED(batch_count, route.topk = 0, "topk");
}

static void check_invalid_count_args(const struct batch *batch) {
    EXPECT_REJECTED(batch_count, count.size = 8, "size");
    EXPECT_REJECTED(batch_count, count.indices = nullptr, "indices");
    EXPECT_REJECTED(batch_count, count.indexType = 2, "indexType");
    EXPECT_REJECTED(batch_count, count.local = 1, "local");
    EXPECT_REJECTED(batch_count,
                    count.tokensPerRank = offset_pointer(batch->count.tokensPerRank, 2),
                    "tokensPerRank");
}

static void check_invalid_dispatch_args(const struct batch *batch) {
    const ferryDispatchArgs_t *args = &batch->dispatch;
    EXPECT_REJECTED(batch_dispatch, dispatch.size = 0, "size");
    EXPECT_REJECTED(batch_dispatch, dispatch.hidden = 0, "hidden");
    EXPECT_REJECTED(batch_dispatch, dispatch.hidden = 12, "hidden");
    EXPECT_REJECTED(batch_dispatch, dispatch.hidden = FERRY_MAX_ROW_BYTES, "hidden");
    EXPECT_REJECTED(batch_dispatch, dispatch.dataType = 5, "dataType");
    EXPECT_REJECTED(batch_dispatch, dispatch.tokens = nullptr, "tokens");
    EXPECT_REJECTED(batch_dispatch, dispatch.tokens = offset_pointer(args->tokens, 8), "tokens");
    EXPECT_REJECTED(batch_dispatch, dispatch.indices = nullptr, "indices");
    EXPECT_REJECTED(batch_dispatch, dispatch.indices = offset_pointer(args->indices, 4), "indices");
    EXPECT_REJECTED(batch_dispatch, dispatch.keptRoute = 1, "indices");
    EXPECT_REJECTED(batch_dispatch, dispatch.weights = offset_pointer(args->weights, 1), "weights");
    EXPECT_REJECTED(batch_dispatch, dispatch.scaleBytes = -4, "scaleBytes");
    EXPECT_REJECTED(batch_dispatch, dispatch.scaleBytes = 4, "scales");
    EXPECT_REJECTED(batch_dispatch, dispatch.quantize = 6, "quantize");
    EXPECT_REJECTED(batch_dispatch, dispatch.recvRows = nullptr, "recvRows");
    EXPECT_REJECTED(batch_dispatch, dispatch.recvRows = offset_pointer(args->recvRows, 4),
                    "recvRows");
    EXPECT_REJECTED(batch_dispatch, dispatch.recvSources = offset_pointer(args->recvSources, 4),
                    "recvSources");
    EXPECT_REJECTED(batch_dispatch, dispatch.expertTotals = args->recvIndices, "expertTotals");
    EXPECT_REJECTED(batch_dispatch, dispatch.weighted = 1, "weighted");
    EXPECT_REJECTED(batch_dispatch, dispatch.sms = -1, "sms");
    EXPECT_REJECTED(batch_dispatch, dispatch.clearUnused = 3, "clearUnused");
    EXPECT_REJECTED(batch_dispatch, dispatch.maxTokens = batch->route.tokens - 1, "maxTokens");
    EXPECT_REJECTED(batch_dispatch, dispatch.split = &(ferryBatch_t){}, "splitDepth");
    if (!is_on_gpu(batch->rank)) return; /* the host ignores events */
    EXPECT_REJECTED(batch_dispatch, dispatch.events.waitCount = -1, "waitCount");
    EXPECT_REJECTED(batch_dispatch, dispatch.events.waitCount = 1, "wait");
}

static void check_invalid_quantize_args(const struct batch *valid_batch) {
    struct batch quantizing = *valid_batch, *batch = &quantizing;
    quantizing.dispatch.quantize = ferryQuantizeNvfp4;
    EXPECT_REJECTED(batch_dispatch, dispatch.hidden = 48, "hidden");
    EXPECT_REJECTED(batch_dispatch, dispatch.dataType = ferryFloat32, "dataType");
    EXPECT_REJECTED(batch_dispatch, dispatch.scaleBytes = 4, "scaleBytes");
}

static void check_invalid_combine_args(const struct batch *batch) {
    const ferryCombineArgs_t *args = &batch->combine;
    EXPECT_REJECTED(batch_combine, combine.size = 0, "size");
    EXPECT_REJECTED(batch_combine, combine.hidden = -8, "hidden");
    EXPECT_REJECTED(batch_combine, combine.hidden = 4, "hidden");
    EXPECT_REJECTED(batch_combine, combine.dataType = ferryFloat8, "dataType");
    EXPECT_REJECTED(batch_combine, combine.rows = nullptr, "rows");
    EXPECT_REJECTED(batch_combine, combine.tokens = nullptr, "tokens");
    EXPECT_REJECTED(batch_combine, combine.bias[1] = offset_pointer(args->rows, 2), "bias");
    EXPECT_REJECTED(batch_combine, combine.weighting = ferryRouteWeights, "weighting");
    EXPECT_REJECTED(batch_combine, combine.weighting = 3, "weighting");
    EXPECT_REJECTED(batch_combine, combine.sumWeights = 1, "Weights");
    EXPECT_REJECTED(batch_combine, combine.indices = args->rows, "indices");
    EXPECT_REJECTED(batch_combine, combine.indexType = 2, "indexType");
    EXPECT_REJECTED(batch_combine, combine.sms = -1, "sms");
}

static void check_null_arguments(const struct batch *batch) {
    ferryGroup_t group = batch->rank->group;
    ferryResult_t invalid = ferryInvalidArgument;
    ferryLink_t link;
    EXPECT_ERROR(ferryDispatch(nullptr, &batch->route, &batch->dispatch, nullptr), invalid,
                 "group");
    EXPECT_ERROR(ferryDispatch(group, nullptr, &batch->dispatch, nullptr), invalid, "route");
    EXPECT_ERROR(ferryCombine(group, &batch->route, nullptr, nullptr), invalid, "args");
    EXPECT_ERROR(ferryBarrier(nullptr, 0, nullptr, nullptr), invalid, "group");
    EXPECT_ERROR(ferryRouteGetBytes(group, &batch->route, nullptr), invalid, "bytes");
    EXPECT_ERROR(ferryGroupGetInfo(group, &(ferryGroupInfo_t){}), invalid, "size");
    EXPECT_ERROR(ferryGroupGetLink(group, batch->rank->rank_count, &link), invalid, "peer");
    EXPECT_ERROR(ferryMemAlloc(group, 1, nullptr), invalid, "pointer");
}

/* Only rank 0 makes the invalid calls, so the ranks would desynchronize if any were launched. */
static void test_invalid_arguments(struct rank *rank) {
    create_test_group(rank, (ferryConfig_t){});
    struct workload workload = get_default_workload();
    workload.calls_count = true;
    struct batch *batch = begin_batch(rank, workload);
    if (!rank->id) {
        check_invalid_routes(batch);
        check_invalid_count_args(batch);
        check_invalid_dispatch_args(batch);
        check_invalid_quantize_args(batch);
        check_invalid_combine_args(batch);
        check_null_arguments(batch);
    }
    run_calls(batch, false);
    end_batch(batch, ALL_ARRAYS);
    rank_destroy_group(rank);
}

static void test_use_after_destroy(struct rank *rank) {
    create_test_group(rank, (ferryConfig_t){});
    ferryGroup_t destroyed_group = rank->group;
    rank_destroy_group(rank);
    create_test_group(rank, (ferryConfig_t){}); /* at the same address, most likely */
    EXPECT_ERROR(ferryGroupDestroy(destroyed_group), ferryInvalidArgument, "destroyed");
    EXPECT_ERROR(ferryBarrier(destroyed_group, 1, nullptr, nullptr), ferryInvalidArgument,
                 "destroyed");
    EXPECT_ERROR(ferryMemAlloc(destroyed_group, 1, &(void *){nullptr}), ferryInvalidArgument,
                 "destroyed");
    rank_destroy_group(rank);
}

/* The fields past each struct's size would be rejected, or change the result, if they were read. */
static void test_structs_of_smaller_size(struct rank *rank) {
    ferryConfig_t config = {.size = offsetof(ferryConfig_t, faultTolerant),
                            .backend = rank->device->backend,
                            .arenaBytes = MIB};
    CHECK_SUCCESS(
        ferryGroupCreateWithAllgather(0, 1, rank->allgather, rank, &config, &rank->group));
    struct batch *batch = begin_batch(rank, get_default_workload());
    batch->dispatch.size = offsetof(ferryDispatchArgs_t, clearUnused);
    batch->dispatch.maxTokens = -1;
    batch->buffers[RECV_ENDS].array.write_expected = nullptr;
    batch->combine.size = offsetof(ferryCombineArgs_t, singleReduction);
    batch->combine.singleReduction = true;
    run_calls(batch, false);
    end_batch(batch, ALL_ARRAYS);
    rank_destroy_group(rank);
}

static int fail_allgather(void *, const void *, void *, size_t) {
    return 1;
}

#define EXPECT_CONFIG_REJECTED(argument, ...)                                                 \
    EXPECT_ERROR(rank_create_group(rank, (ferryConfig_t){__VA_ARGS__}), ferryInvalidArgument, \
                 argument)

static void test_invalid_group_arguments(struct rank *rank) {
    EXPECT_CONFIG_REJECTED("sms", .sms = -1);
    EXPECT_CONFIG_REJECTED("timeoutMs", .timeoutMs = -1);
    EXPECT_CONFIG_REJECTED("arenaBytes", .arenaBytes = (size_t)64 << 30);
    EXPECT_CONFIG_REJECTED("mailboxBytes", .mailboxBytes = 16 * KIB - 1);
    EXPECT_CONFIG_REJECTED("splitDepth", .splitDepth = FERRY_MAX_SPLIT_DEPTH + 1);
    EXPECT_CONFIG_REJECTED("splitTokens", .splitDepth = 1, .splitTopk = 1, .splitRowBytes = 16);

    ferryConfig_t config = {.size = sizeof config, .backend = rank->device->backend};
    ferryGroup_t group = nullptr;
    ferryResult_t invalid = ferryInvalidArgument;
    EXPECT_ERROR(ferryGroupCreate(nullptr, &config, &group), invalid, "comm");
    EXPECT_ERROR(ferryGroupCreateWithAllgather(1, 1, rank->allgather, rank, &config, &group),
                 invalid, "rank");
    EXPECT_ERROR(ferryGroupCreateWithAllgather(0, 1, nullptr, rank, &config, &group), invalid,
                 "allgather");
    EXPECT(ferryGroupCreateWithAllgather(0, 2, fail_allgather, nullptr, &config, &group));
    EXPECT(strstr(ferryGetLastError(), "allgather"));
    EXPECT(!group);
    EXPECT(ferryGroupDestroy(nullptr) == ferrySuccess);
}

static void test_invalid_config_on_one_rank(struct rank *rank) {
    ferryResult_t result = rank_create_group(rank, (ferryConfig_t){.sms = rank->id == 1 ? -1 : 0});
    EXPECT_ERROR(result, rank->id == 1 ? ferryInvalidArgument : ferryRemoteError, "sms");
}

/* Creates a group with a null config and the variable `name` set to `value`, then restores it. */
static ferryResult_t get_info_with_setting(struct rank *rank, const char *name, const char *value,
                                           ferryGroupInfo_t *info) {
    const char *current_value = getenv(name);
    char *saved_value = strdup(current_value ? current_value : "");
    setenv(name, value, 1);
    ferryResult_t result =
        ferryGroupCreateWithAllgather(0, 1, rank->allgather, rank, nullptr, &rank->group);
    setenv(name, saved_value, 1);
    free(saved_value);
    if (result != ferrySuccess) return result;
    *info = get_group_info(rank);
    return ferryGroupDestroy(rank->group);
}

static void test_environment_settings(struct rank *rank) {
    ferryGroupInfo_t info = {};
    setenv("FERRY_BACKEND", is_on_gpu(rank) ? "auto" : "host", 1);
    CHECK_SUCCESS(get_info_with_setting(rank, "FERRY_TIMEOUT_MS", " 4321, ", &info));
    EXPECT(info.timeoutMs == 4321 && info.backend == rank->device->backend);
    CHECK_SUCCESS(get_info_with_setting(rank, "FERRY_BACKEND", " Host", &info));
    EXPECT(info.backend == ferryBackendHost && info.device == -1);
    CHECK_SUCCESS(get_info_with_setting(rank, "FERRY_MOVERS", "VECTOR,", &info));
    EXPECT(!info.bulkCopies);

    static const char *const invalid_settings[][2] = {
        {"FERRY_TIMEOUT_MS", "soon"}, {"FERRY_TIMEOUT_MS", "0"}, {"FERRY_TIMEOUT_MS", "5 s"},
        {"FERRY_BACKEND", "tpu"},     {"FERRY_MOVERS", "vec"},
    };
    for (int i = 0; i < ARRAY_SIZE(invalid_settings); i++)
        EXPECT_ERROR(
            get_info_with_setting(rank, invalid_settings[i][0], invalid_settings[i][1], &info),
            ferryInvalidArgument, invalid_settings[i][0]);
}

static void test_arena_allocator(struct rank *rank) {
    enum { BLOCK_COUNT = 16, BLOCK_BYTES = 64 * KIB, ARENA_BYTES = BLOCK_COUNT * BLOCK_BYTES };
    create_test_group(rank, (ferryConfig_t){.arenaBytes = ARENA_BYTES});
    ferryGroup_t group = rank->group;
    void *blocks[BLOCK_COUNT], *other = blocks;
    CHECK_SUCCESS(ferryMemAlloc(group, 0, &other));
    EXPECT(!other);
    CHECK_SUCCESS(ferryMemFree(group, nullptr));

    for (int i = 0; i < BLOCK_COUNT; i++) {
        EXPECT(get_group_info(rank).arenaFreeBytes == (size_t)(BLOCK_COUNT - i) * BLOCK_BYTES);
        CHECK_SUCCESS(ferryMemAlloc(group, BLOCK_BYTES - 17 * i, &blocks[i]));
        EXPECT((uintptr_t)blocks[i] % 256 == 0);
        for (int j = 0; j < i; j++)
            EXPECT(labs((char *)blocks[i] - (char *)blocks[j]) >= BLOCK_BYTES);
    }
    EXPECT_ERROR(ferryMemAlloc(group, 1, &other), ferryOutOfMemory, "arenaBytes");
    EXPECT_ERROR(ferryMemAlloc(group, SIZE_MAX, &other), ferryOutOfMemory, "arenaBytes");
    EXPECT_ERROR(ferryMemFree(group, offset_pointer(blocks[0], 256)), ferryInvalidArgument,
                 "pointer");
    EXPECT_ERROR(ferryMemFree(group, &other), ferryInvalidArgument, "pointer");

    for (int i = 0; i < BLOCK_COUNT; i++)
        CHECK_SUCCESS(ferryMemFree(group, blocks[i * 5 % BLOCK_COUNT]));
    EXPECT_ERROR(ferryMemFree(group, blocks[3]), ferryInvalidArgument, "pointer");
    CHECK_SUCCESS(ferryMemAlloc(group, ARENA_BYTES, &other)); /* free blocks have coalesced */
    rank_destroy_group(rank);
}

static void test_memory_query(struct rank *rank) {
    /* 256 experts, hidden 7168: a quarter of the 1.8 GiB that DeepEP allocates for 128 tokens. */
    const size_t max_bytes = (size_t)460 * MIB;
    ferryConfig_t configs[] = {
        {.arenaBytes = 1000},
        {.arenaBytes = (size_t)(1 + rank->id) * MIB, .mailboxBytes = (size_t)100 * KIB},
        {.splitDepth = 1, .splitTokens = 128, .splitTopk = 8, .splitRowBytes = (size_t)7168 * 2},
    };
    ferryConfig_t large_config = configs[2];
    large_config.size = sizeof large_config;
    large_config.splitTokens *= 8;
    size_t bytes;
    CHECK_SUCCESS(ferryGroupGetBytes(&large_config, 8, &bytes));
    EXPECT(bytes < (size_t)3635 * MIB); /* a quarter of DeepEP's 14.2 GiB for 1,024 tokens */
    for (int i = 0; i < ARRAY_SIZE(configs); i++) {
        configs[i].size = sizeof configs[i];
        configs[i].backend = rank->device->backend;
        CHECK_SUCCESS(ferryGroupGetBytes(&configs[i], 8, &bytes));
        EXPECT(bytes < max_bytes);
        CHECK_SUCCESS(ferryGroupGetBytes(&configs[i], rank->rank_count, &bytes));
        CHECK_SUCCESS(rank_create_group(rank, configs[i]));
        EXPECT(get_group_info(rank).memoryBytes == bytes && bytes > configs[i].arenaBytes);
        rank_destroy_group(rank);
    }
}

static void test_group_info_and_links(struct rank *rank) {
    create_test_group(rank, (ferryConfig_t){.sms = 2 + rank->id, .timeoutMs = 9000 + rank->id});
    ferryGroupInfo_t info = get_group_info(rank);
    EXPECT(info.rank == rank->id && info.ranks == rank->rank_count);
    EXPECT(info.node == 0 && info.nodes == 1);
    EXPECT(info.backend == rank->device->backend && info.device == rank->gpu);
    EXPECT(info.timeoutMs == 9000 + rank->id);
    if (is_on_gpu(rank)) EXPECT(info.sms == 2 + rank->id);
    for (int peer = 0; peer < rank->rank_count; peer++) {
        ferryLink_t link, peer_link = is_on_gpu(rank) ? ferryLinkSameGpu : ferryLinkSharedMemory;
        CHECK_SUCCESS(ferryGroupGetLink(rank->group, peer, &link));
        EXPECT(link == (peer == rank->id ? ferryLinkSelf : peer_link));
    }
    rank_destroy_group(rank);
}

static void test_count_without_dispatch(struct rank *rank) {
    create_test_group(rank, (ferryConfig_t){});
    struct workload workload = get_default_workload();
    workload.calls_count = true;
    workload.alignment = 16;
    for (int layout = 0; layout < LAYOUT_COUNT; layout++, workload.seed++) {
        struct batch *batch = begin_batch(rank, apply_layout(workload, layout));
        batch->route.capacity = 0;
        batch->route.table = nullptr;
        batch->route.tableBytes = 0;

        /* Send and receive counts come from separate calls. Local calls need not match across
         * ranks. */
        struct batch local = *batch;
        local.count.local = 1;
        local.count.recvPerRank = local.count.recvPerExpert = local.count.recvCapacity = nullptr;
        for (int i = 0; i <= rank->id; i++) CHECK_SUCCESS(batch_count(&local));

        int64_t capacity = -1;
        batch->count.tokensPerRank = batch->count.tokensPerNode = nullptr;
        batch->count.tokensPerExpert = nullptr;
        batch->count.tokenInRank = nullptr;
        batch->count.hostCapacity = &capacity;
        CHECK_SUCCESS(batch_count(batch));
        EXPECT(capacity == batch->reference.plan.min_capacity);
        end_batch(batch, COUNT_OUTPUTS);
    }
    rank_destroy_group(rank);
}

static const struct test_case interface[] = {
    TEST_CASE(test_invalid_arguments, 2),      TEST_CASE(test_invalid_group_arguments, 1),
    TEST_CASE(test_use_after_destroy, 1),      TEST_CASE(test_invalid_config_on_one_rank, 3),
    TEST_CASE(test_environment_settings, 1),   TEST_CASE(test_arena_allocator, 1),
    TEST_CASE(test_memory_query, 2),           TEST_CASE(test_group_info_and_links, 3),
    TEST_CASE(test_count_without_dispatch, 3), TEST_CASE(test_structs_of_smaller_size, 1),
};

RUN_ON(host, interface)
RUN_ON(cuda, interface)
