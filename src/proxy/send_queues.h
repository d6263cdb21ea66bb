/* The proxy's send queues: ops arrive in any order, and are posted as puts in the order of each
 * queue. kernels/common/wire.h describes the buffers, buffer sets and channels.
 *
 * 1. A warp fills a chunk in a send buffer, and writes an op to the FIFO in pinned memory.
 * 2. The proxy pops the entries in FIFO order, zeroes them, and counts the ready parts of each
 *    chunk.
 * 3. It posts complete chunks in queue order, merges adjacent chunks into one put, and appends a
 *    signal. The transport stripes the puts over queue pairs, and orders only the signals. So a
 * slot must not be sent again until the peer has seen the signal of its last contents.
 *
 * The proxy reports completions to the warps only for packed rows. A warp reuses any other slot
 * only after the peer's credit, or in a buffer set that the peer's notify message has shown to be
 * idle. The FIFO has capacity for all ops that this allows. */
#pragma once
#include "net_buffers.h"

/* The proxy's state for one network peer. */
struct proxy_peer {
    int rank;
    struct net_connection *connection; /* NULL with LINK_MEMORY_SHARED */
    struct net_window windows[WINDOW_COUNT];
    uint32_t remote_index;                  /* this rank's index among the peer's network peers */
    uint64_t posted_count, completed_count; /* puts */
    uint64_t *sent_bytes;                   /* read atomically by other threads */
    bool is_disconnected, is_abort_sent;
};

/* Posts as many of `puts` as the connection has capacity for, and returns that number. */
int post_to_peer(struct proxy_peer *peer, const struct net_put *puts, int put_count);

struct send_queues;

/* Returns NULL if out of memory. All arguments must outlive the result. */
struct send_queues *send_queues_create(const struct net_layout *layout,
                                       const struct net_buffers *buffers, struct proxy_peer *peers,
                                       int peer_count);
void send_queues_destroy(struct send_queues *queues);

/* Pops a batch of ops and posts what is ready. Returns whether there were any ops, or puts
 * remain for which a connection had no capacity, or packed rows are in flight. */
bool send_queues_progress(struct send_queues *queues);
