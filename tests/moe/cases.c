/* Creates groups and batches for test cases, runs their calls and checks the results. */
#include "cases.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "kernels.h"

/* With more ranks on one GPU, ranks share hardware queues, and each may have only one pending
 * call. */
enum { MAX_RANKS_WITH_DEDICATED_QUEUE = 16 };

struct workload get_default_workload(void) {
    return (struct workload){.seed = get_test_seed(),
                             .token_count = get_default_token_count(),
                             .hidden = 256,
                             .expert_count = 32,
                             .topk = 4};
}

struct workload apply_layout(struct workload workload, int layout_index) {
    workload.layout = layout_index % 2 ? ferryByExpert : ferryByRank;
    workload.strided = layout_index % LAYOUT_COUNT >= 2;
    if (workload.strided) workload.alignment = 0;
    if (workload.layout == ferryByRank)
        workload.weighting = ferryUnweighted;
    else if (workload.weighting == ferryUnweighted)
        workload.weighting = ferryRouteWeights;
    return workload;
}

void add_workload(struct workload_list *workloads, struct workload workload) {
    if (workloads->count == MAX_WORKLOADS)
        exit_with_error("the workload list is full; the maximum is %d workloads", MAX_WORKLOADS);
    workload.seed = get_test_seed() * MAX_WORKLOADS + workloads->count;
    workloads->items[workloads->count++] = workload;
}

void add_backward_and_quantized_workloads(struct workload_list *workloads,
                                          struct workload workload) {
    workload.token_count = 2;
    workload.hidden = 2880;
    workload.backward = true;
    workload.weighting = ferryGivenWeights;
    add_workload(workloads, apply_layout(workload, 1));

    workload.token_count = 5;
    workload.backward = false;
    workload.quantize = ferryQuantizeFp8;
    workload.column_major_scales = true;
    workload.memory = MEMORY_SCATTERED;
    add_workload(workloads, apply_layout(workload, 3));
}

void add_workload_variants(struct workload_list *workloads, struct workload workload) {
    int rotation = workloads->count / 4;
    for (int i = 0; i < 4; i++) {
        bool in_arena = i < 2, strided = !workload.alignment && (rotation + in_arena) % 3 == 0;
        workload.memory = in_arena ? MEMORY_ARENA : MEMORY_USER;
        add_workload(workloads, apply_layout(workload, i % 2 + 2 * strided));
    }
}

ferryGroupInfo_t get_group_info(const struct rank *rank) {
    ferryGroupInfo_t info = {.size = sizeof info};
    CHECK_SUCCESS(ferryGroupGetInfo(rank->group, &info));
    return info;
}

void create_test_group(struct rank *rank, ferryConfig_t config) {
    if (!config.arenaBytes) config.arenaBytes = (size_t)16 * MIB;
    CHECK_SUCCESS(rank_create_group(rank, config));
    const char *movers = getenv("FERRY_MOVERS");
    if (movers && !strcmp(movers, "vector")) EXPECT(!get_group_info(rank).bulkCopies);
}

static void set_workload_context(const struct rank *rank, const struct workload *workload) {
    char text[512];
    snprintf(
        text, sizeof text,
        "{seed %" PRIu64 ", %s%d tokens, hidden %d %s, top-%d of %d %s, by %s %s align %d, "
        "%s memory, scales %d%s%s, quantize %s, weighting %d%s%s%s%s%s%s%s%s%s%s%s, clearUnused "
        "%d, combine's quantize %s%s}",
        workload->seed, workload->has_uneven_tokens || workload->tokens_per_rank ? "up to " : "",
        workload->token_count, workload->hidden, type_names[workload->type], workload->topk,
        workload->expert_count, routing_names[workload->routing], layout_names[workload->layout],
        workload->strided ? "strided" : "packed", workload->alignment,
        memory_names[workload->memory], workload->scale_bytes,
        workload->sends_scale_columns ? " from columns" : "",
        workload->column_major_scales ? " to columns" : "", quantize_names[workload->quantize],
        workload->weighting, workload->index_type == ferryInt32 ? ", int32" : "",
        workload->has_duplicates ? ", duplicates" : "",
        workload->special_values ? ", special values" : "", workload->backward ? ", backward" : "",
        workload->bias[0] || workload->bias[1] ? ", bias" : "",
        workload->sum_weights ? ", sumWeights" : "", workload->weights_only ? " only" : "",
        workload->merges_duplicates ? ", merged duplicates" : "",
        workload->single_reduction ? ", singleReduction" : "",
        workload->skips_entries ? ", skipped entries" : "",
        workload->skips_padding ? ", skipPadding" : "", workload->clear_unused,
        quantize_names[workload->combine_quantize], workload->placement ? ", placement" : "");
    set_test_context(rank, text);
}

struct batch *begin_batch(struct rank *rank, struct workload workload) {
    set_workload_context(rank, &workload);
    struct batch *batch = batch_create(rank, &workload);
    rank_barrier(rank);
    return batch;
}

void end_batch(struct batch *batch, int array_sets) {
    set_workload_context(batch->rank, &batch->reference.plan.workload);
    synchronize_ranks(batch->rank);
    CHECK_SUCCESS(ferryGroupGetAsyncError(batch->rank->group));
    batch_check(batch, array_sets);
    batch_destroy(batch);
}

ferryResult_t send_dispatch(struct batch *batch, ferryBatch_t *sent) {
    struct batch split_batch = *batch;
    split_batch.dispatch.split = sent;
    return batch_dispatch(&split_batch);
}

ferryResult_t send_combine(struct batch *batch, ferryBatch_t *sent) {
    struct batch split_batch = *batch;
    split_batch.combine.split = sent;
    return batch_combine(&split_batch);
}

ferryResult_t finish_split_call(struct rank *rank, ferryBatch_t sent) {
    return ferryFinish(rank->group, sent, nullptr, rank->stream);
}

ferryResult_t run_dispatch(struct batch *batch, bool split) {
    ferryBatch_t sent = 0;
    ferryResult_t result = send_dispatch(batch, split ? &sent : nullptr);
    return result || !split ? result : finish_split_call(batch->rank, sent);
}

ferryResult_t run_combine(struct batch *batch, bool split) {
    ferryBatch_t sent = 0;
    ferryResult_t result = send_combine(batch, split ? &sent : nullptr);
    return result || !split ? result : finish_split_call(batch->rank, sent);
}

static void limit_pending_calls(struct rank *rank) {
    if (is_on_gpu(rank) && rank->rank_count > MAX_RANKS_WITH_DEDICATED_QUEUE)
        synchronize_ranks(rank);
}

void run_calls(struct batch *batch, bool split) {
    struct rank *rank = batch->rank;
    if (batch->reference.plan.workload.calls_count) CHECK_SUCCESS(batch_count(batch));
    limit_pending_calls(rank);
    CHECK_SUCCESS(run_dispatch(batch, split));
    limit_pending_calls(rank);
    CHECK_SUCCESS(run_combine(batch, split));
}

static void run_workload(struct rank *rank, struct workload workload, bool split) {
    workload.is_combine_split = split;
    struct batch *batch = begin_batch(rank, workload);
    run_calls(batch, split);
    end_batch(batch, ALL_ARRAYS);
}

void run_round_trip(struct rank *rank, struct workload workload) {
    run_workload(rank, workload, false);
}

void run_workloads(struct rank *rank, ferryConfig_t config, const struct workload_list *workloads) {
    for (int i = 0; i < workloads->count; i++) {
        size_t required_bytes = batch_get_arena_bytes(rank, &workloads->items[i]);
        config.arenaBytes = MAX(config.arenaBytes, required_bytes);
        if (config.splitDepth) workload_configure_split(&workloads->items[i], 1, &config);
    }
    create_test_group(rank, config);
    for (int i = 0; i < workloads->count; i++)
        run_workload(rank, workloads->items[i], config.splitDepth);
    rank_destroy_group(rank);
}

void run_unsplit_and_split(struct rank *rank, struct workload_list workloads, int split_sms) {
    run_workloads(rank, (ferryConfig_t){.sms = 2, .mailboxBytes = (size_t)16 * KIB}, &workloads);
    if (workloads.count < 2)
        exit_with_error("workloads.count is %d; it must be at least 2", workloads.count);
    workloads.items[0] = workloads.items[workloads.count - 1];
    workloads.count = 2;
    run_workloads(rank, (ferryConfig_t){.splitDepth = 1, .sms = split_sms}, &workloads);
}

void run_round_trip_against_one_rank(struct rank *rank, struct workload workload,
                                     struct reference *one_rank) {
    struct batch *batch = begin_batch(rank, workload);
    run_calls(batch, false);
    synchronize_ranks(rank);
    if (rank->id == 0) buffer_check(rank, &batch->buffers[COMBINED], one_rank);
    end_batch(batch, ALL_ARRAYS);
}

void reuse_route(struct batch *batch, const struct batch *route_batch) {
    batch->route = route_batch->route;
    batch->dispatch.keptRoute = 1;
    batch->dispatch.indices = nullptr;
    batch->dispatch.placement = (ferryPlacement_t){};
}

ferryResult_t wait_for_result(struct rank *rank, ferryResult_t result) {
    rank->device->synchronize(rank->stream);
    return result != ferrySuccess ? result : ferryGroupGetAsyncError(rank->group);
}

void expect_invalidated(struct batch *batch, enum array_id id) {
    const struct plan *plan = &batch->reference.plan;
    struct reference failed;
    reference_create(&failed, &plan->workload, plan->rank, plan->rank_count, plan->rank_nodes);
    plan_expect_failure(&failed.plan);
    buffer_check(batch->rank, &batch->buffers[id], &failed);
    reference_destroy(&failed);
}

graph_t capture_calls(struct batch *batch, bool split) {
    struct rank *rank = batch->rank;
    synchronize_ranks(rank);
    rank->device->capture_begin(rank->stream);
    run_calls(batch, split);
    graph_t graph = rank->device->capture_end(rank->stream);
    synchronize_ranks(rank);
    return graph;
}

void replay_with_seed(graph_t graph, struct batch *batch, uint64_t seed) {
    struct rank *rank = batch->rank;
    batch_reseed(batch, seed);
    set_workload_context(rank, &batch->reference.plan.workload);
    rank_barrier(rank);
    rank->device->graph_launch(graph, rank->stream);
    synchronize_ranks(rank);
    CHECK_SUCCESS(ferryGroupGetAsyncError(rank->group));
    batch_check(batch, ALL_ARRAYS);
}

struct buffer clone_buffer(struct batch *batch, enum array_id id) {
    struct buffer clone =
        buffer_create(batch->rank, batch->buffers[id].array, MEMORY_KIND_USER, false);
    buffer_reset(batch->rank, &clone, &batch->reference);
    return clone;
}

void copy_after_delay(struct rank *rank, const struct buffer *dst, const struct buffer *src,
                      int delay_ms, ferryStream_t stream) {
    size_t bytes = array_get_bytes(&dst->array);
    if (is_on_gpu(rank)) {
        EXPECT(launch_delayed_copy(dst->data, src ? src->data : nullptr, POISON, bytes, delay_ms,
                                   stream));
        return;
    }
    usleep(delay_ms * 1000);
    if (bytes && src) memcpy(dst->data, src->data, bytes);
    if (bytes && !src) memset(dst->data, POISON, bytes);
}

void delay_stream(struct rank *rank, int delay_ms) {
    copy_after_delay(rank, &(struct buffer){}, nullptr, delay_ms, rank->stream);
}
