/* Calls a net plugin of any version as NCCL does. Shared by the benchmark and the conformance
 * suite. */
#pragma once
#include "plugin/nccl/abi.h"

struct net_plugin {
    int version;
    union {
        const void *ops;
        const struct nccl_net_v8 *common; /* for functions common to all versions */
        const struct nccl_net_v8 *v8;
        const struct nccl_net_v10 *v10;
        const struct nccl_net_v11 *v11;
        const struct nccl_net_v12 *v12;
    };
    void *context;
    struct nccl_config config;
};

void plugin_set_ops(struct net_plugin *plugin, const void *ops, int version);

/* Looks up the plugin in a dlopen handle. `version` 0 selects the newest. */
bool plugin_find(struct net_plugin *plugin, void *library, int version);

nccl_status plugin_init(struct net_plugin *plugin, nccl_logger *logger);
nccl_status plugin_finalize(struct net_plugin *plugin);
nccl_status plugin_listen(struct net_plugin *plugin, int device, void *handle, void **listener);
nccl_status plugin_connect(struct net_plugin *plugin, int device, void *handle, void **connection);
nccl_status plugin_send(struct net_plugin *plugin, void *connection, void *data, size_t bytes,
                        int tag, void *region, void **request);
nccl_status plugin_receive(struct net_plugin *plugin, void *connection, int count, void **data,
                           size_t *bytes, int *tags, void **regions, void **request);

/* Polls connect and accept until both complete. Returns NCCL_REMOTE_ERROR after 10 s. */
nccl_status plugin_connect_and_accept(struct net_plugin *plugin, int device, void *handle,
                                      void *listener, void **sender, void **receiver);

/* Listens on dst_device, connects from src_device, and closes the listener. */
nccl_status plugin_connect_pair(struct net_plugin *plugin, int src_device, int dst_device,
                                void **sender, void **receiver);
