/* What a kernel and its rank's proxy thread share: the network buffers, and the FIFO of operations.
 *
 * A connection joins two ranks of different nodes. Each end has a send buffer and a receive buffer
 * for it, with the same layout, and the proxy copies from its send buffer to the same offset in the
 * peer's receive buffer. Both are divided into buffer sets that calls use in rotation, as in
 * region.h: every call sends a notify message to each network peer, and waits for the peer's.
 *
 * A buffer set has several channels. Each has a signal: a flag at the receiving end, which the
 * proxy sets after the channel's data. A channel is one of these:
 *   a message   is sent once in a call, and the sender chooses its signal's value;
 *   a stream    is a ring of chunks. Warps complete them in any order, and the proxy sends them in
 *               order, adjacent ones in one write. Its signal counts the chunks that have arrived.
 * Credits are a stream of empty chunks, one for each chunk of rows that has been read. A slot is
 * rewritten only after its credit, which proves that the network has finished reading it.
 *
 * The exception is a stream of packed rows (internode/packed_rows.h). Its chunks are copied from a
 * ring in the send buffer to a packed buffer that all of the receiver's peers share. The sender's
 * own proxy sets its credit signal, to the number of rows that the network has finished reading. */
#pragma once
#include "chunk_layout.h"

enum channel {
    CHANNEL_ROWS,
    CHANNEL_METADATA,
    CHANNEL_CREDITS,
    STREAM_CHANNEL_COUNT,
    CHANNEL_NOTIFY = STREAM_CHANNEL_COUNT,
    CHANNEL_OVERFLOW_STATUS,
    CHANNEL_COUNT,
    CHANNEL_PACKED_ROWS = CHANNEL_COUNT, /* in a proxy_op: CHANNEL_ROWS, as packed rows */
};

enum {
    WORDS_PER_SIGNAL = LINE_BYTES / 8, /* a GPU's reads of one line of host memory are serialised */
    METADATA_CHUNK_BYTES = 4096,
    NOTIFY_HEADER_BYTES = 128,
    MAX_NET_CHUNK_BYTES = ((1 << 17) - 1) * LINE_BYTES,
    WHOLE_BATCH_LOG2 = 31, /* the slot count of a ring that never wraps */
};

/* No signal value has this bit; see kernels/internode/net_peer.h. */
#define SIGNAL_BEING_READ (1ull << 31)

/* The buffer sets of unsplit or of split calls, within one peer's send or receive buffer. */
struct net_buffer_sets {
    uint64_t offset, stride;
    uint64_t channels[CHANNEL_COUNT]; /* offsets into a buffer set */
    uint64_t ring_bytes;              /* of CHANNEL_ROWS */
    uint64_t packed_bytes;    /* of each set's packed buffer; 0 unless the sets are compact */
    uint32_t first_index;     /* among all of the connection's buffer sets */
    uint32_t ring_bytes_log2; /* of the ring for rows; 0 if it holds a whole batch */
    uint32_t ring_slot_count;
    uint32_t metadata_slot_count_log2;
};

/* The distance between packed rows, each of which follows space for weights_bytes of weights. */
HOST_DEVICE_INLINE uint32_t get_packed_row_stride(uint32_t row_bytes, uint32_t weights_bytes) {
    return max_u32(weights_bytes + align_u32(row_bytes, LINE_BYTES), LINE_BYTES);
}

HOST_DEVICE_INLINE uint32_t get_signal_index(uint32_t net_peer, uint32_t buffer_set_count,
                                             uint32_t buffer_set, enum channel channel) {
    return ((net_peer * buffer_set_count + buffer_set) * CHANNEL_COUNT + channel) *
           WORDS_PER_SIGNAL;
}

/* Tells the proxy that a message, or one of the 2^part_count_log2 parts of a chunk, is ready. For
 * packed rows, `stride` is that of a row, and the bits of the entry's value above slot_count_log2
 * hold the index of the chunk's first row in the packed buffer. */
struct proxy_op {
    uint32_t net_peer, buffer_set, channel;
    uint32_t bytes;                                    /* to send; whole lines, like the stride */
    uint32_t stride, slot_count_log2, part_count_log2; /* of a stream */
};

/* It is empty while either word is 0, which is how the proxy leaves them. The FIFO has capacity for
 * all the operations that credits allow, so no warp waits for a slot. */
struct __attribute__((aligned(16))) proxy_fifo_entry {
    uint64_t op;
    uint64_t value; /* a flag with a message's signal value, or a chunk's index */
};

HOST_DEVICE_INLINE uint64_t pack_proxy_op(struct proxy_op op) {
    uint32_t low_bits = op.net_peer | op.buffer_set << 10 | op.channel << 16 |
                        op.slot_count_log2 << 19 | op.part_count_log2 << 24 | 1u << 29;
    return low_bits | (uint64_t)(op.bytes / LINE_BYTES) << 30 |
           (uint64_t)(op.stride / LINE_BYTES) << 47;
}

HOST_DEVICE_INLINE struct proxy_op unpack_proxy_op(uint64_t word) {
    uint32_t low_bits = (uint32_t)word;
    struct proxy_op op = {
        .net_peer = low_bits % 1024,
        .buffer_set = (low_bits >> 10) % 64,
        .channel = (low_bits >> 16) % 8,
        .bytes = (uint32_t)(word >> 30) % (1 << 17) * LINE_BYTES,
        .stride = (uint32_t)(word >> 47) * LINE_BYTES,
        .slot_count_log2 = (low_bits >> 19) % 32,
        .part_count_log2 = (low_bits >> 24) % 32,
    };
    return op;
}
