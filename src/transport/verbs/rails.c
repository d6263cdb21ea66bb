/* See rails.h. */
#include "rails.h"

enum { SOCKET_COUNT = 2, RAILS_PER_SOCKET = 2, ADAPTER_COUNT_MULTIPLE = 8 };

/* Virtual functions have a different part ID, so the firmware's major version identifies it. */
static bool is_connectx9(const struct verbs_port *port) {
    enum { MELLANOX_VENDOR_ID = 0x02c9 };
    const struct ibv_device_attr *attributes = &port->device->attributes;
    return attributes->vendor_id == MELLANOX_VENDOR_ID && !strncmp(attributes->fw_ver, "82.", 3);
}

/* Stores the index of each NIC's ConnectX-9 adapter, or -1, and returns the adapter count. The
 * ports of an adapter have equal PCI paths. */
static int number_adapters(const struct verbs_transport *transport, int *adapter_indices) {
    const struct net_nic *nics = transport->base.nics;
    int adapter_count = 0;
    for (int i = 0; i < transport->base.physical_nic_count; i++) {
        adapter_indices[i] = -1;
        if (!is_connectx9(&transport->ports[i])) continue;
        for (int earlier = 0; earlier < i; earlier++)
            if (nics[i].pci_path && nics[earlier].pci_path &&
                !strcmp(nics[i].pci_path, nics[earlier].pci_path))
                adapter_indices[i] = adapter_indices[earlier];
        if (adapter_indices[i] < 0) adapter_indices[i] = adapter_count++;
    }
    return adapter_count;
}

static int compute_rail(enum rail_policy policy, int adapter_index, int adapter_count) {
    int socket_size = adapter_count / SOCKET_COUNT, index = adapter_index % socket_size,
        quarter = 4 * index / socket_size;
    int socket_rail = policy == RAIL_POLICY_ALTERNATING ? index % 2
                      : policy == RAIL_POLICY_BLOCK     ? quarter >= 2
                                                        : quarter == 1 || quarter == 2;
    return adapter_index / socket_size * RAILS_PER_SOCKET + socket_rail;
}

void assign_rails_and_planes(struct verbs_transport *transport, enum rail_policy policy) {
    int adapter_indices[NET_NICS_MAX], adapter_count = number_adapters(transport, adapter_indices);
    if (policy == RAIL_POLICY_NONE || !adapter_count || adapter_count % ADAPTER_COUNT_MULTIPLE)
        return;
    struct net_nic *nics = transport->base.nics;
    for (int i = 0; i < transport->base.physical_nic_count; i++) {
        if (nics[i].rail < 0 && adapter_indices[i] >= 0)
            nics[i].rail = compute_rail(policy, adapter_indices[i], adapter_count);
        if (nics[i].plane >= 0) continue;
        nics[i].plane = 0;
        for (int earlier = 0; earlier < i; earlier++)
            nics[i].plane += nics[earlier].rail == nics[i].rail;
    }
}
