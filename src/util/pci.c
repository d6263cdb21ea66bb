/* See pci.h. */
#include "pci.h"

#include <ctype.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "environment.h"
#include "log.h"

/* A path continues with ROOT/PORT/SWITCH after /sys/devices and any components that the platform
 * or hypervisor adds. */
enum { PCI_ROOT_DEPTH = 2, PCI_SWITCH_DEPTH = 4 };

/* Counts the PCI directories that the paths have in common. Under different PCI roots, returns 1
 * for the same NUMA node and otherwise 0. A VM can have one root for several NUMA nodes. */
int compute_common_pci_depth(const struct pci_location *location,
                             const struct pci_location *other) {
    const char *path = location->path, *root = path;
    if (!*path || !*other->path) return 0;
    while (*root && fnmatch("/pci[0-9a-f][0-9a-f]??:*", root, 0)) root++;
    int depth = 0;
    for (int i = 0; path[i] && path[i] == other->path[i]; i++)
        depth += path + i >= root && path[i] == '/';
    if (depth > PCI_ROOT_DEPTH) return depth;
    if (location->numa_node != other->numa_node) return 0;
    return depth == PCI_ROOT_DEPTH ? depth : 1;
}

enum distance get_pci_distance(const struct pci_location *location,
                               const struct pci_location *other) {
    int depth = compute_common_pci_depth(location, other);
    return depth >= PCI_SWITCH_DEPTH ? DISTANCE_PCI_SWITCH
           : depth                   ? DISTANCE_HOST_BRIDGE
                                     : DISTANCE_SYSTEM;
}

/* The first name of each distance is the one that messages recommend. */
static const struct {
    const char *name;
    enum distance distance;
} levels[] = {
    {"LOC", DISTANCE_SAME_DEVICE}, {"NVL", DISTANCE_NVLINK},     {"NVB", DISTANCE_NVLINK},
    {"C2C", DISTANCE_NVLINK},      {"PXB", DISTANCE_PCI_SWITCH}, {"PIX", DISTANCE_PCI_SWITCH},
    {"P2C", DISTANCE_C2C},         {"PXN", DISTANCE_C2C},        {"PHB", DISTANCE_HOST_BRIDGE},
    {"SYS", DISTANCE_SYSTEM},
};

enum distance read_max_distance(const char *setting_name, enum distance default_distance) {
    const char *text = get_environment_value(setting_name);
    char word[8];
    if (!text || sscanf(text, " %7[^, \t\r\n]", word) != 1) return default_distance;
    for (size_t i = 0; i < sizeof levels / sizeof *levels; i++)
        if (!strcasecmp(word, levels[i].name)) return levels[i].distance;
    if (isdigit((unsigned char)*word)) {
        long number = strtol(word, nullptr, 0);
        return !number       ? DISTANCE_SAME_DEVICE
               : number <= 2 ? DISTANCE_PCI_SWITCH
               : number == 3 ? DISTANCE_HOST_BRIDGE
                             : DISTANCE_SYSTEM;
    }
    log_warn(
        "ignoring %s='%.64s', as NCCL does: it is not LOC, NVL, PIX, PXB, PHB, SYS or a number",
        setting_name, text);
    return default_distance;
}

const char *get_distance_name(enum distance distance) {
    int index = 0;
    while (levels[index].distance != distance) index++;
    return levels[index].name;
}
