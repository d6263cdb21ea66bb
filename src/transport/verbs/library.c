/* Loads libibverbs and binds its functions, once per process. */
#include "library.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

#include "transport/ops.h"
#include "util/dynamic_library.h"
#include "util/log.h"

struct verbs_library verbs;

static void *library;
static const char *missing_symbol;

#define VERBS_BINDING(name) BIND_MEMBER(verbs, name),

static void load_library(void) {
    library = dlopen("libibverbs.so.1", RTLD_NOW);
    if (!library) return;
    const struct symbol_binding bindings[] = {VERBS_FUNCTIONS(VERBS_BINDING){}};
    missing_symbol = bind_symbols(dlsym, library, bindings);
    /* Before Linux 5.12, copy-on-write after a fork would otherwise remap registered pages. */
    if (!missing_symbol) verbs.ibv_fork_init();
}

bool verbs_load_library(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_library);
    if (!library)
        report_no_rdma("cannot load libibverbs.so.1; install rdma-core");
    else if (missing_symbol)
        log_warn("no RDMA: libibverbs lacks %s; install rdma-core 34 or later", missing_symbol);
    return library && !missing_symbol;
}

/* libibverbs has already loaded libmlx5 if the host has such a device. */
void query_data_direct_path(struct ibv_context *context, char *path, size_t capacity) {
    void *provider = dlopen("libmlx5.so.1", RTLD_NOW | RTLD_NOLOAD);
    int (*get_path)(struct ibv_context *, char *, size_t) =
        provider ? dlsym(provider, "mlx5dv_get_data_direct_sysfs_path") : nullptr;
    int length = snprintf(path, capacity, "/sys");
    if (!get_path || get_path(context, path + length, capacity - length)) *path = '\0';
    if (provider) dlclose(provider);
}
