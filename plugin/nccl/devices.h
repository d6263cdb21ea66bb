/* The transport's NICs as NCCL devices. All plugin interfaces report the same properties: NCCL
 * merges their devices by name, and then applies the first one's GPU memory support to the net
 * interface too. */
#pragma once
#include "plugin.h"

/* Retains the NIC's transport, which the caller must release. */
ferryResult_t acquire_nic(int device, const struct net_nic **nic);

/* Sets `count` to get_count(transport), or to 0 on failure. */
nccl_status query_device_count(int (*get_count)(const struct transport *), int *count);

nccl_status get_properties_v8(int device, struct nccl_properties_v8 *properties);
nccl_status get_properties_v10(int device, struct nccl_properties_v10 *properties);
nccl_status get_properties_v11(int device, struct nccl_properties_v11 *properties);
nccl_status get_properties_v12(int device, struct nccl_properties_v12 *properties);

nccl_status make_vdevice_v10(int *device, struct nccl_vdevice_props_v10 *vdevice_props);
nccl_status make_vdevice_v12(int *device, struct nccl_vdevice_props_v12 *vdevice_props);

/* Converts the arguments of NCCL's registration calls. `fd` is -1 without a dma-buf. */
static inline struct net_memory describe_memory(void *data, size_t bytes, int memory_type,
                                                uint64_t offset, int fd) {
    return (struct net_memory){.base = data,
                               .bytes = bytes,
                               .is_on_gpu = memory_type != NCCL_HOST_MEMORY,
                               .is_dma_buf = fd >= 0,
                               .dma_buf_fd = fd,
                               .dma_buf_offset = offset};
}
