/* Discovery of RDMA devices and ports. */
#include <arpa/inet.h>
#include <endian.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "gid.h"
#include "rails.h"
#include "transport/interfaces.h"
#include "util/environment.h"
#include "verbs.h"

static ferryResult_t report_no_gid(const struct verbs_transport *transport,
                                   const struct verbs_port *port) {
    int index = (int)transport->base.nccl_values[IB_GID_INDEX];
    if (index >= 0)
        return FAIL(
            ferryInvalidArgument,
            "NCCL_IB_GID_INDEX is %d, but %s has no such GID; unset it for automatic selection",
            index, port->name);
    if (transport->gid_range.prefix_bits)
        return FAIL(ferryInvalidArgument, "%s has no address within NCCL_IB_ADDR_RANGE",
                    port->name);
    return FAIL(ferrySystemError, "%s has no GID; assign an address to its network interface",
                port->name);
}

static bool find_gid(const struct verbs_transport *transport, const struct verbs_port *port,
                     struct ibv_gid_entry *gid) {
    const struct verbs_device *device = port->device;
    struct ibv_gid_entry *table = calloc(device->gid_table_length, sizeof *table);
    if (!table) return false;
    int count = (int)verbs._ibv_query_gid_table(device->context, table, device->gid_table_length, 0,
                                                sizeof *table);
    const struct ibv_gid_entry *best = gid_choose(
        table, MAX(count, 0), port->number, transport->base.nccl_values, &transport->gid_range);
    if (best) *gid = *best;
    free(table);
    return best != nullptr;
}

ferryResult_t port_choose_gid(const struct verbs_transport *transport,
                              const struct verbs_port *port, struct ibv_gid_entry *gid) {
    return find_gid(transport, port, gid) ? ferrySuccess : report_no_gid(transport, port);
}

/* A key's top bit is the type of membership, and does not identify the partition. */
int find_pkey_index(const struct verbs_port *port, const int64_t *nccl_values) {
    enum { PARTITION_MASK = 0x7fff };
    if (nccl_values[IB_PKEY_VALUE] < 0) return (int)nccl_values[IB_PKEY];
    for (int index = 0; index < port->attributes.pkey_tbl_len; index++) {
        __be16 key;
        if (!verbs.ibv_query_pkey(port->device->context, port->number, index, &key) &&
            !((be16toh(key) ^ nccl_values[IB_PKEY_VALUE]) & PARTITION_MASK))
            return index;
    }
    return -1;
}

static bool has_peer_memory(void) {
    return !access("/sys/module/nvidia_peermem/version", F_OK) ||
           !access("/sys/kernel/mm/memory_peers/nv_mem/version", F_OK) ||
           !access("/sys/kernel/mm/memory_peers/nv_mem_nc/version", F_OK);
}

/* A driver that supports dma-buf rejects the invalid descriptor with a different errno value. */
static bool has_dma_buf(const struct verbs_device *device) {
    verbs.ibv_reg_dmabuf_mr(device->pd, 0, 0, 0, -1, 0);
    return errno != EOPNOTSUPP && errno != EPROTONOSUPPORT;
}

/* `resolved_path` and the result are as for realpath. */
static char *resolve_device_path(const struct ibv_device *device, char *resolved_path) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/device", device->ibdev_path);
    return realpath(path, resolved_path);
}

/* NCCL treats NICs with equal PCI paths as ports of one adapter, and distinguishes them by port
 * number. So this zeroes the function in the path's ...:device.function, and with NCCL_IB_MERGE_VFS
 * also the device. */
static void set_pci_path(struct net_nic *nic, const struct ibv_device *device) {
    nic->pci_path = resolve_device_path(device, nullptr);
    if (!nic->pci_path) return;
    char *tail = strrchr(nic->pci_path, ':');
    if (!tail || strlen(tail) != strlen(":00.0") || tail[3] != '.') return;
    tail[4] = '0';
    if (nic->transport->nccl_values[IB_MERGE_VFS]) tail[1] = tail[2] = '0';
    for (const struct net_nic *earlier = nic->transport->nics; earlier < nic; earlier++)
        nic->port += earlier->pci_path && !strcmp(earlier->pci_path, nic->pci_path);
}

static void init_nic(struct net_nic *nic, const struct verbs_port *port,
                     const struct ibv_gid_entry *gid) {
    const struct ibv_device *device = port->device->context->device;
    snprintf(nic->name, sizeof nic->name, port->number == 1 ? "%s" : "%s_p%d", device->name,
             port->number);
    nic->link_layer = gid->gid_type == IBV_GID_TYPE_IB ? "InfiniBand" : "RoCE";
    nic->guid = port->device->attributes.sys_image_guid;
    nic->port = port->number;
    nic->max_connections = port->device->attributes.max_qp;
    nic->has_peer_memory = has_peer_memory();
    nic->has_dma_buf = nic->transport->nccl_values[DMABUF_ENABLE] && has_dma_buf(port->device);
    nic->has_atomics = port->device->attributes.atomic_cap != IBV_ATOMIC_NONE;
    nic->lane_count = (int)nic->transport->nccl_values[IB_QPS_PER_CONNECTION];
    set_pci_path(nic, device);
    if (nic->transport->nccl_values[IB_DATA_DIRECT])
        query_data_direct_path(port->device->context, nic->data_direct_path,
                               sizeof nic->data_direct_path);

    char rate[64], address[INET6_ADDRSTRLEN];
    if (read_first_line(rate, sizeof rate, "%s/ports/%d/rate", device->ibdev_path, port->number))
        nic->speed_mbps = (int)(strtod(rate, nullptr) * 1000);
    snprintf(nic->description, sizeof nic->description, "GID %u = %s%s, MTU %d", gid->gid_index,
             inet_ntop(AF_INET6, gid->gid.raw, address, sizeof address),
             gid->gid_type == IBV_GID_TYPE_ROCE_V2   ? " (v2)"
             : gid->gid_type == IBV_GID_TYPE_ROCE_V1 ? " (v1)"
                                                     : "",
             128 << port->attributes.active_mtu);
}

struct discovery {
    struct verbs_transport *transport;
    struct name_list hca_list;
    struct verbs_port port_without_gid; /* the last one found */
};

static bool query_port(const struct verbs_device *device, int port_number,
                       struct ibv_port_attr *attributes) {
    *attributes = (struct ibv_port_attr){};
    return !verbs.ibv_query_port(device->context, port_number, (void *)attributes);
}

static void add_port(struct discovery *discovery, struct verbs_device *device, int port_number) {
    struct verbs_transport *transport = discovery->transport;
    struct verbs_port port = {device, device->context->device->name, port_number, {}, false, 0};
    struct ibv_gid_entry gid;
    if (!name_list_selects(&discovery->hca_list, port.name, port_number)) {
        log_info("skipping %s:%d: NCCL_IB_HCA excludes it", port.name, port_number);
    } else if (!query_port(device, port_number, &port.attributes) ||
               port.attributes.state != IBV_PORT_ACTIVE) {
        log_info("skipping %s:%d: its state is '%s'; check the cable and the subnet manager",
                 port.name, port_number, verbs.ibv_port_state_str(port.attributes.state));
    } else if (!find_gid(transport, &port, &gid)) {
        log_warn(
            "skipping %s:%d: it has no GID that NCCL_IB_GID_INDEX and NCCL_IB_ADDR_RANGE allow",
            port.name, port_number);
        discovery->port_without_gid = port;
    } else {
        struct net_nic *nic = transport_add_nic(&transport->base);
        if (!nic) return;
        int64_t adaptive = transport->base.nccl_values[IB_ADAPTIVE_ROUTING];
        port.use_adaptive_routing = adaptive < 0 ? gid.gid_type == IBV_GID_TYPE_IB : adaptive;
        port.pkey_index = find_pkey_index(&port, transport->base.nccl_values);
        transport->ports[nic->members[0]] = port;
        init_nic(nic, &port, &gid);
        const struct name_entry *entry =
            name_list_find(&discovery->hca_list, port.name, port_number);
        nic->rail = entry ? entry->rail : -1;
        nic->plane = entry ? entry->plane : -1;
    }
}

static void close_device(struct verbs_device *device) {
    if (device->pd) verbs.ibv_dealloc_pd(device->pd);
    if (device->context) verbs.ibv_close_device(device->context);
    free(device);
}

static ferryResult_t add_device(struct discovery *discovery, struct ibv_device *ibv_device) {
    if (ibv_device->transport_type != IBV_TRANSPORT_IB) {
        log_info("skipping %s: it is neither InfiniBand nor RoCE", ibv_device->name);
        return ferrySuccess;
    }
    struct verbs_device *device = calloc(1, sizeof *device);
    if (!device) return OUT_OF_MEMORY();
    if (!(device->context = verbs.ibv_open_device(ibv_device)) ||
        verbs.ibv_query_device(device->context, &device->attributes) ||
        !(device->pd = verbs.ibv_alloc_pd(device->context)) ||
        fcntl(device->context->async_fd, F_SETFL, O_NONBLOCK)) {
        log_warn("skipping %s: %s; check the access to /dev/infiniband", ibv_device->name,
                 strerror(errno));
        close_device(device);
        return ferrySuccess;
    }
    LIST_INSERT_HEAD(&discovery->transport->devices, device, list_entry);

    struct ibv_port_attr attributes;
    for (int port_number = 1; port_number <= device->attributes.phys_port_cnt; port_number++)
        if (query_port(device, port_number, &attributes))
            device->gid_table_length += attributes.gid_tbl_len;
    for (int port_number = 1; port_number <= device->attributes.phys_port_cnt; port_number++)
        add_port(discovery, device, port_number);
    return ferrySuccess;
}

/* libibverbs lists devices in probe order, which differs between hosts. */
static int compare_pci_addresses(const void *first, const void *second) {
    const struct ibv_device *a = *(struct ibv_device *const *)first;
    const struct ibv_device *b = *(struct ibv_device *const *)second;
    char a_path[PATH_MAX], b_path[PATH_MAX];
    bool has_a = resolve_device_path(a, a_path), has_b = resolve_device_path(b, b_path);
    int order = has_a && has_b ? strcmp(basename(a_path), basename(b_path)) : has_b - has_a;
    return order ? order : strverscmp(a->name, b->name);
}

static ferryResult_t add_devices(struct discovery *discovery) {
    int count = 0;
    struct ibv_device **list = verbs.ibv_get_device_list(&count);
    if (list && discovery->transport->base.nccl_values[IB_DEVICE_PCI_ORDER])
        qsort(list, count, sizeof(struct ibv_device *), compare_pci_addresses);
    ferryResult_t result = ferrySuccess;
    for (int i = 0; list && i < count && result == ferrySuccess; i++)
        result = add_device(discovery, list[i]);
    if (list) verbs.ibv_free_device_list(list);
    if (result != ferrySuccess || discovery->transport->base.physical_nic_count) return result;

    if (discovery->port_without_gid.device)
        return report_no_gid(discovery->transport, &discovery->port_without_gid);
    if (!count)
        report_no_rdma(
            "libibverbs finds no device; it needs ibverbs-providers and access to /dev/infiniband");
    else if (discovery->hca_list.count)
        log_warn("no RDMA: NCCL_IB_HCA is '%.100s', which selects no active port",
                 get_environment_value("NCCL_IB_HCA"));
    else
        log_warn("no RDMA: no device has a usable port; run ferry-info for the reason");
    return ferrySuccess;
}

ferryResult_t verbs_open(struct transport *base) {
    struct verbs_transport *transport = (struct verbs_transport *)base;
    transport->regions_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    transport->eager_threshold = setting_get_or_default(SETTING_IB_EAGER_BYTES);
    struct discovery discovery = {.transport = transport};
    TRY(name_list_parse("NCCL_IB_HCA", get_environment_value("NCCL_IB_HCA"), &discovery.hca_list));
    TRY(address_range_parse(get_environment_value("NCCL_IB_ADDR_RANGE"), &transport->gid_range));
    if (verbs_load_library()) TRY(add_devices(&discovery));
    if (!base->physical_nic_count) return ferrySuccess;
#ifdef __aarch64__ /* as in NCCL: the layouts are those of NVIDIA's Arm systems */
    assign_rails_and_planes(transport, base->nccl_values[IB_RAIL_POLICY]);
#endif

    struct interface_list interfaces;
    TRY(find_interfaces(base, &interfaces));
    for (int i = 0; i < base->physical_nic_count; i++)
        base->nics[i].address = interfaces.entries[0].address;
    return ferrySuccess;
}

void verbs_close(struct transport *base) {
    struct verbs_transport *transport = (struct verbs_transport *)base;
    for (struct verbs_device *device = LIST_FIRST(&transport->devices), *next; device;
         device = next) {
        next = LIST_NEXT(device, list_entry);
        close_device(device);
    }
}
