/* See peer_links.h. */
#include "peer_links.h"

#include <stdio.h>
#include <stdlib.h>

#include "util/environment.h"
#include "util/log.h"

enum distance read_max_p2p_distance(enum distance default_distance) {
    const char *disable_text = get_environment_value("NCCL_P2P_DISABLE");
    if (disable_text && strtol(disable_text, nullptr, 0) == 1) return DISTANCE_SAME_DEVICE;
    return read_max_distance("NCCL_P2P_LEVEL", default_distance);
}

static int count_host_gpus(const struct peer_info *self, const struct peer_info *infos,
                           int rank_count, const struct rank_set *masked) {
    int gpu_count = 0;
    FOR_EACH_UNMASKED (rank, masked, rank_count) {
        if (!is_same_host(self, &infos[rank])) continue;
        bool is_new_gpu = true;
        FOR_EACH_UNMASKED (lower_rank, masked, rank)
            is_new_gpu &= !is_same_gpu(&infos[rank], &infos[lower_rank]);
        gpu_count += is_new_gpu;
    }
    return gpu_count;
}

static enum distance get_gpu_distance(const struct host_description *host,
                                      const struct device *self, const struct device *peer,
                                      ferryLink_t link) {
    if (link != ferryLinkPcie)
        return link == ferryLinkNvlink ? DISTANCE_NVLINK : DISTANCE_SAME_DEVICE;
    int index = find_gpu_index(host, self->bus_id), peer_index = find_gpu_index(host, peer->bus_id);
    if (index < 0 || peer_index < 0) return DISTANCE_SYSTEM;
    return get_pci_distance(&host->gpus[index], &host->gpus[peer_index]);
}

static void warn_of_network_link(const struct peer_info *self, const struct peer_info *peer,
                                 const char *reason) {
    if (self->device.ordinal >= 0 && !is_same_gpu(self, peer))
        LOG_WARN_ONCE(
            "ranks %d and %d use the slower network between GPUs %s and %s of one host: %s",
            self->rank, peer->rank, self->device.bus_id, peer->device.bus_id, reason);
}

static ferryResult_t find_host_link(const struct host_description *host,
                                    const struct backend *backend, void *backend_state,
                                    const struct peer_info *self, const struct peer_info *peer,
                                    enum distance max_distance, ferryLink_t *link) {
    if (self->node_name.hash != peer->node_name.hash) {
        warn_of_network_link(self, peer,
                             "their node names differ. Set the same FERRY_NODE_ID; containers must "
                             "also share their network namespace");
        return ferrySuccess;
    }
    TRY(backend->get_link(backend_state, &peer->device, link));
    enum distance distance = get_gpu_distance(host, &self->device, &peer->device, *link);
    if (*link == ferryLinkNetwork) {
        warn_of_network_link(self, peer,
                             "they have no peer access. If a container or Slurm restricts each "
                             "task to one GPU, give every task access to all GPUs of the host");
    } else if (distance > max_distance) {
        char reason[128];
        snprintf(reason, sizeof reason,
                 "if peer access works there, set NCCL_P2P_LEVEL=%s and no NCCL_P2P_DISABLE",
                 get_distance_name(distance));
        warn_of_network_link(self, peer, reason);
        *link = ferryLinkNetwork;
    }
    return ferrySuccess;
}

ferryResult_t find_peer_links(const struct host_description *host, const struct backend *backend,
                              void *backend_state, const struct peer_info *self,
                              const struct peer_info *infos, int rank_count,
                              const struct rank_set *masked, ferryLink_t *links) {
    enum distance max_distance = DISTANCE_SAME_DEVICE;
    if (self->device.ordinal >= 0) {
        bool crosses_cpus =
            host->has_amd_cpu && count_host_gpus(self, infos, rank_count, masked) <= 2;
        max_distance = read_max_p2p_distance(crosses_cpus ? DISTANCE_SYSTEM : DISTANCE_PCI_SWITCH);
    }
    FOR_EACH_UNMASKED (peer, masked, rank_count) {
        links[peer] = peer == self->rank ? ferryLinkSelf : ferryLinkNetwork;
        if (peer != self->rank && is_same_host(self, &infos[peer]))
            TRY(find_host_link(host, backend, backend_state, self, &infos[peer], max_distance,
                               &links[peer]));
    }
    return ferrySuccess;
}

const char *ferryGetLinkString(ferryLink_t link) {
    switch (link) {
    case ferryLinkSelf: return "self";
    case ferryLinkSameGpu: return "same GPU";
    case ferryLinkNvlink: return "NVLink";
    case ferryLinkPcie: return "PCIe";
    case ferryLinkSharedMemory: return "shared memory";
    case ferryLinkNetwork: return "network";
    case ferryLinkMasked: return "masked";
    }
    return "unknown link";
}
