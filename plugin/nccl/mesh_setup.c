/* Initialisation, listen and connect for the CollNet and GIN interfaces. */
#include "mesh_setup.h"

static_assert(sizeof(struct mesh_handle) <= NCCL_HANDLE_BYTES, "mesh_handle exceeds NCCL's handle");

nccl_status mesh_setup_init(void **context, uint64_t, nccl_logger *logger) {
    return to_nccl_status(plugin_attach(logger, context));
}

nccl_status mesh_setup_finalize(void *context) {
    pending_close_all(context);
    return NCCL_OK;
}

nccl_status mesh_setup_listen(void *context, int device,
                              ferryResult_t (*get_capabilities)(const struct net_nic *, uint32_t *),
                              void *handle, void **listener) {
    const struct net_nic *nic;
    ferryResult_t result = acquire_nic(device, &nic);
    if (result != ferrySuccess) return to_nccl_status(result);
    struct pending_endpoint *pending = nullptr;
    struct mesh_handle handle_data = {};
    uint32_t capabilities = 0;
    if (get_capabilities) result = get_capabilities(nic, &capabilities);
    if (result == ferrySuccess) result = pending_create(context, &pending);
    if (result == ferrySuccess)
        result = mesh_listen(nic, capabilities, &handle_data, &pending->mesh);
    transport_release(nic->transport);
    if (result != ferrySuccess) {
        pending_close(pending);
        return to_nccl_status(result);
    }
    memset(handle, 0, NCCL_HANDLE_BYTES);
    memcpy(handle, &handle_data, sizeof handle_data);
    *listener = pending;
    return NCCL_OK;
}

ferryResult_t mesh_setup_connect(void *listener, void *handles[], int rank_count, int rank,
                                 const volatile uint32_t *abort_flag, struct mesh **mesh) {
    *mesh = pending_detach_mesh(listener);
    if (!*mesh)
        return FAIL(ferryInvalidUsage, "listenComm is closed or has already been connected");
    ferryResult_t result = mesh_connect(*mesh, handles, rank_count, rank, abort_flag);
    if (result != ferrySuccess) {
        mesh_close(*mesh);
        pending_close(listener);
    }
    return result;
}
