/* The state of connecting a group, shared by connect.c and the files of its steps. */
#pragma once
#include "bootstrap/peer_info.h"
#include "bootstrap/socket_bootstrap.h"
#include "group.h"
#include "proxy/net_context.h"

struct error_message {
    char text[LOG_MESSAGE_BYTES / 2];
};

struct fabric_info {
    struct clique clique;
    bool is_enabled; /* by the settings */
    bool has_handle;
    struct fabric_handle handle; /* of the probe, and later of the region */
};

struct group_setup {
    ferryAllgather_t allgather;
    void *allgather_context;
    struct socket_bootstrap *bootstrap; /* if not NULL, replaces `allgather` */
    const struct group *parent;         /* that is being reset, or NULL */
    bool keeps_topology;                /* and with it every address, as when a group resumes */
    const char *action; /* in messages: what a rank could not do to the group; NULL for join */
    int rank, rank_count;
    struct rank_set masked;
    struct group *group;
    int ipc_listen_fd, region_fd;
    struct peer_info self_info, *peer_infos;
    struct rank_set p2p_mask, *p2p_masks;
    struct fabric_info fabric_info, *fabric_infos; /* zero unless the group has several hosts */
    struct net_address_info net_info, *net_infos;
    struct bootstrap_address bootstrap_address;
    struct error_message *error_messages;
    bool is_any_rank_busy; /* as of the last status exchange */
};

static_assert(sizeof(struct error_message) <= BOOTSTRAP_PAYLOAD_BYTES &&
                  sizeof(struct peer_info) <= BOOTSTRAP_PAYLOAD_BYTES &&
                  sizeof(struct net_address_info) <= BOOTSTRAP_PAYLOAD_BYTES,
              "every allgather payload must fit in a bootstrap message");

/* For a group that exists, in the current generation of its bootstrap. */
static inline struct group_setup
make_group_setup(struct group *group, const struct rank_set *masked, const char *action) {
    return (struct group_setup){.bootstrap = group->bootstrap,
                                .action = action,
                                .rank = group->rank,
                                .rank_count = group->rank_count,
                                .masked = *masked,
                                .group = group};
}

/* create.c */

/* Allocates setup->group, and opens its device. Call group_free even on failure. */
ferryResult_t init_local_state(struct group_setup *setup, int ordinal, const ferryConfig_t *config);

/* connect.c */

/* Allocates the arrays. Call close_setup even on failure. */
ferryResult_t open_setup(struct group_setup *setup);
void close_setup(struct group_setup *setup);

/* Collective. Fails on all ranks if `local_result`, that of the preparation, is an error on any. */
ferryResult_t connect_group(struct group_setup *setup, ferryResult_t local_result);

/* Opens the group's bootstrap: on a network interface if `needs_network`, else on a Unix socket. */
ferryResult_t open_bootstrap(struct group *group, bool needs_network,
                             struct bootstrap_address *address);

/* Collective. Connects the network contexts, which are listening at setup->net_info. */
ferryResult_t connect_nodes(struct group_setup *setup);

/* status_exchange.c */

ferryResult_t setup_allgather(const struct group_setup *setup, const void *send_data,
                              void *recv_data, size_t bytes);

/* Gathers `result` from all ranks, and fails on all of them if it is an error on any. Reports the
 * error with the highest priority: this rank's on a tie, otherwise the lowest rank's. */
ferryResult_t exchange_status(struct group_setup *setup, ferryResult_t result);

/* The same, and sets setup->is_any_rank_busy if any rank passes `is_busy`. */
ferryResult_t exchange_busy_status(struct group_setup *setup, ferryResult_t result, bool is_busy);

/* fabric.c */

/* Collective. Adds the ranks of other hosts that NVLink reaches to the group's links and to
 * setup->p2p_mask. Warns once if IMEX prevents that. */
ferryResult_t find_fabric_links(struct group_setup *setup);

/* Whether `peer` is in this rank's clique, on another host. */
bool is_remote_clique_peer(const struct group_setup *setup, int peer);

/* These two require the group's topology. */
bool is_multi_host_node(const struct group_setup *setup, int node);

/* Collective. Gathers the handles of the regions, if any node has several hosts. */
ferryResult_t exchange_fabric_handles(struct group_setup *setup);

/* slow_paths.c */

/* Returns ferrySlowPath_t bits. Requires the group's links and network context. */
int find_slow_paths(const struct group_setup *setup);

/* local_peers.c */

/* Maps the regions of all local ranks, selects the SM count and the link model, and starts the
 * monitor. Collective. */
ferryResult_t connect_local_ranks(struct group_setup *setup);
