/* NCCL 2.28.3 to 2.29.7 lose the plugin's name when its last communicator is destroyed, and then
 * load libnccl-net.so. ferry-reload.so has no code, but has that soname and depends on this
 * library, so once it is loaded the dynamic loader resolves NCCL's lookups to this plugin. */
#include "reload.h"

#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "util/log.h"

static pthread_once_t once = PTHREAD_ONCE_INIT;

static void load_alias(void) {
    Dl_info library_info;
    char path[PATH_MAX];
    const char *last_slash =
        dladdr(&once, &library_info) ? strrchr(library_info.dli_fname, '/') : nullptr;
    if (!last_slash) return;
    snprintf(path, sizeof path, "%.*s/ferry-reload.so", (int)(last_slash - library_info.dli_fname),
             library_info.dli_fname);
    if (!dlopen(path, RTLD_NOW))
        log_warn(
            "%s; set NCCL_NET_PLUGIN_REF_COUNT=1, or this NCCL will unload the plugin with its "
            "last communicator",
            dlerror());
}

void plugin_load_reload_alias(void) {
    pthread_once(&once, load_alias);
}
