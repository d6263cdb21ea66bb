/* The state of a group, behind the public handle ferryGroup_t. */
#pragma once
#include <inttypes.h>
#include <pthread.h>

#include "arena.h"
#include "backend/backend.h"
#include "bootstrap/peer_info.h"
#include "errors.h"
#include "handle.h"
#include "plan/low_latency.h"
#include "plan/region_layout.h"
#include "util/log.h"

/* The finish launches of a split call, stored until ferryFinish. */
struct pending_finish {
    struct launch launches[2];
    int launch_count;
    uint64_t capture_id;
};

struct group {
    /* Constant after group creation, except while an elastic group reconnects. */
    int rank, rank_count;
    ferryConfig_t config; /* with its defaults filled in */
    const struct backend *backend;
    void *backend_state;
    struct device device;
    struct host_status *host_status;
    struct region_layout layout;
    struct topology topology;
    int local_rank, local_rank_count;
    struct shared_mapping *mappings[MAX_LOCAL_RANKS];
    char *regions[MAX_LOCAL_RANKS], *region; /* of each local rank, and of this rank */
    struct net_context *net_context;         /* nullptr on one node */
    struct socket_bootstrap *bootstrap;
    struct monitor *monitor;
    struct elastic *elastic; /* nullptr without config.elasticity */
    struct node_name node_name;
    int rail; /* see peer_info */
    struct internode_params internode;
    ferryLink_t links[MAX_RANKS];
    int slow_paths;   /* ferrySlowPath_t bits */
    int max_sm_count; /* that can be co-resident with the other ranks' kernels */
    struct link_model link_model;
    uint32_t nonce;
    ferryGroup_t handle;
    bool skips_pointer_checks; /* the caller has verified that its arrays are on the device */

    struct arena arena;
    struct error_state errors;
    uint64_t network_bytes[MAX_RANKS]; /* sent to each rank; accessed atomically */
    pthread_mutex_t counters_lock;     /* guards the next two */
    bool has_device_counters;
    struct peer_counters saved_counters[MAX_RANKS]; /* from memory that has been released */

    pthread_mutex_t lock; /* serializes calls, and guards the fields below */
    atomic_bool is_suspended, was_captured;
    ferryBatch_t last_sent_batch, last_finished_batch;
    struct pending_finish pending_finishes[FERRY_MAX_SPLIT_DEPTH];
};

static inline struct control_block *get_control_block(const struct group *group) {
    return (struct control_block *)group->region;
}

static inline ferryResult_t check_not_suspended(const struct group *group) {
    if (!group->is_suspended) return ferrySuccess;
    return FAIL(ferryInvalidUsage, "the group is suspended; call ferryGroupResume first");
}

static inline ferryResult_t check_no_batch_in_flight(const struct group *group) {
    if (group->last_sent_batch == group->last_finished_batch) return ferrySuccess;
    return FAIL(ferryInvalidUsage, "split batch %" PRIu64 " is in flight; call ferryFinish first",
                group->last_sent_batch);
}

/* Call these once the region is mapped, and before it is released. */
void attach_counters(struct group *group);
void detach_counters(struct group *group);

/* Acquires group->lock. Fails if this thread holds it, as in a signal handler during a call. */
ferryResult_t lock_group(struct group *group);

/* Frees a group, which may be partially initialized or nullptr. */
void group_free(struct group *group);

/* `ordinal` is the GPU, or -1 for the current one. */
ferryResult_t group_create(int rank, int rank_count, ferryAllgather_t allgather, void *context,
                           int ordinal, const ferryConfig_t *config, ferryGroup_t *group);

/* Creates a group without the `masked` ranks on the nodes and GPU of `old_group`. It uses the
 * current generation of that group's socket bootstrap. */
ferryResult_t shrink_group(struct group *old_group, const struct rank_set *masked,
                           const ferryConfig_t *config, ferryGroup_t *group);

/* The part of `params` that follows from the group's layout and these counts. */
void set_internode_sizes(const struct group *group, int net_peer_count, int remote_src_count,
                         struct internode_params *params);

/* Writes this rank's table for `topology` to host memory, and fills in `params`. */
void fill_topology_table(struct group *group, const struct topology *topology, void *table,
                         struct internode_params *params);

/* Writes the topology table to the group's region, and fills in group->internode. */
ferryResult_t build_topology_table(struct group *group);

/* The timeout of each wait during group creation. */
int64_t get_creation_timeout_ms(const ferryConfig_t *config);

int64_t get_liveness_timeout_ms(const struct group *group);

/* How long a rank waits for the others in a call that connects or disconnects an existing group. */
int64_t get_collective_timeout_ms(const struct group *group);
