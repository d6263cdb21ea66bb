/* The plugin's process-wide state: the transport's lifetime, context handles and logging. */
#include "plugin.h"

#include <pthread.h>

#include "pending.h"
#include "util/log.h"

static struct {
    pthread_mutex_t lock;
    struct transport *transport;
    int context_count;
    bool is_persistent; /* set by interfaces that have no reliable finalize */
    uintptr_t last_context_id;
    nccl_logger *_Atomic logger;
} plugin = {.lock = PTHREAD_MUTEX_INITIALIZER};

nccl_status to_nccl_status(ferryResult_t result) {
    switch (result) {
    case ferrySuccess: return NCCL_OK;
    case ferryInvalidArgument: return NCCL_INVALID_ARGUMENT;
    case ferryInvalidUsage:
    case ferryUnsupported: return NCCL_INVALID_USAGE;
    case ferryTimeout:
    case ferryRemoteError: return NCCL_REMOTE_ERROR;
    default: return NCCL_SYSTEM_ERROR;
    }
}

static void log_to_nccl(enum log_level level, const char *message) {
    bool is_warning = level == LOG_WARN;
    plugin.logger(is_warning ? NCCL_LEVEL_WARN : NCCL_LEVEL_INFO,
                  is_warning ? ~0UL : NCCL_SUBSYS_INIT | NCCL_SUBSYS_NET, "ferry", 0,
                  "NET/Ferry: %s", message);
}

static void set_logger(nccl_logger *logger) {
    if (logger) plugin.logger = logger;
    log_redirect(logger ? log_to_nccl : nullptr);
}

static ferryResult_t open_transport(void) {
    struct transport *transport;
    TRY(transport_open(&transport));
    for (int i = 0; i < transport_get_nic_count(transport); i++) {
        const struct net_nic *nic = transport_get_nic(transport, i);
        log_info("using [%d] %s over %s: %s, %s", i, nic->name, transport_get_name(transport),
                 nic->link_layer, nic->description);
    }
    transport_release(plugin.transport);
    plugin.transport = transport;
    return ferrySuccess;
}

enum { TRAFFIC_CLASS_BITS = 16 };

int get_context_traffic_class(const void *context) {
    return (int)((uintptr_t)context % (1 << TRAFFIC_CLASS_BITS)) - 1;
}

static void *create_context_handle(int traffic_class) {
    return (void *)(++plugin.last_context_id << TRAFFIC_CLASS_BITS | (traffic_class + 1));
}

ferryResult_t plugin_init(nccl_logger *logger, const struct nccl_config *config, void **context) {
    *context = nullptr;
    set_logger(logger);
    int traffic_class = config && config->traffic_class >= 0 ? config->traffic_class : -1;
    if (traffic_class > UINT8_MAX)
        return FAIL(ferryInvalidArgument,
                    "the communicator has trafficClass=%d; the maximum is 255", traffic_class);
    pthread_mutex_lock(&plugin.lock);
    ferryResult_t result = plugin.context_count ? ferrySuccess : open_transport();
    if (result == ferrySuccess) {
        plugin.context_count++;
        *context = create_context_handle(traffic_class);
    }
    pthread_mutex_unlock(&plugin.lock);
    return result;
}

/* NCCL also finalizes after a failed init. */
void plugin_finalize(void *context) {
    pending_close_all(context);
    pthread_mutex_lock(&plugin.lock);
    if (context && plugin.context_count) plugin.context_count--;
    if (!plugin.context_count && !plugin.is_persistent) {
        transport_release(plugin.transport);
        plugin.transport = nullptr;
        log_redirect(nullptr);
    }
    pthread_mutex_unlock(&plugin.lock);
}

/* Reopening discards fused NICs, which NCCL would otherwise treat as physical NICs. */
ferryResult_t plugin_restart(nccl_logger *logger) {
    set_logger(logger);
    pthread_mutex_lock(&plugin.lock);
    ferryResult_t result = plugin.context_count ? ferrySuccess : open_transport();
    plugin.is_persistent |= result == ferrySuccess;
    pthread_mutex_unlock(&plugin.lock);
    return result;
}

ferryResult_t plugin_attach(nccl_logger *logger, void **context) {
    set_logger(logger);
    pthread_mutex_lock(&plugin.lock);
    bool needs_transport = !plugin.transport;
    ferryResult_t result = needs_transport ? open_transport() : ferrySuccess;
    plugin.is_persistent |= needs_transport && result == ferrySuccess;
    *context = result == ferrySuccess ? create_context_handle(NET_NO_TRAFFIC_CLASS) : nullptr;
    pthread_mutex_unlock(&plugin.lock);
    return result;
}

ferryResult_t plugin_acquire_transport(struct transport **transport) {
    pthread_mutex_lock(&plugin.lock);
    *transport = plugin.transport;
    if (*transport) transport_retain(*transport);
    pthread_mutex_unlock(&plugin.lock);
    return *transport ? ferrySuccess : FAIL(ferryInvalidUsage, "the plugin is not initialised");
}
