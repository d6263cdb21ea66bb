/* See launch.h. */
#include "launch.h"

#include "elastic.h"
#include "plan/elastic_limits.h"
#include "plan/grid.h"
#include "proxy/net_context.h"
#include "util/check.h"

void init_request(struct request *request, ferryStream_t stream) {
    request->launch_count = request->array_count = 0;
    request->router.block_count = 0;
    request->events = (ferryEvents_t){};
    request->stream = stream;
    request->is_launched = request->joins_streams = request->is_blocking = false;
}

void set_ring_bytes(struct kernel_params *params, size_t ring_bytes) {
    params->buffer_sets.ring_bytes = ring_bytes;
    params->buffer_sets.self_ring = params->buffer_sets.rings + params->group.rank * ring_bytes;
}

/* A launch plans for the group's limits, and takes the rest from the view. Only counting needs that
 * among the launches that are not collective. */
static void set_elastic_params(struct kernel_params *params, const struct group *group) {
    params->options.has_masked_ranks = true;
    params->group.local_rank = 0;
    params->group.local_rank_count = compute_peer_limits(&group->topology).local_rank_count;
    params->group.regions[0] = group->region;
    params->internode = group->elastic->internode;
    params->elastic = group->elastic->params;
}

static bool needs_view(const struct kernel_params *params) {
    return params->launch_kind != LAUNCH_LOCAL || params->header.op == OP_COUNT;
}

void set_launch_kind(struct kernel_params *params, const struct group *group,
                     enum launch_kind kind) {
    const struct region_layout *layout = &group->layout;
    params->launch_kind = kind;
    params->internode.buffer_sets =
        kind == LAUNCH_UNSPLIT ? layout->net.unsplit : layout->net.split;
    params->options.compact_split = kind == LAUNCH_SEND && layout->net.split.packed_bytes;
    params->buffer_sets = kind == LAUNCH_UNSPLIT ? layout->unsplit
                          : kind == LAUNCH_LOCAL ? layout->local
                                                 : layout->split;
    set_ring_bytes(params, params->buffer_sets.ring_bytes);
}

void init_kernel_params(struct kernel_params *params, const struct group *group, enum operation op,
                        enum launch_kind kind) {
    const struct topology *topology = &group->topology;
    memset(params, 0, sizeof *params);
    params->header.op = op;
    params->shape.rank_count = group->rank_count;
    params->shape.rank_count_reciprocal = compute_reciprocal(group->rank_count);
    params->options.has_masked_ranks =
        topology->first_rank_index[topology->node_count] < group->rank_count;
    params->group.rank = group->rank;
    params->group.local_rank = group->local_rank;
    params->group.local_rank_count = group->local_rank_count;
    params->group.timeout_ms = group->config.timeoutMs;
    params->group.host_status = group->host_status;
    memcpy(params->group.regions, group->regions, group->local_rank_count * sizeof *group->regions);
    params->internode = group->internode;
    if (group->elastic) set_elastic_params(params, group);
    set_launch_kind(params, group, kind);
}

struct kernel_params *add_launch(struct request *request, const struct group *group,
                                 enum operation op, enum launch_kind kind) {
    struct kernel_params *params = &request->launches[request->launch_count++].params;
    init_kernel_params(params, group, op, kind);
    return params;
}

ferryResult_t plan_last_launch(struct request *request, const struct group *group, int sm_count) {
    TRY(check_range("args.sms", sm_count, 0, group->max_sm_count));
    const struct plan_inputs inputs = {&group->device, group->config.sms, group->max_sm_count,
                                       group->link_model};
    struct launch *launch = &request->launches[request->launch_count - 1];
    TRY(plan_launch(launch, &inputs, sm_count ? sm_count : group->config.sms));
    if (request->launch_count == 1 || !launch->params.low_latency.is_enabled) return ferrySuccess;
    TRY(attach_dispatch(launch, &request->launches[0], &group->device));
    launch->params.low_latency.replaces_weights = true;
    request->launches[0] = *launch;
    request->launch_count = 1;
    return ferrySuccess;
}

ferryResult_t attach_recovery(struct request *request, const struct request *recovery,
                              const struct group *group) {
    struct launch *launch = &request->launches[request->launch_count - 1];
    launch->params.elastic.has_recovery_params = true;
    return attach_dispatch(launch, recovery->launches, &group->device);
}

ferryResult_t add_barrier_launch(struct request *request, const struct group *group) {
    add_launch(request, group, OP_BARRIER, LAUNCH_UNSPLIT);
    return plan_last_launch(request, group, 1);
}

static struct exit_policy compute_exit_policy(const struct kernel_params *params,
                                              const struct group *group, bool is_captured) {
    bool traps = is_captured && !group->config.faultTolerant;
    bool clears_after_overflow =
        is_internode(params) && params->header.op == OP_DISPATCH && params->dispatch.clear_unused;
    return (struct exit_policy){
        .traps = traps,
        .validates_outputs = !traps || clears_after_overflow,
        .known_failure = __atomic_load_n(group->errors.fatal_failure, __ATOMIC_ACQUIRE),
    };
}

/* Submits each launch with its gate. */
static ferryResult_t submit_elastic_request(struct request *request, struct group *group,
                                            uint64_t capture) {
    struct request part = *request;
    for (int i = 0; i < request->launch_count; i++) {
        struct launch *gate = &part.launches[0];
        part.launch_count = needs_view(&request->launches[i].params) ? 2 : 1;
        part.launches[0] = part.launches[1] = request->launches[i];
        if (part.launch_count == 2) {
            gate->params.elastic.is_gate = true;
            gate->block_count = gate->params.roles.warp_count = 1;
            gate->smem_bytes = 0;
        } else {
            part.launches[0].params.elastic.state = nullptr;
        }
        bool is_last = i == request->launch_count - 1;
        part.events.done = is_last ? request->events.done : nullptr;
        part.is_blocking = is_last && request->is_blocking;
        ferryResult_t result = group->backend->submit(group->backend_state, &part, capture);
        request->is_launched = part.is_launched;
        TRY(result);
        part.array_count = part.events.waitCount = 0;
        part.router.block_count = 0;
    }
    return ferrySuccess;
}

/* An uncaptured call is launched even after a failure, to overwrite its outputs. */
ferryResult_t enqueue_request(struct request *request, struct group *group, uint64_t capture) {
    for (int i = 0; i < request->launch_count; i++) {
        struct kernel_params *params = &request->launches[i].params;
        params->exit = compute_exit_policy(params, group, capture);
        request->launches[i].weights_params.exit = (struct exit_policy){
            .traps = params->exit.traps, .known_failure = params->exit.known_failure};
    }
    if (capture) TRY(check_failure(&group->errors));
    if (capture) group->was_captured = true;
    if (group->elastic && request->launch_count)
        return submit_elastic_request(request, group, capture);
    struct proxy *proxy =
        !group->elastic && group->net_context && !capture ? group->net_context->proxy : nullptr;
    if (proxy) proxy_begin_call(proxy);
    ferryResult_t result = group->backend->submit(group->backend_state, request, capture);
    if (proxy) proxy_end_call(proxy);
    return result;
}

/* Only a collective call that has run returns recoverable errors. When any other call sees one
 * depends on timing, so ranks that act on it would diverge. */
ferryResult_t run_request(struct request *request, struct group *group, uint64_t capture) {
    TRY(check_not_suspended(group));
    ferryResult_t result = enqueue_request(request, group, capture);
    TRY(check_failure(&group->errors));
    bool has_run = !result && (request->is_blocking || group->backend->is_synchronous);
    bool is_collective =
        request->launch_count && request->launches[0].params.launch_kind != LAUNCH_LOCAL;
    return has_run && is_collective ? collect_error(&group->errors) : result;
}
