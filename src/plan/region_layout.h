/* The sizes and offsets of a rank's region (kernels/common/region.h) and of its network buffers
 * (kernels/common/wire.h). */
#pragma once
#include "split_capacity.h"

/* All zero in an intranode group. */
struct net_layout {
    struct net_buffer_sets unsplit, split;
    uint32_t buffer_set_count, cached_metadata_count;
    size_t buffer_bytes; /* for one network peer, in one direction */
    /* For all of the rank's network peers together. */
    size_t signal_bytes, all_buffers_bytes; /* the latter in one direction */
    size_t packed_buffers_bytes;
    size_t proxy_fifo_slot_count;
};

struct region_layout {
    struct buffer_sets local, unsplit, split;
    size_t unreduced_ring_bytes; /* replaces unsplit.ring_bytes in an unreduced combine by expert */
    struct split_capacity split_capacity;
    size_t split_inputs; /* offset of the saved inputs of config.splitDepth calls */
    size_t topology_table;
    size_t arena, bytes; /* the arena's offset, and the region's size */
    struct net_layout net;
    /* In an elastic group, the region is private, and ends its buffer sets with the local one.
     * Peers map BANK_COUNT banks instead, each of which is a region up to the split buffer sets. */
    size_t elastic_state, bank_bytes;
};

enum {
    PAGE_BYTES = 64 * 1024, /* the largest in use */
    REGION_UNIT = 2 * 1024 * 1024,
    ARENA_ALIGNMENT = 256,
};

enum { MIN_CONFIG_BYTES = offsetof(ferryConfig_t, faultTolerant) };

/* Validates `given`, which may be NULL, and fills in the defaults that need no device. */
ferryResult_t complete_config(const ferryConfig_t *given, int rank_count, ferryConfig_t *config);

ferryResult_t compute_region_layout(const ferryConfig_t *config, const struct topology *topology,
                                    int rank, struct region_layout *layout);

/* What peers map of a local rank with this config: regions differ only in their arenas. */
size_t get_region_bytes(const struct region_layout *layout, const ferryConfig_t *config);

size_t get_topology_table_bytes(int rank_count, int net_peer_count);

/* [packed buffers] [receive buffers], which network peers write. */
size_t get_net_recv_bytes(const struct net_layout *net);

/* Those and the send buffers, in memory that the NIC can access. */
size_t get_net_buffer_bytes(const struct net_layout *net);

/* [abort flag] [signals] [unflushed signals] [proxy FIFO], in host memory. */
size_t get_proxy_control_bytes(const struct net_layout *net);

/* All three together. */
size_t get_memory_bytes(const struct region_layout *layout);
