/* See route.h. */
#include "route.h"

#include "plan/shape.h"

enum { MAX_ALIGNMENT = 65536, MAX_ROWS = INT32_MAX - 1 };

ferryResult_t parse_shape(struct kernel_params *params, const ferryRoute_t *route) {
    TRY(CHECK_STRUCT("route", route));
    TRY(check_range("route.tokens", route->tokens, 0, FERRY_MAX_TOKENS));
    TRY(check_range("route.topk", route->topk, 1, FERRY_MAX_TOPK));
    TRY(check_range("route.experts", route->experts, 1, FERRY_MAX_EXPERTS));
    TRY(check_range("route.layout", route->layout, ferryByRank, ferryByDistinctExpert));
    TRY(check_range("route.alignment", route->alignment, 0, MAX_ALIGNMENT));
    REQUIRE(!route->strided || route->alignment <= 1,
            "route.alignment is %d; it must be 0 or 1 with route.strided", route->alignment);
    struct shape shape = params->shape = compute_shape(route, params->shape.rank_count);
    struct call_header *header = &params->header;
    header->token_count = shape.token_count;
    header->topk = shape.topk;
    header->expert_count = shape.expert_count;
    header->layout = route->layout;
    header->strided = shape.strided;
    header->alignment = shape.alignment;

    struct internode_params *internode = &params->internode;
    bool is_count = header->op == OP_COUNT;
    params->bin_count =
        compute_bin_count(&shape, shape.by_expert || is_count,
                          is_internode(params) || is_count ? internode->node_count : 0);
    internode->max_local_experts = get_local_expert_count(&shape, 0);
    internode->buckets_per_rank = shape.by_expert ? internode->max_local_experts : 1;
    return ferrySuccess;
}

static ferryResult_t parse_shape_and_capacity(struct kernel_params *params,
                                              const ferryRoute_t *route) {
    TRY(parse_shape(params, route));
    uint32_t segment_count =
        route->strided ? max_u32(get_segment_count(&params->shape, params->group.rank), 1) : 1;
    TRY(check_range("route.capacity", route->capacity, 0, MAX_ROWS / segment_count));
    params->shape.capacity = params->header.capacity = route->capacity;
    return ferrySuccess;
}

ferryResult_t parse_route(struct request *request, const struct group *group,
                          const ferryRoute_t *route) {
    struct kernel_params *params = &request->launches[request->launch_count - 1].params;
    TRY(parse_shape_and_capacity(params, route));
    struct route_table_layout layout = compute_route_table_layout(params, route->table);
    REQUIRE(route->tableBytes >= layout.bytes, "route.tableBytes is %zu, but this shape needs %zu",
            route->tableBytes, layout.bytes);
    params->table = layout.table;
    params->internode.table = layout.internode;
    params->route_fingerprint = compute_route_fingerprint(&params->shape, group->nonce);
    return parse_arrays(
        request, group,
        (struct array_argument[]){{"route.table", route->table, layout.bytes, 16, true}, {}});
}

ferryResult_t parse_row_format(struct kernel_params *params, int hidden, int value_bits) {
    TRY(check_range("args.hidden", hidden, 0, FERRY_MAX_ROW_BYTES * 8ll / value_bits));
    REQUIRE((int64_t)hidden * value_bits % 128 == 0,
            "args.hidden is %d; with %d-bit values it must be a multiple of %d, to fill 16 bytes",
            hidden, value_bits, 128 / value_bits);
    params->header.hidden = hidden;
    params->row_bytes = (int64_t)hidden * value_bits / 8;
    return ferrySuccess;
}

ferryResult_t ferryRouteGetBytes(ferryGroup_t handle, const ferryRoute_t *route, size_t *bytes) {
    struct group *group;
    TRY(get_group(handle, &group));
    TRY(check_not_null("bytes", bytes));
    struct kernel_params params;
    init_kernel_params(&params, group, OP_DISPATCH, LAUNCH_UNSPLIT);
    TRY(parse_shape_and_capacity(&params, route));
    *bytes = compute_route_table_layout(&params, nullptr).bytes;
    return ferrySuccess;
}
