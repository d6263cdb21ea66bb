/* Creates and destroys NCCL communicators through a dynamically loaded libnccl. */
#include "communicator.h"

#include "report.h"

#if FERRY_CUDA && __has_include(<nccl.h>)
#include <dlfcn.h>
#include <nccl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

#include "util/dynamic_library.h"

/* clang-format off */
#define NCCL_FUNCTIONS(X)                                                              \
    X(ncclCommDestroy) X(ncclCommFinalize) X(ncclCommGetAsyncError) X(ncclCommInitAll) \
    X(ncclCommInitRankConfig) X(ncclGetErrorString) X(ncclGetUniqueId)
/* clang-format on */
#define DECLARE_FUNCTION(name) typeof(name) *name;
#define BIND_FUNCTION(name) BIND_MEMBER(nccl, name),

static struct {
    NCCL_FUNCTIONS(DECLARE_FUNCTION)
} nccl;

static void *open_nccl(void) {
    return dlopen("libnccl.so.2", RTLD_NOW | RTLD_GLOBAL);
}

/* Not thread-safe: call it before the ranks' threads start, or in a rank that is a process. */
static void load_nccl(void) {
    static const struct symbol_binding bindings[] = {NCCL_FUNCTIONS(BIND_FUNCTION){}};
    void *library = open_nccl();
    if (!library) exit_with_error("cannot load NCCL: %s", dlerror());
    const char *missing_name = bind_symbols(dlsym, library, bindings);
    if (missing_name) exit_with_error("libnccl.so.2 does not export %s", missing_name);
}

static void check_nccl(ncclResult_t result, const char *action) {
    if (result != ncclSuccess)
        exit_with_error("NCCL could not %s: %s", action, nccl.ncclGetErrorString(result));
}

/* A nonblocking communicator's operation may still be in progress when its call returns. */
static ncclResult_t wait_for_completion(ncclComm_t comm, ncclResult_t result) {
    if (result != ncclSuccess && result != ncclInProgress) return result;
    do {
        sched_yield();
        check_nccl(nccl.ncclCommGetAsyncError(comm, &result), "report its progress");
    } while (result == ncclInProgress);
    return result;
}

bool is_nccl_available(void) {
    return open_nccl();
}

void communicators_create(struct ncclComm **comms, int count) {
    load_nccl();
    setenv("NCCL_SOCKET_IFNAME", "lo", 0);
    check_nccl(nccl.ncclCommInitAll(comms, count, nullptr), "create communicators");
}

/* NCCL rejects two ranks on one GPU, unless they have different host IDs. */
static void simulate_separate_host(int rank) {
    char name[32];
    snprintf(name, sizeof name, "ferry-rank-%d", rank);
    setenv("NCCL_HOSTID", name, 1);
    setenv("FERRY_NODE_ID", "this host", 0);
    setenv("NCCL_IB_DISABLE", "1", 0);
}

struct ncclComm *communicator_join(struct rank *rank) {
    if (rank->local_rank_count == rank->rank_count) setenv("NCCL_SOCKET_IFNAME", "lo", 0);
    if (rank->distinct_gpu_count < rank->rank_count) simulate_separate_host(rank->id);

    load_nccl();
    ncclUniqueId unique_id = {}, *ids = allocate_zeroed(rank->rank_count, sizeof unique_id);
    if (!rank->id) check_nccl(nccl.ncclGetUniqueId(&unique_id), "create a unique ID");
    rank_allgather(rank, &unique_id, ids, sizeof unique_id);

    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = rank->job->bootstrap != BOOTSTRAP_NCCL_NONBLOCKING;
    ncclComm_t comm = nullptr;
    ncclResult_t result =
        nccl.ncclCommInitRankConfig(&comm, rank->rank_count, *ids, rank->id, &config);
    check_nccl(wait_for_completion(comm, result), "create a communicator");
    free(ids);
    return comm;
}

void communicator_destroy(struct ncclComm *comm) {
    check_nccl(wait_for_completion(comm, nccl.ncclCommFinalize(comm)), "finalize a communicator");
    ncclResult_t result = nccl.ncclCommDestroy(comm);
    if (result != ncclInProgress) check_nccl(result, "destroy a communicator");
}

#else

[[noreturn]] static void exit_without_nccl(void) {
    exit_with_error("this program was built without nccl.h");
}

bool is_nccl_available(void) {
    return false;
}

void communicators_create(struct ncclComm **, int) {
    exit_without_nccl();
}

struct ncclComm *communicator_join(struct rank *) {
    exit_without_nccl();
}

void communicator_destroy(struct ncclComm *) {
    exit_without_nccl();
}

#endif
