/* Finds the NICs and the CPU cores of this host that are closest to a rank's GPU. */
#pragma once
#include <sched.h>

#include "nic_selection.h"

struct nic_affinity {
    const struct net_nic
        *nic; /* the first of `selection.ports`, which are the transport's indices */
    struct nic_selection selection;
    /* The cores in this thread's affinity mask that are local to the NIC, or else to the GPU. */
    cpu_set_t cores;
};

/* `rail` is that of plan/topology.h. */
struct nic_affinity find_nic_affinity(const struct transport *transport,
                                      const struct device *device, int rail);
