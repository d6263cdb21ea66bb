/* The identity of a fake host: its boot ID, its sockets and its NVML. The linker redirects the
 * library's calls.
 */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "bootstrap/socket_bootstrap.h"
#include "fake_cluster.h"
#include "util/nvml.h"
#include "util/system.h"

/* NOLINTBEGIN(bugprone-reserved-identifier,readability-redundant-parentheses): the linker's --wrap
 * defines these names, and typeof needs its parentheses */
typeof(read_first_line) __real_read_first_line;

bool __wrap_read_first_line(char *line, int capacity, const char *path_format, ...) {
    char path[PATH_MAX];
    va_list arguments;
    va_start(arguments, path_format);
    vsnprintf(path, sizeof path, path_format, arguments);
    va_end(arguments);
    if (strstr(path, "/boot_id")) return snprintf(line, capacity, "host %d", fake_host.index) > 0;
    return __real_read_first_line(line, capacity, "%s", path);
}

typeof(bootstrap_open) __real_bootstrap_open;

ferryResult_t __wrap_bootstrap_open(int rank, int rank_count, const union socket_address *interface,
                                    const struct host_status *host_status,
                                    struct socket_bootstrap **opened,
                                    struct bootstrap_address *self_address) {
    __atomic_store_n(&fake_host.has_network_bootstrap, interface != nullptr, __ATOMIC_RELAXED);
    return __real_bootstrap_open(rank, rank_count, interface, host_status, opened, self_address);
}

static int ignore_call(void) {
    return 0;
}

static int get_gpu_handle(const char *, void **gpu) {
    *gpu = &fake_host;
    return 0;
}

static int get_p2p_status(void *, void *, int, int *status) {
    *status = 0;
    return 0;
}

static int get_fabric_info(void *, struct nvml_fabric_info *info) {
    enum { FABRIC_INFO_V2 = 0x02000024, ERROR_VERSION_MISMATCH = 25 };
    if (info->version != FABRIC_INFO_V2) return ERROR_VERSION_MISMATCH;
    info->cluster_uuid[15] = fake_host.cluster_id;
    info->clique_id = fake_host.clique_id;
    info->state = NVML_FABRIC_STATE_COMPLETED;
    return 0;
}

const struct nvml *__wrap_nvml_open(void) {
    static const struct nvml functions = {.nvmlShutdown = ignore_call,
                                          .nvmlDeviceGetHandleByPciBusId_v2 = get_gpu_handle,
                                          .nvmlDeviceGetP2PStatus = get_p2p_status,
                                          .nvmlDeviceGetGpuFabricInfoV = get_fabric_info};
    return &functions;
}
/* NOLINTEND(bugprone-reserved-identifier,readability-redundant-parentheses) */
