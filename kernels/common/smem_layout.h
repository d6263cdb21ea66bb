/* The arrays in a block's shared memory. src/plan/smem_plan.c gives each its size. */
#pragma once
#include "portable.h"

/* X(element type, name). In an internode call a rank computes only its own row offsets, so arrays
 * by destination rank or by expert hold only its own part. */
// clang-format off
#define SMEM_ARRAYS(X)                                                                             \
    X(struct ring_cursor, ring_cursors)   /* [source], if a warp serves several rings */           \
    X(uint32_t, rank_token_counts)        /* [destination, source]. Combine: table.sent_counts */  \
    X(uint32_t, multi_entry_token_counts) /* [source] on this rank */                              \
    X(uint32_t, required_capacities)      /* [destination] */                                      \
    X(uint32_t, recv_record_offsets)      /* [source] this rank's records of lower sources */      \
    X(uint32_t, expert_totals)            /* [expert] entries of all ranks */                      \
    X(uint32_t, lower_rank_counts)        /* [expert] entries of ranks below this one */           \
    X(uint32_t, src_offsets)              /* [local expert, source] entries of lower sources */    \
    X(uint32_t, segment_offsets)          /* [destination, source] or [expert]: the first row */   \
    X(uint32_t, base_rows)                /* as in the route table; not in intranode dispatch */   \
    X(uint32_t, histogram)                /* see steps/histogram.h; zero on entry */               \
    X(struct work_queue, work_queue)      /* at the same offset */                                 \
    X(struct packed_entry, entries)       /* of one pass of the histogram */                       \
    X(char, staging_buffers)              /* [warp] */                                             \
    /* The rest are for internode calls. The first three are the topology table. */               \
    X(struct net_peer, net_peers)                                                                  \
    X(struct rank_location, rank_locations)                                                        \
    X(uint16_t, ranks_by_node)                                                                     \
    X(struct ring_cursor, remote_src_cursors)                                                      \
    X(uint32_t, count_records)       /* [word, source]; the counts and src_offsets lie in it */    \
    X(uint32_t, sent_counts)         /* [bin]. Combine: node tokens by [network peer] */           \
    X(uint32_t, node_token_offsets)  /* [node] */                                                  \
    X(struct count_summary, count_summary)                                                         \
    X(uint32_t, latest_signals)      /* [network peer, channel]; zero on entry */                  \
    X(uint32_t, resent_chunk_counts) /* [network peer]; zero on entry */
// clang-format on

/* Offsets in bytes. The local ranks' headers are at offset 0. */
struct smem_layout {
#define DECLARE_SMEM_OFFSET(type, name) uint32_t name;
    SMEM_ARRAYS(DECLARE_SMEM_OFFSET)
    uint32_t zeroed_bytes;  /* from `histogram` on */
    uint32_t staging_bytes; /* of each warp */
};

/* A warp's position in one source's ring. */
struct __attribute__((aligned(16))) ring_cursor {
    uint32_t src_rank;
    uint32_t first_index, chunk_policy; /* as in the source's recv_summary */
    uint32_t next, end;                 /* chunks */
    uint32_t range_log2;                /* chunks that the warp handles at once */
    union {
        uint32_t sent_range_mask;     /* of a mailbox ring; see steps/ready_rows.h */
        uint32_t counted_token_count; /* of a network ring; see internode/packed_rows.h */
    };
    uint32_t counted_row_count;
};

/* Distributes a combine's work items among a block's warps. */
struct work_queue {
    uint32_t claimed_count;
    uint32_t is_ready; /* the headers are in shared memory */
};

/* What a destination rank concludes from the count records of all sources. */
struct count_summary {
    uint64_t overflow; /* of the whole group, once every node's overflow status has arrived */
    bool may_overflow, is_pushed;
};
