/* The one parameter of every kernel. */
#pragma once
#include "elastic.h"
#include "formats.h"
#include "header.h"
#include "host_status.h"
#include "io.h"
#include "low_latency.h"
#include "placement.h"
#include "quantized_rows.h"
#include "smem_layout.h"
#include "topology_table.h"

/* Fixed when the group is created. */
struct group_constants {
    uint32_t rank, local_rank, local_rank_count;
    uint32_t timeout_ms;
    struct host_status *host_status;
    char *regions[MAX_LOCAL_RANKS]; /* by local rank */
};

struct dispatch_features {
    bool cached_route;     /* an earlier dispatch computed the route table */
    bool unaligned_scales; /* that cannot be moved as whole 16-byte vectors */
    bool padded;           /* segments have padding rows, and args.skipPadding is not set */
    bool applies_weights;  /* in a second launch, which also copies rows for further entries */
};

struct combine_features {
    bool has_bias, sums_weights;
    bool given_weights;    /* any of which may be SKIPPED_WEIGHT_BITS */
    bool unreduced;        /* destinations and forwarders send rows, not sums of rows */
    bool single_reduction; /* the source sums a token's rows in top-k order */
    bool non_bf16;
};

struct schedule {
    bool tiled;            /* several blocks share the histogram */
    bool multi_ring_warps; /* a warp serves several sources' rings */
    bool multi_peer_warps; /* a warp serves several remote sources */
    bool work_stealing;    /* ring warps reduce tokens whenever they are blocked */
    bool batched_send;     /* ring warps send several short rows at a time */
};

/* Only the extended kernels have these, so that they take no registers from any other call. */
struct extended_features {
    bool has_placement;  /* indices name logical experts */
    bool quantizes_rows; /* in combine; row_bytes is then that of a quantised row */
    bool waits_for_rows; /* in combine; see steps/ready_rows.h */
};

/* Whether a combine's rows all use the mailboxes, since only a sending warp may read them. */
HOST_DEVICE_INLINE bool must_send_rows(struct extended_features features) {
    return features.quantizes_rows || features.waits_for_rows;
}

/* Branches that most calls do not take. The fast-path kernels are compiled without them. */
struct kernel_options {
    struct dispatch_features dispatch;
    struct combine_features combine;
    struct schedule schedule;
    struct extended_features extended;
    bool has_masked_ranks;
    bool compact_split; /* the launch uses compact split buffer sets; see region.h */
};

struct chunking {
    struct chunk_layout layout;      /* of this rank's tokens */
    struct chunk_layout pull_layout; /* coarser, for a combine in which no rank uses its mailbox */
    struct chunk_layout layouts_by_policy[MAX_POLICY_SLICE_LOG2 + 1]; /* of any source's tokens */
    struct chunk_layout forwarded_layouts[MAX_POLICY_SLICE_LOG2 + 1]; /* for forwarded rings */
    bool use_evict_first; /* for rows that are used once */
};

struct histogram_plan {
    uint32_t tile_count; /* blocks that share the histogram; 0 if each block computes all of it */
    uint32_t tokens_per_tile;
    uint32_t bitmap_word_count; /* of each bin; a pass counts 32 tokens per word */
};

/* Counts are per block. */
struct warp_roles {
    uint32_t warp_count;
    uint32_t token_warp_count;  /* warps [0, token_warp_count) process this rank's tokens */
    uint32_t ring_warp_count;   /* the last so many serve the rings of source ranks */
    uint32_t notify_warp_count; /* so many wait for the headers */
    uint32_t warps_per_ring, warps_per_ring_reciprocal; /* in the whole grid */
    uint32_t warps_per_remote_src;                      /* likewise */
    uint32_t prefetch_bytes;                            /* of each ring warp */
    bool sends_before_headers;                          /* in combine */
};

/* How a launch ends; see steps/exit.h. */
struct exit_policy {
    bool traps;             /* on a fatal error */
    bool validates_outputs; /* in its last block to exit */
    bool counts_completion; /* in completed_launch_count; requires validates_outputs */
    uint64_t known_failure; /* that the host had seen before the launch */
};

struct kernel_params {
    /* From the call's arguments (src/ops). */
    struct call_header header;
    struct shape shape;
    struct kernel_options options;
    uint32_t launch_kind;
    uint32_t row_bytes; /* as sent */
    uint32_t route_fingerprint;
    uint32_t bin_count; /* of the histogram */
    struct route_table table;
    const char *indices;
    const float *weights;
    union {
        struct count_io count;
        struct dispatch_io dispatch;
        struct combine_io combine;
    };
    struct apply_weights_io apply_weights; /* in addition to its dispatch's I/O */

    /* Derived from those (src/plan/grid.c). */
    struct histogram_plan histogram;
    struct warp_roles roles;
    struct smem_layout smem;
    struct chunking chunking;
    struct low_latency_plan low_latency;

    /* From the group (src/group/launch.c). */
    struct exit_policy exit;
    struct buffer_sets buffer_sets;
    struct group_constants group;
    struct internode_params internode;

    struct placement_io placement; /* from the call's arguments */
    struct elastic_params elastic;
};

HOST_DEVICE_INLINE bool is_internode(const struct kernel_params *params) {
    return params->internode.topology_table;
}

/* Of the caller's rows, biases and tokens in a combine. */
HOST_DEVICE_INLINE uint32_t get_unquantized_row_bytes(const struct kernel_params *params,
                                                      bool quantizes_rows) {
    return quantizes_rows ? 2 * params->header.hidden : params->row_bytes;
}

/* The length of table.base_rows in an internode call. */
HOST_DEVICE_INLINE uint32_t get_internode_base_row_count(const struct kernel_params *params) {
    return (1 + params->internode.remote_src_count) * params->group.local_rank_count *
           params->internode.buckets_per_rank;
}

/* Its maximum in any view of an elastic group. */
HOST_DEVICE_INLINE uint32_t get_internode_base_row_capacity(const struct kernel_params *params) {
    return params->elastic.state
               ? params->elastic.max_ring_count * params->internode.buckets_per_rank
               : get_internode_base_row_count(params);
}

/* They follow table.base_rows. */
HOST_DEVICE_INLINE uint32_t get_saved_count_capacity(const struct kernel_params *params) {
    return params->elastic.state ? 1 + (RECORD_ENTRIES + params->internode.buckets_per_rank) *
                                           params->shape.rank_count
                                 : 0;
}

HOST_DEVICE_INLINE struct saved_counts get_saved_counts(const struct kernel_params *params) {
    uint32_t *first_word = params->table.base_rows + get_internode_base_row_capacity(params);
    struct saved_counts counts = {first_word + 1, first_word};
    return counts;
}

HOST_DEVICE_INLINE uint32_t get_invalid_index_bin(const struct kernel_params *params) {
    return params->bin_count - 1;
}

HOST_DEVICE_INLINE uint32_t get_node_bin(const struct kernel_params *params, uint32_t node) {
    return get_invalid_index_bin(params) - params->internode.node_count + node;
}

HOST_DEVICE_INLINE int64_t load_index(const struct kernel_params *params, uint64_t entry_index) {
    return load_typed_index(params->indices, params->header.index_type, entry_index);
}

/* The weight of an entry that combine leaves out of its sum. It is a NaN, so a caller's weight with
 * these bits can be replaced by another NaN with no effect on any result. */
#define SKIPPED_WEIGHT_BITS 0x7FFFFFFEu

HOST_DEVICE_INLINE bool is_skipped_weight(float weight) {
    return float_to_bits(weight) == SKIPPED_WEIGHT_BITS;
}

/* Applies a combine's args.indices to its args.weights. A finish launch reads the results that its
 * send launch saved. */
HOST_DEVICE_INLINE float load_given_weight(const struct kernel_params *params,
                                           uint32_t entry_index) {
    float weight = params->weights[entry_index];
    if (params->launch_kind == LAUNCH_FINISH) return weight;
    if (params->indices && load_index(params, entry_index) < 0)
        return bits_to_float(SKIPPED_WEIGHT_BITS);
    return is_skipped_weight(weight) ? bits_to_float(SKIPPED_WEIGHT_BITS + 1) : weight;
}

HOST_DEVICE_INLINE bool is_valid_expert(const struct kernel_params *params, int64_t index) {
    return (uint64_t)index < params->shape.expert_count;
}

/* An entry whose counts and indices are not yet computed. */
HOST_DEVICE_INLINE struct topk_entry make_entry(const struct kernel_params *params, int64_t index,
                                                float weight) {
    struct topk_entry entry = {0, INVALID_RANK, 0, 0, 0, 0, weight};
    if (is_valid_expert(params, index)) {
        entry.expert = (uint32_t)index;
        entry.dst_rank = get_dst_rank(&params->shape, entry.expert);
    }
    return entry;
}
