/* A full mesh of put connections: one between every two ranks, and a loopback on each rank.
 *
 * Puts wait in a backlog until their connection has capacity, and each has a sequence number by
 * which its completion is tested. The failure of a peer is fatal for that peer only. A rank sets
 * its disconnect flag on all peers before it closes, which distinguishes an orderly close from a
 * crash.
 *
 * Functions that wait for other ranks time out after FERRY_TIMEOUT_MS. They acquire `lock` only
 * as needed, so traffic continues meanwhile. For all other functions the caller holds `lock`. */
#pragma once
#include "transport/connection_setup.h"
#include "transport/ops.h"

enum { MESH_RANKS_MAX = 4096 };

/* Plain data, to be sent to all ranks. */
struct mesh_handle {
    struct net_handle net;
    struct net_window control_window;
    uint32_t capabilities;
};

/* Puts and gets that have not been posted. */
struct backlog {
    struct net_put *puts;
    bool *is_get;
    int head, tail, capacity;
};

struct mesh_peer {
    struct net_connection *connection; /* NULL after a failure */
    ferryResult_t failure;
    struct net_window control_window;
    uint64_t issued_sequence, completed_sequence; /* of the last such transfer */
    uint64_t allgather_sequence;                  /* of the put of the last allgather */
    struct backlog backlog;
    bool is_backlogged;
    SLIST_ENTRY(mesh_peer) backlog_entry;
};

struct mesh {
    pthread_mutex_t lock;
    const struct net_nic *nic;
    int rank, rank_count;
    bool is_connected;
    uint32_t capabilities;         /* the intersection of all ranks' bits */
    _Atomic ferryResult_t failure; /* the first, excluding orderly disconnects */
    /* Indexed by rank. Element rank_count is the accepting end of the loopback. */
    struct mesh_peer *peers;
    SLIST_HEAD(, mesh_peer) backlogged_peers;
    struct net_poller *poller;
    struct connection_setup setup; /* until mesh_connect returns */
    struct memory_region *control_region;
    uint64_t allgather_count;
};

/* mesh_connect.c */

ferryResult_t mesh_listen(const struct net_nic *nic, uint32_t capabilities,
                          struct mesh_handle *handle, struct mesh **opened);

/* Waits for all ranks. The handles may have any alignment. Fails once `*abort_flag` is set, unless
 * that pointer is NULL. */
ferryResult_t mesh_connect(struct mesh *mesh, void *const *handles, int rank_count, int rank,
                           const volatile uint32_t *abort_flag);

/* Abandons the transfers in flight; the mesh accesses no memory afterwards. Accepts NULL. */
void mesh_close(struct mesh *mesh);

/* mesh.c */

/* Queues a put or a get, and returns its sequence number. The memory that it refers to must stay
 * valid until it completes or the peer fails. Any failure, now or later, is recorded for the
 * peer. */
uint64_t mesh_put(struct mesh *mesh, int rank, const struct net_put *put);
uint64_t mesh_get(struct mesh *mesh, int rank, const struct net_put *get);

static inline bool mesh_is_done(const struct mesh *mesh, int rank, uint64_t sequence_number) {
    return mesh->peers[rank].completed_sequence >= sequence_number;
}

/* Posts the queued transfers. */
void mesh_post_backlog(struct mesh *mesh);

/* Receives incoming puts, records completions and failures, and posts the backlog. */
void mesh_poll(struct mesh *mesh);

/* Records `error` for the peer and closes its connection, unless it has already failed. */
void mesh_fail_peer(struct mesh *mesh, int rank, ferryResult_t error);

/* Returns the peer's failure to a caller that depends on the peer. An orderly disconnect becomes
 * an error of the mesh only here. */
ferryResult_t mesh_get_peer_error(struct mesh *mesh, int rank);

/* Yields or sleeps once in a polling loop. Returns false once `deadline_ms` has passed. */
bool backoff_until(int64_t deadline_ms, int *poll_count);

/* control_window.c */

/* Gathers one window per rank into `windows`. If any rank passes a failure in `status`, all
 * ranks fail. All ranks must make these calls in the same order, from one thread at a time. */
ferryResult_t mesh_allgather_windows(struct mesh *mesh, ferryResult_t status,
                                     struct net_window self_window, struct net_window *windows);

/* Zeroed host memory of the same size on every rank, for data and signals. */
struct mesh_buffer {
    char *base;
    size_t bytes;
    struct memory_region *region;
    struct net_window *windows;
};

/* Calls mesh_allgather_windows. Close the buffer after the mesh, even on failure. */
ferryResult_t mesh_buffer_open(struct mesh *mesh, ferryResult_t status, size_t bytes,
                               struct mesh_buffer *buffer);
void mesh_buffer_close(struct mesh_buffer *buffer);

/* Returns a put that replaces a signal in the buffer of `rank`. `signal` is the address of the
 * same signal in this rank's buffer. */
static inline struct net_put make_signal_put(const struct mesh_buffer *buffer, int rank,
                                             const uint64_t *signal, uint64_t old_value,
                                             uint64_t value) {
    return (struct net_put){.window = &buffer->windows[rank],
                            .signal = NET_SIGNAL_REPLACE,
                            .signal_window = &buffer->windows[rank],
                            .signal_offset = (const char *)signal - buffer->base,
                            .signal_value = value,
                            .previous_value = old_value};
}

static inline uint64_t read_signal(const uint64_t *signal) {
    return __atomic_load_n(signal, __ATOMIC_ACQUIRE);
}

/* How long teardown waits for transfers that require only a live peer. */
enum { MESH_TEARDOWN_TIMEOUT_MS = 1000 };
