/* Dispatch with an expert placement, and the collectives on the replicas' weights. */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "cases.h"
#include "tests/support/placement.h"
#include "tests/support/reference_math.h"

/* Slots below first_slot are unused. Every expert gets a replica of nonzero weight; the other slots
 * are unused, or hold further replicas of a few experts, on any ranks and of any weight. */
static void randomize_placement(struct placement *placement, int expert_count, int slot_count,
                                int first_slot, uint64_t seed) {
    int replica_counts[FERRY_MAX_EXPERTS] = {};
    placement->expert_count = expert_count;
    memset(placement->slot_experts, 0xFF, sizeof placement->slot_experts);
    for (int i = 0; i < slot_count - first_slot; i++) {
        int expert = i < expert_count ? i : (int)random_below(&seed, MIN(expert_count, 9) + 1) - 1;
        if (expert >= 0 && ++replica_counts[expert] > FERRY_MAX_REPLICAS) expert = -1;
        int slot = first_slot + i, other = first_slot + random_below(&seed, i + 1);
        placement->slot_experts[slot] = placement->slot_experts[other];
        placement->slot_weights[slot] = placement->slot_weights[other];
        placement->slot_experts[other] = expert;
        placement->slot_weights[other] =
            (i < expert_count) + random_below(&seed, expert % 2 ? 3 : FERRY_MAX_REPLICA_WEIGHT);
    }
    index_placement(placement, slot_count);
}

/* 20 experts in the default workload's 32 slots. */
static struct workload get_placed_workload(struct placement *placement, uint64_t seed) {
    struct workload workload = apply_layout(get_default_workload(), 1);
    randomize_placement(placement, 20, workload.expert_count, 0, seed);
    workload.placement = placement;
    workload.routing = ROUTING_SKEWED;
    return workload;
}

static void test_random_placements(struct rank *rank) {
    enum { WORKLOAD_COUNT = 12 };
    static const int token_counts[] = {3, 40, 300}; /* in-band, untiled and tiled */
    struct placement *placements = allocate_zeroed(WORKLOAD_COUNT, sizeof *placements);
    struct workload_list workloads = {};
    uint64_t state = hash_combine(get_test_seed(), rank->rank_count);
    for (int i = 0; i < WORKLOAD_COUNT; i++) {
        struct workload workload = apply_layout(get_default_workload(), i);
        int expert_count = 1 + random_below(&state, 40);
        workload.expert_count = 2 * expert_count + random_below(&state, 60);
        randomize_placement(&placements[i], expert_count, workload.expert_count,
                            i % 5 ? 0 : workload.expert_count / 2, state);
        workload.placement = &placements[i];
        workload.token_count = token_counts[i % 3];
        workload.hidden = 64;
        workload.topk = 1 + random_below(&state, 9);
        workload.routing = ROUTING_SKEWED;
        workload.unused_percent = 10;
        workload.has_duplicates = random_below(&state, 2);
        workload.has_uneven_tokens = i % 7 == 0;
        workload.merges_duplicates = i % 4 == 3;
        workload.backward = i == 5;
        workload.index_type = random_below(&state, 2);
        workload.memory = random_below(&state, MEMORY_PINNED);
        workload.single_reduction = random_below(&state, 2);
        workload.calls_count = true;
        add_workload(&workloads, workload);
    }
    run_workloads(rank, (ferryConfig_t){}, &workloads);
    workloads.count = 6;
    run_workloads(rank, (ferryConfig_t){.splitDepth = 1}, &workloads);
    free(placements);
}

static void test_single_reduction_is_independent_of_placement(struct rank *rank) {
    struct placement placement;
    struct workload workload = get_placed_workload(&placement, 0);
    workload.single_reduction = true;
    struct workload unplaced_workload = workload;
    unplaced_workload.placement = nullptr;
    unplaced_workload.expert_count = placement.expert_count;
    struct reference one_rank;
    reference_create(&one_rank, &unplaced_workload, 0, 1, (uint16_t[]){0});
    create_test_group(rank, (ferryConfig_t){});
    for (int seed = 0; seed < 3; seed++) {
        get_placed_workload(&placement, seed);
        run_round_trip_against_one_rank(rank, workload, &one_rank);
    }
    rank_destroy_group(rank);
    reference_destroy(&one_rank);
}

static void test_table_changes_between_replays(struct rank *rank) {
    struct placement placement;
    struct workload workload = get_placed_workload(&placement, 0);
    workload.capacity = (int64_t)rank->rank_count * workload.token_count * workload.topk;
    create_test_group(rank, (ferryConfig_t){});
    struct batch *batch = begin_batch(rank, workload);
    graph_t graph = capture_calls(batch, false);
    for (int seed = 1; seed < 4; seed++) {
        get_placed_workload(&placement, seed);
        replay_with_seed(graph, batch, seed);
    }
    rank->device->graph_destroy(graph);
    end_batch(batch, 0);
    rank_destroy_group(rank);
}

/* A reset that masks rank 1 leaves its experts' tokens to their other replicas. */
static void test_replicas_replace_masked_ranks(struct rank *rank) {
    struct placement placement;
    struct workload workload = get_placed_workload(&placement, get_test_seed());
    create_test_group(rank, (ferryConfig_t){});
    rank_barrier(rank);
    ferryGroup_t old_group = rank->group;
    if (rank->id != 1)
        CHECK_SUCCESS(
            ferryGroupReset(old_group, (uint8_t[FERRY_MAX_RANKS]){[1] = 1}, nullptr, &rank->group));
    rank_barrier(rank);
    CHECK_SUCCESS(ferryGroupDestroy(old_group));
    if (rank->id == 1) return;
    rank_query_nodes(rank);
    run_round_trip(rank, workload);
    rank_destroy_group(rank);
}

static void test_replicas_follow_an_elastic_mask(struct rank *rank) {
    struct placement placement;
    struct workload workload = get_placed_workload(&placement, get_test_seed());
    create_test_group(rank, (ferryConfig_t){.elasticity = ferryElasticManual});
    run_round_trip(rank, workload);
    rank_barrier(rank);
    if (rank->id == 1) {
        CHECK_SUCCESS(ferryGroupDestroy(rank->group));
        return;
    }
    CHECK_SUCCESS(ferryGroupSetMask(rank->group, (uint8_t[FERRY_MAX_RANKS]){[1] = 1}));
    CHECK_SUCCESS(wait_for_result(rank, ferryBarrier(rank->group, 1, nullptr, rank->stream)));
    rank_query_nodes(rank);
    run_round_trip(rank, workload);
    rank_destroy_group(rank);
}

static void copy_and_wait(struct rank *rank, void *dst, const void *src, size_t bytes) {
    if (bytes) rank->device->copy(dst, src, bytes, rank->stream);
    rank->device->synchronize(rank->stream);
}

/* The last expert has no replica in the reference, and an invalid list in the library's table. */
static void test_invalid_tables_are_reported(struct rank *rank) {
    enum { EXPERT_COUNT = 4, SLOT_COUNT = 40, END = EXPERT_COUNT, REPLICA = END + EXPERT_COUNT };
    static const struct {
        uint32_t end, replica;
    } corruptions[] = {
        {EXPERT_COUNT - 1, 0x10000},                  /* no replica */
        {EXPERT_COUNT, 5},                            /* no weight */
        {EXPERT_COUNT, 0x10000 | SLOT_COUNT},         /* no such slot */
        {EXPERT_COUNT + FERRY_MAX_REPLICAS, 0x10000}, /* too many replicas */
        {1, 0x10000},                                 /* the end precedes the start */
        {INT32_MAX, 0x10000},                         /* the end is outside the table */
    };
    struct placement placement = {.expert_count = EXPERT_COUNT};
    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        placement.slot_experts[slot] = slot % 15 ? -1 : slot / 15;
        placement.slot_weights[slot] = 1;
    }
    index_placement(&placement, SLOT_COUNT);
    struct workload workload = get_default_workload();
    workload.expert_count = SLOT_COUNT;
    workload.placement = &placement;
    create_test_group(rank, (ferryConfig_t){});
    for (int i = 0; i < ARRAY_SIZE(corruptions); i++) {
        struct batch *batch = begin_batch(rank, apply_layout(workload, i));
        uint32_t *table = batch->buffers[PLACEMENT_TABLE].data;
        copy_and_wait(rank, &table[END], &corruptions[i].end, sizeof *table);
        copy_and_wait(rank, &table[REPLICA], &corruptions[i].replica, sizeof *table);
        rank_barrier(rank);
        EXPECT_ERROR(wait_for_result(rank, batch_dispatch(batch)), ferryInvalidIndex, "valid slot");
        CHECK_SUCCESS(batch_combine(batch));
        end_batch(batch, DISPATCH_OUTPUTS | COMBINE_OUTPUTS);
    }
    rank_destroy_group(rank);
}

static void test_invalid_placement_arguments(struct rank *rank) {
    struct placement placement;
    create_test_group(rank, (ferryConfig_t){});
    struct batch *batch = begin_batch(rank, get_placed_workload(&placement, 0)), changed = *batch;
    changed.dispatch.placement.experts = 0;
    EXPECT_ERROR(batch_dispatch(&changed), ferryInvalidArgument, "args.placement.experts is 0");
    changed.dispatch.placement = (ferryPlacement_t){.experts = 20};
    EXPECT_ERROR(batch_dispatch(&changed), ferryInvalidArgument, "args.placement.table is NULL");
    reuse_route(&changed, batch);
    changed.dispatch.placement = batch->dispatch.placement;
    EXPECT_ERROR(batch_dispatch(&changed), ferryInvalidArgument, "args.keptRoute");
    const ferryReplicaCopyArgs_t copy = {.size = sizeof copy};
    EXPECT_ERROR(ferryCopyToReplicas(rank->group, &batch->route, &copy, rank->stream),
                 ferryInvalidArgument, "ferryReplicaRouteInit");
    end_batch(batch, 0);
    rank_destroy_group(rank);
}

/* One rank's arrays for the two collectives. Expert e's source is on rank e % rank_count. */
struct replica_arrays {
    struct rank *rank;
    struct workload workload;
    int source_count, first_slot, slot_count;
    size_t row_bytes;
    struct buffer table, route_table, source_experts, sources, slots;
};

static struct buffer create_poisoned_buffer(struct rank *rank, const char *name, int row_count,
                                            size_t row_bytes, enum memory_kind memory_kind) {
    struct array array = {name, row_count, row_bytes, 1, .alignment = 16};
    struct buffer buffer = buffer_create(rank, array, memory_kind, false);
    buffer_reset(rank, &buffer, nullptr);
    return buffer;
}

static void generate_replica_row(const struct replica_arrays *arrays, enum data_source source,
                                 int index, void *row) {
    workload_generate_row(&arrays->workload, (struct row_id){source, 0, index, 0},
                          arrays->workload.type, arrays->row_bytes, row);
}

static void expect_row(const struct replica_arrays *arrays, const struct buffer *buffer, int index,
                       const void *expected) {
    char *actual = allocate_zeroed(1, arrays->row_bytes);
    copy_and_wait(arrays->rank, actual, (char *)buffer->data + index * arrays->row_bytes,
                  arrays->row_bytes);
    if (memcmp(actual, expected, arrays->row_bytes) != 0)
        report_failure("row %d of %s differs from the reference", index, buffer->array.name);
    free(actual);
}

static void check_copy(const struct replica_arrays *arrays, const ferryRoute_t *route, char *row) {
    struct rank *rank = arrays->rank;
    const struct placement *placement = arrays->workload.placement;
    uint32_t table[2 * FERRY_MAX_EXPERTS + 1];
    CHECK_SUCCESS(ferryPlacementEncode(placement->expert_count, route->experts,
                                       placement->slot_experts, placement->slot_weights, table));
    copy_and_wait(rank, arrays->table.data, table, array_get_bytes(&arrays->table.array));
    for (int32_t i = 0, expert = rank->id; i < arrays->source_count;
         i++, expert += rank->rank_count) {
        generate_replica_row(arrays, SOURCE_TOKENS, expert, row);
        copy_and_wait(rank, (int32_t *)arrays->source_experts.data + i, &expert, sizeof expert);
        copy_and_wait(rank, (char *)arrays->sources.data + i * arrays->row_bytes, row,
                      arrays->row_bytes);
    }
    const ferryReplicaCopyArgs_t args = {.size = sizeof args,
                                         .placement = {arrays->table.data, placement->expert_count},
                                         .hidden = arrays->workload.hidden,
                                         .dataType = arrays->workload.type,
                                         .sourceExperts = arrays->source_experts.data,
                                         .sources = arrays->sources.data,
                                         .slots = arrays->slots.data};
    rank_barrier(rank);
    CHECK_SUCCESS(
        wait_for_result(rank, ferryCopyToReplicas(rank->group, route, &args, rank->stream)));
    rank_barrier(rank);
    for (int i = 0; i < arrays->slot_count; i++) {
        int expert = placement->slot_experts[arrays->first_slot + i];
        memset(row, POISON, arrays->row_bytes);
        if (expert >= 0) generate_replica_row(arrays, SOURCE_TOKENS, expert, row);
        expect_row(arrays, &arrays->slots, i, row);
    }
}

static void check_sum(const struct replica_arrays *arrays, const ferryRoute_t *route, char *row) {
    struct rank *rank = arrays->rank;
    const struct workload *workload = &arrays->workload;
    for (int i = 0; i < arrays->slot_count; i++) {
        generate_replica_row(arrays, SOURCE_EXPERT_ROWS, arrays->first_slot + i, row);
        copy_and_wait(rank, (char *)arrays->slots.data + i * arrays->row_bytes, row,
                      arrays->row_bytes);
    }
    const ferryReplicaSumArgs_t args = {.size = sizeof args,
                                        .hidden = workload->hidden,
                                        .dataType = workload->type,
                                        .rows = arrays->slots.data,
                                        .tokens = arrays->sources.data};
    rank_barrier(rank);
    CHECK_SUCCESS(wait_for_result(rank, ferrySumReplicas(rank->group, route, &args, rank->stream)));
    rank_barrier(rank);
    float *values = allocate_zeroed(2 * (size_t)workload->hidden, sizeof(float)),
          *sums = values + workload->hidden;
    for (int i = 0; i < arrays->source_count; i++) {
        memset(sums, 0, workload->hidden * sizeof *sums);
        for (int slot = 0; slot < route->experts; slot++) {
            if (workload->placement->slot_experts[slot] != rank->id + i * rank->rank_count)
                continue;
            generate_replica_row(arrays, SOURCE_EXPERT_ROWS, slot, row);
            reference_widen(workload->type, row, values, workload->hidden);
            reference_accumulate(sums, 1, values, workload->hidden);
        }
        reference_narrow(workload->type, sums, row, workload->hidden);
        expect_row(arrays, &arrays->sources, i, row);
    }
    free(values);
}

static void check_replica_collectives(struct rank *rank, struct workload workload,
                                      enum memory_kind memory_kind) {
    int expert_count = workload.placement->expert_count, slot_count = workload.expert_count;
    struct replica_arrays arrays = {
        .rank = rank,
        .workload = workload,
        .source_count = howmany(expert_count - rank->id, rank->rank_count),
        .first_slot = get_first_expert(slot_count, rank->rank_count, rank->id),
        .row_bytes = workload_get_payload_bytes(&workload)};
    arrays.slot_count =
        get_first_expert(slot_count, rank->rank_count, rank->id + 1) - arrays.first_slot;
    ferryRoute_t route = {.size = sizeof route};
    CHECK_SUCCESS(ferryReplicaRouteInit(rank->group, arrays.source_count, slot_count, &route));
    arrays.table =
        create_poisoned_buffer(rank, "table", expert_count + 1 + slot_count, 4, MEMORY_KIND_USER);
    arrays.route_table =
        create_poisoned_buffer(rank, "route.table", 1, route.tableBytes, MEMORY_KIND_USER);
    arrays.source_experts =
        create_poisoned_buffer(rank, "sourceExperts", arrays.source_count, 4, MEMORY_KIND_USER);
    arrays.sources = create_poisoned_buffer(rank, "sources", arrays.source_count, arrays.row_bytes,
                                            MEMORY_KIND_USER);
    arrays.slots =
        create_poisoned_buffer(rank, "slots", arrays.slot_count, arrays.row_bytes, memory_kind);
    route.table = arrays.route_table.data;
    char *row = allocate_zeroed(1, arrays.row_bytes);
    check_copy(&arrays, &route, row);
    check_sum(&arrays, &route, row);
    free(row);
    struct buffer *buffers[] = {&arrays.table, &arrays.route_table, &arrays.source_experts,
                                &arrays.sources, &arrays.slots};
    for (int i = 0; i < ARRAY_SIZE(buffers); i++) {
        buffer_check(rank, buffers[i], nullptr); /* the guard bytes */
        buffer_destroy(rank, buffers[i]);
    }
}

static void test_replica_collectives(struct rank *rank) {
    static const struct {
        int expert_count, slot_count, hidden;
    } shapes[] = {{20, 32, 264}, {2, 100, 72}, {3, 7, 40008}, {170, 200, 8}};
    struct placement placement;
    create_test_group(rank, (ferryConfig_t){});
    for (int i = 0; i < ARRAY_SIZE(shapes); i++) {
        randomize_placement(&placement, shapes[i].expert_count, shapes[i].slot_count, 0,
                            get_test_seed() + i);
        struct workload workload = {.hidden = shapes[i].hidden,
                                    .expert_count = shapes[i].slot_count,
                                    .placement = &placement,
                                    .type = (i + 2) % 3};
        check_replica_collectives(rank, workload,
                                  (i + rank->id) % 2 ? MEMORY_KIND_ARENA : MEMORY_KIND_USER);
    }
    rank_destroy_group(rank);
}

static const struct test_case placements[] = {
    TEST_CASE(test_random_placements, 4),
    TEST_CASE(test_single_reduction_is_independent_of_placement, 4),
    TEST_CASE(test_table_changes_between_replays, 4, .backend_mask = GPU_BACKENDS),
    TEST_CASE(test_replicas_replace_masked_ranks, 4),
    TEST_CASE(test_replicas_follow_an_elastic_mask, 4),
    TEST_CASE(test_invalid_tables_are_reported, 3),
    TEST_CASE(test_invalid_placement_arguments, 2),
    TEST_CASE(test_replica_collectives, 5),
};

RUN_ON(host, placements)
RUN_ON(cuda, placements)
RUN_INTERNODE(host, placements)
RUN_INTERNODE(cuda, placements)
