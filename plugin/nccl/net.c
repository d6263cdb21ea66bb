/* NCCL's net interfaces. The functions implement the latest version; older ones are adapters. */
#include <string.h>

#include "devices.h"
#include "pending.h"
#include "reload.h"
#include "util/check.h"

/* The 128-byte handle that NCCL passes from listen to connect, at any alignment. Every retry of
 * connect gets the same copy. */
struct nccl_handle {
    struct net_handle net;
    struct pending_endpoint *pending_connect;
};
static_assert(sizeof(struct nccl_handle) <= NCCL_HANDLE_BYTES, "nccl_handle exceeds NCCL's handle");

static nccl_status get_device_count(int *count) {
    return query_device_count(transport_get_nic_count, count);
}

/* Connections */

static ferryResult_t start_listening(void *context, const struct net_nic *nic, void *handle,
                                     void **listener) {
    struct pending_endpoint *pending;
    struct nccl_handle handle_data = {};
    TRY(pending_create(context, &pending));
    ferryResult_t result = net_listen(nic, nullptr, &handle_data.net, &pending->listener);
    if (result != ferrySuccess) {
        pending_close(pending);
        return result;
    }
    memset(handle, 0, NCCL_HANDLE_BYTES);
    memcpy(handle, &handle_data, sizeof handle_data);
    *listener = pending;
    return ferrySuccess;
}

static nccl_status listen_v11(void *context, int device, void *handle, void **listener) {
    const struct net_nic *nic;
    ferryResult_t result = acquire_nic(device, &nic);
    if (result != ferrySuccess) return to_nccl_status(result);
    result = start_listening(context, nic, handle, listener);
    transport_release(nic->transport);
    return to_nccl_status(result);
}

static ferryResult_t start_connecting(void *context, int device, int traffic_class,
                                      struct nccl_handle *handle) {
    const struct net_nic *nic;
    TRY(pending_create(context, &handle->pending_connect));
    TRY(acquire_nic(device, &nic));
    struct net_connect_options options = {.traffic_class = traffic_class};
    ferryResult_t result =
        net_connect(nic, &handle->net, &options, &handle->pending_connect->connector);
    transport_release(nic->transport);
    return result;
}

static nccl_status progress_connect(void *context, int device, int traffic_class, void *handle,
                                    void **connection) {
    struct nccl_handle handle_data;
    memcpy(&handle_data, handle, sizeof handle_data);
    ferryResult_t result = ferrySuccess;
    if (!pending_exists(handle_data.pending_connect))
        result = start_connecting(context, device, traffic_class, &handle_data);
    struct net_connection *established = nullptr;
    if (result == ferrySuccess)
        result = net_connector_poll(handle_data.pending_connect->connector, &established);
    if (result != ferrySuccess || established) {
        pending_close(handle_data.pending_connect);
        handle_data.pending_connect = nullptr;
    }
    memcpy(handle, &handle_data, sizeof handle_data);
    *connection = established;
    return to_nccl_status(result);
}

static nccl_status connect_v11(void *context, int device, void *handle, void **connection,
                               void **) {
    return progress_connect(context, device, get_context_traffic_class(context), handle,
                            connection);
}

static nccl_status accept_connection(void *listener, void **connection, void **) {
    struct net_connection *established;
    ferryResult_t result =
        net_listener_poll(((struct pending_endpoint *)listener)->listener, &established);
    *connection = established;
    return to_nccl_status(result);
}

static nccl_status close_connection(void *connection) {
    net_connection_close(connection);
    return NCCL_OK;
}

/* Memory */

static nccl_status register_dma_buf(void *connection, void *data, size_t bytes, int memory_type,
                                    uint64_t offset, int fd, void **region) {
    struct net_memory memory = describe_memory(data, bytes, memory_type, offset, fd);
    memory.access = net_connection_is_connector(connection) ? NET_SOURCE_ONLY : NET_TARGET;
    struct memory_region *new_region = nullptr;
    ferryResult_t result =
        net_register_memory(net_connection_get_nic(connection), &memory, &new_region);
    *region = new_region;
    return to_nccl_status(result);
}

static nccl_status register_memory(void *connection, void *data, size_t bytes, int memory_type,
                                   void **region) {
    return register_dma_buf(connection, data, bytes, memory_type, 0, -1, region);
}

static nccl_status deregister_memory(void *connection, void *region) {
    if (connection && region) net_connection_release_region(connection, region);
    net_deregister_memory(region);
    return NCCL_OK;
}

/* Transfers */

static nccl_status send_v10(void *connection, void *data, size_t bytes, int tag, void *region,
                            void *, void **request) {
    struct net_request *new_request;
    ferryResult_t result =
        net_send(connection, &(struct net_buffer){data, bytes, tag, region}, &new_request);
    *request = new_request;
    return to_nccl_status(result);
}

typedef ferryResult_t multi_buffer_op(struct net_connection *, const struct net_buffer *, int,
                                      struct net_request **);

/* Either `sizes` or `int_sizes` is NULL. The transport rejects a `count` that is out of range. */
static nccl_status start_multi_buffer_op(multi_buffer_op *operation, void *connection, int count,
                                         void **data, const size_t *sizes, const int *int_sizes,
                                         const int *tags, void **regions, void **request) {
    struct net_buffer buffers[NET_RECV_BUFFERS_MAX];
    for (int i = 0; i < count && i < NET_RECV_BUFFERS_MAX; i++)
        buffers[i] = (struct net_buffer){data[i], sizes ? sizes[i] : (size_t)int_sizes[i],
                                         tags ? tags[i] : 0, regions ? regions[i] : nullptr};
    struct net_request *new_request;
    ferryResult_t result = operation(connection, buffers, count, &new_request);
    *request = new_request;
    return to_nccl_status(result);
}

static nccl_status receive_v10(void *connection, int count, void **data, size_t *bytes, int *tags,
                               void **regions, void **, void **request) {
    return start_multi_buffer_op(net_receive, connection, count, data, bytes, nullptr, tags,
                                 regions, request);
}

static nccl_status flush_buffers(void *connection, int count, void **data, int *bytes,
                                 void **regions, void **request) {
    return start_multi_buffer_op(net_flush, connection, count, data, nullptr, bytes, nullptr,
                                 regions, request);
}

static nccl_status test_request(void *request, int *done, int *bytes) {
    if (!request) return to_nccl_status(check_not_null("request", request));
    bool is_done;
    ferryResult_t result = net_test(request, &is_done, bytes);
    *done = is_done;
    return to_nccl_status(result);
}

#define COMMON_OPS                                                                 \
    .name = "ferry", .devices = get_device_count, .accept = accept_connection,     \
    .register_memory = register_memory, .register_dma_buf = register_dma_buf,      \
    .deregister = deregister_memory, .flush = flush_buffers, .test = test_request, \
    .close_sender = close_connection, .close_receiver = close_connection,          \
    .close_listener = close_listener

/* Version 12 */

static nccl_status init_v12(void **context, uint64_t, struct nccl_config *config,
                            nccl_logger *logger, void *) {
    return to_nccl_status(plugin_init(logger, config, context));
}

static nccl_status finalize_context(void *context) {
    plugin_finalize(context);
    return NCCL_OK;
}

const struct nccl_net_v12 ncclNetPlugin_v12 = {
    COMMON_OPS,
    .init = init_v12,
    .get_properties = get_properties_v12,
    .listen = listen_v11,
    .connect = connect_v11,
    .send = send_v10,
    .receive = receive_v10,
    .make_vdevice = make_vdevice_v12,
    .finalize = finalize_context,
};

/* Version 11 */

static nccl_status init_v11(void **context, uint64_t communicator, struct nccl_config *config,
                            nccl_logger *logger, void *profiler) {
    nccl_status status = init_v12(context, communicator, config, logger, profiler);
    if (status == NCCL_OK) plugin_load_reload_alias();
    return status;
}

const struct nccl_net_v11 ncclNetPlugin_v11 = {
    COMMON_OPS,
    .init = init_v11,
    .get_properties = get_properties_v11,
    .listen = listen_v11,
    .connect = connect_v11,
    .send = send_v10,
    .receive = receive_v10,
    .make_vdevice = make_vdevice_v10,
    .finalize = finalize_context,
};

/* Version 10 */

static nccl_status init_v10(nccl_logger *logger, void *) {
    return to_nccl_status(plugin_restart(logger));
}

static nccl_status listen_v8(int device, void *handle, void **listener) {
    return listen_v11(nullptr, device, handle, listener);
}

static nccl_status connect_v10(int device, struct nccl_config *config, void *handle,
                               void **connection, void **) {
    return progress_connect(nullptr, device, config ? config->traffic_class : NET_NO_TRAFFIC_CLASS,
                            handle, connection);
}

const struct nccl_net_v10 ncclNetPlugin_v10 = {
    COMMON_OPS,
    .init = init_v10,
    .get_properties = get_properties_v10,
    .listen = listen_v8,
    .connect = connect_v10,
    .send = send_v10,
    .receive = receive_v10,
    .make_vdevice = make_vdevice_v10,
};

/* Version 8 */

static nccl_status init_v8(nccl_logger *logger) {
    return init_v10(logger, nullptr);
}

static nccl_status connect_v8(int device, void *handle, void **connection, void **device_handle) {
    return connect_v10(device, nullptr, handle, connection, device_handle);
}

static nccl_status send_v8(void *connection, void *data, int bytes, int tag, void *region,
                           void **request) {
    return send_v10(connection, data, (size_t)bytes, tag, region, nullptr, request);
}

static nccl_status receive_v8(void *connection, int count, void **data, int *bytes, int *tags,
                              void **regions, void **request) {
    return start_multi_buffer_op(net_receive, connection, count, data, nullptr, bytes, tags,
                                 regions, request);
}

const struct nccl_net_v8 ncclNetPlugin_v8 = {
    COMMON_OPS,
    .init = init_v8,
    .get_properties = get_properties_v8,
    .listen = listen_v8,
    .connect = connect_v8,
    .send = send_v8,
    .receive = receive_v8,
};
