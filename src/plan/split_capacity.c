/* See split_capacity.h. */
#include "split_capacity.h"

#include <sys/param.h>

#include "chunking.h"
#include "util/settings.h"

enum {
    /* The maximum that aligning its payload, scales and header adds to a chunk in dispatch. */
    MAX_CHUNK_PADDING = 6 * LINE_BYTES,
    /* On fewer nodes, whole-batch rings take little memory, and they need no credits. */
    MIN_COMPACT_NODE_COUNT = 3,
};

uint64_t compute_split_slot_count(const ferryConfig_t *config) {
    uint64_t required_count = (uint64_t)config->splitTokens
                              << compute_max_slice_count_log2(config->splitRowBytes);
    uint64_t small_batch_count =
        min_u32(config->splitTokens << MAX_POLICY_SLICE_LOG2, MAX_SMALL_BATCH_SLICES);
    return MAX(required_count, small_batch_count);
}

static size_t get_row_pitch(const ferryConfig_t *config) {
    return align_u64(config->splitRowBytes, LINE_BYTES);
}

/* A tighter bound on what an internode batch's chunks take beyond its rows: dispatch has the larger
 * padding, but combine has the most chunks. */
static size_t compute_compact_padding_bytes(const ferryConfig_t *config) {
    enum {
        DISPATCH_SLICE_BYTES = 4096,              /* chunking.c accepts these in every format */
        MAX_SLICE_ALIGNMENT = 4 * LINE_BYTES,     /* of ferryQuantizeFp8Ue8m0 */
        MAX_HEADER_PADDING = 2 * LINE_BYTES + 16, /* of a chunk that is a whole row */
    };
    size_t token_count = config->splitTokens,
           metadata_bytes = get_metadata_bytes(config->splitTopk);
    uint32_t slice_count_log2 = ceil_log2(howmany(config->splitRowBytes, DISPATCH_SLICE_BYTES));
    size_t chunk_padding = slice_count_log2
                               ? MAX_CHUNK_PADDING
                               : align_u64(config->splitRowBytes, MAX_SLICE_ALIGNMENT) -
                                     get_row_pitch(config) + MAX_HEADER_PADDING;
    size_t dispatch_bytes = (token_count << slice_count_log2) * (metadata_bytes + chunk_padding);
    size_t small_dispatch_bytes =
        (MIN(token_count << MAX_POLICY_SLICE_LOG2, MAX_SMALL_BATCH_SLICES) >>
         INTERNODE_DISPATCH_COARSENING_LOG2) *
        (metadata_bytes + MAX_CHUNK_PADDING);
    size_t combine_bytes = compute_split_slot_count(config) * (LINE_BYTES + WEIGHTS_BYTES);
    return MAX(MAX(dispatch_bytes, small_dispatch_bytes), combine_bytes);
}

/* Of a ring that holds a whole batch, with rows_per_token rows of each token. */
static size_t compute_split_ring_bytes(const ferryConfig_t *config, size_t rows_per_token,
                                       bool is_compact) {
    size_t padding_bytes = is_compact
                               ? compute_compact_padding_bytes(config)
                               : compute_split_slot_count(config) *
                                     (get_metadata_bytes(config->splitTopk) + MAX_CHUNK_PADDING);
    return align_u64(config->splitTokens * rows_per_token * get_row_pitch(config) + padding_bytes,
                     LINE_BYTES);
}

/* A ring holds a row per token, and those of one source together a row per top-k entry. */
size_t compute_split_mailbox_bytes(const ferryConfig_t *config, size_t local_rank_count,
                                   bool is_compact) {
    return compute_split_ring_bytes(config, howmany(config->splitTopk, local_rank_count),
                                    is_compact);
}

static size_t compute_split_input_bytes(const ferryConfig_t *config) {
    size_t token_bytes =
        2 * align_u64(config->splitRowBytes, 16) + config->splitTopk * sizeof(float);
    return align_u64(config->splitTokens * token_bytes, LINE_BYTES);
}

/* An automatic group also saves a dispatch's inputs (kernels/common/saved_inputs.h). Where a
 * combine has 2 rows per token and 4 bytes per entry, those have at most 4 rows and 12 bytes. */
size_t compute_split_input_stride(const ferryConfig_t *config,
                                  const struct split_capacity *capacity) {
    enum { MAX_PLACEMENT_BYTES = 2 * FERRY_MAX_EXPERTS * sizeof(uint32_t) };
    if (config->elasticity != ferryElasticAutomatic) return capacity->input_bytes;
    return 3 * capacity->input_bytes + MAX_PLACEMENT_BYTES + LINE_BYTES;
}

bool fits_net_chunk(const ferryConfig_t *config) {
    return config->splitTopk * get_row_pitch(config) < MAX_NET_CHUNK_BYTES;
}

static size_t compute_packed_token_bytes(const ferryConfig_t *config) {
    return config->splitTopk * (size_t)get_packed_row_stride(config->splitRowBytes, WEIGHTS_BYTES);
}

/* Whether a proxy_op can describe every chunk of packed rows. */
static bool fits_packed_op(const ferryConfig_t *config) {
    return compute_packed_token_bytes(config) <= MAX_NET_CHUNK_BYTES &&
           2 * ceil_log2(config->splitTokens) + ceil_log2(config->splitTopk) <= 32;
}

/* A quarter more than even routing sends on a connection, so that a warp seldom waits for space. */
static size_t compute_compact_net_ring_bytes(const ferryConfig_t *config, size_t node_count) {
    size_t packed_token_count = howmany((size_t)config->splitTokens * 5, 4 * node_count);
    return MAX(packed_token_count * compute_packed_token_bytes(config),
               compute_split_ring_bytes(config, 1, true));
}

/* With LINK_MEMORY_SHARED no proxy copies the rows, so they cannot be packed. */
static bool uses_compact_sets(const ferryConfig_t *config, const struct topology *topology) {
    return config->splitDepth && get_planned_node_count(topology) >= MIN_COMPACT_NODE_COUNT &&
           fits_packed_op(config) &&
           setting_get_or_default(SETTING_LINK_MEMORY) != LINK_MEMORY_SHARED;
}

struct split_capacity compute_split_capacity(const ferryConfig_t *config,
                                             const struct topology *topology) {
    size_t local_rank_count = is_elastic_topology(topology) ? topology->limits.node_size
                                                            : get_max_local_rank_count(topology);
    bool is_compact = uses_compact_sets(config, topology),
         crosses_network = get_planned_node_count(topology) > 1;
    size_t ring_bytes = compute_split_mailbox_bytes(config, local_rank_count, is_compact),
           expanded_ring_bytes = compute_split_ring_bytes(config, config->splitTopk, is_compact);
    return (struct split_capacity){
        .slot_count = compute_split_slot_count(config),
        .ring_bytes = ring_bytes,
        .expanded_bytes = crosses_network ? expanded_ring_bytes : local_rank_count * ring_bytes,
        .input_bytes = compute_split_input_bytes(config),
        .net_ring_bytes =
            is_compact ? compute_compact_net_ring_bytes(config, get_planned_node_count(topology))
                       : expanded_ring_bytes,
        .packed_bytes = is_compact ? config->splitTokens * compute_packed_token_bytes(config) : 0,
        .crosses_network = crosses_network,
        .is_compact = is_compact,
    };
}

static bool fits_compact_net_buffers(const ferryConfig_t *batch,
                                     const struct split_capacity *capacity) {
    return fits_packed_op(batch) && compute_packed_token_bytes(batch) <= capacity->net_ring_bytes &&
           compute_split_ring_bytes(batch, 1, true) <= capacity->net_ring_bytes &&
           batch->splitTokens * compute_packed_token_bytes(batch) <= capacity->packed_bytes;
}

/* Whether a group with the split limits of `batch` would need no more than this one has. */
static bool fits_split_capacity(const ferryConfig_t *batch, const struct split_capacity *capacity) {
    bool is_compact = capacity->is_compact;
    return compute_split_slot_count(batch) <= capacity->slot_count &&
           compute_split_ring_bytes(batch, 1, is_compact) <= capacity->ring_bytes &&
           compute_split_ring_bytes(batch, batch->splitTopk, is_compact) <=
               capacity->expanded_bytes &&
           compute_split_input_bytes(batch) <= capacity->input_bytes &&
           (!capacity->crosses_network || fits_net_chunk(batch)) &&
           (!is_compact || fits_compact_net_buffers(batch, capacity));
}

uint32_t compute_max_split_tokens(const ferryConfig_t *config,
                                  const struct split_capacity *capacity, int topk,
                                  size_t row_bytes) {
    if (topk <= config->splitTopk && row_bytes <= config->splitRowBytes) return config->splitTokens;
    ferryConfig_t batch = {.splitTopk = topk, .splitRowBytes = row_bytes};
    int low = 0, high = config->splitTokens;
    while (low < high) {
        batch.splitTokens = (low + high + 1) / 2;
        if (fits_split_capacity(&batch, capacity))
            low = batch.splitTokens;
        else
            high = batch.splitTokens - 1;
    }
    return low;
}
