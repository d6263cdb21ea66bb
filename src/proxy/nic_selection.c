/* See nic_selection.h. */
#include "nic_selection.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

static_assert(NET_NICS_MAX <= 64, "a set of NICs is a 64-bit mask");

/* Data Direct pairs a NIC with one GPU, although its main function is as close to others. */
static uint64_t find_best_nics(const struct nic_list *nics, const struct pci_location *gpu) {
    uint64_t mask = 0;
    int max_depth = 0, max_speed = 0;
    for (int i = 0; i < nics->count; i++) {
        const struct nic_description *entry = &nics->entries[i];
        int depth = (int)max_u32(compute_common_pci_depth(gpu, &entry->location),
                                 compute_common_pci_depth(gpu, &entry->data_direct_location));
        int speed = entry->nic->speed_mbps;
        if (depth > max_depth || (depth == max_depth && speed > max_speed))
            max_depth = depth, max_speed = speed, mask = 0;
        if (depth == max_depth && speed == max_speed) mask |= 1ull << i;
    }
    return mask;
}

/* A GPU's position among the GPUs that share its best NICs. */
struct gpu_share {
    int index, gpu_count;
};

static struct gpu_share find_gpu_share(const struct host_description *host,
                                       const struct nic_list *nics, int gpu_index, uint64_t mask) {
    struct gpu_share share = {.gpu_count = 1};
    for (int other = 0; other < host->gpu_count; other++) {
        if (other == gpu_index || find_best_nics(nics, &host->gpus[other]) != mask) continue;
        share.index += other < gpu_index;
        share.gpu_count++;
    }
    return share;
}

static int compare_rails(const void *left, const void *right, void *context) {
    const struct nic_list *nics = context;
    int a = *(const int *)left, b = *(const int *)right;
    int order = nics->entries[a].nic->rail - nics->entries[b].nic->rail;
    return order ? order : a - b;
}

/* A GPU gets a contiguous range: the ports of one rail, or without rails of one adapter. */
static void select_port_range(const struct nic_list *nics, uint64_t mask, struct gpu_share share,
                              struct nic_selection *selection) {
    int candidates[NET_NICS_MAX] = {}, candidate_count = 0;
    for (; mask; mask &= mask - 1) candidates[candidate_count++] = __builtin_ctzll(mask);
    qsort_r(candidates, candidate_count, sizeof *candidates, compare_rails, (void *)nics);
    int range_size = MAX(candidate_count / share.gpu_count, 1);
    const int *range = &candidates[share.index % MAX(candidate_count / range_size, 1) * range_size];
    selection->ports[selection->port_count++] = *range;
    for (int i = 1; nics->can_fuse && i < range_size && selection->port_count < NET_MEMBERS_MAX;
         i++)
        if (!strcmp(nics->entries[range[i]].nic->link_layer, nics->entries[*range].nic->link_layer))
            selection->ports[selection->port_count++] = range[i];
}

struct nic_selection select_nics(const struct host_description *host, const struct nic_list *nics,
                                 const struct device *device, int rail) {
    static const struct pci_location unknown_location;
    int gpu_index = find_gpu_index(host, device->bus_id);
    const struct pci_location *gpu = gpu_index < 0 ? &unknown_location : &host->gpus[gpu_index];
    uint64_t mask = find_best_nics(nics, gpu);
    struct gpu_share share = {rail, device->ordinal < 0 && nics->can_fuse ? 1 : NET_NICS_MAX};
    if (gpu_index >= 0) share = find_gpu_share(host, nics, gpu_index, mask);
    struct nic_selection selection = {};
    select_port_range(nics, mask, share, &selection);

    const struct nic_description *entry = &nics->entries[*selection.ports];
    selection.distance = get_pci_distance(gpu, &entry->location);
    selection.has_closer_data_direct_path =
        selection.distance > DISTANCE_PCI_SWITCH &&
        get_pci_distance(gpu, &entry->data_direct_location) == DISTANCE_PCI_SWITCH;
    if (device->has_c2c_link && selection.distance == DISTANCE_HOST_BRIDGE)
        selection.distance = DISTANCE_C2C;
    return selection;
}

const char *get_gpudirect_disabled_reason(const struct net_nic *nic, enum distance distance,
                                          enum distance max_distance) {
    if (!nic->has_dma_buf && !nic->has_peer_memory)
        return "the NIC has neither dma-buf nor nvidia_peermem; run 'modprobe nvidia_peermem'";
    if (distance > max_distance)
        return "the NIC is farther from the GPU than NCCL_NET_GDR_LEVEL permits. If a VM hides the "
               "PCIe switches, set NCCL_TOPO_FILE; or set NCCL_NET_GDR_LEVEL=SYS if GPUDirect RDMA "
               "works on this host";
    return nullptr;
}
