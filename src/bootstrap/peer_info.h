/* The first message of group creation: the version, host, device and config of a rank. */
#pragma once
#include "backend/ipc.h"
#include "plan/topology.h"

struct node_name {
    uint64_t hash;
    bool is_explicit; /* from config.nodeId or FERRY_NODE_ID */
};

struct peer_info {
    int version, rank;
    char boot_id[40];
    struct node_name node_name;
    uint64_t process_key, region_key;
    struct ipc_socket ipc_address;
    ferryConfig_t config;
    struct device device;
    int rail; /* see topology.h; -1 if unknown */
};

/* `node_id` is config.nodeId, or NULL. */
struct node_name compute_node_name(const char *node_id);

/* The same in all threads of a process, and different in any other process. */
uint64_t get_process_key(void);

ferryResult_t peer_info_init(struct peer_info *info, int rank, const ferryConfig_t *config,
                             const struct device *device, struct node_name node_name, int rail);

/* Checks that all unmasked ranks have the same version and compatible configs. Every rank
 * reports the same error. */
ferryResult_t check_peer_infos(const struct peer_info *infos, int rank_count,
                               const struct rank_set *masked);

bool is_same_host(const struct peer_info *info, const struct peer_info *other);
bool is_same_gpu(const struct peer_info *info, const struct peer_info *other);
