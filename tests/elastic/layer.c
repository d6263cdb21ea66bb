/* See layer.h. */
#include "layer.h"

#include <unistd.h>

#include "util/clock.h"

static struct workload make_layer_workload(int index) {
    struct workload workload = get_default_workload();
    workload.token_count = index % 3 ? 40 : 3;
    workload.expert_count = 37;
    workload.topk = 6;
    workload.capacity = (int64_t)workload.token_count * workload.topk * 8;
    workload.has_duplicates = true;
    workload.memory = index % 3 ? MEMORY_ARENA : MEMORY_USER;
    workload = apply_layout(workload, index == 2 ? 1 : index);
    if (index % 2) workload.weighting = ferryGivenWeights;
    return workload;
}

ferryConfig_t configure_layer(ferryConfig_t config) {
    struct workload workload = make_layer_workload(1);
    workload_configure_split(&workload, 1, &config);
    config.arenaBytes = (size_t)16 * MIB;
    config.mailboxBytes = (size_t)16 * KIB;
    return config;
}

struct layer capture_layer(struct rank *rank) {
    struct layer layer = {.next_seed = get_test_seed()};
    enable_graphs(rank);
    for (int i = 0; i < LAYER_GRAPH_COUNT; i++) {
        struct workload workload = make_layer_workload(i);
        layer.batches[i] = batch_create(rank, &workload);
        rank->device->capture_begin(rank->stream);
        CHECK_SUCCESS(run_dispatch(layer.batches[i], i >= 2));
        CHECK_SUCCESS(run_combine(layer.batches[i], i >= 2));
        layer.graphs[i] = rank->device->capture_end(rank->stream);
    }
    return layer;
}

void destroy_layer(struct layer *layer) {
    for (int i = 0; i < LAYER_GRAPH_COUNT; i++) {
        layer->batches[i]->rank->device->graph_destroy(layer->graphs[i]);
        batch_destroy(layer->batches[i]);
    }
}

void replay_layer(struct layer *layer) {
    /* A rank that was masked has missed some seeds. */
    struct rank *rank = layer->batches[0]->rank;
    uint64_t seeds[FERRY_MAX_RANKS];
    rank_allgather(rank, &layer->next_seed, seeds, sizeof *seeds);
    for (int peer = 0; peer < rank->rank_count; peer++)
        if (rank->rank_nodes[peer] != MASKED && seeds[peer] > layer->next_seed)
            layer->next_seed = seeds[peer];
    for (int i = 0; i < LAYER_GRAPH_COUNT; i++)
        replay_with_seed(layer->graphs[i], layer->batches[i], layer->next_seed++);
}

ferryResult_t set_mask(struct rank *rank, uint64_t mask) {
    uint8_t flags[FERRY_MAX_RANKS];
    for (int peer = 0; peer < rank->rank_count; peer++) flags[peer] = mask >> peer & 1;
    return ferryGroupSetMask(rank->group, flags);
}

uint64_t read_mask(const struct rank *rank) {
    const int32_t *flags;
    CHECK_SUCCESS(ferryGroupGetMask(rank->group, &flags));
    uint64_t mask = 0;
    for (int peer = 0; peer < rank->rank_count; peer++)
        mask |= (uint64_t)__atomic_load_n(&flags[peer], __ATOMIC_RELAXED) << peer;
    return mask;
}

void wait_for_mask(const struct rank *rank, uint64_t expected_mask) {
    enum { TIMEOUT_MS = 30000 };
    int64_t deadline_ms = get_time_ms() + TIMEOUT_MS;
    while (read_mask(rank) != expected_mask && get_time_ms() < deadline_ms) usleep(1000);
    EXPECT(read_mask(rank) == expected_mask);
}

void check_for_current_mask(struct batch *batch, int array_sets) {
    struct batch current = *batch;
    const struct plan *plan = &batch->reference.plan;
    reference_create(&current.reference, &plan->workload, plan->rank, plan->rank_count,
                     plan->rank_nodes);
    batch_check(&current, array_sets);
    reference_destroy(&current.reference);
}

void apply_mask(struct rank *rank, uint64_t expected_mask) {
    CHECK_SUCCESS(wait_for_result(rank, ferryBarrier(rank->group, true, nullptr, rank->stream)));
    rank_query_nodes(rank);
    EXPECT(read_mask(rank) == expected_mask);
    for (int peer = 0; peer < rank->rank_count; peer++)
        EXPECT((rank->rank_nodes[peer] == MASKED) == (expected_mask >> peer & 1));
}

void wait_for_all_ranks(struct rank *rank) {
    int masked_count = rank->masked_count;
    rank->masked_count = 0;
    rank_barrier(rank);
    rank->masked_count = masked_count;
}
