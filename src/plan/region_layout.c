/* See region_layout.h. */
#include "region_layout.h"

#include "defaults.h"
#include "elastic_limits.h"
#include "util/check.h"
#include "util/settings.h"

enum {
    KIB = 1024,
    MIB = KIB * KIB,
    MIN_RING_BYTES = 16 * KIB,
    RING_BYTES_PER_SLOT = 512,
    MAX_SPLIT_SLOTS = 1 << 26,
};

static const size_t max_region_bytes = (size_t)REGION_OFFSET_UNIT << 32;

static uint32_t compute_ring_bytes_log2(const ferryConfig_t *config,
                                        const struct topology *topology) {
    if (config->mailboxBytes) return ceil_log2(config->mailboxBytes / 2 + 1); /* rounds down */
    return compute_default_ring_bytes_log2(topology->rank_count, needs_topology_table(topology));
}

/* An unreduced chunk has space for topk rows, but fills little of it. On one node the default rings
 * are then larger, to keep NVLink busy; across nodes the network is the bottleneck. */
static size_t compute_unreduced_ring_bytes(const ferryConfig_t *config,
                                           const struct topology *topology) {
    enum { EXPANSION_FACTOR = 4 };
    size_t ring_bytes = (size_t)1 << compute_ring_bytes_log2(config, topology);
    return config->mailboxBytes || needs_topology_table(topology) ? ring_bytes
                                                                  : EXPANSION_FACTOR * ring_bytes;
}

/* Together they hold a decode batch, which then waits for no credit. */
static uint32_t compute_net_ring_bytes_log2(const ferryConfig_t *config,
                                            const struct topology *topology) {
    if (config->mailboxBytes) return compute_ring_bytes_log2(config, topology);
    return ceil_log2(min_u32(
        max_u32(16 * MIB >> ceil_log2(get_planned_node_count(topology) - 1), 128 * KIB), 4 * MIB));
}

static ferryResult_t validate_split_limits(ferryConfig_t *config, int rank_count) {
    TRY(check_range("config.splitDepth", config->splitDepth, 0, FERRY_MAX_SPLIT_DEPTH));
    if (!config->splitDepth) {
        config->splitTokens = config->splitTopk = config->splitRowBytes = 0;
        return ferrySuccess;
    }
    TRY(check_range("config.splitTokens", config->splitTokens, 1, FERRY_MAX_TOKENS));
    TRY(check_range("config.splitTopk", config->splitTopk, 1, FERRY_MAX_TOPK));
    TRY(check_range("config.splitRowBytes", config->splitRowBytes, 16, FERRY_MAX_ROW_BYTES));
    REQUIRE(compute_split_slot_count(config) * rank_count <= MAX_SPLIT_SLOTS,
            "config.splitTokens=%d rows of config.splitRowBytes=%zu on %d ranks exceed the limit "
            "of 64 GiB",
            config->splitTokens, config->splitRowBytes, rank_count);
    return ferrySuccess;
}

static ferryResult_t validate_elasticity(ferryConfig_t *config, int rank_count) {
    TRY(check_range("config.elasticity", config->elasticity, ferryElasticNone,
                    ferryElasticAutomatic));
    if (!config->elasticity) {
        REQUIRE(!config->maxRanks && !config->maxNodes,
                "config.maxRanks and config.maxNodes need config.elasticity");
        return ferrySuccess;
    }
    config->faultTolerant = true;
    if (!config->maxRanks) config->maxRanks = rank_count;
    TRY(check_range("config.maxRanks", config->maxRanks, rank_count, MAX_RANKS));
    return check_range("config.maxNodes", config->maxNodes, 0, config->maxRanks);
}

ferryResult_t complete_config(const ferryConfig_t *given, int rank_count, ferryConfig_t *config) {
    *config = (ferryConfig_t){};
    if (given) TRY(copy_struct("config", given, MIN_CONFIG_BYTES, config, sizeof *config));
    config->size = sizeof *config;
    TRY(check_range("ranks", rank_count, 1, MAX_RANKS));
    TRY(check_range("config.backend", config->backend, ferryBackendAuto, ferryBackendHost));
    TRY(check_range("config.sms", config->sms, 0, MAX_BLOCKS));
    TRY(check_range("config.timeoutMs", config->timeoutMs, 0, INT32_MAX));
    TRY(check_range("config.arenaBytes", config->arenaBytes, 0, max_region_bytes));
    TRY(validate_elasticity(config, rank_count));
    TRY(validate_split_limits(config, max_u32(rank_count, config->maxRanks)));
    if (config->mailboxBytes)
        TRY(check_range("config.mailboxBytes", config->mailboxBytes, MIN_RING_BYTES,
                        (int64_t)256 * MIB));
    if (!config->timeoutMs) config->timeoutMs = setting_get_or_default(SETTING_TIMEOUT_MS);
    config->nodeId = nullptr; /* the caller's string may not outlive the call */
    return ferrySuccess;
}

/* The lengths of a buffer set's arrays. */
struct buffer_set_size {
    size_t local_rank_count, ring_count, bin_count, record_word_count, offset_count, signal_count;
    size_t forwarded_ring_count; /* in addition to ring_count */
    size_t src_ring_count;       /* of each served source */
};

static size_t get_max_local_experts(const struct topology *topology) {
    return (FERRY_MAX_EXPERTS + topology->rank_count - 1) / topology->rank_count;
}

/* The same for all ranks of a node: that of local rank 0, which has the most remote sources. */
static struct buffer_set_size compute_buffer_set_size(const struct topology *topology, int node) {
    size_t rank_count = topology->rank_count,
           local_rank_count = get_node_rank_count(topology, node);
    struct buffer_set_size size = {local_rank_count, rank_count,
                                   .bin_count = 2 * rank_count + FERRY_MAX_EXPERTS +
                                                get_planned_node_count(topology) + 1};
    if (!needs_topology_table(topology)) return size;
    size_t remote_src_count = is_elastic_topology(topology)
                                  ? compute_peer_capacities(topology, node).remote_src_count
                                  : get_max_remote_src_count(topology, node);
    size.src_ring_count = max_u32(local_rank_count, topology->limits.node_size);
    size.ring_count = max_u32((1 + remote_src_count) * size.src_ring_count, rank_count);
    size.record_word_count = rank_count * (RECORD_ENTRIES + get_max_local_experts(topology));
    size.offset_count = size.ring_count * get_max_local_experts(topology);
    size.signal_count = (remote_src_count + topology->node_count) * (size_t)CHANNEL_COUNT;
    return size;
}

static size_t get_flag_array_bytes(size_t flag_count) {
    return align_u64(flag_count * sizeof(uint64_t), LINE_BYTES);
}

/* Completes buffer sets whose count and ring size are given, and advances *end past them. */
static struct buffer_sets reserve_buffer_sets(struct buffer_sets sets, struct buffer_set_size size,
                                              size_t *end) {
    size_t slot_count =
        size.ring_count * sets.ring_slot_count + size.forwarded_ring_count * FORWARDED_SLOT_COUNT;
    sets.offset = align_u64(*end, LINE_BYTES);
    sets.tile_bytes = get_flag_array_bytes(1 + size.bin_count);
    sets.tiles = size.local_rank_count * sizeof(struct peer_control_block);
    sets.count_records = sets.tiles + (size_t)MAX_TILES * sets.tile_bytes;
    sets.offset_replies = sets.count_records + get_flag_array_bytes(size.record_word_count);
    sets.signals = sets.offset_replies + get_flag_array_bytes(size.offset_count);
    sets.full_flags = sets.signals + get_flag_array_bytes(size.signal_count);
    sets.free_flags = sets.full_flags + get_flag_array_bytes(slot_count);
    sets.weights = sets.free_flags + get_flag_array_bytes(slot_count);
    sets.rings = sets.weights + slot_count * WEIGHTS_BYTES;
    size_t in_band_bytes = size.local_rank_count * sets.in_band_src_bytes;
    sets.in_band = sets.rings + size.ring_count * sets.ring_bytes +
                   size.forwarded_ring_count * FORWARDED_RING_BYTES +
                   align_u64(in_band_bytes / sizeof(struct vector), LINE_BYTES); /* escape bytes */
    sets.stride = sets.in_band + in_band_bytes;
    *end = sets.offset + sets.count * sets.stride;
    return sets;
}

static struct net_buffer_sets reserve_net_buffer_sets(struct net_buffer_sets sets,
                                                      size_t notify_bytes, size_t ring_bytes,
                                                      size_t count, size_t *end) {
    sets.offset = *end;
    sets.ring_bytes = ring_bytes;
    sets.channels[CHANNEL_NOTIFY] = ring_bytes;
    sets.channels[CHANNEL_OVERFLOW_STATUS] = ring_bytes + notify_bytes;
    sets.channels[CHANNEL_METADATA] = sets.channels[CHANNEL_OVERFLOW_STATUS] + LINE_BYTES;
    sets.stride = align_u64(sets.channels[CHANNEL_METADATA] +
                                ((size_t)METADATA_CHUNK_BYTES << sets.metadata_slot_count_log2),
                            (size_t)4 * KIB);
    *end += count * sets.stride;
    return sets;
}

static struct net_layout compute_net_layout(const ferryConfig_t *config,
                                            const struct topology *topology,
                                            const struct split_capacity *split_capacity,
                                            size_t count) {
    enum { MAX_SLOTS = 1024, TYPICAL_ROW_BYTES_LOG2 = 14, ROWS_TO_METADATA_RATIO_LOG2 = 4 };
    size_t max_local_ranks = is_elastic_topology(topology)
                                 ? compute_peer_limits(topology).local_rank_count
                                 : get_max_local_rank_count(topology);
    size_t record_bytes = (RECORD_ENTRIES + get_max_local_experts(topology)) * sizeof(uint32_t);
    size_t notify_bytes =
        align_u64(NOTIFY_HEADER_BYTES + max_local_ranks * record_bytes, LINE_BYTES);

    struct net_buffer_sets unsplit = {.ring_bytes_log2 =
                                          compute_net_ring_bytes_log2(config, topology)};
    uint32_t ring_bytes = 1u << unsplit.ring_bytes_log2;
    unsplit.ring_slot_count = min_u32(ring_bytes / RING_BYTES_PER_SLOT, MAX_SLOTS);
    unsplit.metadata_slot_count_log2 =
        ceil_log2(max_u32(ring_bytes / METADATA_CHUNK_BYTES >> ROWS_TO_METADATA_RATIO_LOG2, 2));
    struct net_buffer_sets split = {.packed_bytes = split_capacity->packed_bytes,
                                    .first_index = 2,
                                    .ring_slot_count = compute_split_slot_count(config)};
    size_t split_count = 2 * (size_t)config->splitDepth;

    struct net_layout net = {.buffer_set_count = 2 + split_count};
    net.unsplit = reserve_net_buffer_sets(unsplit, notify_bytes, ring_bytes, 2, &net.buffer_bytes);
    net.split = reserve_net_buffer_sets(split, notify_bytes, split_capacity->net_ring_bytes,
                                        split_count, &net.buffer_bytes);
    net.cached_metadata_count =
        max_u32(min_u32(ring_bytes >> TYPICAL_ROW_BYTES_LOG2, MAX_SLOTS), config->splitTokens);
    net.signal_bytes = align_u64(
        get_signal_index(count, net.buffer_set_count, 0, 0) * sizeof(uint64_t), PAGE_BYTES);
    net.packed_buffers_bytes = align_u64(split_count * split.packed_bytes, PAGE_BYTES);
    net.all_buffers_bytes = align_u64(count * net.buffer_bytes, PAGE_BYTES);
    size_t ops_per_peer = 2 * (2 * unsplit.ring_slot_count +
                               (1u << unsplit.metadata_slot_count_log2) + CHANNEL_COUNT) +
                          split_count * (split.ring_slot_count + CHANNEL_COUNT);
    net.proxy_fifo_slot_count = (size_t)1 << ceil_log2(count * ops_per_peer);
    return net;
}

static size_t compute_arena_end(const struct region_layout *layout, const ferryConfig_t *config) {
    return align_u64(layout->arena + align_u64(config->arenaBytes, ARENA_ALIGNMENT), REGION_UNIT);
}

size_t get_region_bytes(const struct region_layout *layout, const ferryConfig_t *config) {
    return layout->bank_bytes ? BANK_COUNT * layout->bank_bytes : compute_arena_end(layout, config);
}

size_t get_topology_table_bytes(int rank_count, int net_peer_count) {
    return align_u64(net_peer_count * sizeof(struct net_peer) +
                         rank_count * (sizeof(struct rank_location) + sizeof(uint16_t)),
                     16);
}

static int count_net_peers(const struct topology *topology, int rank) {
    if (is_elastic_topology(topology))
        return compute_peer_capacities(topology, topology->node_by_rank[rank]).net_peer_count;
    struct net_peer_list peers;
    find_net_peers(topology, rank, &peers);
    return peers.count;
}

ferryResult_t compute_region_layout(const ferryConfig_t *config, const struct topology *topology,
                                    int rank, struct region_layout *layout) {
    struct buffer_set_size size = compute_buffer_set_size(topology, topology->node_by_rank[rank]);
    struct buffer_sets unsplit = {.count = 2, .max_tokens = FERRY_MAX_TOKENS};
    unsplit.ring_bytes_log2 = compute_ring_bytes_log2(config, topology);
    unsplit.ring_slot_count = (1u << unsplit.ring_bytes_log2) / RING_BYTES_PER_SLOT;

    struct split_capacity split_capacity = compute_split_capacity(config, topology);
    struct buffer_sets split = {.count = 2 * config->splitDepth};
    split.ring_slot_count = compute_split_slot_count(config);
    split.ring_bytes =
        compute_split_mailbox_bytes(config, size.local_rank_count, split_capacity.is_compact);
    /* Fewer local ranks divide the same bytes, and round their rings down to whole lines. */
    if (is_elastic_topology(topology)) split.ring_bytes = split_capacity.ring_bytes + LINE_BYTES;

    *layout = (struct region_layout){.split_capacity = split_capacity,
                                     .topology_table = sizeof(struct control_block)};
    size_t end = layout->topology_table;
    if (needs_topology_table(topology)) {
        REQUIRE(get_planned_node_count(topology) == 1 || fits_net_chunk(config),
                "config.splitTopk=%d rows of config.splitRowBytes=%zu must be under 16 MiB across "
                "nodes",
                config->splitTopk, config->splitRowBytes);
        layout->net =
            compute_net_layout(config, topology, &split_capacity, count_net_peers(topology, rank));
        /* The same for all local ranks. */
        end += get_topology_table_bytes(topology->rank_count, topology->rank_count);
    } else {
        unsplit.in_band_src_bytes = compute_in_band_src_bytes(topology->rank_count);
        split.in_band_src_bytes = split.ring_bytes < unsplit.in_band_src_bytes
                                      ? split.ring_bytes
                                      : unsplit.in_band_src_bytes;
    }
    layout->local =
        reserve_buffer_sets((struct buffer_sets){.count = 1},
                            (struct buffer_set_size){.bin_count = size.bin_count}, &end);
    layout->unreduced_ring_bytes = unsplit.ring_bytes =
        compute_unreduced_ring_bytes(config, topology);
    layout->unsplit = reserve_buffer_sets(unsplit, size, &end);
    layout->unsplit.ring_bytes = 1ull << unsplit.ring_bytes_log2;
    if (layout->split_capacity.is_compact) {
        size.forwarded_ring_count = size.ring_count - size.local_rank_count;
        size.ring_count = size.src_ring_count;
    }
    layout->split = reserve_buffer_sets(split, size, &end);
    if (is_elastic_topology(topology)) {
        layout->bank_bytes = align_u64(end, REGION_UNIT);
        layout->elastic_state = layout->unsplit.offset;
        end = layout->elastic_state + sizeof(struct elastic_state);
    }
    layout->split_inputs = align_u64(end, LINE_BYTES);
    end = layout->split_inputs +
          config->splitDepth * compute_split_input_stride(config, &split_capacity);
    layout->arena = align_u64(end, (size_t)4 * KIB);
    layout->bytes = compute_arena_end(layout, config);
    REQUIRE(layout->bytes <= max_region_bytes && layout->net.all_buffers_bytes <= max_region_bytes,
            "config.arenaBytes, mailboxes and split slots come to %zu bytes; the limit is 64 GiB",
            get_memory_bytes(layout));
    return ferrySuccess;
}

size_t get_net_recv_bytes(const struct net_layout *net) {
    return net->packed_buffers_bytes + net->all_buffers_bytes;
}

size_t get_net_buffer_bytes(const struct net_layout *net) {
    return align_u64(get_net_recv_bytes(net) + net->all_buffers_bytes, REGION_UNIT);
}

size_t get_proxy_control_bytes(const struct net_layout *net) {
    return PAGE_BYTES + net->signal_bytes +
           net->proxy_fifo_slot_count * sizeof(struct proxy_fifo_entry);
}

size_t get_memory_bytes(const struct region_layout *layout) {
    const struct net_layout *net = &layout->net;
    return layout->bytes + BANK_COUNT * layout->bank_bytes +
           (net->all_buffers_bytes ? get_net_buffer_bytes(net) + get_proxy_control_bytes(net) : 0);
}

ferryResult_t ferryGroupGetBytesOnNodes(const ferryConfig_t *given, int nodes, int nodeRanks,
                                        size_t *bytes) {
    TRY(check_not_null("bytes", bytes));
    TRY(check_range("nodeRanks", nodeRanks, 1, MAX_LOCAL_RANKS));
    TRY(check_range("nodes", nodes, 1, MAX_RANKS / nodeRanks));
    ferryConfig_t config;
    struct topology topology;
    struct region_layout layout;
    TRY(complete_config(given, nodes * nodeRanks, &config));
    build_uniform_topology(&topology, nodes, nodeRanks);
    if (config.elasticity) {
        topology.rank_count = config.maxRanks;
        for (int rank = nodes * nodeRanks; rank < config.maxRanks; rank++)
            add_rank(&topology.masked, rank);
        set_topology_limits(&topology, &config);
    }
    TRY(compute_region_layout(&config, &topology, 0, &layout));
    *bytes = get_memory_bytes(&layout);
    return ferrySuccess;
}

ferryResult_t ferryGroupGetBytes(const ferryConfig_t *config, int rank_count, size_t *bytes) {
    TRY(check_range("ranks", rank_count, 1, MAX_LOCAL_RANKS));
    return ferryGroupGetBytesOnNodes(config, 1, rank_count, bytes);
}
