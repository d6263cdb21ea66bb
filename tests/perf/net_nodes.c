/* Loads a copy of NCCL for each rank, and joins the copies in one communicator. */
#include "net_nodes.h"

#include <dlfcn.h>
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include "net_measure.h"
#include "net_memory.h"

struct node nodes[MAX_GROUP_RANKS];

struct unique_id {
    char bytes[128];
};

struct init_args {
    struct unique_id id;
    int rank_count;
};

void *get_nccl_function(int rank, const char *name) {
    gpu_select();
    void *function = dlsym(nodes[rank].library, name);
    if (!function) errx(1, "%s", dlerror());
    return function;
}

/* copy_fd stays open: if its number were reused, dlopen would match the path to this copy. */
static void *load_library_copy(const char *path) {
    int original_fd = open(path, O_RDONLY | O_CLOEXEC), copy_fd = memfd_create("nccl", MFD_CLOEXEC);
    if (original_fd < 0 || copy_fd < 0) err(1, "%s", path);
    for (ssize_t copied_bytes = 1; copied_bytes;)
        if ((copied_bytes = sendfile(copy_fd, original_fd, nullptr, 1 << 30)) < 0)
            err(1, "%s", path);
    close(original_fd);
    char name[32];
    snprintf(name, sizeof name, "/proc/self/fd/%d", copy_fd);
    void *library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
    if (!library) errx(1, "%s", dlerror());
    return library;
}

static struct init_args create_init_args(int rank, int rank_count) {
    struct init_args args = {.rank_count = rank_count};
    nccl_status (*get_id)(struct unique_id *) = get_nccl_function(rank, "ncclGetUniqueId");
    check_nccl(get_id(&args.id), "ncclGetUniqueId");
    return args;
}

static int init_communicator(int rank, void *argument) {
    const struct init_args *args = argument;
    nccl_status (*init)(void **, int, struct unique_id, int) =
        get_nccl_function(rank, "ncclCommInitRank");
    return init(&nodes[rank].communicator, args->rank_count, args->id, rank % args->rank_count);
}

/* No rank may wait for another rank's kernel, whether in a shared hardware queue or in an
 * allocation for a lazy connection. */
void set_node_environment(void) {
    setenv("NCCL_SOCKET_IFNAME", "lo", false);
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", false);
    setenv("NCCL_RUNTIME_CONNECT", "0", false);
}

void open_nodes(const char *path, int rank_count) {
    if (!gpu_init()) errx(1, "NCCL requires a CUDA device, but none is available");
    for (int rank = 0; rank < rank_count; rank++) {
        char host[32];
        snprintf(host, sizeof host, "node%d", rank);
        setenv("NCCL_HOSTID", host, true);
        nodes[rank].library = load_library_copy(path);
        GPU_CALL(cuStreamCreate, &nodes[rank].stream, 1);

        /* A copy caches the host ID of its first communicator. */
        struct init_args single_rank = create_init_args(rank, 1);
        check_nccl(init_communicator(rank, &single_rank), "ncclCommInitRank");
    }
    struct init_args all_ranks = create_init_args(0, rank_count);
    check_nccl(run_on_threads(rank_count, init_communicator, &all_ranks), "ncclCommInitRank");
}
