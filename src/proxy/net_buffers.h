/* The memory of a rank's network connections, and its registration with the NIC. */
#pragma once
#include "backend/ipc.h"
#include "nic_affinity.h"
#include "plan/region_layout.h"
#include "util/settings.h"

enum window_kind { WINDOW_RECV_BUFFERS, WINDOW_SIGNALS, WINDOW_COUNT };

/* WINDOW_SIGNALS starts with the abort flag, and has the signals at this offset. It is in host
 * memory, since the proxy stores to it. */
enum { SIGNALS_OFFSET = PAGE_BYTES };

struct net_buffers {
    enum link_memory memory_kind;
    bool needs_flush; /* the GPU could see a signal before the rows that the NIC has written */
    struct shared_mapping *data_mapping, *control_mapping;
    char *recv_buffers, *send_buffers;
    uint64_t *signals;
    uint64_t *abort_flag; /* where peers write a failure */
    struct proxy_fifo_entry *fifo;
    struct memory_region *window_regions[WINDOW_COUNT], *send_region;
};

/* With LINK_MEMORY_SHARED, `affinity` has no NIC. Call net_buffers_close even on failure.
 * Suspended buffers are opened again at the same addresses. */
ferryResult_t net_buffers_open(struct net_buffers *buffers, const struct backend *backend,
                               void *backend_state, const struct device *device,
                               const struct net_layout *layout,
                               const struct nic_affinity *affinity);
void net_buffers_close(struct net_buffers *buffers);

/* Deregisters the buffers, and releases those in GPU memory. */
void net_buffers_suspend(struct net_buffers *buffers, const struct backend *backend);

struct net_window net_buffers_get_window(const struct net_buffers *buffers,
                                         const struct net_layout *layout, enum window_kind window);
