/* See elastic.h. */
#include "elastic.h"

#include <stdlib.h>

#include "plan/elastic_limits.h"
#include "util/settings.h"

ferryResult_t open_elastic(struct group *group, const struct rank_set *masked) {
    if (setting_get_or_default(SETTING_LINK_MEMORY) == LINK_MEMORY_SHARED)
        return FAIL(ferryUnsupported,
                    "config.elasticity cannot be used with FERRY_LINK_MEMORY=shared");
    struct elastic *elastic = group->elastic = calloc(1, sizeof *elastic);
    if (!elastic)
        return FAIL(ferryOutOfMemory, "cannot allocate %zu bytes for an elastic group's state",
                    sizeof *elastic);
    elastic->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    elastic->membership = (struct membership){group->rank, group->rank_count, *masked, 0};
    if (group->device.elastic_smem_bytes)
        group->device.max_smem_bytes = group->device.elastic_smem_bytes;
    elastic->status_mapping.bytes =
        sizeof *elastic->status + get_topology_table_bytes(group->rank_count, group->rank_count);
    TRY(group->backend->allocate_pinned(group->backend_state, &elastic->status_mapping));
    elastic->status = (struct elastic_status *)elastic->status_mapping.base;
    return ferrySuccess;
}

void close_elastic(struct group *group) {
    struct elastic *elastic = group->elastic;
    if (!elastic) return;
    if (elastic->private_region.base) group->backend->unmap(&elastic->private_region);
    if (elastic->status) group->backend->free_pinned(&elastic->status_mapping);
    free(elastic);
}

ferryResult_t plan_elastic_topology(struct group *group) {
    struct elastic *elastic = group->elastic;
    struct topology *topology = &group->topology;
    topology->limits = elastic->limits;
    if (!is_elastic_topology(topology)) set_topology_limits(topology, &group->config);
    elastic->limits = topology->limits;
    elastic->topology = *topology;
    group->internode.node_count = topology->limits.node_count;
    if (topology->node_count > topology->limits.node_count)
        return FAIL(ferryInvalidUsage, "the ranks are on %d nodes, but config.maxNodes is %d",
                    topology->node_count, topology->limits.node_count);
    return check_peer_counts(topology, group->rank, compute_peer_limits(topology),
                             "use nodes of more equal sizes");
}

static void plan_launch_params(struct group *group) {
    enum { MAX_ROUND_COUNT = 8 }; /* of the supervisor's that time out, in one change */
    struct elastic *elastic = group->elastic;
    struct peer_counts limits = compute_peer_limits(&group->topology);
    elastic->internode = (struct internode_params){.node_count = elastic->limits.node_count};
    set_internode_sizes(group, limits.net_peer_count, limits.remote_src_count, &elastic->internode);
    int64_t timeout_ms = MAX_ROUND_COUNT * get_creation_timeout_ms(&group->config);
    elastic->params = (struct elastic_params){
        .state = (struct elastic_state *)(group->region + group->layout.elastic_state),
        .status = elastic->status,
        .max_ring_count = limits.ring_count,
        .timeout_ms = timeout_ms < UINT32_MAX ? timeout_ms : UINT32_MAX,
        .is_automatic = group->config.elasticity == ferryElasticAutomatic};
}

ferryResult_t map_private_region(struct group *group) {
    struct elastic *elastic = group->elastic;
    if (group->region && !elastic->private_region.is_released) return ferrySuccess;
    struct mapping mapping = elastic->private_region;
    mapping.bytes = group->layout.bytes;
    TRY(group->backend->create_region(group->backend_state, group->layout.arena, &mapping,
                                      nullptr));
    elastic->private_region = mapping;
    group->region = mapping.base;
    group->backend->set_completion_counter(group->backend_state,
                                           &get_control_block(group)->completed_launch_count);
    elastic->status->progress = 0;
    plan_launch_params(group);
    return ferrySuccess;
}

void lock_membership(struct group *group) {
    if (group->elastic) pthread_mutex_lock(&group->elastic->lock);
}

void unlock_membership(struct group *group) {
    if (group->elastic) pthread_mutex_unlock(&group->elastic->lock);
}

const struct rank_set *get_masked_ranks(const struct group *group) {
    return group->elastic ? &group->elastic->membership.masked : &group->topology.masked;
}

struct launch_progress get_launch_progress(const struct elastic *elastic) {
    uint64_t word = __atomic_load_n(&elastic->status->progress, __ATOMIC_SEQ_CST);
    return (struct launch_progress){word / LAUNCH_STATE_COUNT, word % LAUNCH_STATE_COUNT};
}

void close_gate(struct elastic *elastic) {
    __atomic_fetch_or(&elastic->status->gate, GATE_CLOSED, __ATOMIC_SEQ_CST);
}

void publish_mask(struct group *group) {
    struct elastic *elastic = group->elastic;
    const struct rank_set *masked =
        elastic->has_request ? &elastic->requested_mask : &elastic->membership.masked;
    for (int rank = 0; rank < group->rank_count; rank++) {
        int node = elastic->topology.node_by_rank[rank];
        elastic->nodes[rank] = node == INVALID_NODE ? -1 : node;
        __atomic_store_n(&elastic->status->mask[rank], has_rank(masked, rank), __ATOMIC_RELAXED);
    }
}

void publish_failure(struct group *group, uint64_t failure) {
    struct elastic *elastic = group->elastic;
    struct elastic_view *view = &elastic->status->view;
    publish_mask(group);
    __atomic_store_n(&view->failure, failure, __ATOMIC_RELAXED);
    __atomic_store_n(&elastic->status->gate,
                     2 * ++view->version + (elastic->has_request ? GATE_CLOSED : 0),
                     __ATOMIC_SEQ_CST);
}

/* In an unreduced combine, the rings of one source together hold a row per top-k entry. */
static uint64_t compute_split_combine_ring_bytes(const struct group *group, int local_rank_count) {
    uint64_t src_bytes = group->layout.split.ring_bytes *
                         max_u32(group->elastic->limits.node_size, local_rank_count);
    return src_bytes / local_rank_count / LINE_BYTES * LINE_BYTES;
}

void publish_view(struct group *group, struct view_start start) {
    struct elastic *elastic = group->elastic;
    const struct topology *topology = &elastic->topology;
    struct elastic_view *view = &elastic->status->view;
    int node = topology->node_by_rank[group->rank];
    view->first_valid_launch = start.first_valid_launch;
    if (!start.keeps_routes) view->first_route_version = view->version + 1;
    view->first_call_count = start.first_call_count;
    view->local_rank = topology->local_rank_by_rank[group->rank];
    view->local_rank_count = get_node_rank_count(topology, node);
    view->split_combine_ring_bytes =
        compute_split_combine_ring_bytes(group, view->local_rank_count);
    for (uint32_t local_rank = 0; local_rank < view->local_rank_count; local_rank++) {
        int rank = get_node_ranks(topology, node)[local_rank];
        view->regions[local_rank] = group->regions[group->topology.local_rank_by_rank[rank]] +
                                    start.banks[rank] * group->layout.bank_bytes;
    }
    view->local = group->layout.local;
    view->unsplit = group->layout.unsplit;
    view->split = group->layout.split;
    fill_topology_table(group, topology, elastic->status + 1, &view->internode);
    publish_failure(group, 0);
}

void publish_first_view(struct group *group) {
    struct elastic *elastic = group->elastic;
    const struct topology *topology = &group->topology;
    elastic->allocation = elastic->membership.generation;
    memset(elastic->banks, 0, sizeof elastic->banks);
    elastic->banks->generation = elastic->allocation + 1;
    for (int local_rank = 0; local_rank < group->local_rank_count; local_rank++)
        add_rank(&elastic->banks->writers,
                 get_node_ranks(topology, group->internode.node)[local_rank]);
    uint64_t launch_count = get_launch_progress(elastic).launch_count;
    elastic->launch_offset = -launch_count;
    elastic->first_route_launch = 0;
    publish_view(group, (struct view_start){launch_count, 0, (uint8_t[MAX_RANKS]){}, false});
}
