/* ferryCombine: validates its arguments, and builds its launches. */
#include "route.h"
#include "submit.h"

static ferryResult_t check_options(const ferryRoute_t *route, const ferryCombineArgs_t *args) {
    TRY(check_range("args.dataType", args->dataType, ferryBfloat16, ferryFloat32));
    TRY(check_range("args.weighting", args->weighting, ferryUnweighted, ferryGivenWeights));
    REQUIRE(!args->weighting || route->layout != ferryByRank,
            "args.weighting is %d; it must be ferryUnweighted when route.layout is ferryByRank",
            args->weighting);
    TRY(check_range("args.indexType", args->indexType, ferryInt64, ferryInt32));
    REQUIRE(!(args->weights || args->indices) || args->weighting == ferryGivenWeights,
            "args.weights and args.indices need args.weighting = ferryGivenWeights");
    REQUIRE(!args->sumWeights || route->layout != ferryByDistinctExpert,
            "args.sumWeights cannot be used with ferryByDistinctExpert");
    REQUIRE(args->sumWeights || !(args->rowWeights || args->tokenWeights),
            "args.rowWeights and args.tokenWeights need args.sumWeights");
    return ferrySuccess;
}

/* Sizes rows as they are transferred. */
static ferryResult_t parse_format(struct kernel_params *params, const ferryCombineArgs_t *args) {
    if (!args->quantize)
        return parse_row_format(params, args->hidden, get_value_bits(args->dataType));
    REQUIRE(args->quantize == ferryQuantizeFp8 || args->quantize == ferryQuantizeMxfp8,
            "args.quantize is %d; combine takes ferryQuantizeFp8 and ferryQuantizeMxfp8",
            args->quantize);
    REQUIRE(args->dataType != ferryFloat32, "args.dataType is %d; args.quantize needs BF16 or FP16",
            args->dataType);
    TRY(check_range("args.hidden", args->hidden, 0, FERRY_MAX_ROW_BYTES / 2));
    TRY(parse_row_format(params, args->hidden, get_value_bits(ferryFloat8)));
    params->row_bytes = get_quantized_bytes(args->hidden);
    params->header.quantize = args->quantize;
    params->options.extended.quantizes_rows = true;
    return ferrySuccess;
}

/* An unreduced chunk has at least one group of each of topk rows. */
static ferryResult_t check_quantized_chunk_fits(const struct kernel_params *params) {
    enum { MAX_TOPK_IN_ANY_RING = 16, MIN_RING_BYTES = 32 << 10 };
    REQUIRE(!params->header.quantize || !params->options.combine.unreduced ||
                params->launch_kind != LAUNCH_UNSPLIT ||
                params->shape.topk <= MAX_TOPK_IN_ANY_RING ||
                params->buffer_sets.ring_bytes >= MIN_RING_BYTES,
            "config.mailboxBytes is %" PRIu64 "; args.quantize with args.singleReduction and "
            "route.topk=%u needs %d",
            params->buffer_sets.ring_bytes, params->shape.topk, MIN_RING_BYTES);
    return ferrySuccess;
}

static void set_given_weights(struct kernel_params *params, const ferryCombineArgs_t *args) {
    params->header.weighting = args->weighting;
    params->header.index_type = args->indexType;
    params->weights = args->weights;
    params->indices = args->indices;
}

static bool is_unreduced(const ferryCombineArgs_t *args) {
    return args->singleReduction || (args->weighting == ferryGivenWeights && args->split);
}

static void set_options(struct kernel_params *params, const struct group *group,
                        const ferryCombineArgs_t *args) {
    const struct combine_features *options = &params->options.combine;
    params->options.combine = (struct combine_features){
        .has_bias = args->bias[0] || args->bias[1],
        .sums_weights = args->sumWeights,
        .given_weights = args->weighting == ferryGivenWeights,
        .unreduced = is_unreduced(args) && (params->shape.by_expert || is_internode(params)),
        .single_reduction = args->singleReduction || (args->quantize && is_unreduced(args)),
        .non_bf16 = args->dataType != ferryBfloat16,
    };
    params->internode.packed_slot_count =
        params->internode.buffer_sets.ring_bytes /
        get_packed_row_stride(params->row_bytes, args->sumWeights ? WEIGHTS_BYTES : 0);
    params->header.data_type = args->dataType;
    params->header.sum_weights = options->sums_weights;
    params->options.extended.waits_for_rows = args->readyValue;
    params->header.combine_flags = (options->single_reduction ? COMBINE_SINGLE_REDUCTION : 0) |
                                   (args->readyValue ? COMBINE_WAITS_FOR_ROWS : 0);
    if (options->unreduced && !args->split)
        set_ring_bytes(params, group->layout.unreduced_ring_bytes);
}

static ferryResult_t parse_combine_arrays(struct request *request, struct kernel_params *params,
                                          struct group *group, const ferryCombineArgs_t *args) {
    const struct shape *shape = &params->shape;
    size_t row_count = get_row_count(shape, params->group.rank),
           row_bytes = get_unquantized_row_bytes(params, args->quantize),
           token_bytes = shape->token_count * row_bytes;
    size_t weight_bytes = sizeof(float), index_bytes = get_index_bytes(args->indexType),
           entry_weight_bytes = weight_bytes * shape->token_count * shape->topk;
    const struct array_argument arrays[] = {
        {"args.rows", args->rows, row_count * row_bytes, 16, true},
        {"args.rowWeights", args->rowWeights,
         row_count * (shape->by_expert ? 1 : shape->topk) * weight_bytes, weight_bytes,
         args->sumWeights},
        {"args.tokens", args->tokens, token_bytes, 16, true},
        {"args.bias[0]", args->bias[0], token_bytes, 16, false},
        {"args.bias[1]", args->bias[1], token_bytes, 16, false},
        {"args.weights", args->weights, entry_weight_bytes, weight_bytes,
         args->weighting == ferryGivenWeights},
        {"args.indices", args->indices, index_bytes * shape->token_count * shape->topk, index_bytes,
         false},
        {"args.tokenWeights", args->tokenWeights, entry_weight_bytes, weight_bytes,
         args->sumWeights},
        {},
    };
    set_given_weights(params, args);
    params->combine = (struct combine_io){.rows = args->rows,
                                          .bias = {args->bias[0], args->bias[1]},
                                          .tokens = args->tokens,
                                          .row_weights = args->rowWeights,
                                          .token_weights = args->tokenWeights};
    bool is_direct = !args->split && !must_send_rows(params->options.extended) &&
                     find_region_offset(group, arrays[0], &params->header.rows_offset) &&
                     find_region_offset(group, arrays[1], &params->header.weights_offset);
    params->header.path = is_direct ? PATH_DIRECT : PATH_MAILBOX;
    return parse_arrays(request, group, arrays);
}

static ferryResult_t parse_ready_counters(struct request *request, struct kernel_params *params,
                                          const struct group *group,
                                          const ferryCombineArgs_t *args) {
    const struct shape *shape = &params->shape;
    if (!args->readyValue) {
        REQUIRE(!args->readyCounters && !args->readyBlockRows,
                "args.readyCounters and args.readyBlockRows need args.readyValue");
        return ferrySuccess;
    }
    TRY(check_range("args.readyBlockRows", args->readyBlockRows, shape->strided ? 0 : 1,
                    INT32_MAX));
    uint32_t block_rows = args->readyBlockRows ? (uint32_t)args->readyBlockRows
                                               : max_u32(shape->capacity, 1),
             block_count = (shape->capacity + block_rows - 1) / block_rows;
    params->combine.ready =
        (struct ready_counters){args->readyCounters, args->readyValue, block_rows, block_count};
    size_t counter_count =
        (size_t)block_count * (shape->strided ? get_segment_count(shape, group->rank) : 1);
    return parse_arrays(request, group,
                        (struct array_argument[]){{"args.readyCounters", args->readyCounters,
                                                   counter_count * sizeof(uint32_t), 4, true},
                                                  {}});
}

/* A dispatch of empty rows along the route. It delivers any given weights to the destinations,
 * which need them for their partial sums. */
static ferryResult_t add_empty_dispatch(struct request *request, struct group *group,
                                        const ferryRoute_t *route, const ferryCombineArgs_t *args) {
    struct kernel_params *params = add_launch(request, group, OP_DISPATCH, LAUNCH_UNSPLIT);
    TRY(parse_route(request, group, route));
    set_given_weights(params, args);
    params->options.dispatch.cached_route = true;
    return plan_last_launch(request, group, args->sms);
}

/* See kernels/elastic/route_repair.h. */
static ferryResult_t attach_route_repair(struct request *request, struct group *group,
                                         const ferryRoute_t *route, int sm_count) {
    struct request repair;
    init_request(&repair, nullptr);
    TRY(add_empty_dispatch(&repair, group, route, &(ferryCombineArgs_t){.sms = sm_count}));
    return attach_recovery(request, &repair, group);
}

ferryResult_t ferryCombine(ferryGroup_t handle, const ferryRoute_t *route,
                           const ferryCombineArgs_t *given, ferryStream_t stream) {
    struct group *group;
    TRY(get_group(handle, &group));
    ferryCombineArgs_t copy;
    const ferryCombineArgs_t *args = &copy;
    TRY(copy_struct("args", given, offsetof(ferryCombineArgs_t, singleReduction), &copy,
                    sizeof copy));
    struct request request;
    init_request(&request, stream);
    if (args->weighting == ferryGivenWeights && !is_unreduced(args))
        TRY(add_empty_dispatch(&request, group, route, args));
    struct kernel_params *params =
        add_launch(&request, group, OP_COMBINE, args->split ? LAUNCH_SEND : LAUNCH_UNSPLIT);
    TRY(parse_route(&request, group, route));
    TRY(check_options(route, args));
    TRY(parse_format(params, args));
    set_options(params, group, args);
    TRY(check_quantized_chunk_fits(params));
    TRY(parse_combine_arrays(&request, params, group, args));
    TRY(parse_ready_counters(&request, params, group, args));
    TRY(parse_events(&request, &args->events));
    if (args->split) TRY(check_split_fits(group, params));
    TRY(plan_last_launch(&request, group, args->sms));
    if (params->elastic.is_automatic) TRY(attach_route_repair(&request, group, route, args->sms));
    return submit_request(&request, group, args->split, nullptr);
}
