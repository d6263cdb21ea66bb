/* An internode group, as one rank's kernels see it.
 *
 * The ranks of a node have local ranks in rank order. On every other node a source rank has one
 * forwarder, and is connected to that rank alone; for the forwarder it is a remote source. So each
 * node has one ingress rank for every source, which is the source itself or its forwarder. An
 * ingress rank serves itself, and then its remote sources. Within a node, ingress and destination
 * ranks follow the intranode protocol.
 *
 * A masked rank is on no node: it has no tokens, and indices of its experts count as -1. A group
 * with one runs the internode kernels even on one node, since ranks and local ranks then differ. */
#pragma once
#include "smem_layout.h"
#include "wire.h"

enum { INVALID_NODE = UINT16_MAX };

/* Of any rank. */
struct __attribute__((aligned(8))) rank_location {
    uint16_t node;
    uint16_t net_peer;         /* this rank's forwarder on that node */
    uint16_t served_src_index; /* among the sources of its ingress rank on this node */
    uint8_t ingress_rank;      /* as a local rank */
    uint8_t local_rank;        /* on its own node */
};

/* Remote sources come first, so network peer i is served source 1 + i. */
struct __attribute__((aligned(16))) net_peer {
    char *send_buffer;
    uint16_t rank, node;
    /* That node's part of ranks_by_node; empty unless the peer forwards for this rank. */
    uint16_t first_rank_index, node_rank_count;
};

/* Sets the offsets of the table's other arrays from smem->net_peers. */
HOST_DEVICE_INLINE void set_topology_table_offsets(struct smem_layout *smem,
                                                   uint32_t net_peer_count, uint32_t rank_count) {
    smem->rank_locations = smem->net_peers + net_peer_count * sizeof(struct net_peer);
    smem->ranks_by_node = smem->rank_locations + rank_count * sizeof(struct rank_location);
}

HOST_DEVICE_INLINE uint32_t compute_warps_per_remote_src(uint32_t grid_ring_warp_count,
                                                         uint32_t remote_src_count) {
    return remote_src_count ? max_u32(grid_ring_warp_count / remote_src_count, 1) : 0;
}

/* A count record is what a source tells one destination: these words, then from RECORD_ENTRIES on
 * the entries for each of that rank's experts. */
enum count_record_word {
    RECORD_BATCH,
    RECORD_CAPACITY,
    RECORD_MAX_ROWS,
    RECORD_NODE_TOKENS,
    RECORD_RANK_TOKENS,
    RECORD_MULTI_ENTRY_TOKENS
};
enum { RECORD_ENTRIES = RECORD_MULTI_ENTRY_TOKENS + 1 };

/* RECORD_BATCH is the token count, above so many bits of chunk policy and this flag. */
enum { RECORD_POLICY_BITS = 5, RECORD_HAS_INVALID_INDEX = 1 << 4 };

/* The internode part of a route table. A node token is a token counted once per destination node.
 */
struct internode_table {
    uint32_t *node_token_indices;  /* [token, topk] of each entry's node token */
    uint32_t *node_token_sources;  /* the token of each node token, node by node */
    uint32_t *node_token_offsets;  /* [network peer] into node_token_sources */
    uint32_t *remote_token_counts; /* [remote source] */
    char *cached_metadata;         /* [remote source, cached_metadata_count] */
};

struct internode_params {
    /* [network peers] [a rank_location per rank] [ranks_by_node]. Each block copies it to shared
     * memory. NULL in an intranode group. */
    const char *topology_table;
    uint32_t topology_table_bytes;
    uint32_t node, node_count, first_rank_index; /* of this node in ranks_by_node */
    uint32_t net_peer_count, remote_src_count, remote_src_reciprocal;
    uint32_t cached_metadata_count; /* of each remote source, in a route table */

    char *recv_buffers, *packed_buffers;
    uint64_t buffer_bytes; /* of each network peer */
    uint64_t *signals;
    struct proxy_fifo_entry *proxy_fifo;
    uint32_t proxy_fifo_mask;
    uint32_t buffer_set_count; /* of each network peer */
    struct net_buffer_sets buffer_sets;

    /* The rest depends on the call. */
    uint32_t digest;            /* of the header words that ranks must agree on */
    uint32_t max_local_experts; /* of any rank */
    uint32_t buckets_per_rank;  /* max_local_experts by expert, 1 by rank */
    uint32_t record_word_count, record_words_reciprocal;
    uint32_t metadata_per_chunk_log2;
    uint32_t packed_slot_count; /* rows in a ring of packed rows */
    struct internode_table table;
};
