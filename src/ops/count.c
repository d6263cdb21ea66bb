/* ferryCount: validates its arguments, and builds its launch. */
#include "placement.h"
#include "route.h"
#include "submit.h"

static ferryResult_t parse_count_arrays(struct request *request, struct group *group,
                                        const ferryCountArgs_t *args) {
    const struct shape *shape = &request->launches[0].params.shape;
    size_t token_count = shape->token_count, index_bytes = get_index_bytes(args->indexType),
           count_bytes = sizeof(int32_t);
    return parse_arrays(
        request, group,
        (struct array_argument[]){
            {"args.indices", args->indices, token_count * shape->topk * index_bytes, index_bytes,
             true},
            {"args.tokensPerRank", args->tokensPerRank, shape->rank_count * count_bytes,
             count_bytes, false},
            {"args.tokensPerNode", args->tokensPerNode, group->internode.node_count * count_bytes,
             count_bytes, false},
            {"args.tokensPerExpert", args->tokensPerExpert, shape->expert_count * count_bytes,
             count_bytes, false},
            {"args.tokenInRank", args->tokenInRank, token_count * shape->rank_count, 1, false},
            {"args.recvPerRank", args->recvPerRank, shape->rank_count * count_bytes, count_bytes,
             false},
            {"args.recvPerExpert", args->recvPerExpert,
             get_local_expert_count(shape, group->rank) * count_bytes, count_bytes, false},
            {"args.recvCapacity", args->recvCapacity, count_bytes, count_bytes, false},
            {},
        });
}

ferryResult_t ferryCount(ferryGroup_t handle, const ferryRoute_t *route,
                         const ferryCountArgs_t *given, ferryStream_t stream) {
    struct group *group;
    TRY(get_group(handle, &group));
    ferryCountArgs_t copy;
    const ferryCountArgs_t *args = &copy;
    TRY(copy_struct("args", given, offsetof(ferryCountArgs_t, placement), &copy, sizeof copy));
    TRY(check_range("args.indexType", args->indexType, ferryInt64, ferryInt32));
    REQUIRE(!args->local || !(args->recvPerRank || args->recvPerExpert || args->recvCapacity ||
                              args->hostCapacity),
            "args.local cannot give recvPerRank, recvPerExpert, recvCapacity or hostCapacity");
    struct request request;
    init_request(&request, stream);
    request.is_blocking = args->hostCapacity;
    struct kernel_params *params =
        add_launch(&request, group, OP_COUNT, args->local ? LAUNCH_LOCAL : LAUNCH_UNSPLIT);
    TRY(parse_shape(params, route));
    TRY(parse_count_arrays(&request, group, args));
    TRY(parse_placement(&request, group, &args->placement));
    TRY(parse_events(&request, &args->events));
    params->bin_count = get_expert_bin(&params->shape, params->shape.expert_count) +
                        params->internode.node_count + 1;
    params->indices = args->indices;
    params->header.index_type = args->indexType;
    params->count = (struct count_io){
        .per_rank = args->tokensPerRank,
        .per_node = args->tokensPerNode,
        .per_expert = args->tokensPerExpert,
        .token_in_rank = args->tokenInRank,
        .recv_per_rank = args->recvPerRank,
        .recv_per_expert = args->recvPerExpert,
        .capacity = args->recvCapacity,
        .is_local = args->local != 0,
        .reports_capacity = request.is_blocking,
    };
    TRY(plan_last_launch(&request, group, 0));
    return submit_request(&request, group, nullptr, args->hostCapacity);
}
