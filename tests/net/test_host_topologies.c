/* Tests of peer access, NIC choice, GPUDirect and forwarders, on constructed descriptions of hosts.
 */
#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>

#include "bootstrap/peer_links.h"
#include "fixture.h"
#include "proxy/nic_selection.h"
#include "util/log.h"

static struct host_description host;
static struct nic_list nics = {.can_fuse = true};
static struct net_nic nic_storage[NET_NICS_MAX];
static bool has_c2c_links;

/* `path_format` ends in the bus ID. */
PRINTF_LIKE(2)
static struct pci_location make_location(int numa_node, const char *path_format, ...) {
    struct pci_location location = {.numa_node = numa_node};
    va_list arguments;
    va_start(arguments, path_format);
    vsnprintf(location.path, sizeof location.path, path_format, arguments);
    va_end(arguments);
    snprintf(location.bus_id, sizeof location.bus_id, "%.15s", basename(location.path));
    return location;
}

static void add_gpu(struct pci_location location) {
    host.gpus[host.gpu_count++] = location;
}

static struct nic_description *add_nic(int gigabits, struct pci_location location) {
    nic_storage[nics.count] = (struct net_nic){
        .speed_mbps = 1000 * gigabits, .link_layer = "InfiniBand", .has_dma_buf = true};
    nics.entries[nics.count] =
        (struct nic_description){&nic_storage[nics.count], .location = location};
    return &nics.entries[nics.count++];
}

/* CUDA prints bus IDs in upper case. */
static struct device get_device(int gpu) {
    struct device device = {.has_c2c_link = has_c2c_links, .uuid = {(char)gpu}};
    for (int i = 0; host.gpus[gpu].bus_id[i]; i++)
        device.bus_id[i] = (char)toupper(host.gpus[gpu].bus_id[i]);
    return device;
}

static struct nic_selection select_for_gpu(int gpu) {
    struct device device = get_device(gpu);
    return select_nics(&host, &nics, &device, gpu);
}

/* `expected` lists each GPU's NIC indices as hexadecimal digits, and then a space. */
static void expect_nics(const char *expected, bool has_gpudirect) {
    char actual[128], *cursor = actual;
    for (int gpu = 0; gpu < host.gpu_count; gpu++) {
        struct nic_selection selection = select_for_gpu(gpu);
        for (int i = 0; i < selection.port_count; i++)
            cursor += sprintf(cursor, "%x", selection.ports[i]);
        cursor += sprintf(cursor, " ");
        const char *reason = get_gpudirect_disabled_reason(
            nics.entries[*selection.ports].nic, selection.distance, DEFAULT_MAX_GPUDIRECT_DISTANCE);
        cr_assert(!reason == has_gpudirect, "GPU %d has distance=%d", gpu, selection.distance);
    }
    cr_assert(!strcmp(actual, expected), "the NICs are '%s'; expected '%s'", actual, expected);
}

static ferryResult_t get_mock_link(void *link, const struct device *, ferryLink_t *result) {
    *result = *(ferryLink_t *)link;
    return ferrySuccess;
}

/* A group of the first `rank_count` GPUs. `expected` has each rank's node as a digit. */
static void expect_nodes(ferryLink_t hardware_link, const char *expected) {
    int rank_count = (int)strlen(expected);
    struct peer_info infos[MAX_HOST_GPUS];
    struct rank_set p2p_masks[MAX_HOST_GPUS] = {}, masked = {};
    for (int rank = 0; rank < rank_count; rank++)
        infos[rank] = (struct peer_info){.rank = rank, .device = get_device(rank)};
    log_set_level(LOG_NONE);
    for (int rank = 0; rank < rank_count; rank++) {
        ferryLink_t links[MAX_HOST_GPUS];
        CHECK_OK(find_peer_links(&host, &(struct backend){.get_link = get_mock_link},
                                 &hardware_link, &infos[rank], infos, rank_count, &masked, links));
        for (int peer = 0; peer < rank_count; peer++)
            if (links[peer] != ferryLinkNetwork) add_rank(&p2p_masks[rank], peer);
    }
    static struct topology topology;
    build_topology(&topology, p2p_masks, nullptr, rank_count, &masked);
    for (int rank = 0; rank < rank_count; rank++)
        cr_assert_eq(topology.node_by_rank[rank], expected[rank] - '0', "rank %d of %s", rank,
                     expected);
}

#define ROOT "/sys/devices/pci0000:%02x/0000:%02x:01.0"
#define SWITCH ROOT "/0000:%02x:00.0"
#define ON_SWITCH(bus, port, device_bus) \
    SWITCH "/0000:%02x:%02x.0/0000:%02x:00.0", bus, bus, (bus) + 1, (bus) + 2, port, device_bus
#define ON_ROOT(bus) ROOT "/0000:%02x:00.0", bus, bus, (bus) + 1

/* Each GPU has a switch with its 400 Gb/s NIC. Two switches also have a dual-port storage NIC. */
static void describe_dgx_h100(void) {
    for (int gpu = 0, bus = 0x10; gpu < 8; gpu++, bus += 0x10) {
        add_gpu(make_location(gpu / 4, ON_SWITCH(bus, 0, bus + 3)));
        for (int port = 0; gpu % 4 == 1 && port < 2; port++)
            add_nic(200, make_location(gpu / 4, ON_SWITCH(bus, 1, bus + 4)));
        add_nic(400, make_location(gpu / 4, ON_SWITCH(bus, 2, bus + 5)));
    }
}

Test(host_topologies, dgx_h100) {
    describe_dgx_h100();
    expect_nics("0 3 4 5 6 9 a b ", true);
    expect_nodes(ferryLinkNvlink, "00000000");
    nic_storage[0].has_dma_buf = false;
    cr_assert(
        strstr(get_gpudirect_disabled_reason(nic_storage, DISTANCE_PCI_SWITCH, DISTANCE_SYSTEM),
               "nvidia_peermem"));
}

/* Each device has its own PCI domain below the hypervisor's bus. */
static void describe_flat_vm(void) {
#define VMBUS_DEVICE \
    "/sys/devices/LNXSYSTM:00/LNXSYBUS:00/ACPI0004:00/VMBUS:00/%d/pci%04x:00/%04x:00:00.0"
    for (int i = 0; i < 8; i++) {
        add_gpu(make_location(i / 4, VMBUS_DEVICE, i, 7 + i, 7 + i));
        add_nic(400, make_location(i / 4, VMBUS_DEVICE, 8 + i, 0x101 + i, 0x101 + i));
    }
}

/* The VM's actual switches each have two GPUs and two NICs, in another order than the bus's. */
static void apply_vm_topology_file(void) {
    char path[] = "/tmp/ferry-topology-XXXXXX";
    int descriptor = mkstemp(path);
    FILE *file = descriptor < 0 ? nullptr : fdopen(descriptor, "w");
    CHECK(file != nullptr);
    fputs("<!-- A comment -->\n<system version=\"1\">\n", file);
    for (int i = 0; i < 8; i += 2) {
        if (i % 4 == 0) fprintf(file, "<cpu numaid=\"%d\" vendor=\"GenuineIntel\">\n", i / 4);
        fprintf(file, "<pci busid=\"ffff:ff:%02x.0\" class=\"0x060400\">\n", i);
        for (int gpu = i; gpu < i + 2; gpu++)
            fprintf(file,
                    "<pci busid=\"%04X:00:00.0\"><gpu dev=\"0\"/></pci> <pci "
                    "busid=\"%04x:00:00.0\"/>\n",
                    7 + gpu, 0x101 + (gpu ^ 2));
        fputs(i % 4 ? "</pci></cpu>\n" : "</pci>\n", file);
    }
    CHECK(fputs("</system>\n", file) > 0 && !fclose(file));
    read_topology_file(path, &host.topology_file);
    CHECK(!remove(path));
    for (int i = 0; i < 8; i++) {
        apply_topology_file(&host.topology_file, &host.gpus[i]);
        apply_topology_file(&host.topology_file, &nics.entries[i].location);
    }
}

Test(host_topologies, flat_pci_vm_needs_its_topology_file_for_gpudirect) {
    describe_flat_vm();
    expect_nics("0 1 2 3 4 5 6 7 ", false);
    expect_nodes(ferryLinkPcie, "01234567");
    apply_vm_topology_file();
    expect_nics("2 3 0 1 6 7 4 5 ", true);
    expect_nodes(ferryLinkPcie, "00112233");
    expect_nodes(ferryLinkNvlink, "00000000");
}

Test(host_topologies, vm_with_one_pci_bus_follows_numa_nodes) {
    for (int i = 0; i < 4; i++) {
        add_gpu(make_location(i / 2, "/sys/devices/pci0000:00/0000:00:%02x.0", 4 + i));
        add_nic(200, make_location(i % 2, "/sys/devices/pci0000:00/0000:00:%02x.0", 8 + i));
    }
    expect_nics("0 2 1 3 ", false);
}

/* A tray has two Grace CPUs, each with two GPUs on C2C links and two NICs on root ports. */
static void describe_nvl72_tray(bool has_data_direct) {
    has_c2c_links = true;
    for (int gpu = 0; gpu < 4; gpu++) {
        int bus = 0x10 * (gpu + 1), paired_bus = 0x10 * ((gpu ^ 1) + 1);
        add_gpu(make_location(gpu / 2, ON_SWITCH(bus, 0, bus + 3)));
        struct nic_description *entry = add_nic(400, make_location(gpu / 2, ON_ROOT(0x80 + bus)));
        if (has_data_direct)
            entry->data_direct_location =
                make_location(gpu / 2, ON_SWITCH(paired_bus, 1, paired_bus + 4));
    }
    add_nic(200, make_location(0, ON_ROOT(0xf0)));
}

Test(host_topologies, gb200_tray_has_gpudirect_over_c2c) {
    describe_nvl72_tray(false);
    expect_nics("0 1 2 3 ", true);
    cr_assert(select_for_gpu(0).distance == DISTANCE_C2C &&
              !select_for_gpu(0).has_closer_data_direct_path);
    has_c2c_links = false;
    expect_nics("0 1 2 3 ", false);
}

Test(host_topologies, data_direct_pairs_each_nic_with_the_gpu_on_its_switch) {
    describe_nvl72_tray(true);
    expect_nics("1 0 3 2 ", true);
    cr_assert(select_for_gpu(0).distance == DISTANCE_C2C &&
              select_for_gpu(0).has_closer_data_direct_path);
}

/* Each socket has a switch with two GPUs and a NIC, and a GPU on a root port. */
Test(host_topologies, two_socket_pcie_server) {
    for (int socket = 0, bus = 0x10; socket < 2; socket++, bus += 0x80) {
        for (int port = 0; port < 2; port++)
            add_gpu(make_location(socket, ON_SWITCH(bus, port, bus + 3 + port)));
        add_nic(200, make_location(socket, ON_SWITCH(bus, 2, bus + 5)));
    }
    expect_nics("0 0 1 1 ", true);
    expect_nodes(ferryLinkPcie, "0011");
    add_gpu(make_location(1, ON_ROOT(0xf0)));
    cr_assert(*select_for_gpu(4).ports == 1 && select_for_gpu(4).distance == DISTANCE_HOST_BRIDGE);
    expect_nodes(ferryLinkPcie, "00112");
    setenv("NCCL_P2P_LEVEL", "PHB", true);
    expect_nodes(ferryLinkPcie, "00111");
    setenv("NCCL_P2P_LEVEL", "SYS", true);
    expect_nodes(ferryLinkPcie, "00000");
}

Test(host_topologies, amd_cpu_allows_peer_access_between_two_gpus) {
    for (int gpu = 0; gpu < 3; gpu++) add_gpu(make_location(gpu, ON_ROOT(0x10 * gpu)));
    expect_nodes(ferryLinkPcie, "01");
    host.has_amd_cpu = true;
    expect_nodes(ferryLinkPcie, "00");
    expect_nodes(ferryLinkPcie, "012");
}

Test(host_topologies, ports_of_a_switch_are_divided_among_its_gpus) {
    add_nic(400, make_location(0, ON_ROOT(0x80)));
    for (int port = 0; port < 4; port++)
        add_nic(400, make_location(0, ON_SWITCH(0x10, port / 2, 0x13 + port / 2)));
    static const char *const expected[] = {"1234 ", "12 34 ", "1 2 3 ", "1 2 3 4 ", "1 2 3 4 1 "};
    for (int gpu = 0; gpu < 5; gpu++) {
        add_gpu(make_location(0, ON_SWITCH(0x10, 2 + gpu, 0x15 + gpu)));
        expect_nics(expected[gpu], true);
    }
    host.gpu_count = 2;
    nic_storage[2].link_layer = "RoCE";
    expect_nics("1 34 ", true);
    nics.can_fuse = false;
    expect_nics("1 3 ", true);
    nics.can_fuse = true;
    nic_storage[2].link_layer = "InfiniBand";
    nic_storage[2].rail = nic_storage[3].rail = 1;
    expect_nics("14 23 ", true);
}

Test(host_topologies, rank_without_a_listed_gpu_selects_by_rail) {
    for (int i = 0; i < 3; i++) add_nic(400, make_location(0, ON_ROOT(0x10 * i)));
    struct nic_selection selection =
        select_nics(&host, &nics, &(struct device){.bus_id = "0000:FF:00.0"}, 4);
    cr_assert(selection.port_count == 1 && *selection.ports == 1 &&
              selection.distance == DISTANCE_SYSTEM);
    cr_assert_eq(select_nics(&host, &nics, &(struct device){.ordinal = -1}, 4).port_count, 3);
}

/* A rail-only fabric connects only NICs of equal index. Rank r has GPU gpus[r] of its host, and
 * each `node_size` consecutive ranks form a node. Returns the number of connections between rails.
 */
static int count_unroutable_connections(const int *gpus, int rank_count, int node_size,
                                        struct rank_set masked) {
    static struct topology topology;
    static struct rank_set p2p_masks[MAX_RANKS];
    int rails[MAX_RANKS], nic_indices[MAX_RANKS], count = 0;
    for (int rank = 0; rank < rank_count; rank++) {
        rails[rank] = find_gpu_index(&host, get_device(gpus[rank]).bus_id);
        nic_indices[rank] = *select_for_gpu(gpus[rank]).ports;
        p2p_masks[rank] = (struct rank_set){};
        for (int i = 0; i < node_size; i++)
            add_rank(&p2p_masks[rank], rank / node_size * node_size + i);
    }
    build_topology(&topology, p2p_masks, rails, rank_count, &masked);
    cr_assert_eq(topology.node_count, rank_count / node_size);
    FOR_EACH_UNMASKED (rank, &masked, rank_count) {
        struct net_peer_list peers;
        find_net_peers(&topology, rank, &peers);
        cr_assert(peers.remote_src_count <= 2 * (topology.node_count - 1), "rank %d is overloaded",
                  rank);
        for (int i = 0; i < peers.count; i++)
            count += peers.ranks[i] > rank && nic_indices[peers.ranks[i]] != nic_indices[rank];
    }
    return count;
}

Test(host_topologies, dgx_connections_stay_on_a_rail_only_fabric) {
    describe_dgx_h100();
    const int gpus[] = {0, 1, 2, 3, 4, 5, 6, 7, 7, 6, 5, 4, 3, 2, 1, 0, 2, 3, 0, 1, 6, 7, 4, 5};
    cr_assert_eq(count_unroutable_connections(gpus, 24, 8, (struct rank_set){}), 0);
    cr_assert_eq(count_unroutable_connections((int[]){5, 2, 2, 5}, 4, 2, (struct rank_set){}), 0);
    /* Masking GPU 2 on one host leaves no path for that rail's other GPUs; masking all does. */
    cr_assert_eq(count_unroutable_connections(gpus, 24, 8, (struct rank_set){{1 << 2}}), 2);
    cr_assert_eq(
        count_unroutable_connections(gpus, 24, 8, (struct rank_set){{1 << 2 | 1 << 13 | 1 << 16}}),
        0);
}

Test(host_topologies, connections_between_nvl72_racks_stay_on_their_rails_under_masks) {
    enum { RACK_SIZE = 72 };
    describe_nvl72_tray(false);
    int gpus[2 * RACK_SIZE];
    for (int rank = 0; rank < 2 * RACK_SIZE; rank++)
        gpus[rank] = rank < RACK_SIZE ? rank % 4 : 3 - rank % 4;
    cr_assert_eq(count_unroutable_connections(gpus, 2 * RACK_SIZE, RACK_SIZE, (struct rank_set){}),
                 0);
    cr_assert_eq(count_unroutable_connections(gpus, 2 * RACK_SIZE, RACK_SIZE,
                                              (struct rank_set){{0xF2, 1 << 20}}),
                 0);
}
