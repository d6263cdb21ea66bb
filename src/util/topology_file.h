/* Reads the PCI tree from an NCCL topology file, with which a cloud VM describes the switches that
 * its hypervisor hides. */
#pragma once
#include "pci.h"

enum { MAX_TOPOLOGY_FILE_DEVICES = 256 };

/* The file's <pci> elements, with paths in the form of sysfs. */
struct topology_file {
    int device_count;
    struct pci_location devices[MAX_TOPOLOGY_FILE_DEVICES];
};

/* Warns, and stores no devices, if the file is unreadable or invalid. Loads libexpat. */
void read_topology_file(const char *path, struct topology_file *file);

/* Moves `location` to where the file has that device, or else its closest ancestor. Does nothing if
 * the file has neither. */
void apply_topology_file(const struct topology_file *file, struct pci_location *location);
