/* What decides peer access, NICs, GPUDirect and rails on a host. It comes from sysfs, which, unlike
 * CUDA and NVML, also shows the GPUs that a cgroup or CUDA_VISIBLE_DEVICES hides. */
#pragma once
#include "topology_file.h"

#define PCI_DEVICES_DIRECTORY "/sys/bus/pci/devices"

enum { MAX_HOST_GPUS = 64 };

struct host_description {
    bool has_amd_cpu;
    int gpu_count;
    struct pci_location gpus[MAX_HOST_GPUS]; /* in bus order; a GPU's index is its rail */
    struct topology_file topology_file;
};

/* This host's description, read once. Thread-safe. */
const struct host_description *get_host_description(void);

/* `devices_directory` has a link to each PCI device, as PCI_DEVICES_DIRECTORY does. The topology
 * file is NCCL_TOPO_FILE, or else NCCL's default if that exists. */
void read_host_description(const char *devices_directory, struct host_description *host);

/* The location of the device at `sysfs_path`, which may be null or empty. Reads its NUMA node. */
struct pci_location read_pci_location(const struct host_description *host, const char *sysfs_path);

/* -1 if the host has no GPU with this `bus_id`. */
int find_gpu_index(const struct host_description *host, const char *bus_id);
