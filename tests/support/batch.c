/* Allocates a workload's buffers, and fills in the arguments of count, dispatch and combine. */
#include "batch.h"

#include <stdlib.h>

#include "report.h"

static int get_array_set(enum array_id id) {
    if (id >= COMBINED) return COMBINE_OUTPUTS;
    if (id >= RECV_ROWS) return DISPATCH_OUTPUTS;
    return id >= TOKENS_PER_RANK ? COUNT_OUTPUTS : INPUTS;
}

static bool get_random_bit(const struct plan *plan, int salt) {
    return hash_combine(hash_combine(plan->workload.seed, plan->rank), salt) & 1;
}

static enum memory_kind choose_memory_kind(const struct plan *plan, enum array_id id) {
    enum memory_policy policy = plan->workload.memory;
    if (policy == MEMORY_BY_RANK) policy = (plan->workload.seed + plan->rank) % MEMORY_BY_RANK;
    bool is_dispatch_output = get_array_set(id) == DISPATCH_OUTPUTS,
         is_combine_input = id == EXPERT_ROWS || id == ROW_WEIGHTS;
    switch (policy) {
    case MEMORY_ARENA:
        return is_dispatch_output || is_combine_input ? MEMORY_KIND_ARENA : MEMORY_KIND_USER;
    case MEMORY_MIXED: return is_dispatch_output ? MEMORY_KIND_ARENA : MEMORY_KIND_USER;
    case MEMORY_SCATTERED: return get_random_bit(plan, id) ? MEMORY_KIND_ARENA : MEMORY_KIND_USER;
    case MEMORY_PINNED: return MEMORY_KIND_PINNED;
    default: return MEMORY_KIND_USER;
    }
}

static bool is_omitted(const struct plan *plan, enum array_id id) {
    bool is_optional = get_array_set(id) & (COUNT_OUTPUTS | DISPATCH_OUTPUTS) && id != RECV_ROWS;
    switch (plan->workload.outputs) {
    case OUTPUTS_TYPICAL:
        return id == RECV_SOURCES || (id >= RECV_ENDS && id <= EXPERT_TOTALS_INT32);
    case OUTPUTS_RANDOM: return is_optional && get_random_bit(plan, ARRAY_COUNT + id);
    default: return false;
    }
}

size_t batch_get_arena_bytes(const struct rank *rank, const struct workload *workload) {
    struct reference reference;
    reference_create(&reference, workload, rank->id, rank->rank_count, rank->rank_nodes);
    size_t bytes = 0;
    for (int id = 0; id < ARRAY_COUNT; id++)
        if (choose_memory_kind(&reference.plan, id) == MEMORY_KIND_ARENA)
            bytes += buffer_get_footprint(&reference.arrays[id]);
    reference_destroy(&reference);
    return bytes;
}

static void create_route(struct batch *batch) {
    const struct plan *plan = &batch->reference.plan;
    ferryRoute_t *route = &batch->route;
    *route = (ferryRoute_t){
        .size = sizeof *route,
        .tokens = plan->token_count,
        .topk = plan->workload.topk,
        .experts = plan->workload.expert_count,
        .layout = plan->workload.merges_duplicates ? ferryByDistinctExpert : plan->workload.layout,
        .strided = plan->workload.strided,
        .alignment = plan->workload.alignment,
        .capacity = plan->capacity,
    };
    CHECK_SUCCESS(ferryRouteGetBytes(batch->rank->group, route, &route->tableBytes));
    struct array table = {"route.table", route->tableBytes, 1, 1, .alignment = 16};
    batch->table = buffer_create(batch->rank, table, MEMORY_KIND_USER,
                                 plan->workload.memory == MEMORY_SCATTERED);
    buffer_reset(batch->rank, &batch->table, nullptr);
    route->table = batch->table.data;
}

static void write_arguments(struct batch *batch) {
    const struct workload *workload = &batch->reference.plan.workload;
    const struct buffer *buffers = batch->buffers;
    ferryPlacement_t placement = {buffers[PLACEMENT_TABLE].data,
                                  workload->placement ? workload->placement->expert_count : 0};
    batch->count = (ferryCountArgs_t){
        .size = sizeof batch->count,
        .indices = buffers[INDICES].data,
        .indexType = workload->index_type,
        .tokensPerRank = buffers[TOKENS_PER_RANK].data,
        .tokensPerNode = buffers[TOKENS_PER_NODE].data,
        .tokensPerExpert = buffers[TOKENS_PER_EXPERT].data,
        .tokenInRank = buffers[TOKEN_IN_RANK].data,
        .recvPerRank = buffers[RECV_PER_RANK].data,
        .recvPerExpert = buffers[RECV_PER_EXPERT].data,
        .recvCapacity = buffers[RECV_CAPACITY].data,
        .placement = placement,
    };
    batch->dispatch = (ferryDispatchArgs_t){
        .size = sizeof batch->dispatch,
        .hidden = workload->hidden,
        .dataType = workload->type,
        .tokens = buffers[TOKENS].data,
        .indices = buffers[INDICES].data,
        .indexType = workload->index_type,
        .weights = buffers[WEIGHTS].data,
        .scales = buffers[SCALES].data,
        .scaleBytes = workload->scale_bytes,
        .scaleColumnStride = get_scale_column_stride(&batch->reference.plan),
        .quantize = workload->quantize,
        .globalScale = buffers[GLOBAL_SCALE].data,
        .recvRows = buffers[RECV_ROWS].data,
        .recvScales = buffers[RECV_SCALES].data,
        .columnMajorScales = workload->column_major_scales,
        .recvIndices = buffers[RECV_INDICES].data,
        .recvWeights = buffers[RECV_WEIGHTS].data,
        .recvSources = buffers[RECV_SOURCES].data,
        .recvCounts = buffers[RECV_COUNTS].data,
        .recvOffsets = buffers[RECV_OFFSETS].data,
        .expertTotals = buffers[EXPERT_TOTALS].data,
        .weighted = workload->backward,
        .forwardRows = buffers[FORWARD_ROWS].data,
        .weightGrads = buffers[WEIGHT_GRADS].data,
        .clearUnused = workload->clear_unused,
        .skipPadding = workload->skips_padding,
        .recvEnds = buffers[RECV_ENDS].data,
        .expertTotalsInt32 = buffers[EXPERT_TOTALS_INT32].data,
        .placement = placement,
    };
    batch->combine = (ferryCombineArgs_t){
        .size = sizeof batch->combine,
        .hidden = workload_get_combine_hidden(workload),
        .dataType = workload_get_combine_type(workload),
        .rows = buffers[EXPERT_ROWS].data,
        .tokens = buffers[COMBINED].data,
        .bias = {buffers[BIAS_0].data, buffers[BIAS_1].data},
        .weighting = workload->weighting,
        .weights = buffers[GIVEN_WEIGHTS].data,
        .sumWeights = workload->sum_weights,
        .rowWeights = buffers[ROW_WEIGHTS].data,
        .tokenWeights = buffers[TOKEN_WEIGHTS].data,
        .singleReduction = workload->single_reduction,
        .indices = buffers[COMBINE_INDICES].data,
        .quantize = workload->combine_quantize,
        .indexType = workload->index_type,
    };
}

struct batch *batch_create(struct rank *rank, const struct workload *workload) {
    struct batch *batch = allocate_zeroed(1, sizeof *batch);
    const struct plan *plan = &batch->reference.plan;
    batch->rank = rank;
    reference_create(&batch->reference, workload, rank->id, rank->rank_count, rank->rank_nodes);
    create_route(batch);
    for (int id = 0; id < ARRAY_COUNT; id++)
        if (!is_omitted(plan, id))
            batch->buffers[id] =
                buffer_create(rank, batch->reference.arrays[id], choose_memory_kind(plan, id),
                              workload->memory == MEMORY_SCATTERED);
    write_arguments(batch);
    batch_reset(batch, ALL_ARRAYS);
    return batch;
}

void batch_destroy(struct batch *batch) {
    for (int id = 0; id < ARRAY_COUNT; id++) buffer_destroy(batch->rank, &batch->buffers[id]);
    buffer_destroy(batch->rank, &batch->table);
    reference_destroy(&batch->reference);
    free(batch);
}

void batch_reset(struct batch *batch, int array_sets) {
    for (int id = 0; id < ARRAY_COUNT; id++)
        if (get_array_set(id) & array_sets)
            buffer_reset(batch->rank, &batch->buffers[id], &batch->reference);
}

void batch_reseed(struct batch *batch, uint64_t seed) {
    struct workload workload = batch->reference.plan.workload;
    workload.seed = seed;
    reference_destroy(&batch->reference);
    reference_create(&batch->reference, &workload, batch->rank->id, batch->rank->rank_count,
                     batch->rank->rank_nodes);
    batch_reset(batch, ALL_ARRAYS);
}

int64_t batch_check(struct batch *batch, int array_sets) {
    int64_t mismatch_count =
        array_sets & DISPATCH_OUTPUTS ? buffer_check(batch->rank, &batch->table, nullptr) : 0;
    for (int id = 0; id < ARRAY_COUNT; id++)
        if (get_array_set(id) & array_sets)
            mismatch_count += buffer_check(batch->rank, &batch->buffers[id], &batch->reference);
    return mismatch_count;
}

ferryResult_t batch_count(struct batch *batch) {
    return ferryCount(batch->rank->group, &batch->route, &batch->count, batch->rank->stream);
}

ferryResult_t batch_dispatch(struct batch *batch) {
    return ferryDispatch(batch->rank->group, &batch->route, &batch->dispatch, batch->rank->stream);
}

ferryResult_t batch_combine(struct batch *batch) {
    return ferryCombine(batch->rank->group, &batch->route, &batch->combine, batch->rank->stream);
}
