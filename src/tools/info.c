/* ferry-info: prints the hardware, libraries and settings that Ferry would use, and configuration
 * problems. */
#include "info.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <link.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "rma/rma.h"
#include "util/environment.h"

static const char usage[] =
    "usage: ferry-info [--settings]\n"
    "\n"
    "Prints the GPUs, NICs and NCCL that Ferry would use, and what to fix. Exits with 1 if the\n"
    "plugin could not start. --settings lists every setting with its default and meaning.\n";

enum { MAX_RECOMMENDATIONS = 64 };
static char recommendations[MAX_RECOMMENDATIONS][LOG_MESSAGE_BYTES];
static int recommendation_count;

void add_recommendation(const char *format, ...) {
    if (recommendation_count == MAX_RECOMMENDATIONS) return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(recommendations[recommendation_count], sizeof *recommendations, format, arguments);
    va_end(arguments);
    for (int i = 0; i < recommendation_count; i++)
        if (!strcmp(recommendations[i], recommendations[recommendation_count])) return;
    recommendation_count++;
}

static void handle_log_message(enum log_level level, const char *message) {
    if (level == LOG_WARN)
        add_recommendation("%s", message);
    else
        printf("  %s\n", message);
}

static void print_nic(int index, const struct net_nic *nic) {
    printf("  [%d] %s: %s, %g Gb/s, %s\n", index, nic->name, nic->link_layer,
           nic->speed_mbps / 1000.0, nic->description);
    if (nic->pci_path) printf("      %s\n", nic->pci_path);
    printf("      GPU memory: %s\n", nic->has_dma_buf       ? "direct, by dma-buf"
                                     : nic->has_peer_memory ? "direct, by peer memory"
                                                            : "through host memory");
    uint32_t capabilities;
    if (rma_get_capabilities(nic, &capabilities) == ferrySuccess)
        printf("      GIN: %s\n", capabilities & RMA_CAPABILITY_DIRECT ? "direct" : "staged");
}

static void check_rdma(const struct transport *transport, int gpu_count) {
    struct rlimit memlock_limit;
    if (!getrlimit(RLIMIT_MEMLOCK, &memlock_limit) && memlock_limit.rlim_cur != RLIM_INFINITY)
        add_recommendation("locked memory is limited to %ju KiB; RDMA needs 'ulimit -l unlimited'",
                           (uintmax_t)memlock_limit.rlim_cur >> 10);
    const struct net_nic *first_nic = transport_get_nic(transport, 0);
    for (int i = 0; i < transport_get_nic_count(transport); i++) {
        const struct net_nic *nic = transport_get_nic(transport, i);
        if (gpu_count && !nic->has_dma_buf && !nic->has_peer_memory)
            add_recommendation("%s cannot access GPU memory; run 'modprobe nvidia_peermem'",
                               nic->name);
        if (strcmp(nic->link_layer, first_nic->link_layer) != 0)
            add_recommendation(
                "InfiniBand and RoCE ports are mixed; choose one kind with NCCL_IB_HCA");
    }
}

static bool print_network(int gpu_count) {
    printf("\nNetwork\n");
    struct transport *transport;
    if (transport_open(&transport) != ferrySuccess) {
        printf("  none: see below\n");
        return false;
    }
    printf("  transport: %s\n", transport_get_name(transport));
    for (int i = 0; i < transport_get_nic_count(transport); i++)
        print_nic(i, transport_get_nic(transport, i));
    if (transport_is_rdma(transport)) {
        char address[SOCKET_TEXT_BYTES];
        printf("  connections are set up through %s\n",
               socket_format_address(&transport_get_nic(transport, 0)->address, address));
        check_rdma(transport, gpu_count);
    }
    transport_release(transport);
    return true;
}

static void print_nccl(void) {
    printf("\nNCCL\n");
    void *library = dlopen("libnccl.so.2", RTLD_LAZY);
    int (*get_version)(int *) =
        library ? (int (*)(int *))dlsym(library, "ncclGetVersion") : nullptr;
    int version;
    struct link_map *file;
    if (!get_version || get_version(&version) || dlinfo(library, RTLD_DI_LINKMAP, &file)) {
        printf("  none on the library path; a program such as PyTorch may bundle its own\n");
        return;
    }
    int major = version / 10000, minor = version / 100 % 100;
    printf("  %d.%d.%d at %s\n", major, minor, version % 100, file->l_name);
    if (version < 22100) {
        add_recommendation("NCCL is version %d.%d; the plugin needs 2.21 or later", major, minor);
        return;
    }
    int net_version = minor < 26 ? 8 : minor < 28 ? 10 : minor < 30 ? 11 : 12;
    printf("  it uses the net and CollNet plugin interfaces v%d%s\n", net_version,
           version < 22807 ? ""
           : minor < 30    ? ", and GIN v11"
                           : ", and GIN and RMA v13");
}

static void check_plugin_selection(void) {
    const char *plugin = get_environment_value("NCCL_NET_PLUGIN");
    if (!plugin || !strstr(plugin, "ferry"))
        add_recommendation("NCCL will not load the plugin until you set NCCL_NET_PLUGIN=ferry");
    const char *net = get_environment_value("NCCL_NET");
    if (net && strcasecmp(net, "ferry") != 0)
        add_recommendation("NCCL_NET is '%s', which excludes Ferry's plugin", net);

    const char *file =
        plugin && strchr(plugin, '/') && !strchr(plugin, ',') ? plugin : "libnccl-net-ferry.so";
    if (!dlopen(file, RTLD_NOW))
        add_recommendation("%s; add its directory to LD_LIBRARY_PATH", dlerror());
}

static bool is_ferry_setting(const char *assignment, size_t length) {
    for (int id = 0; id < SETTING_COUNT; id++)
        if (strlen(settings[id].name) == length && !strncmp(settings[id].name, assignment, length))
            return true;
    return false;
}

static void print_environment(void) {
    printf("\nSettings in the environment (--settings lists all)\n");
    int printed_count = 0;
    for (char **assignment = environ; *assignment; assignment++) {
        bool has_ferry_prefix = !strncasecmp(*assignment, "FERRY_", strlen("FERRY_"));
        if (!has_ferry_prefix && strncmp(*assignment, "NCCL_", strlen("NCCL_")) != 0) continue;
        printf("  %s\n", *assignment);
        printed_count++;
        size_t length = strcspn(*assignment, "=");
        if (has_ferry_prefix && !is_ferry_setting(*assignment, length))
            add_recommendation("%.*s is not a setting of Ferry", (int)length, *assignment);
    }
    if (!printed_count) printf("  none\n");

    /* Opening the transport stops at the first invalid value; this reports the others. */
    int64_t value;
    for (int id = 0; id < SETTING_COUNT; id++) setting_get(id, &value);
    for (int id = 0; id < NCCL_SETTING_COUNT; id++) setting_read(&nccl_settings[id], &value);
}

static void print_settings(const struct setting *table, int count) {
    for (const struct setting *setting = table; setting < table + count; setting++) {
        if (setting->choices)
            printf("%-32s %-8s", setting->name, setting->choices[setting->default_value]);
        else
            printf("%-32s %-8" PRId64, setting->name, setting->default_value);
        printf("%s\n", setting->help);
    }
}

static void print_all_settings(void) {
    print_settings(settings, SETTING_COUNT);
    print_settings(nccl_settings, NCCL_SETTING_COUNT);
    printf("%-41s%s\n", "NCCL_IB_HCA", "the RDMA ports to use: [^][=]name[:port],...");
    printf("%-41s%s\n", "NCCL_IB_ADDR_RANGE", "the subnet that a RoCE GID must lie in");
    printf("%-41s%s\n", "NCCL_SOCKET_IFNAME", "the IP interfaces to use: [^][=]name,...");
    printf("%-41s%s\n", "NCCL_P2P_LEVEL", "a group's maximum distance for peer access");
    printf("%-41s%s\n", "NCCL_P2P_DISABLE", "1 makes groups use the network between all GPUs");
    printf("%-41s%s\n", "NCCL_NET_GDR_LEVEL", "a group's maximum distance for GPUDirect RDMA");
    printf("%-41s%s\n", "NCCL_CONF_FILE",
           "settings that the environment lacks; before /etc/nccl.conf");
}

int main(int argc, char **argv) {
    if (argc == 2 && !strcmp(argv[1], "--settings")) {
        print_all_settings();
        return 0;
    }
    if (argc > 1) {
        bool is_help = !strcmp(argv[1], "--help") || !strcmp(argv[1], "-h");
        fputs(usage, is_help ? stdout : stderr);
        return is_help ? 0 : 2;
    }
    log_redirect(handle_log_message);
    bool is_usable = print_network(print_gpus());
    print_nccl();
    check_plugin_selection();
    print_environment();
    printf(recommendation_count ? "\nTo fix\n" : "\nNothing to fix.\n");
    for (int i = 0; i < recommendation_count; i++) printf("  - %s\n", recommendations[i]);
    return !is_usable;
}
