/* A transport's reference count, and its table of physical and fused NICs. */
#include <stdio.h>
#include <stdlib.h>

#include "ops.h"

void transport_retain(struct transport *transport) {
    transport->reference_count++;
}

void transport_release(struct transport *transport) {
    if (!transport || --transport->reference_count) return;
    transport->ops->close(transport);
    for (int i = 0; i < transport->physical_nic_count; i++) free(transport->nics[i].pci_path);
    free(transport);
}

const char *transport_get_name(const struct transport *transport) {
    return transport->ops->name;
}

bool transport_is_rdma(const struct transport *transport) {
    return transport->ops->is_rdma;
}

int transport_get_nic_count(const struct transport *transport) {
    return transport->nic_count;
}

int transport_get_physical_nic_count(const struct transport *transport) {
    return transport->physical_nic_count;
}

const struct net_nic *transport_get_nic(const struct transport *transport, int index) {
    return &transport->nics[index];
}

struct net_nic *transport_add_nic(struct transport *transport) {
    /* The other half of the table is reserved for fused NICs. */
    if (transport->physical_nic_count == NET_NICS_MAX / 2) return nullptr;
    int index = transport->physical_nic_count++;
    transport->nics[index] = (struct net_nic){
        .transport = transport, .rail = -1, .plane = -1, .member_count = 1, .members = {index}};
    transport->nic_count++;
    return &transport->nics[index];
}

/* NCCL does not connect NICs of different planes, so a set of planes is encoded as a new plane. */
static int get_plane_set(int plane) {
    enum { SET_BIT = 14 };
    return plane >= 1 << SET_BIT ? plane : 1 << SET_BIT | 1 << (plane + 1) % SET_BIT;
}

static void add_member(struct net_nic *fused, const struct net_nic *member) {
    size_t length = strlen(fused->name);
    snprintf(fused->name + length, sizeof fused->name - length, "+%.63s", member->name);
    fused->members[fused->member_count++] = member->members[0];
    fused->speed_mbps += member->speed_mbps;
    fused->lane_count = MIN(fused->lane_count + member->lane_count, NET_LANES_MAX);
    if (fused->rail != member->rail) fused->rail = -1;
    if (fused->plane != member->plane)
        fused->plane = get_plane_set(fused->plane) | get_plane_set(member->plane);
    fused->has_peer_memory &= member->has_peer_memory;
    fused->has_dma_buf &= member->has_dma_buf;
}

/* Lane i joins the i-th members of two hosts, and planes have no path between them. The sort is
 * stable. */
static void sort_by_plane(const struct transport *transport, const int *members, int count,
                          int *sorted) {
    for (int i = 0; i < count; i++) {
        int position = i, plane = transport->nics[members[i]].plane;
        for (; position && transport->nics[sorted[position - 1]].plane > plane; position--)
            sorted[position] = sorted[position - 1];
        sorted[position] = members[i];
    }
}

ferryResult_t transport_fuse_nics(struct transport *transport, const int *members, int count,
                                  int *index) {
    if (count < 1 || count > NET_MEMBERS_MAX)
        return FAIL(ferryInvalidArgument, "cannot fuse %d NICs; the range is 1 to %d", count,
                    NET_MEMBERS_MAX);
    for (int i = 0; i < count; i++) {
        if (members[i] < 0 || members[i] >= transport->physical_nic_count)
            return FAIL(ferryInvalidArgument, "cannot fuse NIC %d; the physical NIC count is %d",
                        members[i], transport->physical_nic_count);
        const struct net_nic *first = &transport->nics[members[0]];
        const struct net_nic *member = &transport->nics[members[i]];
        if (strcmp(first->link_layer, member->link_layer) != 0)
            return FAIL(ferryInvalidUsage,
                        "cannot fuse %s (%s) with %s (%s); select one link layer with NCCL_IB_HCA",
                        first->name, first->link_layer, member->name, member->link_layer);
    }
    int sorted_members[NET_MEMBERS_MAX];
    sort_by_plane(transport, members, count, sorted_members);
    members = sorted_members;
    for (*index = 0; *index < transport->nic_count; ++*index) {
        const struct net_nic *nic = &transport->nics[*index];
        if (nic->member_count == count && !memcmp(nic->members, members, count * sizeof *members))
            return ferrySuccess;
    }
    if (!transport_can_fuse(transport))
        return FAIL(ferryInvalidUsage,
                    "NICs cannot be fused over TCP, or with NCCL_IB_MERGE_NICS=0");
    if (*index == NET_NICS_MAX)
        return FAIL(ferryInvalidUsage, "cannot have more than %d NICs", NET_NICS_MAX);

    struct net_nic fused = transport->nics[members[0]];
    for (int i = 1; i < count; i++) add_member(&fused, &transport->nics[members[i]]);
    transport->nics[*index] = fused;
    transport->nic_count++;
    return ferrySuccess;
}

bool transport_can_fuse(const struct transport *transport) {
    return transport->ops->is_rdma && transport->nccl_values[IB_MERGE_NICS];
}

void report_no_rdma(const char *reason) {
    char device_name[NAME_MAX + 1];
    if (!find_rdma_device(device_name)) {
        log_info("no RDMA: %s", reason);
        return;
    }
    LOG_WARN_ONCE("using the slower TCP although this host has the RDMA device %s: %s", device_name,
                  reason);
}
