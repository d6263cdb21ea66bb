/* Pure functions that select a GPU's NICs, and decide on GPUDirect RDMA. */
#pragma once
#include "backend/backend.h"
#include "transport/transport.h"
#include "util/host_description.h"

struct nic_description {
    const struct net_nic *nic;
    struct pci_location location;
    /* The second PCI function of a ConnectX-8 with Data Direct; otherwise its path is empty. */
    struct pci_location data_direct_location;
};

struct nic_list {
    int count;
    bool can_fuse; /* whether a rank can use several */
    struct nic_description entries[NET_NICS_MAX];
};

struct nic_selection {
    int ports[NET_MEMBERS_MAX], port_count; /* indices in the list; at least one */
    enum distance distance;                 /* between the GPU and the first port */
    bool has_closer_data_direct_path;       /* than that distance */
};

/* Takes the fastest of the closest NICs, since a storage port can be on the PCIe switch of the GPU,
 * and divides them among the GPUs for which those are the closest. If `host` does not list the GPU,
 * `rail` selects one. A CPU rank gets all of them if they can be fused. */
struct nic_selection select_nics(const struct host_description *host, const struct nic_list *nics,
                                 const struct device *device, int rail);

/* As in NCCL, a PCIe path through the CPU is used only on request. */
#define DEFAULT_MAX_GPUDIRECT_DISTANCE DISTANCE_C2C

/* Returns nullptr if `nic` can access a GPU at `distance`, and otherwise the cause and the fix. */
const char *get_gpudirect_disabled_reason(const struct net_nic *nic, enum distance distance,
                                          enum distance max_distance);
