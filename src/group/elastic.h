/* The host state of an elastic group, and its side of kernels/common/elastic.h.
 *
 * group->topology and group->mappings describe the ranks as of their last allocation. A view is
 * that topology with further ranks masked, so publishing one needs no CUDA call. */
#pragma once
#include "bootstrap/agreement.h"
#include "group.h"

struct bank {
    uint64_t generation;     /* that last used it */
    struct rank_set writers; /* that may still write there */
};

struct elastic {
    /* Constant once the group is connected for the first time. */
    struct mapping status_mapping, private_region;
    struct elastic_status *status;
    struct topology_limits limits;
    struct internode_params internode; /* of launches, which plan for the limits */
    struct elastic_params params;

    struct supervisor *supervisor;
    atomic_int nodes[MAX_RANKS]; /* of the current view, for queries; -1 for a masked rank */

    pthread_mutex_t lock; /* guards the fields below, the bootstrap and the network context */
    bool is_connected;    /* the banks are mapped */
    bool has_request;     /* from ferryGroupSetMask; the gate is closed meanwhile */
    struct rank_set requested_mask;
    struct membership membership;
    struct topology topology; /* of the current view */
    uint64_t allocation;      /* the generation in which the banks were allocated */
    struct bank banks[BANK_COUNT];
    uint64_t launch_offset; /* from this rank's launch count to the index on which ranks agree */
    uint64_t first_route_launch; /* such an index; routes that earlier launches wrote are invalid */
};

/* Creates group->elastic. Call close_elastic even on failure. */
ferryResult_t open_elastic(struct group *group, const struct rank_set *masked);
void close_elastic(struct group *group);

/* For group->topology, whose limits it sets or checks. */
ferryResult_t plan_elastic_topology(struct group *group);

/* Maps the private region unless it has memory, and fills in the parameters of launches. */
ferryResult_t map_private_region(struct group *group);

/* These do nothing in other groups. A launch may be waiting for the supervisor, so do not wait for
 * the device with the lock held. */
void lock_membership(struct group *group);
void unlock_membership(struct group *group);

/* The ranks that are masked now. The caller holds that lock. */
const struct rank_set *get_masked_ranks(const struct group *group);

/* The rest require that lock, or a group that is being created. */

struct launch_progress {
    uint64_t launch_count;
    enum launch_state state;
};

struct launch_progress get_launch_progress(const struct elastic *elastic);

/* No launch begins afterwards, but one may be running. */
void close_gate(struct elastic *elastic);

/* Updates the mask and the nodes that queries return. */
void publish_mask(struct group *group);

struct view_start {
    uint64_t first_valid_launch;
    uint32_t first_call_count;
    const uint8_t *banks; /* by rank */
    bool keeps_routes;    /* of earlier views */
};

/* These two need the gate closed and no launch running. They open it unless a request is pending.
 */
void publish_view(struct group *group, struct view_start start);
void publish_failure(struct group *group, uint64_t failure);

/* Publishes the view of banks that have just been allocated. */
void publish_first_view(struct group *group);
