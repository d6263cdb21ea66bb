/* Describes the arrays of a route table, so that Python needs no constant of its private format.
 * DeepEP's handles expose them, and the package decodes them only when a caller reads one. */
#include "ferry_torch.h"
#include "ops/route.h"

static ferryTorchArray_t describe_array(const ferryRoute_t *route, const void *first_element,
                                        size_t stride_bytes) {
    return (ferryTorchArray_t){
        .offset = (const int32_t *)first_element - (const int32_t *)route->table,
        .stride = stride_bytes / sizeof(int32_t),
        .mask = ~0,
    };
}

ferryResult_t ferryTorchGetRouteArrays(ferryGroup_t handle, const ferryRoute_t *route,
                                       ferryTorchRouteArrays_t *arrays) {
    struct group *group;
    TRY(get_group(handle, &group));
    struct request request;
    init_request(&request, nullptr);
    const struct route_table *table = &add_launch(&request, group, OP_COMBINE, LAUNCH_LOCAL)->table;
    TRY(parse_route(&request, group, route));
    size_t record_bytes = (1 + route->topk) * sizeof *table->recv_records;
    *arrays = (ferryTorchRouteArrays_t){
        .recvTokenCounts = describe_array(route, &table->recv_summaries->rank_token_count,
                                          sizeof *table->recv_summaries),
        .firstRecords = describe_array(route, &table->recv_summaries->first_index,
                                       sizeof *table->recv_summaries),
        .recordTokens = describe_array(route, &table->recv_records[0].row, record_bytes),
        .recordRows = describe_array(route, &table->recv_records[1].row, record_bytes),
        .experts = describe_array(route, &table->entries->routing, sizeof *table->entries),
    };
    arrays->recordRows.columnStride = sizeof *table->recv_records / sizeof(int32_t);
    arrays->unusedBits = arrays->experts;
    arrays->experts.mask = pack_entry((struct topk_entry){.expert = FERRY_MAX_EXPERTS - 1}).routing;
    arrays->unusedBits.mask = pack_entry((struct topk_entry){.dst_rank = INVALID_RANK}).routing;
    return ferrySuccess;
}
