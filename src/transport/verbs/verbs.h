/* The verbs backend: reliable connections over InfiniBand and RoCE. It starts no threads. */
#pragma once
#include "library.h"
#include "transport/ops.h"
#include "transport/selectors.h"

enum {
    INLINE_BYTES = 96, /* supported by every provider */
    SEND_DEPTH = 512,
    CTS_SEND_DEPTH = 128, /* send queue depth of a message receiver */
    LOOPBACK_DEPTH = 64,
    POLL_BATCH_SIZE = 32,
    RECV_BATCH_SIZE = 16, /* consumed receives are reposted in batches of this size */
};

struct verbs_device {
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_device_attr attributes;
    int gid_table_length; /* of all ports */
    atomic_bool has_fatal_error;
    LIST_ENTRY(verbs_device) list_entry;
};

/* A physical NIC. */
struct verbs_port {
    struct verbs_device *device;
    const char *name;
    uint8_t number;
    struct ibv_port_attr attributes;
    bool use_adaptive_routing;
    int pkey_index; /* -1 if the port does not have NCCL_IB_PKEY_VALUE */
};

struct verbs_transport {
    struct transport base;
    struct address_range gid_range;
    size_t eager_threshold;
    LIST_HEAD(, verbs_device) devices;
    struct verbs_port ports[NET_NICS_MAX];
    pthread_mutex_t regions_lock;
    LIST_HEAD(, memory_region) regions;
};

static inline struct verbs_transport *get_verbs_transport(const struct net_nic *nic) {
    return (struct verbs_transport *)nic->transport;
}

static inline const struct verbs_port *get_member_port(const struct net_nic *nic, int member) {
    return &get_verbs_transport(nic)->ports[nic->members[member]];
}

/* devices.c */

ferryResult_t verbs_open(struct transport *base);
void verbs_close(struct transport *base);

/* Queries the GID table on every call, since addresses can be added and removed. */
ferryResult_t port_choose_gid(const struct verbs_transport *transport,
                              const struct verbs_port *port, struct ibv_gid_entry *gid);

/* Applies NCCL_IB_PKEY_VALUE, or else NCCL_IB_PKEY. Returns -1 if the port has no such key. */
int find_pkey_index(const struct verbs_port *port, const int64_t *nccl_values);

/* memory.c */

struct verbs_region {
    struct memory_region base;
    struct registration *registration;
    uint32_t local_keys[NET_MEMBERS_MAX], remote_keys[NET_MEMBERS_MAX];
};

static inline const struct verbs_region *get_verbs_region(const struct memory_region *region) {
    return (const struct verbs_region *)region;
}

ferryResult_t verbs_register_memory(struct memory_region *base);
void verbs_deregister_memory(struct memory_region *base);

/* queue_pair.c */

/* What a peer needs to connect a queue pair to a port. */
struct port_address {
    union ibv_gid gid;
    uint32_t psn; /* initial packet sequence number */
    uint16_t lid;
    uint8_t mtu;
    uint8_t link_layer;
    uint8_t max_rd_atomic; /* reads and atomics in flight */
};

struct verbs_connection;

/* A queue pair, and the occupancy of its queues. */
struct queue_pair {
    struct verbs_connection *connection;
    struct ibv_qp *ibv_qp;
    uint32_t id; /* in every completion's wr_id */
    int member, peer_member;
    uint32_t max_wr_bytes;
    int free_wr_count;    /* in the send queue */
    int unsignaled_count; /* work requests since the last signaled one */
    int consumed_recv_count;
    bool is_connected;
    bool use_ece; /* enhanced connection establishment, which negotiates vendor options */
};

struct queue_pair_config {
    struct ibv_cq *cq;
    int send_depth, recv_depth;
    unsigned access; /* remote access flags */
};

struct port_address get_port_address(const struct verbs_connection *conn, int member);
ferryResult_t create_cq(const struct verbs_port *port, int depth, struct ibv_cq **out);
ferryResult_t poll_cq(struct ibv_cq *cq, struct ibv_wc completions[POLL_BATCH_SIZE], int *count);
ferryResult_t qp_create(struct queue_pair *qp, const struct queue_pair_config *config);
ferryResult_t qp_connect(struct queue_pair *qp, const struct port_address *peer,
                         uint32_t peer_qp_number);
/* Creates `qp` and connects it to itself. */
ferryResult_t qp_open_loopback(struct queue_pair *qp, struct ibv_cq *cq, int send_depth);
void qp_abort(struct queue_pair *qp);
void qp_destroy(struct queue_pair *qp);

/* Posts receives without a buffer, which only accept immediate data. */
ferryResult_t qp_post_receives(struct queue_pair *qp, int count);

static inline uint32_t get_completion_qp_id(const struct ibv_wc *completion) {
    return completion->wr_id >> 32;
}

/* Fails for an error completion. For a send completion, frees its send queue entries and returns
 * the `wr_context` that was passed to wr_list_post. */
ferryResult_t qp_handle_completion(struct queue_pair *qp, const struct ibv_wc *completion,
                                   uint16_t *wr_context);

enum { WR_LIST_CAPACITY = 64 };

/* Work requests that share a doorbell. The caller must have checked `qp->free_wr_count`. */
struct wr_list {
    struct queue_pair *qp;
    int wr_count;
    int error;
    struct ibv_send_wr wrs[WR_LIST_CAPACITY];
    struct ibv_sge sges[WR_LIST_CAPACITY][2];
};

/* The local and remote operands of an RDMA operation. */
struct local_buffer {
    const void *data;
    size_t bytes;
    uint32_t key;
    bool may_inline;
};

struct remote_address {
    uint64_t address;
    uint32_t key;
};

/* Describes bytes of `region` as the local buffer of a work request on `qp`. */
struct local_buffer make_local_buffer(const struct queue_pair *qp,
                                      const struct memory_region *region, const void *data,
                                      size_t bytes);

static inline struct remote_address get_loopback_address(const struct queue_pair *loopback_qp,
                                                         const struct memory_region *region,
                                                         const void *address) {
    return (struct remote_address){(uintptr_t)address,
                                   get_verbs_region(region)->remote_keys[loopback_qp->member]};
}

static inline void wr_list_init(struct wr_list *wr_list, struct queue_pair *qp) {
    wr_list->qp = qp;
    wr_list->wr_count = wr_list->error = 0;
}

/* Appends a write or a read, split at `max_wr_bytes`. Returns its last work request, which the
 * caller may modify. */
struct ibv_send_wr *wr_list_add(struct wr_list *wr_list, enum ibv_wr_opcode opcode,
                                struct local_buffer local, struct remote_address remote);

static inline struct ibv_send_wr *wr_list_add_write(struct wr_list *wr_list,
                                                    struct local_buffer local,
                                                    struct remote_address remote) {
    return wr_list_add(wr_list, IBV_WR_RDMA_WRITE, local, remote);
}

/* Turns a write into one with immediate data. */
void set_imm_data(struct ibv_send_wr *wr, uint32_t imm_data);

/* Returns the number of work requests that wr_list_add appends for `bytes`. */
static inline int count_wrs(const struct queue_pair *qp, size_t bytes) {
    return bytes <= qp->max_wr_bytes ? 1 : (int)((bytes - 1) / qp->max_wr_bytes + 1);
}

/* Only the last work request can be signaled; its completion covers all earlier ones. */
ferryResult_t wr_list_post(struct wr_list *wr_list, bool is_signaled, uint16_t wr_context);

/* Reads the byte at `address` into `flush_target`, which is in the connection's control region. A
 * PCIe read cannot pass writes, so it completes after those that its port has received. */
ferryResult_t qp_post_flush(struct queue_pair *loopback_qp, const struct memory_region *region,
                            const void *address, char *flush_target, uint16_t wr_context);

/* connection.c */

struct verbs_connection {
    struct net_connection base;
    struct ibv_gid_entry gids[NET_MEMBERS_MAX];
    struct queue_pair *qps; /* one per lane, then one loopback per member */
    uint32_t psn; /* random, so that packets of a closed connection cannot match a new one */
    int peer_member_count;
    bool is_started;

    /* Liveness */
    int pending_cqe_count; /* signaled work requests in flight */
    bool has_progress;     /* since the last check */
    int socket_error;
    atomic_int fatal_event; /* its ibv_event_type, plus one */
    int64_t next_check_ms, last_progress_ms;

    struct ibv_cq *cqs[NET_MEMBERS_MAX];      /* of a message connection */
    uint32_t peer_data_keys[NET_MEMBERS_MAX]; /* of a striped connection */

    /* Both */
    struct memory_region *control_region;
    uint64_t peer_control_address;
    uint32_t peer_control_keys[NET_MEMBERS_MAX];
};

static inline struct verbs_connection *get_verbs_connection(struct net_connection *conn) {
    return (struct verbs_connection *)conn;
}

static inline int get_qp_count(const struct net_connection *conn) {
    return conn->lane_count + conn->nic->member_count;
}

static inline struct remote_address get_peer_control_address(const struct queue_pair *qp,
                                                             size_t offset) {
    const struct verbs_connection *conn = qp->connection;
    return (struct remote_address){conn->peer_control_address + offset,
                                   conn->peer_control_keys[qp->peer_member]};
}

static inline ferryResult_t check_put_wr_count(const struct verbs_connection *conn,
                                               const struct net_put *put, int wr_count,
                                               int max_wr_count) {
    if (wr_count <= max_wr_count) return ferrySuccess;
    return FAIL(ferryUnsupported,
                "a put of %zu bytes needs %d work requests on %s; the maximum is %d", put->bytes,
                wr_count, conn->base.nic->name, max_wr_count);
}

/* liveness.c */

/* Call after polling the completions of a waiting connection. Fails if the peer or the device has
 * failed, or on a timeout. Rate-limited. */
ferryResult_t check_connection_alive(struct verbs_connection *conn);

/* poller.c */

struct verbs_poller {
    struct net_poller base;
    struct ibv_cq *cqs[NET_MEMBERS_MAX];
    /* Indices are not reused, since completions outlive connections. */
    struct verbs_connection **connections;
    uint32_t connection_count, next_check_index;

    /* The rest is unused if the poller is striped. All connections share free_wr_count: every work
     * request can produce a completion if its connection fails. */
    int free_wr_count;
    int reclaimable_wr_count;      /* of removed connections; free after the next poll */
    struct memory_region *scratch; /* receives the values that atomic adds fetch */
};

static inline struct verbs_poller *get_verbs_poller(struct net_poller *poller) {
    return (struct verbs_poller *)poller;
}

ferryResult_t verbs_poller_open(struct net_poller *base);
void verbs_poller_close(struct net_poller *base);
ferryResult_t verbs_poller_add(struct verbs_connection *conn);
void verbs_poller_remove(struct verbs_connection *conn);
ferryResult_t verbs_post_puts(struct net_connection *base, const struct net_put *puts, int count,
                              int *posted_count);
ferryResult_t verbs_post_gets(struct net_connection *base, const struct net_put *gets, int count,
                              int *posted_count);
ferryResult_t verbs_poll(struct net_poller *base);

/* puts.c */

ferryResult_t open_ordered_poller(struct verbs_poller *poller);
ferryResult_t open_ordered_queue(struct verbs_connection *conn);
ferryResult_t post_ordered_operations(struct verbs_connection *conn, enum ibv_wr_opcode opcode,
                                      const struct net_put *puts, int count, int *posted_count);
ferryResult_t handle_ordered_completion(struct verbs_connection *conn,
                                        const struct ibv_wc *completion);
