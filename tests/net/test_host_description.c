/* Tests of reading a host's description from a synthetic sysfs tree and a topology file. */
#include <stdio.h>
#include <unistd.h>

#include "fixture.h"
#include "util/host_description.h"
#include "util/log.h"

static struct host_description host;
static char directory[] = "/tmp/ferry-pci-XXXXXX", last_warning[LOG_MESSAGE_BYTES];

static void record_warning(enum log_level level, const char *message) {
    if (level == LOG_WARN) snprintf(last_warning, sizeof last_warning, "%s", message);
}

/* A BMC's display, an NVSwitch, a NIC and three GPUs, each below its own bridge. */
static void create_sysfs_tree(void) {
    CHECK(mkdtemp(directory) && !chdir(directory));
    run_command(
        "mkdir links && printf '%s %s %s %s\\n' 03 0x1a03 0x030000 0 07 0x10de 0x068000 0 "
        "d1 0x10de 0x030200 1 1b 0x10de 0x030200 0 43 0x10de 0x030000 0 4f 0x15b3 0x020700 1 | "
        "while read bus vendor class numa; do "
        "path=$PWD/pci0000:$bus/0000:$bus:01.0/0000:$bus:00.0; mkdir -p $path; ln -s $path links; "
        "echo $vendor >$path/vendor; echo $class >$path/class; echo $numa >$path/numa_node; done");
    log_redirect(record_warning);
}

static void remove_sysfs_tree(void) {
    char command[64];
    snprintf(command, sizeof command, "rm -r %s", directory);
    run_command(command);
}

/* `text` is the topology file's, or null for a file that does not exist. Returns each GPU's
 * distance to the NIC, as NCCL's path type. */
static const char *read_distances(const char *text) {
    remove("topology.xml");
    FILE *file = text ? fopen("topology.xml", "w") : nullptr;
    if (file) CHECK(fputs(text, file) >= 0 && !fclose(file));
    *last_warning = '\0';
    read_host_description("links", &host);
    char nic_path[PATH_MAX];
    CHECK(realpath("links/0000:4f:00.0", nic_path) != nullptr);
    struct pci_location nic = read_pci_location(&host, nic_path);
    static char names[64];
    for (int gpu = 0, length = 0; gpu < host.gpu_count; gpu++)
        length += sprintf(names + length, "%s ",
                          get_distance_name(get_pci_distance(&host.gpus[gpu], &nic)));
    return names;
}

Test(host_description, lists_only_nvidia_gpus_in_bus_order) {
    create_sysfs_tree();
    const char *distances = read_distances(nullptr);
    remove_sysfs_tree();
    cr_assert(!strcmp(distances, "SYS SYS PHB ") && !*last_warning, "%s", distances);
    cr_assert(find_gpu_index(&host, "0000:1B:00.0") == 0 &&
              find_gpu_index(&host, "0000:D1:00.0") == 2 &&
              find_gpu_index(&host, "0000:4F:00.0") == -1 && find_gpu_index(&host, "") == -1);
}

/* The file lists the NIC and one GPU, and only the bridge above another GPU. */
Test(host_description, topology_file_moves_listed_devices_and_those_below_them) {
    create_sysfs_tree();
    setenv("NCCL_TOPO_FILE", "topology.xml", true);
    const char *distances =
        read_distances("\xEF\xBB\xBF<?xml version='1.0'?>\r\n<system><cpu numaid='0'><pci "
                       "busid='0000:43:00.0'/>\r\n"
                       "<pci busid='0000:1B:01.0'><pci busid='0000:4f:00.0'><nic><net "
                       "name='mlx5_0'/></nic></pci></pci>"
                       "</cpu></system>");
    remove_sysfs_tree();
    cr_assert(!strcmp(distances, "PXB PHB SYS ") && !*last_warning, "%s%s", distances,
              last_warning);
}

Test(host_description, invalid_topology_file_is_ignored_with_a_warning) {
    char nested[2048] = "<system><cpu numaid='0'>";
    for (int i = 0, length = (int)strlen(nested); i < 40; i++)
        length += sprintf(nested + length, "<pci busid='0000:4f:00.0'>");
    const char *const cases[][2] = {
        {nullptr, "No such file"},
        {"", "no element found"},
        {"<system><cpu numaid='0'>\n<pci busid='0000:4f:00.0'></cpu></system>",
         "line 2: mismatched tag"},
        {"<system><cpu numaid='0'><pci/></cpu></system>", "busid"},
        {"<system><cpu/><pci busid='0000:4f:00.0'/></system>", "outside any <cpu>"},
        {"<system><cpu><pci busid='0000:4f:00.0'><cpu/></pci></cpu></system>", "inside a <pci>"},
        {nested, "too deeply nested"},
    };
    create_sysfs_tree();
    setenv("NCCL_TOPO_FILE", "topology.xml", true);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        const char *distances = read_distances(cases[i][0]);
        cr_assert(!strcmp(distances, "SYS SYS PHB ") && strstr(last_warning, "topology.xml") &&
                      strstr(last_warning, cases[i][1]),
                  "case %zu: %s%s", i, distances, last_warning);
    }
    remove_sysfs_tree();
}
