/* The interface that verbs and TCP implement, and the base structs that they extend by embedding
 * them as the first member. */
#pragma once
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/param.h>
#include <sys/queue.h>

#include "nccl_settings.h"
#include "transport.h"
#include "util/clock.h"
#include "util/log.h"
#include "util/system.h"

enum { NET_LANES_MAX = 128 };

/* The common layer allocates each object zeroed, with the size given here, and validates arguments.
 * Close and deregister operations are also called for objects whose initialization failed. */
struct transport_ops {
    const char *name;
    uint16_t protocol; /* changes with the wire format */
    bool is_rdma;      /* if false, each lane is a separate socket */
    size_t transport_size, region_size, connection_size, poller_size, connect_info_size;

    ferryResult_t (*open)(struct transport *transport); /* may find no NIC */
    void (*close)(struct transport *transport);

    ferryResult_t (*register_memory)(struct memory_region *region);
    void (*deregister_memory)(struct memory_region *region);

    /* If `connect_info_size` is not 0, both sides exchange connect info and apply the peer's.
     * apply_connect_info may be retried after ferryTimeout. */
    ferryResult_t (*open_connection)(struct net_connection *conn);
    void (*get_connect_info)(struct net_connection *conn, void *info);
    ferryResult_t (*apply_connect_info)(struct net_connection *conn, const void *info);
    ferryResult_t (*start_connection)(
        struct net_connection *conn);                      /* the backend may use the sockets */
    void (*abort_connection)(struct net_connection *conn); /* ends access to caller memory */
    void (*close_connection)(struct net_connection *conn);

    /* `*is_accepted` is true on entry; the backend clears it if it has no capacity now. */
    ferryResult_t (*send)(struct net_connection *conn, struct net_request *request,
                          bool *is_accepted);
    ferryResult_t (*receive)(struct net_connection *conn, struct net_request *request,
                             bool *is_accepted);
    ferryResult_t (*flush)(struct net_connection *conn,
                           struct net_request *request); /* GPU regions */
    ferryResult_t (*progress)(struct net_connection *conn);

    ferryResult_t (*open_poller)(struct net_poller *poller);
    void (*close_poller)(struct net_poller *poller);
    ferryResult_t (*put)(struct net_connection *conn, const struct net_put *puts, int count,
                         int *posted_count);
    ferryResult_t (*get)(struct net_connection *conn, const struct net_put *gets, int count,
                         int *posted_count); /* may be null */
    ferryResult_t (*poll)(struct net_poller *poller);
};

extern const struct transport_ops tcp_ops, verbs_ops;

struct transport {
    const struct transport_ops *ops;
    atomic_int reference_count;
    int64_t nccl_values[NCCL_SETTING_COUNT];
    int64_t timeout_ms;
    int physical_nic_count;
    atomic_int nic_count;
    struct net_nic nics[NET_NICS_MAX];
};

/* Appends a physical NIC for the caller to fill in. Returns nullptr if the table is full. */
struct net_nic *transport_add_nic(struct transport *transport);

/* Logs why verbs is not used: as a warning, once, if the host has an RDMA device. */
void report_no_rdma(const char *reason);

struct memory_region {
    const struct net_nic *nic;
    struct net_memory memory;
    uint32_t key;
    LIST_ENTRY(memory_region) list_entry; /* for the backend */
};

/* Whether [address, address + bytes) lies in [base, base + range_bytes). Cannot overflow. */
static inline bool is_range_inside(uint64_t address, uint64_t bytes, uint64_t base,
                                   uint64_t range_bytes) {
    return address >= base && bytes <= range_bytes && address - base <= range_bytes - bytes;
}

static inline bool region_contains(const struct memory_region *region, uint64_t address,
                                   uint64_t bytes) {
    return is_range_inside(address, bytes, (uintptr_t)region->memory.base, region->memory.bytes);
}

/* Fails for a non-empty range that starts at address 0 or wraps around. */
ferryResult_t check_memory_range(const struct net_memory *memory);

/* Allocates and registers zeroed pages. free_registered_pages accepts nullptr. */
ferryResult_t allocate_registered_pages(const struct net_nic *nic, size_t bytes,
                                        enum net_access access, struct memory_region **out);
void free_registered_pages(struct memory_region *region);

/* One buffer of a request. */
struct net_subrequest {
    struct net_buffer buffer;
    size_t message_bytes;
    atomic_int pending_count; /* outstanding transfers, initially 1 */
    int id;                   /* unique in the connection; below NET_SUBREQUESTS_MAX */
    bool is_unmatched;        /* posted, and no message has matched it yet */
    uint32_t sequence_number; /* number of buffers posted before it */
    TAILQ_ENTRY(net_subrequest) list_entry;
};

/* The factor 2 accounts for flushes, which do not count as receives. */
enum { NET_SUBREQUESTS_MAX = 2 * NET_RECEIVES_MAX * NET_RECV_BUFFERS_MAX };

struct net_request {
    struct net_connection *connection;
    SLIST_ENTRY(net_request) list_entry;
    int subrequest_count; /* 0 while in the free list */
    bool is_flush;
    struct net_subrequest subrequests[];
};

struct net_connection {
    const struct transport_ops *ops;
    const struct net_nic *nic;
    bool is_connector;
    uint32_t label;
    int traffic_class;
    int lane_count;
    char peer_name[SOCKET_TEXT_BYTES];
    ferryResult_t fatal_error;

    /* Socket 0 carries the handshake, then only data towards the connector; the other sockets carry
     * data from it. Closing a socket with unread input would discard its unsent output. */
    int socket_count;
    int sockets[1 + NET_LANES_MAX];

    /* Messages */
    pthread_mutex_t lock;
    int in_flight_count; /* sends or receives that net_test has not reported done */
    int flush_count;
    int request_count;
    struct net_request *requests[NET_SENDS_MAX];
    SLIST_HEAD(, net_request) free_requests;
    uint32_t posted_buffer_count;
    TAILQ_HEAD(, net_subrequest) posted_recvs;

    /* Puts */
    struct net_poller *poller;
    uint64_t completed_put_count;
    /* If not null, a signal that the peer sets before an orderly disconnect. */
    const uint64_t *disconnect_flag;
    bool is_ready;
    TAILQ_ENTRY(net_connection) ready_entry;
};

struct net_poller {
    const struct net_nic *nic;
    int fd;
    int lane_count; /* of a connection, unless the peer has fewer */
    struct net_stripe_options stripe_options;
    TAILQ_HEAD(, net_connection) ready_connections;
};

/* Accepts nullptr. */
static inline bool is_poller_striped(const struct net_poller *poller) {
    return poller && poller->stripe_options.connection_count;
}

/* `poller` is nullptr for a message connection. */
static inline int get_max_lane_count(const struct net_nic *nic, const struct net_poller *poller) {
    return poller ? poller->lane_count : nic->lane_count;
}

/* Creates a connection whose sockets are not open yet. */
ferryResult_t connection_create(const struct net_nic *nic,
                                const struct net_connect_options *options, int lane_count,
                                bool is_connector, struct net_connection **out);

/* If `result` is the connection's first error, stores it and aborts the connection. Returns
 * `result`. */
ferryResult_t connection_set_fatal_error(struct net_connection *conn, ferryResult_t result);

/* After an orderly disconnect the connection fails as usual, but logs no warning. */
static inline bool has_peer_disconnected(const struct net_connection *conn) {
    return conn->disconnect_flag && __atomic_load_n(conn->disconnect_flag, __ATOMIC_ACQUIRE);
}

/* Errors that both backends report identically. `error` is an errno value. */
ferryResult_t report_connection_lost(const struct net_connection *conn, int error);
[[gnu::format(printf, 2, 3)]] ferryResult_t
connection_report_protocol_error(const struct net_connection *conn, const char *format, ...);

/* Makes the next net_poll report the connection. */
void connection_mark_ready(struct net_connection *conn);

/* Appends the buffers of a receive to `posted_recvs`. */
void connection_post_recv(struct net_connection *conn, struct net_request *request);

/* Returns the oldest unmatched buffer with `tag`, or nullptr. If `sequence_number` is not null,
 * skips the buffers posted before it. */
struct net_subrequest *connection_find_recv(struct net_connection *conn, int tag,
                                            const uint32_t *sequence_number);

/* Matches a posted buffer to a message of `bytes`. Fails if the message does not fit. */
ferryResult_t connection_match_recv(struct net_connection *conn, struct net_subrequest *subrequest,
                                    uint64_t bytes);

/* Returns the in-flight subrequest with `id`, or nullptr. `id` may be untrusted. */
struct net_subrequest *connection_get_subrequest(struct net_connection *conn, uint32_t id);

/* Splits a message into `fragment_count` fragments on 128-byte boundaries, so that none divides one
 * of NCCL's LL128 lines. Returns the offset of fragment `index`, or `bytes` if `index` equals
 * `fragment_count`. */
static inline size_t get_fragment_offset(size_t bytes, int fragment_count, int index) {
    size_t start = ((bytes + fragment_count - 1) / fragment_count + 127) / 128 * 128 * index;
    return start < bytes ? start : bytes;
}

/* A memcpy whose bytes become visible in ascending order. Under NCCL's LL protocols the GPU polls a
 * buffer while it is written, and assumes that the data before a visible flag is valid. */
void copy_in_order(void *dst, const void *src, size_t bytes);

#define OUT_OF_MEMORY() FAIL(ferryOutOfMemory, "%s: cannot allocate host memory", __func__)
