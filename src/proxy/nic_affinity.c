/* See nic_affinity.h. */
#include "nic_affinity.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

#include "util/system.h"

/* Intersects `cores` with the local cores of the device at `path`. If the intersection is empty,
 * returns false and does not modify `cores`. */
static bool restrict_to_local_cores(const char *path, cpu_set_t *cores) {
    char cpu_list[1024], *cursor = cpu_list;
    if (!path || !*path || !read_first_line(cpu_list, sizeof cpu_list, "%s/local_cpulist", path))
        return false;
    if (!isdigit((unsigned char)*cpu_list)) return false; /* a NUMA node without CPUs */
    cpu_set_t local_cores;
    CPU_ZERO(&local_cores);
    do {
        long first = strtol(cursor, &cursor, 10);
        long last = *cursor == '-' ? strtol(cursor + 1, &cursor, 10) : first;
        for (long core = first; core <= last && core < CPU_SETSIZE; core++)
            CPU_SET(core, &local_cores);
    } while (*cursor++ == ',');
    CPU_AND(&local_cores, &local_cores, cores);
    if (CPU_COUNT(&local_cores)) *cores = local_cores;
    return CPU_COUNT(&local_cores);
}

static void describe_nics(const struct host_description *host, const struct transport *transport,
                          struct nic_list *nics) {
    nics->count = transport_get_physical_nic_count(transport);
    nics->can_fuse = transport_can_fuse(transport);
    for (int i = 0; i < nics->count; i++) {
        const struct net_nic *nic = transport_get_nic(transport, i);
        nics->entries[i] = (struct nic_description){nic, read_pci_location(host, nic->pci_path),
                                                    read_pci_location(host, nic->data_direct_path)};
    }
}

struct nic_affinity find_nic_affinity(const struct transport *transport,
                                      const struct device *device, int rail) {
    const struct host_description *host = get_host_description();
    struct nic_list nics;
    describe_nics(host, transport, &nics);
    struct nic_affinity affinity = {.selection = select_nics(host, &nics, device, rail)};
    affinity.nic = transport_get_nic(transport, *affinity.selection.ports);
    if (affinity.selection.has_closer_data_direct_path)
        LOG_WARN_ONCE(
            "rows for %s pass through the CPU's PCIe link, which is slower: Ferry does not "
            "register memory for Data Direct. NCCL_IB_DATA_DIRECT=0 omits this warning",
            affinity.nic->name);

    sched_getaffinity(0, sizeof affinity.cores, &affinity.cores);
    int gpu_index = find_gpu_index(host, device->bus_id);
    if (!restrict_to_local_cores(affinity.nic->pci_path, &affinity.cores) && gpu_index >= 0) {
        char gpu_path[64];
        snprintf(gpu_path, sizeof gpu_path, PCI_DEVICES_DIRECTORY "/%s",
                 host->gpus[gpu_index].bus_id);
        restrict_to_local_cores(gpu_path, &affinity.cores);
    }
    return affinity;
}
