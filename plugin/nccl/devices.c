/* Device enumeration, device properties and NIC fusion, for every version of NCCL's ABI. */
#include "devices.h"

#include <string.h>

#include "util/log.h"

ferryResult_t acquire_nic(int device, const struct net_nic **nic) {
    struct transport *transport;
    TRY(plugin_acquire_transport(&transport));
    int count = transport_get_nic_count(transport);
    if (device < 0 || device >= count) {
        transport_release(transport);
        return FAIL(ferryInvalidArgument, "device=%d is out of range; the device count is %d",
                    device, count);
    }
    *nic = transport_get_nic(transport, device);
    return ferrySuccess;
}

nccl_status query_device_count(int (*get_count)(const struct transport *), int *count) {
    struct transport *transport;
    ferryResult_t result = plugin_acquire_transport(&transport);
    *count = transport ? get_count(transport) : 0;
    transport_release(transport);
    return to_nccl_status(result);
}

/* Registrations are not global: each gets only the access that its connection endpoint needs. */
nccl_status get_properties_v12(int device, struct nccl_properties_v12 *properties) {
    const struct net_nic *nic;
    ferryResult_t result = acquire_nic(device, &nic);
    if (result != ferrySuccess) return to_nccl_status(result);
    *properties = (struct nccl_properties_v12){
        .name = (char *)nic->name,
        .pci_path = nic->pci_path,
        .guid = nic->guid,
        .memory_types = NCCL_HOST_MEMORY | (nic->has_peer_memory ? NCCL_GPU_MEMORY : 0) |
                        (nic->has_dma_buf ? NCCL_DMA_BUF : 0),
        .speed_mbps = nic->speed_mbps,
        .port = nic->port,
        .max_connections = nic->max_connections,
        .max_recvs = NET_RECV_BUFFERS_MAX,
        .vdevice_props.count = nic->member_count,
        .max_message_bytes = NET_MESSAGE_MAX,
        .max_collective_bytes = NET_MESSAGE_MAX,
        .max_multi_request = 1,
        .rail = nic->rail,
        .plane = nic->plane,
    };
    memcpy(properties->vdevice_props.devices, nic->members, sizeof nic->members);
    transport_release(nic->transport);
    return NCCL_OK;
}

nccl_status get_properties_v11(int device, struct nccl_properties_v11 *properties) {
    struct nccl_properties_v12 v12 = {};
    nccl_status status = get_properties_v12(device, &v12);
    if (status != NCCL_OK) return status;
    memcpy(properties, &v12, offsetof(struct nccl_properties_v11, max_message_bytes));
    properties->max_message_bytes = v12.max_message_bytes;
    properties->max_collective_bytes = v12.max_collective_bytes;
    properties->max_multi_request = v12.max_multi_request;
    return NCCL_OK;
}

nccl_status get_properties_v10(int device, struct nccl_properties_v10 *properties) {
    struct nccl_properties_v11 v11;
    nccl_status status = get_properties_v11(device, &v11);
    if (status == NCCL_OK) memcpy(properties, &v11, sizeof *properties);
    return status;
}

nccl_status get_properties_v8(int device, struct nccl_properties_v8 *properties) {
    struct nccl_properties_v12 v12 = {};
    nccl_status status = get_properties_v12(device, &v12);
    if (status != NCCL_OK) return status;
    *properties = (struct nccl_properties_v8){
        .name = v12.name,
        .pci_path = v12.pci_path,
        .guid = v12.guid,
        .memory_types = v12.memory_types,
        .speed_mbps = v12.speed_mbps,
        .port = v12.port,
        .max_connections = v12.max_connections,
        .max_recvs = v12.max_recvs,
    };
    return NCCL_OK;
}

static nccl_status fuse_nics(int *device, const int *nic_indices, int count, int max_count) {
    if (count > max_count)
        return to_nccl_status(FAIL(ferryInvalidArgument,
                                   "cannot fuse ndevs=%d NICs; the maximum is %d", count,
                                   max_count));
    struct transport *transport;
    ferryResult_t result = plugin_acquire_transport(&transport);
    if (result == ferrySuccess) result = transport_fuse_nics(transport, nic_indices, count, device);
    transport_release(transport);
    return to_nccl_status(result);
}

nccl_status make_vdevice_v12(int *device, struct nccl_vdevice_props_v12 *vdevice_props) {
    return fuse_nics(device, vdevice_props->devices, vdevice_props->count, 8);
}

nccl_status make_vdevice_v10(int *device, struct nccl_vdevice_props_v10 *vdevice_props) {
    return fuse_nics(device, vdevice_props->devices, vdevice_props->count, 4);
}
