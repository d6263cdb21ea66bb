/* Allocates the network buffers in GPU memory (GPUDirect RDMA) or in pinned host memory, and
 * registers them with the NIC. */
#include "net_buffers.h"

#include <unistd.h>

#include "util/settings.h"
#include "util/system.h"

struct buffer_setup {
    struct net_buffers *buffers;
    const struct backend *backend;
    void *backend_state;
    const struct device *device;
    const struct net_layout *layout;
    const struct net_nic *nic;
    int dma_buf_fd;
};

static ferryResult_t share_with_random_key(struct mapping mapping, unmap_function *unmap,
                                           struct shared_mapping **shared) {
    uint64_t key = 0;
    ferryResult_t result = fill_random_bytes(&key, sizeof key);
    if (result == ferrySuccess || *shared) return mapping_update(unmap, mapping, key, shared);
    unmap(&mapping);
    return result;
}

static ferryResult_t allocate_pinned_mapping(const struct buffer_setup *setup, size_t bytes,
                                             struct shared_mapping **shared) {
    struct mapping mapping = {.bytes = bytes};
    TRY(setup->backend->allocate_pinned(setup->backend_state, &mapping));
    return share_with_random_key(mapping, setup->backend->free_pinned, shared);
}

static ferryResult_t register_net_region(const struct buffer_setup *setup, void *base, size_t bytes,
                                         enum net_access access, struct memory_region **region) {
    const struct net_buffers *buffers = setup->buffers;
    size_t offset = (uintptr_t)base - (uintptr_t)buffers->data_mapping->mapping.base;
    bool is_on_gpu = buffers->memory_kind == LINK_MEMORY_DEVICE && setup->device->ordinal >= 0 &&
                     offset < buffers->data_mapping->mapping.bytes;
    struct net_memory memory = {.base = base,
                                .bytes = bytes,
                                .access = access,
                                .is_readable = buffers->needs_flush && access == NET_TARGET,
                                .is_on_gpu = is_on_gpu,
                                .is_dma_buf = is_on_gpu && setup->dma_buf_fd >= 0,
                                .dma_buf_fd = setup->dma_buf_fd,
                                .dma_buf_offset = offset};
    return net_register_memory(setup->nic, &memory, region);
}

static void deregister_regions(struct net_buffers *buffers) {
    for (int window = 0; window < WINDOW_COUNT; window++)
        net_deregister_memory(buffers->window_regions[window]);
    net_deregister_memory(buffers->send_region);
    memset(buffers->window_regions, 0, sizeof buffers->window_regions);
    buffers->send_region = nullptr;
}

static ferryResult_t register_regions(const struct buffer_setup *setup) {
    struct net_buffers *buffers = setup->buffers;
    static const enum net_access access[WINDOW_COUNT] = {NET_TARGET, NET_SIGNAL_TARGET};
    deregister_regions(buffers);
    for (int i = 0; i < WINDOW_COUNT; i++) {
        struct net_window window = net_buffers_get_window(buffers, setup->layout, i);
        TRY(register_net_region(setup, (void *)window.address, window.bytes, access[i],
                                &buffers->window_regions[i]));
    }
    return register_net_region(setup, buffers->send_buffers, setup->layout->all_buffers_bytes,
                               NET_SOURCE_ONLY, &buffers->send_region);
}

static void compute_buffer_addresses(const struct buffer_setup *setup) {
    struct net_buffers *buffers = setup->buffers;
    char *control = buffers->control_mapping->mapping.base;
    buffers->needs_flush =
        buffers->memory_kind == LINK_MEMORY_DEVICE &&
        (setup->device->reorders_nic_writes || setting_get_or_default(SETTING_FORCE_FLUSH));
    buffers->recv_buffers = buffers->data_mapping->mapping.base;
    buffers->send_buffers = buffers->recv_buffers + get_net_recv_bytes(setup->layout);
    buffers->abort_flag = (uint64_t *)control;
    buffers->signals = (uint64_t *)(control + SIGNALS_OFFSET);
    buffers->fifo =
        (struct proxy_fifo_entry *)(control + SIGNALS_OFFSET + setup->layout->signal_bytes);
}

static ferryResult_t allocate_on_device(struct buffer_setup *setup) {
    const struct net_nic *nic = setup->nic;
    struct mapping mapping =
        prepare_mapping(setup->buffers->data_mapping, get_net_buffer_bytes(setup->layout));
    TRY(setup->backend->allocate_rdma_memory(
        setup->backend_state, &mapping, nic && nic->has_dma_buf ? &setup->dma_buf_fd : nullptr));
    ferryResult_t result =
        share_with_random_key(mapping, setup->backend->unmap, &setup->buffers->data_mapping);
    if (result == ferrySuccess) compute_buffer_addresses(setup);
    if (result == ferrySuccess && nic) result = register_regions(setup);
    if (setup->dma_buf_fd < 0) return result;
    close(setup->dma_buf_fd);
    setup->dma_buf_fd = -1;
    return result == ferrySuccess || !setup->buffers->data_mapping ? result
                                                                   : register_regions(setup);
}

static ferryResult_t allocate_on_host(const struct buffer_setup *setup) {
    struct net_buffers *buffers = setup->buffers;
    deregister_regions(buffers);
    mapping_release(buffers->data_mapping);
    buffers->data_mapping = nullptr;
    buffers->memory_kind = LINK_MEMORY_HOST;
    TRY(allocate_pinned_mapping(setup, get_net_buffer_bytes(setup->layout),
                                &buffers->data_mapping));
    compute_buffer_addresses(setup);
    return register_regions(setup);
}

/* Returns nullptr if GPUDirect RDMA can be used. */
static const char *get_gdr_disabled_reason(const struct buffer_setup *setup,
                                           enum distance distance) {
    const struct net_nic *nic = setup->nic;
    if (setup->buffers->memory_kind == LINK_MEMORY_HOST) return "FERRY_LINK_MEMORY is host";
    if (!transport_is_rdma(nic->transport)) return "the transport is TCP";
    if (setup->device->ordinal < 0) return nullptr;
    return get_gpudirect_disabled_reason(
        nic, distance,
        setup->buffers->memory_kind == LINK_MEMORY_AUTO
            ? read_max_distance("NCCL_NET_GDR_LEVEL", DEFAULT_MAX_GPUDIRECT_DISTANCE)
            : DISTANCE_SYSTEM);
}

ferryResult_t net_buffers_open(struct net_buffers *buffers, const struct backend *backend,
                               void *backend_state, const struct device *device,
                               const struct net_layout *layout,
                               const struct nic_affinity *affinity) {
    struct buffer_setup setup = {buffers,       backend, backend_state, device, layout,
                                 affinity->nic, -1};
    if (buffers->data_mapping)
        return buffers->memory_kind == LINK_MEMORY_HOST ? register_regions(&setup)
                                                        : allocate_on_device(&setup);
    enum link_memory requested_kind = buffers->memory_kind =
        setting_get_or_default(SETTING_LINK_MEMORY);
    TRY(allocate_pinned_mapping(&setup, get_proxy_control_bytes(layout),
                                &buffers->control_mapping));
    if (requested_kind == LINK_MEMORY_SHARED) return allocate_on_device(&setup);

    const char *reason = get_gdr_disabled_reason(&setup, affinity->selection.distance);
    if (!reason) {
        buffers->memory_kind = LINK_MEMORY_DEVICE;
        if (allocate_on_device(&setup) != ferrySuccess) reason = ferryGetLastError();
    }
    if (!reason) {
        log_info("rows are transferred directly between %s and the rank's memory%s",
                 affinity->nic->name, buffers->needs_flush ? ", with a flush" : "");
        return ferrySuccess;
    }
    if (requested_kind == LINK_MEMORY_DEVICE)
        return FAIL(ferryUnsupported, "FERRY_LINK_MEMORY is device, but %s", reason);
    if (requested_kind == LINK_MEMORY_AUTO && transport_is_rdma(affinity->nic->transport))
        LOG_WARN_ONCE("rows for %s are staged in host memory, which is slower: %s",
                      affinity->nic->name, reason);
    else
        log_info("rows for %s are staged in host memory: %s", affinity->nic->name, reason);
    return allocate_on_host(&setup);
}

void net_buffers_suspend(struct net_buffers *buffers, const struct backend *backend) {
    deregister_regions(buffers);
    if (buffers->memory_kind != LINK_MEMORY_HOST)
        backend->release_memory(&buffers->data_mapping->mapping);
}

void net_buffers_close(struct net_buffers *buffers) {
    deregister_regions(buffers);
    mapping_release(buffers->data_mapping);
    mapping_release(buffers->control_mapping);
}

struct net_window net_buffers_get_window(const struct net_buffers *buffers,
                                         const struct net_layout *layout, enum window_kind window) {
    if (buffers->window_regions[window]) return net_get_window(buffers->window_regions[window]);
    const struct net_window windows[WINDOW_COUNT] = {
        {(uintptr_t)buffers->recv_buffers, .bytes = get_net_recv_bytes(layout)},
        {(uintptr_t)buffers->abort_flag, .bytes = SIGNALS_OFFSET + layout->signal_bytes},
    };
    return windows[window];
}
