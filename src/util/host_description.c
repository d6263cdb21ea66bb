/* See host_description.h. */
#include "host_description.h"

#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "environment.h"
#include "system.h"

struct pci_location read_pci_location(const struct host_description *host, const char *sysfs_path) {
    struct pci_location location = {.numa_node = UNKNOWN_NUMA_NODE};
    if (!sysfs_path || !*sysfs_path) return location;
    snprintf(location.path, sizeof location.path, "%s", sysfs_path);
    snprintf(location.bus_id, sizeof location.bus_id, "%.15s", basename(sysfs_path));
    char line[16];
    if (read_first_line(line, sizeof line, "%s/numa_node", sysfs_path))
        location.numa_node = (int)strtol(line, nullptr, 10);
    apply_topology_file(&host->topology_file, &location);
    return location;
}

/* NVSwitches and a card's audio function have the same vendor, but are not display controllers. */
static bool is_nvidia_gpu(const char *path) {
    char vendor[sizeof "0x10de"], base_class[sizeof "0x03"];
    return read_first_line(vendor, sizeof vendor, "%s/vendor", path) && !strcmp(vendor, "0x10de") &&
           read_first_line(base_class, sizeof base_class, "%s/class", path) &&
           !strcmp(base_class, "0x03");
}

static int compare_bus_ids(const void *left, const void *right) {
    return strcasecmp(((const struct pci_location *)left)->bus_id,
                      ((const struct pci_location *)right)->bus_id);
}

static void read_gpus(const char *devices_directory, struct host_description *host) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/*", devices_directory);
    glob_t devices;
    if (glob(path, GLOB_NOSORT, nullptr, &devices)) return;
    for (char **link = devices.gl_pathv; *link && host->gpu_count < MAX_HOST_GPUS; link++)
        if (is_nvidia_gpu(*link) && realpath(*link, path))
            host->gpus[host->gpu_count++] = read_pci_location(host, path);
    globfree(&devices);
    qsort(host->gpus, host->gpu_count, sizeof *host->gpus, compare_bus_ids);
}

void read_host_description(const char *devices_directory, struct host_description *host) {
    static const char default_path[] = "/var/run/nvidia-topologyd/virtualTopology.xml";
    memset(host, 0, sizeof *host);
#ifdef __x86_64__
    host->has_amd_cpu = __builtin_cpu_is("amd");
#endif
    const char *path = get_environment_value("NCCL_TOPO_FILE");
    if (!path && !access(default_path, F_OK)) path = default_path;
    if (path && *path) read_topology_file(path, &host->topology_file);
    read_gpus(devices_directory, host);
}

static struct host_description this_host;

static void describe_this_host(void) {
    read_host_description(PCI_DEVICES_DIRECTORY, &this_host);
}

const struct host_description *get_host_description(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, describe_this_host);
    return &this_host;
}

int find_gpu_index(const struct host_description *host, const char *bus_id) {
    int index = host->gpu_count - 1;
    while (index >= 0 && strcasecmp(host->gpus[index].bus_id, bus_id) != 0) index--;
    return index;
}
