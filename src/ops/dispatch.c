/* ferryDispatch: validates its arguments, and builds its launches. */
#include "kernels/common/formats.h"
#include "placement.h"
#include "route.h"
#include "router.h"
#include "submit.h"

enum { MAX_SCALE_BYTES = FERRY_MAX_ROW_BYTES / 4 };

static ferryResult_t check_options(const ferryRoute_t *route, const ferryDispatchArgs_t *args) {
    bool by_expert = route->layout != ferryByRank;
    TRY(check_range("args.hidden", args->hidden, 1, INT32_MAX));
    TRY(check_range("args.dataType", args->dataType, ferryBfloat16, ferryFloat4));
    TRY(check_range("args.indexType", args->indexType, ferryInt64, ferryInt32));
    TRY(check_range("args.quantize", args->quantize, ferryQuantizeNone, ferryQuantizeNvfp4));
    TRY(check_range("args.scaleBytes", args->scaleBytes, 0, MAX_SCALE_BYTES));
    TRY(check_range("args.clearUnused", args->clearUnused, ferryClearNothing, ferryClearAll));
    if (args->maxTokens)
        TRY(check_range("args.maxTokens", args->maxTokens, route->tokens, FERRY_MAX_TOKENS));
    REQUIRE(route->layout != ferryByDistinctExpert || !(args->recvWeights || args->weighted),
            "args.recvWeights and args.weighted cannot be used with ferryByDistinctExpert");
    REQUIRE(!args->keptRoute || !args->indices, "args.indices must be NULL with args.keptRoute");
    REQUIRE(!args->scales || args->scaleBytes, "args.scales is set, but args.scaleBytes is 0");
    REQUIRE(!args->quantize || get_value_bits(args->dataType) == 16,
            "args.dataType is %d; args.quantize needs BF16 or FP16", args->dataType);
    REQUIRE(!args->quantize || !args->scaleBytes,
            "args.scaleBytes is %d; it must be 0 with args.quantize", args->scaleBytes);
    if (args->scaleColumnStride) {
        TRY(check_range("args.scaleColumnStride", args->scaleColumnStride, route->tokens,
                        INT32_MAX));
        REQUIRE(args->scaleBytes % 4 == 0,
                "args.scaleBytes is %d; it must be a multiple of 4 with args.scaleColumnStride",
                args->scaleBytes);
    }
    REQUIRE(!args->recvIndices || !by_expert,
            "args.recvIndices must be NULL unless route.layout is ferryByRank");
    REQUIRE(!(args->expertTotals || args->expertTotalsInt32) || by_expert,
            "args.expertTotals and args.expertTotalsInt32 must be NULL when route.layout is "
            "ferryByRank");
    REQUIRE(!args->weighted || by_expert,
            "args.weighted must be 0 when route.layout is ferryByRank");
    REQUIRE(!args->weighted || (args->dataType <= ferryFloat32 && !args->quantize),
            "args.weighted needs a dataType of BF16, FP16 or FP32, and no quantize");
    REQUIRE(!args->weightGrads || args->weighted, "args.weightGrads needs args.weighted");
    return ferrySuccess;
}

/* Sizes rows and scales as they are sent. */
static ferryResult_t parse_format(struct kernel_params *params, const ferryDispatchArgs_t *args) {
    uint32_t expansion_log2 = !args->quantize ? 0 : args->quantize == ferryQuantizeNvfp4 ? 2 : 1;
    TRY(parse_row_format(params, args->hidden, get_value_bits(args->dataType) >> expansion_log2));
    params->dispatch.expansion_log2 = expansion_log2;
    params->header.data_type = args->dataType;
    params->header.quantize = args->quantize;
    params->header.scale_bytes = args->scaleBytes;
    if (args->quantize) {
        uint32_t block_size = get_quantize_block_size(args->quantize);
        uint32_t bytes =
            (args->hidden + block_size - 1) / block_size * get_quantize_scale_bytes(args->quantize);
        params->header.scale_bytes =
            args->quantize == ferryQuantizeFp8Ue8m0 ? align_u32(bytes, 4) : bytes;
    }
    return ferrySuccess;
}

static size_t get_scale_alignment(const struct kernel_params *params, bool is_column_major) {
    return is_column_major || params->header.scale_bytes % 4 == 0 ? 4 : 1;
}

static ferryResult_t parse_inputs(struct request *request, struct group *group,
                                  const ferryDispatchArgs_t *args) {
    struct kernel_params *params = &request->launches[0].params;
    size_t token_count = params->shape.token_count, entry_count = token_count * params->shape.topk,
           index_bytes = get_index_bytes(args->indexType);
    params->indices = args->indices;
    params->header.index_type = args->indexType;
    params->weights = args->weights;
    params->options.dispatch.cached_route = args->keptRoute;
    params->options.dispatch.unaligned_scales = args->scaleColumnStride ||
                                                ((uintptr_t)args->scales | args->scaleBytes) % 16 ||
                                                params->header.scale_bytes % 4;
    params->options.dispatch.applies_weights = args->weighted;
    params->options.dispatch.padded = params->shape.alignment > 1 && !args->skipPadding;
    params->dispatch.tokens = args->tokens;
    params->dispatch.scales = args->scales;
    params->dispatch.scale_column_stride = args->scaleColumnStride;
    params->dispatch.global_scale = args->globalScale;
    return parse_arrays(
        request, group,
        (struct array_argument[]){
            {"args.tokens", args->tokens,
             token_count * params->row_bytes << params->dispatch.expansion_log2, 16, true},
            {"args.indices", args->indices, entry_count * index_bytes, index_bytes,
             !args->keptRoute},
            {"args.weights", args->weights, entry_count * sizeof(float), sizeof(float), false},
            {"args.scales", args->scales, token_count * args->scaleBytes,
             get_scale_alignment(params, false), true},
            {"args.globalScale", args->globalScale, sizeof(float), sizeof(float), false},
            {},
        });
}

static enum transfer_path choose_transfer_path(struct kernel_params *params, struct group *group,
                                               const struct array_argument *outputs) {
    struct call_header *header = &params->header;
    if (params->launch_kind != LAUNCH_UNSPLIT ||
        !find_region_offset(group, outputs[0], &header->rows_offset))
        return PATH_MAILBOX;
    /* Column-major scales would cross the link four bytes at a time. */
    bool has_all_in_arena = !params->shape.by_expert && !params->dispatch.outputs.scale_pitch &&
                            find_region_offset(group, outputs[1], &header->scales_offset) &&
                            find_region_offset(group, outputs[2], &header->indices_offset) &&
                            find_region_offset(group, outputs[3], &header->weights_offset) &&
                            find_region_offset(group, outputs[4], &header->sources_offset);
    return has_all_in_arena ? PATH_DIRECT : PATH_DIRECT_ROWS;
}

static ferryResult_t parse_outputs(struct request *request, struct group *group,
                                   const ferryDispatchArgs_t *args) {
    struct kernel_params *params = &request->launches[0].params;
    const struct shape *shape = &params->shape;
    size_t row_count = get_row_count(shape, params->group.rank),
           segment_count = get_segment_count(shape, params->group.rank),
           word_bytes = sizeof(int32_t);
    size_t entry_count = row_count * (shape->by_expert ? 1 : shape->topk),
           index_bytes = get_index_bytes(args->indexType);
    uint32_t pitch = args->columnMajorScales ? align_u32(shape->capacity, 4) : 0;
    params->dispatch.outputs = (struct dispatch_outputs){args->recvRows,
                                                         args->recvScales,
                                                         args->recvIndices,
                                                         args->recvWeights,
                                                         args->recvSources,
                                                         args->indexType,
                                                         pitch};
    params->dispatch.counts = args->recvCounts;
    params->dispatch.offsets = args->recvOffsets;
    params->dispatch.ends = args->recvEnds;
    params->dispatch.totals = args->expertTotals;
    params->dispatch.totals_int32 = (uint32_t *)args->expertTotalsInt32;
    params->dispatch.clear_unused = args->clearUnused;
    params->header.max_tokens = args->maxTokens;
    const struct array_argument outputs[] = {
        {"args.recvRows", args->recvRows, row_count * params->row_bytes, 16, true},
        {"args.recvScales", args->recvScales, row_count * params->header.scale_bytes,
         get_scale_alignment(params, pitch), false},
        {"args.recvIndices", args->recvIndices, entry_count * index_bytes, index_bytes, false},
        {"args.recvWeights", args->recvWeights, entry_count * word_bytes, word_bytes, false},
        {"args.recvSources", args->recvSources, row_count * 2 * word_bytes, 2 * word_bytes, false},
        {"args.recvCounts", args->recvCounts, segment_count * word_bytes, word_bytes, false},
        {"args.recvOffsets", args->recvOffsets, (segment_count + 1) * word_bytes, word_bytes,
         false},
        {"args.expertTotals", args->expertTotals, segment_count * sizeof(int64_t), sizeof(int64_t),
         false},
        {"args.recvEnds", args->recvEnds, segment_count * word_bytes, word_bytes, false},
        {"args.expertTotalsInt32", args->expertTotalsInt32, segment_count * word_bytes, word_bytes,
         false},
        {"args.forwardRows", args->forwardRows, row_count * params->row_bytes, 16,
         args->weightGrads},
        {"args.weightGrads", args->weightGrads, row_count * word_bytes, word_bytes, false},
        {},
    };
    params->header.path = choose_transfer_path(params, group, outputs);
    return parse_arrays(request, group, outputs);
}

static ferryResult_t add_apply_weights_launch(struct request *request, struct group *group,
                                              const ferryDispatchArgs_t *args) {
    const struct kernel_params *dispatch = &request->launches[0].params;
    struct kernel_params *params = add_launch(request, group, OP_APPLY_WEIGHTS, LAUNCH_LOCAL);
    params->shape = dispatch->shape;
    params->table = dispatch->table;
    params->row_bytes = dispatch->row_bytes;
    params->chunking.use_evict_first = dispatch->chunking.use_evict_first;
    params->header.data_type = args->dataType;
    params->header.scale_bytes = dispatch->header.scale_bytes;
    params->options.dispatch.unaligned_scales = dispatch->options.dispatch.unaligned_scales;
    params->dispatch = dispatch->dispatch;
    params->apply_weights =
        (struct apply_weights_io){args->recvRows, args->forwardRows, args->weightGrads};
    return plan_last_launch(request, group, args->sms);
}

/* Adds the router's launch, and makes its outputs the routing inputs in `args`. */
static ferryResult_t parse_router(struct request *request, const struct group *group,
                                  const ferryRoute_t *route, ferryDispatchArgs_t *args) {
    const ferryRouter_t *router = args->router;
    REQUIRE(!args->indices && !args->weights && !args->keptRoute,
            "args.indices, args.weights and args.keptRoute must not be set with args.router");
    TRY(add_router_launch(request, group, &group->device, router));
    int expert_count = args->placement.table ? args->placement.experts : route->experts;
    REQUIRE(router->tokens == route->tokens && router->topk == route->topk &&
                router->experts == expert_count,
            "the router has tokens=%d, topk=%d and experts=%d, but the dispatch has %d, %d and %d",
            router->tokens, router->topk, router->experts, route->tokens, route->topk,
            expert_count);
    REQUIRE(router->indexType == args->indexType,
            "router.indexType is %d, but args.indexType is %d", router->indexType, args->indexType);
    args->indices = router->indices;
    args->weights = router->weights;
    return ferrySuccess;
}

/* Before its wait for the router, a kernel makes only loads that bypass the L1 cache. */
static bool can_overlap_router(const struct request *request) {
    const struct kernel_params *params = &request->launches[0].params;
    return request->router.block_count && params->low_latency.is_enabled &&
           !params->dispatch.global_scale &&
           !(params->dispatch.scales && params->options.dispatch.unaligned_scales);
}

/* The same dispatch, unsplit; see PASS_RESEND in kernels/common/elastic.h. */
static ferryResult_t attach_resend(struct request *request, const struct group *group,
                                   int sm_count) {
    struct request resend;
    init_request(&resend, nullptr);
    struct kernel_params *params = &resend.launches[resend.launch_count++].params;
    *params = request->launches[0].params;
    params->internode.digest = 0;
    set_launch_kind(params, group, LAUNCH_UNSPLIT);
    TRY(plan_last_launch(&resend, group, sm_count));
    return attach_recovery(request, &resend, group);
}

ferryResult_t ferryDispatch(ferryGroup_t handle, const ferryRoute_t *route,
                            const ferryDispatchArgs_t *given, ferryStream_t stream) {
    struct group *group;
    TRY(get_group(handle, &group));
    ferryDispatchArgs_t copy;
    const ferryDispatchArgs_t *args = &copy;
    TRY(copy_struct("args", given, offsetof(ferryDispatchArgs_t, clearUnused), &copy, sizeof copy));
    struct request request;
    init_request(&request, stream);
    struct kernel_params *params =
        add_launch(&request, group, OP_DISPATCH, args->split ? LAUNCH_SEND : LAUNCH_UNSPLIT);
    TRY(parse_route(&request, group, route));
    if (args->router) TRY(parse_router(&request, group, route, &copy));
    TRY(check_options(route, args));
    TRY(parse_format(params, args));
    TRY(parse_inputs(&request, group, args));
    TRY(parse_placement(&request, group, &args->placement));
    TRY(parse_outputs(&request, group, args));
    TRY(parse_events(&request, &args->events));
    if (args->split) TRY(check_split_fits(group, params));
    TRY(plan_last_launch(&request, group, args->sms));
    params->low_latency.overlaps_router = can_overlap_router(&request);
    if (params->elastic.is_automatic && args->split && !args->keptRoute)
        TRY(attach_resend(&request, group, args->sms));
    if (args->weighted) TRY(add_apply_weights_launch(&request, group, args));
    return submit_request(&request, group, args->split, nullptr);
}
