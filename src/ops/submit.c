/* See submit.h. */
#include "submit.h"

#include "kernels/common/saved_inputs.h"

ferryResult_t check_split_fits(const struct group *group, struct kernel_params *params) {
    const ferryConfig_t *config = &group->config;
    const struct shape *shape = &params->shape;
    size_t row_bytes =
        (size_t)get_unquantized_row_bytes(params, params->options.extended.quantizes_rows) +
        params->header.scale_bytes;
    REQUIRE(config->splitDepth, "args.split is set, but config.splitDepth is 0");
    uint32_t max_tokens = params->buffer_sets.max_tokens =
        compute_max_split_tokens(config, &group->layout.split_capacity, shape->topk, row_bytes);
    REQUIRE(
        max_tokens && shape->token_count <= max_tokens,
        "route.tokens is %u, but a split call with route.topk=%u and rows of %zu bytes takes at "
        "most %u: config.splitTokens is %d, config.splitTopk %d and config.splitRowBytes %zu",
        shape->token_count, shape->topk, row_bytes, max_tokens, config->splitTokens,
        config->splitTopk, config->splitRowBytes);
    return ferrySuccess;
}

static struct pending_finish *get_pending_batch(struct group *group, ferryBatch_t batch) {
    return &group->pending_finishes[batch % FERRY_MAX_SPLIT_DEPTH];
}

static ferryResult_t check_table_is_idle(struct group *group, const struct kernel_params *params) {
    bool modifies_table = params->header.op == OP_DISPATCH
                              ? !params->options.dispatch.cached_route || params->weights
                              : params->low_latency.replaces_weights;
    for (ferryBatch_t batch = group->last_finished_batch + 1; batch <= group->last_sent_batch;
         batch++) {
        const struct kernel_params *pending = &get_pending_batch(group, batch)->launches[0].params;
        if (pending->table.header == params->table.header &&
            (pending->header.op == OP_DISPATCH || modifies_table))
            return FAIL(ferryInvalidUsage,
                        "route.table is in use by split batch %" PRIu64 "; call ferryFinish first",
                        batch);
    }
    return ferrySuccess;
}

/* A capture that was abandoned, or ended too early, has left batches that will never be finished.
 */
static void discard_batches_of_other_captures(struct group *group, uint64_t capture) {
    for (; group->last_sent_batch > group->last_finished_batch; group->last_sent_batch--) {
        uint64_t batch_capture = get_pending_batch(group, group->last_sent_batch)->capture_id;
        if (!batch_capture || batch_capture == capture) return;
        log_warn("split batch %" PRIu64
                 " was captured without its ferryFinish; that graph must not run",
                 group->last_sent_batch);
    }
}

/* Points a combine's finish launch at copies of its inputs, which the send launch makes in `saved`.
 */
static void save_combine_inputs(struct kernel_params *send, struct kernel_params *finish,
                                char *saved) {
    for (int i = 0; i < 2; i++) {
        if (!send->combine.bias[i]) continue;
        finish->combine.bias[i] = send->combine.saved_bias[i] = saved;
        saved += (size_t)send->shape.token_count *
                 get_unquantized_row_bytes(send, send->options.extended.quantizes_rows);
    }
    finish->weights = send->combine.saved_weights = (float *)saved;
}

/* Returns null for an empty array. */
static const void *reserve_saved_array(char **end, size_t bytes) {
    char *array = *end;
    *end += align_u64(bytes, 16);
    return bytes ? array : nullptr;
}

/* Points a dispatch's recovery parameters at copies of its inputs in `saved`. */
static void redirect_dispatch_inputs(struct kernel_params *recovery, char *saved) {
    struct dispatch_input_sizes sizes = get_dispatch_input_sizes(recovery);
    struct dispatch_io *io = &recovery->dispatch;
    io->tokens = reserve_saved_array(&saved, sizes.token_bytes);
    io->scales = reserve_saved_array(&saved, sizes.scale_bytes);
    io->global_scale = reserve_saved_array(&saved, sizes.global_scale_bytes);
    if (io->scale_column_stride) io->scale_column_stride = recovery->shape.token_count;
    recovery->indices = reserve_saved_array(&saved, sizes.index_bytes);
    recovery->weights = reserve_saved_array(&saved, sizes.weight_bytes);
    recovery->placement.table = reserve_saved_array(&saved, sizes.placement_bytes);
}

/* A combine that waits for its rows has only the SMs that their producer leaves, but its finish
 * launch has the group's. It keeps the send launch's header, which it compares with its own. */
static ferryResult_t plan_finish_on_all_sms(struct launch *finish, const struct group *group) {
    struct request request;
    init_request(&request, nullptr);
    request.launches[request.launch_count++] = *finish;
    request.launches[0].params.internode.digest = 0;
    TRY(plan_last_launch(&request, group, 0));
    request.launches[0].params.header = finish->params.header;
    *finish = request.launches[0];
    return ferrySuccess;
}

static ferryResult_t submit_send_launch(struct request *request, struct group *group,
                                        uint64_t capture, ferryBatch_t *split) {
    int depth = group->config.splitDepth;
    if (group->last_sent_batch - group->last_finished_batch == (uint64_t)depth)
        return FAIL(
            ferryInvalidUsage,
            "config.splitDepth is %d, and so many batches are in flight; call ferryFinish first",
            depth);
    struct pending_finish *pending = get_pending_batch(group, group->last_sent_batch + 1);
    struct kernel_params *send = &request->launches[0].params,
                         *finish = &pending->launches[0].params;
    send->header.batch = group->last_sent_batch + 1;
    char *saved = group->region + group->layout.split_inputs +
                  group->last_sent_batch % depth *
                      compute_split_input_stride(&group->config, &group->layout.split_capacity);
    if (send->header.op == OP_DISPATCH && send->elastic.has_recovery_params)
        redirect_dispatch_inputs(&request->launches[0].recovery_params, saved);
    memcpy(pending->launches, request->launches, request->launch_count * sizeof *pending->launches);
    pending->launch_count = request->launch_count;
    pending->capture_id = capture;
    if (send->options.extended.waits_for_rows)
        TRY(plan_finish_on_all_sms(&pending->launches[0], group));
    finish->launch_kind = LAUNCH_FINISH;
    finish->low_latency.overlaps_router = false;
    if (send->header.op == OP_COMBINE) {
        finish->elastic.has_recovery_params = false; /* the rows cannot be sent again */
        save_combine_inputs(send, finish, saved);
    }

    request->launch_count = 1;
    ferryResult_t result = run_request(request, group, capture);
    /* After a fatal error, the caller need not finish the batch. */
    if (request->is_launched && !group->errors.was_failure_returned)
        *split = ++group->last_sent_batch;
    return result;
}

static ferryResult_t submit_locked(struct request *request, struct group *group,
                                   ferryBatch_t *split, int64_t *capacity) {
    uint64_t capture;
    TRY(group->backend->get_capture_id(group->backend_state, request->stream, &capture));
    REQUIRE(!capture || !request->is_blocking, "args.hostCapacity cannot be captured in a graph");
    discard_batches_of_other_captures(group, capture);
    if (request->launch_count) TRY(check_table_is_idle(group, &request->launches[0].params));
    if (split) return submit_send_launch(request, group, capture, split);
    ferryResult_t result = run_request(request, group, capture);
    if (request->is_launched && capacity) *capacity = group->host_status->capacity;
    return result;
}

ferryResult_t submit_request(struct request *request, struct group *group, ferryBatch_t *split,
                             int64_t *capacity) {
    TRY(lock_group(group));
    ferryResult_t result = submit_locked(request, group, split, capacity);
    pthread_mutex_unlock(&group->lock);
    return result;
}

static void copy_finish_launches(struct request *request, const struct pending_finish *pending) {
    memcpy(request->launches, pending->launches, pending->launch_count * sizeof *pending->launches);
    request->launch_count = pending->launch_count;
}

/* Submits the finish launches up to and including `batch`; only the events if none is pending. */
static ferryResult_t finish_batches(struct request *request, struct group *group,
                                    ferryBatch_t batch) {
    REQUIRE(batch && batch <= group->last_sent_batch,
            "batch is %" PRIu64 "; this group's split calls have returned 1 to %" PRIu64, batch,
            group->last_sent_batch);
    uint64_t capture;
    TRY(group->backend->get_capture_id(group->backend_state, request->stream, &capture));
    for (ferryBatch_t next = group->last_finished_batch + 1; next <= batch; next++)
        if (get_pending_batch(group, next)->capture_id != capture)
            return FAIL(ferryInvalidUsage,
                        "a graph must hold both halves of batch %" PRIu64 ", or neither", next);
    while (group->last_finished_batch + 1 < batch) {
        struct request earlier = *request;
        earlier.events.done = nullptr;
        copy_finish_launches(&earlier, get_pending_batch(group, group->last_finished_batch + 1));
        TRY(enqueue_request(&earlier, group, capture));
        group->last_finished_batch++;
    }
    if (group->last_finished_batch < batch)
        copy_finish_launches(request, get_pending_batch(group, batch));
    ferryResult_t result = run_request(request, group, capture);
    if (request->is_launched) group->last_finished_batch = batch;
    return result;
}

ferryResult_t ferryFinish(ferryGroup_t handle, ferryBatch_t batch, const ferryEvents_t *events,
                          ferryStream_t stream) {
    struct group *group;
    TRY(get_group(handle, &group));
    struct request request;
    init_request(&request, stream);
    TRY(parse_events(&request, events));
    TRY(lock_group(group));
    ferryResult_t result = finish_batches(&request, group, batch);
    pthread_mutex_unlock(&group->lock);
    return result;
}
