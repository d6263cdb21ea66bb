/* The collectives on expert weights. An expert is a token whose top-k entries are its replicas, and
 * each slot is a strided segment of one row. A copy is then a dispatch, and a sum a combine. */
#include "placement.h"
#include "route.h"
#include "submit.h"

ferryResult_t ferryReplicaRouteInit(ferryGroup_t handle, int sources, int slots,
                                    ferryRoute_t *route) {
    TRY(check_range("sources", sources, 0, FERRY_MAX_EXPERTS));
    TRY(check_range("slots", slots, 1, FERRY_MAX_EXPERTS));
    TRY(CHECK_STRUCT("route", route));
    *route = (ferryRoute_t){.size = route->size,
                            .tokens = sources,
                            .topk = FERRY_MAX_REPLICAS,
                            .experts = slots,
                            .layout = ferryByExpert,
                            .strided = true,
                            .capacity = 1};
    return ferryRouteGetBytes(handle, route, &route->tableBytes);
}

static ferryResult_t check_replica_route(const ferryRoute_t *route) {
    TRY(CHECK_STRUCT("route", route));
    REQUIRE(route->topk == FERRY_MAX_REPLICAS && route->layout == ferryByExpert && route->strided &&
                route->capacity == 1,
            "route has topk=%d and capacity=%" PRId64 "; it must come from ferryReplicaRouteInit",
            route->topk, route->capacity);
    return ferrySuccess;
}

static ferryResult_t parse_copy_arrays(struct request *request, struct group *group,
                                       const ferryReplicaCopyArgs_t *args) {
    struct kernel_params *params = &request->launches[0].params;
    size_t source_count = params->shape.token_count,
           slot_count = get_row_count(&params->shape, group->rank);
    const struct array_argument arrays[] = {
        {"args.slots", args->slots, slot_count * params->row_bytes, 16, true},
        {"args.sources", args->sources, source_count * params->row_bytes, 16, true},
        {"args.sourceExperts", args->sourceExperts, source_count * sizeof(int32_t), 4, true},
        {},
    };
    params->indices = (const char *)args->sourceExperts;
    params->header.index_type = ferryInt32;
    params->dispatch.tokens = args->sources;
    params->dispatch.outputs.rows = args->slots;
    params->header.path = find_region_offset(group, arrays[0], &params->header.rows_offset)
                              ? PATH_DIRECT_ROWS
                              : PATH_MAILBOX;
    return parse_arrays(request, group, arrays);
}

ferryResult_t ferryCopyToReplicas(ferryGroup_t handle, const ferryRoute_t *route,
                                  const ferryReplicaCopyArgs_t *args, ferryStream_t stream) {
    struct group *group;
    TRY(get_group(handle, &group));
    TRY(CHECK_STRUCT("args", args));
    TRY(check_replica_route(route));
    TRY(check_range("args.hidden", args->hidden, 1, INT32_MAX));
    TRY(check_range("args.dataType", args->dataType, ferryBfloat16, ferryFloat4));
    TRY(check_not_null("args.placement.table", args->placement.table));
    struct request request;
    init_request(&request, stream);
    struct kernel_params *params = add_launch(&request, group, OP_DISPATCH, LAUNCH_UNSPLIT);
    TRY(parse_route(&request, group, route));
    TRY(parse_placement(&request, group, &args->placement));
    params->placement.selects_all = true;
    params->header.data_type = args->dataType;
    TRY(parse_row_format(params, args->hidden, get_value_bits(args->dataType)));
    TRY(parse_copy_arrays(&request, group, args));
    TRY(parse_events(&request, &args->events));
    TRY(plan_last_launch(&request, group, args->sms));
    return submit_request(&request, group, nullptr, nullptr);
}

ferryResult_t ferrySumReplicas(ferryGroup_t handle, const ferryRoute_t *route,
                               const ferryReplicaSumArgs_t *args, ferryStream_t stream) {
    TRY(CHECK_STRUCT("args", args));
    TRY(check_replica_route(route));
    const ferryCombineArgs_t combine = {.size = sizeof combine,
                                        .hidden = args->hidden,
                                        .dataType = args->dataType,
                                        .rows = args->rows,
                                        .tokens = args->tokens,
                                        .sms = args->sms,
                                        .events = args->events,
                                        .singleReduction = true};
    return ferryCombine(handle, route, &combine, stream);
}
