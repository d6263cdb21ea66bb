/* Messages over verbs. Every transfer below ends in a write with immediate data, so its target is
 * notified by a completion and never polls memory.
 *
 * 1. For each receive, the receiver writes a clear-to-send (CTS) message into the sender's control
 *    buffer, with one CTS entry for each buffer: tag, address, capacity, keys.
 * 2. The sender writes a message directly into the buffer of the oldest CTS entry with its tag.
 *    a. Usually that is one write, whose immediate data holds the buffer's id and the size.
 *    b. A message that is very large, striped or adaptively routed is sent as plain writes. Each
 *       queue pair that it uses ends with a trailer, which writes the size into the receiver's
 *       control buffer.
 * 3. A small message with no CTS entry yet is sent eagerly, into a slot of the receiver's control
 *    buffer, from which the receiver copies it. The sender then discards the next CTS entry that it
 *    receives with that tag. The slot's header holds the number of CTS entries that the sender had
 *    received, so the receiver selects the buffer of that same entry. A later CTS message frees the
 *    slot. With no free slot the sender waits for a CTS entry, so a tag that is never received
 *    cannot block other tags.
 *
 * CTS messages and eager messages use the first queue pair, which keeps each kind in order. Both
 * control buffers have the same layout, and a write has the same offset in source and
 * destination. */
#pragma once
#include "verbs.h"

enum {
    EAGER_SLOT_COUNT = 16,
    EAGER_BYTES = 1024,
    /* A CTS message can be unread while its receive is in flight, or after an eager message has
     * completed that receive. */
    CTS_SLOT_COUNT = 64,
    SENDER_RECV_DEPTH = CTS_SLOT_COUNT + RECV_BATCH_SIZE,
    RECEIVER_RECV_DEPTH = NET_SENDS_MAX + EAGER_SLOT_COUNT + RECV_BATCH_SIZE,
};
static_assert(CTS_SLOT_COUNT >= NET_RECEIVES_MAX + EAGER_SLOT_COUNT,
              "a CTS message could overwrite an unread one");

struct cts_entry {
    uint64_t address;
    uint32_t capacity;
    int32_t tag;
    uint32_t id;
    uint32_t keys[NET_MEMBERS_MAX];
};

/* Its immediate data is the number of entries. */
struct cts_message {
    uint64_t freed_slot_mask;
    struct cts_entry entries[NET_RECV_BUFFERS_MAX];
};

struct eager_header {
    int32_t tag;
    uint32_t bytes;
    uint32_t cts_entry_count;
    uint32_t padding;
};

struct eager_slot {
    struct eager_header header;
    char payload[EAGER_BYTES];
};

struct verbs_control_buffer {
    struct cts_message cts_messages[CTS_SLOT_COUNT];
    uint64_t message_sizes[NET_SUBREQUESTS_MAX];
    struct eager_slot eager_slots[EAGER_SLOT_COUNT];
    char flush_target; /* destination of the byte that a flush reads */
};

/* The sender's immediate data: a kind (2 bits), a buffer id or slot index (9), and a value (21). */
enum imm_kind {
    IMM_SINGLE_WRITE, /* 2a: the value is the size */
    IMM_FRAGMENT,     /* 2b: the value is the number of trailers */
    IMM_EAGER,
};

enum { IMM_VALUE_BITS = 21, IMM_ID_BITS = 9 };
static_assert(NET_SUBREQUESTS_MAX <= 1 << IMM_ID_BITS, "subrequest ids exceed IMM_ID_BITS");

struct sender_state {
    uint32_t cts_message_count, cts_entry_count;
    uint32_t ring_head, ring_count; /* of the unused CTS entries */
    struct cts_entry cts_ring[NET_SENDS_MAX];
    uint32_t busy_slot_mask;
    int discard_count;
    int tags_to_discard[EAGER_SLOT_COUNT];
    int next_lane;
};

struct receiver_state {
    uint32_t cts_message_count;
    uint32_t freed_slot_mask; /* since the last CTS message */
    int unmatched_count;      /* eager messages with no posted buffer yet, oldest first */
    struct unmatched_eager {
        int slot;
        struct eager_header header; /* a validated copy */
    } unmatched[EAGER_SLOT_COUNT];
    uint8_t pending_fragment_counts[NET_SUBREQUESTS_MAX];
};

struct message_connection {
    struct verbs_connection verbs;
    int64_t next_heartbeat_ms;
    union {
        struct sender_state sender;
        struct receiver_state receiver;
    };
};

static inline struct message_connection *get_message_connection(struct net_connection *conn) {
    return (struct message_connection *)conn;
}

static inline struct verbs_control_buffer *
get_control_buffer(const struct message_connection *conn) {
    return conn->verbs.control_region->memory.base;
}

/* A wr_context holds the id of the subrequest that it completes and the index of the eager slot
 * that it frees, each plus one; 0 means none. */
enum { WR_CONTEXT_SLOT_SHIFT = 10 };

static inline uint16_t make_wr_context(const struct net_subrequest *subrequest) {
    return subrequest->id + 1;
}

/* Writes bytes of the control buffer to the same offset in the peer's control buffer. */
struct ibv_send_wr *wr_list_add_control_write(struct wr_list *wr_list, const void *data,
                                              size_t bytes);

/* Handles the immediate data of an incoming write. */
typedef ferryResult_t imm_handler(struct message_connection *conn, uint32_t imm_data);

/* Polls each completion queue once. If all are empty, checks that the connection is alive. */
ferryResult_t poll_message_completions(struct message_connection *conn, imm_handler *handle_imm);

ferryResult_t sender_handle_cts(struct message_connection *conn, uint32_t imm_data);
ferryResult_t receiver_handle_message(struct message_connection *conn, uint32_t imm_data);

ferryResult_t verbs_send(struct net_connection *base, struct net_request *request,
                         bool *is_accepted);
ferryResult_t verbs_receive(struct net_connection *base, struct net_request *request,
                            bool *is_accepted);
ferryResult_t verbs_flush(struct net_connection *base, struct net_request *request);
