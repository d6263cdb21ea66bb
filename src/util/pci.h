/* Distances between PCI devices. */
#pragma once

/* How two devices are connected, from closest to farthest. These are NCCL's path types, except that
 * one PCIe switch (PIX) and several (PXB) are not distinguished. */
enum distance {
    DISTANCE_SAME_DEVICE,
    DISTANCE_NVLINK,
    DISTANCE_PCI_SWITCH,
    DISTANCE_C2C, /* between a NIC and a GPU that has a coherent link to the NIC's CPU */
    DISTANCE_HOST_BRIDGE,
    DISTANCE_SYSTEM, /* across NUMA nodes, or unknown */
};

enum { PCI_PATH_BYTES = 256, UNKNOWN_NUMA_NODE = -1 };

struct pci_location {
    char bus_id[16];
    char path[PCI_PATH_BYTES]; /* through the PCI tree, as in sysfs; empty if unknown */
    int numa_node;
};

/* A measure of closeness that also orders the devices at one distance. */
int compute_common_pci_depth(const struct pci_location *location, const struct pci_location *other);

enum distance get_pci_distance(const struct pci_location *location,
                               const struct pci_location *other);

/* Reads a setting with the syntax of NCCL_P2P_LEVEL, which gives a maximum distance. */
enum distance read_max_distance(const char *setting_name, enum distance default_distance);

/* The value of such a setting that permits `distance`. */
const char *get_distance_name(enum distance distance);
