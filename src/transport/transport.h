/* The network transport: one non-blocking API over verbs or TCP.
 *
 * A transport has NICs. A listener on a NIC produces a handle, which a peer uses to connect. There
 * are two kinds of connection:
 *
 * A message connection is unidirectional, from the connector. The n-th message with a tag is
 * written to the n-th buffer posted with that tag. Its functions may be called from any thread.
 *
 * An RMA connection carries puts in both directions, into windows that the target derived from its
 * memory regions. It belongs to a poller. One thread at a time may use a poller and its
 * connections, and must close the connections before the poller.
 *
 * A connection's first error is fatal. Every object holds a reference to its transport. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#include "ferry.h"
#include "socket.h"

enum {
    NET_RECV_BUFFERS_MAX = 8, /* buffers in one receive */
    NET_RECEIVES_MAX = 32,    /* receives in flight on a connection */
    NET_SENDS_MAX = NET_RECEIVES_MAX * NET_RECV_BUFFERS_MAX,
    NET_MESSAGE_MAX = INT32_MAX, /* bytes of a message or a put */
    NET_MEMBERS_MAX = 8,         /* ports in a fused NIC */
    NET_NICS_MAX = 64,
    NET_NO_TRAFFIC_CLASS = -1,
    NET_STRIPE_BYTES = 128 * 1024,             /* of consecutive puts on one queue pair */
    NET_BYTES_IN_FLIGHT = 800 * 10 * 1000 / 8, /* 800 Gb/s for a round trip of 10 us */
};

struct transport;
struct net_listener;
struct net_connector;
struct net_connection;
struct memory_region;
struct net_request;
struct net_poller;

/* NICs */

struct net_nic {
    struct transport *transport;
    char name[256];
    const char *link_layer;
    char description[128];      /* address and limits, for display */
    char *pci_path;             /* in sysfs, or null */
    char data_direct_path[256]; /* in sysfs, of a ConnectX-8's second DMA function; or empty */
    uint64_t guid;
    int port;
    int rail, plane; /* from NCCL_IB_HCA or NCCL_IB_RAIL_POLICY, or -1 */
    int speed_mbps;
    int max_connections;
    bool has_peer_memory, has_dma_buf; /* supported ways to access GPU memory */
    bool has_atomics;                  /* supports RDMA atomic add */
    int member_count;
    int members[NET_MEMBERS_MAX]; /* indices of its physical NICs */
    int lane_count;               /* queue pairs or sockets per message connection */
    union socket_address address; /* that its listeners bind to */
};

/* Reads the settings and discovers the NICs. Fails unless there is at least one. */
ferryResult_t transport_open(struct transport **out);
void transport_retain(struct transport *transport);
void transport_release(struct transport *transport);

const char *transport_get_name(const struct transport *transport);
int transport_get_nic_count(const struct transport *transport);
/* Fused NICs have the indices after the physical ones. */
int transport_get_physical_nic_count(const struct transport *transport);
const struct net_nic *transport_get_nic(const struct transport *transport, int index);
bool transport_is_rdma(const struct transport *transport);
bool transport_can_fuse(const struct transport *transport);

/* Adds a NIC that stripes over `members`, in the order of their planes, unless it exists. Not
 * thread-safe. */
ferryResult_t transport_fuse_nics(struct transport *transport, const int *members, int count,
                                  int *index);

/* Memory */

/* Any region can be a source. */
enum net_access {
    NET_SOURCE_ONLY,
    NET_TARGET,         /* peers may write it, possibly with relaxed PCIe ordering */
    NET_ORDERED_TARGET, /* peers may write it; a write never passes earlier writes */
    NET_SIGNAL_TARGET,  /* ordered, and peers may also add to it atomically */
};

struct net_memory {
    void *base;
    size_t bytes;
    enum net_access access;
    bool is_readable; /* peers may also read this target with gets */
    bool is_on_gpu;
    bool is_dma_buf; /* the caller may close dma_buf_fd after registration */
    int dma_buf_fd;
    uint64_t dma_buf_offset; /* of the page that holds `base` */
};

ferryResult_t net_register_memory(const struct net_nic *nic, const struct net_memory *memory,
                                  struct memory_region **out);

/* Puts from `region` must have completed; for messages see net_connection_release_region. */
void net_deregister_memory(struct memory_region *region);

/* Describes a region as the target of puts. Trivially copyable, to be sent to peers. */
struct net_window {
    uint64_t address, bytes;
    uint32_t key;
    uint32_t access;
};

struct net_window net_get_window(const struct memory_region *region);

/* Connecting */

/* Trivially copyable, to be sent to peers. A connection requires its token. */
struct net_handle {
    uint8_t token[16];
    union socket_address address;
    uint16_t protocol;
    uint16_t lane_count;
};

struct net_connect_options {
    struct net_poller *poller; /* null for a message connection */
    int traffic_class;         /* for both sides, unless the environment sets one */
    uint32_t label;            /* the peer's net_connection_get_label, such as a rank */
};

/* Any number of peers may connect to one listener, also concurrently. `poller` is null for message
 * connections. */
ferryResult_t net_listen(const struct net_nic *nic, struct net_poller *poller,
                         struct net_handle *handle, struct net_listener **out);
ferryResult_t net_connect(const struct net_nic *nic, const struct net_handle *handle,
                          const struct net_connect_options *options, struct net_connector **out);

/* Each side polls until `*conn` is not null. These fail if the peer's host does not respond within
 * FERRY_TIMEOUT_MS, or the peer exits. The caller decides how long a live peer may take to make its
 * own calls: under NCCL it can be waiting for a third rank. */
ferryResult_t net_listener_poll(struct net_listener *listener, struct net_connection **conn);
ferryResult_t net_connector_poll(struct net_connector *connector, struct net_connection **conn);

void net_listener_close(struct net_listener *listener);
void net_connector_close(struct net_connector *connector);

/* Cancels operations in flight; the connection accesses no memory afterwards. */
void net_connection_close(struct net_connection *conn);

const struct net_nic *net_connection_get_nic(const struct net_connection *conn);
int net_connection_get_lane_count(const struct net_connection *conn);
uint32_t net_connection_get_label(const struct net_connection *conn);
bool net_connection_is_connector(const struct net_connection *conn);

/* Messages */

struct net_buffer {
    void *data;
    size_t bytes;
    int tag;
    const struct memory_region *region;
};

/* A null `*request` means that there is no capacity now: retry later. */
ferryResult_t net_send(struct net_connection *conn, const struct net_buffer *buffer,
                       struct net_request **request);
ferryResult_t net_receive(struct net_connection *conn, const struct net_buffer *buffers, int count,
                          struct net_request **request);

/* Makes received data visible to the GPU. A null `*request` means that no flush was needed. */
ferryResult_t net_flush(struct net_connection *conn, const struct net_buffer *buffers, int count,
                        struct net_request **request);

/* Progresses the connection. If `*is_done` is set, the request has been freed and `sizes`, unless
 * null, holds the message size of each buffer. */
ferryResult_t net_test(struct net_request *request, bool *is_done, int *sizes);

/* Call before deregistering `region`. If a request still uses it, the connection is aborted. */
void net_connection_release_region(struct net_connection *conn, const struct memory_region *region);

/* Puts */

/* A signal updates an aligned 64-bit word after the data of this put, and of all earlier puts on
 * the connection, has been written. Adaptive routing can reorder writes, and orders only atomics
 * after them, so NET_SIGNAL_STORE has this guarantee only over TCP and on a striped poller. */
enum net_signal {
    NET_SIGNAL_NONE,
    NET_SIGNAL_STORE,
    NET_SIGNAL_ADD,
    NET_SIGNAL_REPLACE, /* an ordered store to a word that only this connection writes */
};

/* If `bytes` is 0, `source`, `region` and `window` are ignored. */
struct net_put {
    const void *source;
    size_t bytes;
    const struct memory_region *region;
    const struct net_window *window;
    uint64_t offset;
    enum net_signal signal;
    const struct net_window *signal_window;
    uint64_t signal_offset, signal_value;
    uint64_t previous_value; /* of the signal word, once all earlier puts have been applied */
};

struct net_completion {
    struct net_connection *connection;
    uint64_t put_count;   /* puts completed locally so far; their sources may be reused */
    ferryResult_t result; /* an error is reported once, as the last completion */
};

/* Each connection of this poller uses one queue pair, on the NIC's first port. */
ferryResult_t net_poller_open(const struct net_nic *nic, struct net_poller **out);

/* The regions must outlive the poller. */
struct net_stripe_options {
    int connection_count;                      /* the most that will ever be opened */
    const struct memory_region *data_region;   /* the target of all incoming data */
    const struct memory_region *signal_region; /* of all incoming signals; in host memory */
    bool needs_flush; /* before each signal; data_region must then be readable or on a GPU */
};

/* Over verbs, each connection of this poller uses several queue pairs on every port of the NIC, and
 * no atomics. The target's net_poll stores the signals, so a sender stalls if its peer does not
 * poll. Both ends must be striped. Gets and NET_SIGNAL_ADD are not supported. */
ferryResult_t net_poller_open_striped(const struct net_nic *nic,
                                      const struct net_stripe_options *options,
                                      struct net_poller **out);
void net_poller_close(struct net_poller *poller);

/* Returns a descriptor that is readable when net_poll has data to transfer, or -1 if the NIC
 * transfers data without polling. */
int net_poller_get_fd(const struct net_poller *poller);

/* Posts as many of `puts` as there is capacity for, with one doorbell or system call per batch. If
 * one is out of bounds, none is posted and the connection stays usable. */
ferryResult_t net_post_puts(struct net_connection *conn, const struct net_put *puts, int count,
                            int *posted_count);

/* RDMA only: reads each readable window into `source`. A get has no signal. It counts as one of the
 * connection's puts, and completes when its data has arrived. */
ferryResult_t net_post_gets(struct net_connection *conn, const struct net_put *gets, int count,
                            int *posted_count);

/* Progresses all connections, including incoming puts, and reports up to `capacity` connections
 * that have new completions or an error. A striped poller may also report incoming traffic. */
ferryResult_t net_poll(struct net_poller *poller, struct net_completion *completions, int capacity,
                       int *count);
