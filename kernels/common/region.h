/* A rank's peer-visible memory:
 *
 *   [control block] [local buffer set] [unsplit buffer sets] [split buffer sets]
 *   [inputs of split combines] [arena]
 *
 * Peers signal by storing a flag: a 64-bit word with their call's epoch and a 32-bit value. Flags
 * are never cleared between calls; a flag with another epoch has not arrived yet.
 *
 * Calls alternate between buffer sets. Every call waits for all ranks' headers, so a rank that
 * begins call n knows that every peer has begun n - 1, and so has ended n - 2. Two buffer sets
 * therefore suffice, and a call may write into its peers' set at once. With D split calls in
 * flight, a rank that sends batch n has finished n - D, whose senders had all finished n - 2D:
 * hence 2D split buffer sets. Calls that are not collective have a buffer set with no peers.
 *
 * A split buffer set's rings hold a whole batch. On many nodes that would be too much memory, so
 * there the sets are compact: only the rings of local sources do. Those of remote sources, the
 * forwarded rings, are small and wrap. Both of their ends run in the same launch of the same node,
 * a dispatch's finish launch or a combine's send launch, so their credits need no later call. */
#pragma once
#include "portable.h"

enum {
    MAX_RANKS = FERRY_MAX_RANKS,
    MAX_LOCAL_RANKS = FERRY_MAX_NODE_RANKS,
    MAX_BINS = 2 * MAX_LOCAL_RANKS + FERRY_MAX_EXPERTS + 2, /* on one node; see route.h */
    MAX_BLOCKS = 256,
    MAX_TILES = 32, /* blocks that share the histogram of a large batch */
    MAX_HEADER_WORDS = 32,
    FORWARDED_RING_BYTES = 128 * 1024,
    FORWARDED_SLOT_COUNT = 64,
    WEIGHTS_BYTES = FERRY_MAX_TOPK * sizeof(float),
};

/* The progress of one kind of launch. It is stored as one word. */
struct epoch_state {
    uint32_t call_count;
    uint32_t buffer_set;
    uint32_t wrap_count; /* of buffer_set */
};

HOST_DEVICE_INLINE uint64_t pack_epoch_state(struct epoch_state state) {
    return (uint64_t)state.call_count << 32 | state.wrap_count << 5 | state.buffer_set;
}

HOST_DEVICE_INLINE struct epoch_state unpack_epoch_state(uint64_t word) {
    struct epoch_state state = {(uint32_t)(word >> 32), (uint32_t)word % 32, (uint32_t)word >> 5};
    return state;
}

/* A split call is a send launch and a finish launch. A local launch involves no other rank. */
enum launch_kind { LAUNCH_UNSPLIT, LAUNCH_SEND, LAUNCH_FINISH, LAUNCH_LOCAL, LAUNCH_KIND_COUNT };

/* For one peer, since the group was created. */
struct peer_counters {
    uint64_t sent_bytes, received_bytes; /* of payload and scales */
    uint64_t network_rows;
    uint64_t waited_ns, waited_until;
};

struct control_block {
    uint64_t failure;                /* any local rank may set it; only this rank uses the rest */
    uint32_t completed_launch_count; /* of uncaptured launches, for calls that change stream */
    uint32_t exited_block_count;     /* of the running launch, if it validates its outputs */
    uint32_t proxy_fifo_tail;        /* slots that have been reserved in the proxy's FIFO */
    /* A copy per block, so that no block can advance the state before another has read it. */
    uint64_t epoch_states[LAUNCH_KIND_COUNT][MAX_BLOCKS] __attribute__((aligned(128)));
    struct peer_counters counters[MAX_RANKS];
};

/* The flags that one local peer writes, apart from those of its ring. */
struct __attribute__((aligned(128))) peer_control_block {
    uint64_t header[MAX_HEADER_WORDS];
    uint64_t done[MAX_BLOCKS];
    uint64_t counts[MAX_BINS];  /* intranode only */
    uint64_t required_capacity; /* internode only */
};

/* A buffer set is a peer_control_block per local rank, followed by the arrays from `tiles` to
 * `in_band`; those members are offsets into it. A tile holds the flags that one of the rank's
 * blocks gives the others during the histogram: that it has indexed its entries, and then each
 * bin's count. Count records, offset replies and the copies of signals are for internode groups. */
struct buffer_sets {
    uint64_t offset, stride; /* of set 0 in the region, and from one set to the next */
    uint64_t tiles, count_records, offset_replies, signals, full_flags, free_flags, weights, rings;
    uint64_t in_band; /* see steps/in_band.h; intranode only */
    uint64_t ring_bytes;
    uint64_t self_ring; /* intranode: the offset of this rank's ring in any peer's buffer set */
    uint32_t tile_bytes;
    uint32_t in_band_src_bytes; /* the in-band buffer has so many bytes for each rank */
    uint32_t ring_slot_count;   /* flags and weights per ring */
    uint32_t ring_bytes_log2;   /* 0 if a ring holds a whole batch */
    uint32_t max_tokens;        /* of a batch */
    uint32_t count;
};

enum { EPOCH_VALID_BIT = INT32_MIN };

/* Never 0, which new memory holds. Epochs wrap after 64 calls, so that every test covers that. */
HOST_DEVICE_INLINE uint32_t compute_epoch(uint32_t call_count) {
    return (call_count - 64) | (uint32_t)EPOCH_VALID_BIT;
}

HOST_DEVICE_INLINE uint64_t make_flag(uint32_t epoch, uint32_t value) {
    return (uint64_t)epoch << 32 | value;
}

/* Whether a flag is so old that it must be cleared before its epoch recurs. A peer may be a few
 * calls ahead, which makes the age of its flags slightly negative. */
HOST_DEVICE_INLINE bool is_stale_flag(uint64_t flag, uint32_t epoch) {
    uint32_t age = (epoch - (uint32_t)(flag >> 32)) & INT32_MAX;
    return flag && age >= 1u << 24 && age < INT32_MAX - (1u << 24);
}
