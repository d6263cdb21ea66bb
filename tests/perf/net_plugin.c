/* Version-independent calls into a net plugin. */
#include "net_plugin.h"

#include <dlfcn.h>
#include <stdio.h>

#include "util/clock.h"

/* A function with the same signature in two versions has the same offset in both. */
void plugin_set_ops(struct net_plugin *plugin, const void *ops, int version) {
    *plugin = (struct net_plugin){.version = version, .ops = ops, .config.traffic_class = -1};
}

bool plugin_find(struct net_plugin *plugin, void *library, int version) {
    static const int versions[] = {12, 11, 10, 8};
    for (size_t i = 0; i < sizeof versions / sizeof *versions; i++) {
        char symbol[32];
        snprintf(symbol, sizeof symbol, "ncclNetPlugin_v%d", versions[i]);
        const void *ops = dlsym(library, symbol);
        if (!ops || (version && version != versions[i])) continue;
        plugin_set_ops(plugin, ops, versions[i]);
        return true;
    }
    return false;
}

nccl_status plugin_init(struct net_plugin *plugin, nccl_logger *logger) {
    if (plugin->version == 8) return plugin->v8->init(logger);
    if (plugin->version == 10) return plugin->v10->init(logger, nullptr);
    return plugin->v11->init(&plugin->context, 0, &plugin->config, logger, nullptr);
}

nccl_status plugin_finalize(struct net_plugin *plugin) {
    return plugin->version < 11 ? NCCL_OK : plugin->v11->finalize(plugin->context);
}

nccl_status plugin_listen(struct net_plugin *plugin, int device, void *handle, void **listener) {
    if (plugin->version < 11) return plugin->v8->listen(device, handle, listener);
    return plugin->v11->listen(plugin->context, device, handle, listener);
}

nccl_status plugin_connect(struct net_plugin *plugin, int device, void *handle, void **connection) {
    void *offload = nullptr;
    if (plugin->version == 8) return plugin->v8->connect(device, handle, connection, &offload);
    if (plugin->version == 10)
        return plugin->v10->connect(device, &plugin->config, handle, connection, &offload);
    return plugin->v11->connect(plugin->context, device, handle, connection, &offload);
}

nccl_status plugin_send(struct net_plugin *plugin, void *connection, void *data, size_t bytes,
                        int tag, void *region, void **request) {
    if (plugin->version == 8)
        return plugin->v8->send(connection, data, (int)bytes, tag, region, request);
    return plugin->v10->send(connection, data, bytes, tag, region, nullptr, request);
}

nccl_status plugin_receive(struct net_plugin *plugin, void *connection, int count, void **data,
                           size_t *bytes, int *tags, void **regions, void **request) {
    if (plugin->version > 8)
        return plugin->v10->receive(connection, count, data, bytes, tags, regions, nullptr,
                                    request);
    int int_sizes[count + 1];
    for (int i = 0; i < count; i++) int_sizes[i] = (int)bytes[i];
    return plugin->v8->receive(connection, count, data, int_sizes, tags, regions, request);
}

nccl_status plugin_connect_and_accept(struct net_plugin *plugin, int device, void *handle,
                                      void *listener, void **sender, void **receiver) {
    void *offload = nullptr;
    nccl_status status = NCCL_OK;
    *sender = *receiver = nullptr;
    for (int64_t deadline_ms = get_time_ms() + 10000; !status && !(*sender && *receiver);) {
        if (!*sender) status = plugin_connect(plugin, device, handle, sender);
        if (!status && !*receiver) status = plugin->common->accept(listener, receiver, &offload);
        if (get_time_ms() > deadline_ms) status = NCCL_REMOTE_ERROR;
    }
    return status;
}

nccl_status plugin_connect_pair(struct net_plugin *plugin, int src_device, int dst_device,
                                void **sender, void **receiver) {
    alignas(void *) char handle[NCCL_HANDLE_BYTES];
    void *listener;
    nccl_status status = plugin_listen(plugin, dst_device, handle, &listener);
    if (status) return status;
    status = plugin_connect_and_accept(plugin, src_device, handle, listener, sender, receiver);
    plugin->common->close_listener(listener);
    return status;
}
