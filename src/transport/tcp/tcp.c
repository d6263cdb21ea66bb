/* NICs, memory regions and connections of the TCP backend, and its transport_ops. */
#include "tcp.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

#include "transport/interfaces.h"

/* Counts the cores that this process may use, by its affinity mask and cgroup quota. */
static int count_usable_cores(void) {
    cpu_set_t allowed;
    long core_count =
        sched_getaffinity(0, sizeof allowed, &allowed) ? CPU_SETSIZE : CPU_COUNT(&allowed);
    char line[64], *rest;
    if (!read_first_line(line, sizeof line, "/sys/fs/cgroup/cpu.max")) return (int)core_count;
    long quota = strtol(line, &rest, 10), period = strtol(rest, nullptr, 10);
    return (int)(quota > 0 && period > 0 ? MIN(core_count, quota / period) : core_count);
}

/* Per pool. Reserves two cores for the callers. A single I/O thread would be no faster than the
 * calling thread. */
static int choose_thread_count(const struct transport *transport) {
    enum { MAX_DEFAULT_THREADS = 6 };
    if (transport->nccl_values[SOCKET_NTHREADS] >= 0)
        return (int)transport->nccl_values[SOCKET_NTHREADS];
    int thread_count = MIN((count_usable_cores() - 2) / 2, MAX_DEFAULT_THREADS);
    return thread_count > 1 ? thread_count : 0;
}

static void init_nic(struct net_nic *nic, const struct interface *interface, int stripe_count) {
    char text[PATH_MAX];
    snprintf(nic->name, sizeof nic->name, "%s", interface->name);
    snprintf(text, sizeof text, "/sys/class/net/%s/device", interface->name);
    nic->pci_path = realpath(text, nullptr);
    if (read_first_line(text, sizeof text, "/sys/class/net/%s/speed", interface->name))
        nic->speed_mbps = (int)strtol(text, nullptr, 10);
    if (nic->speed_mbps <= 0) nic->speed_mbps = 10000; /* NCCL's default */
    nic->link_layer = "TCP";
    nic->guid = nic->members[0];
    nic->max_connections = 65536;
    nic->lane_count = 1 + stripe_count;
    nic->address = interface->address;
    char address[SOCKET_TEXT_BYTES];
    snprintf(nic->description, sizeof nic->description, "%s, %d stripes per connection",
             socket_format_address(&nic->address, address), stripe_count);
}

static ferryResult_t tcp_open(struct transport *base) {
    struct tcp_transport *transport = (struct tcp_transport *)base;
    transport->regions_lock = (pthread_rwlock_t)PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
    transport->stripe_bytes = setting_get_or_default(SETTING_TCP_STRIPE_BYTES);
    int thread_count = choose_thread_count(base);
    thread_pool_init(&transport->send_pool, true, thread_count);
    thread_pool_init(&transport->recv_pool, false, thread_count);

    int64_t sockets_per_thread = base->nccl_values[SOCKET_NSOCKS_PERTHREAD];
    int stripe_count =
        (int)MIN(thread_count * (sockets_per_thread < 0 ? 1 : sockets_per_thread), TCP_STRIPES_MAX);
    struct interface_list interfaces;
    TRY(find_interfaces(base, &interfaces));
    for (int i = 0; i < interfaces.count; i++)
        init_nic(transport_add_nic(base), &interfaces.entries[i], stripe_count);
    return ferrySuccess;
}

static void tcp_close(struct transport *base) {
    struct tcp_transport *transport = (struct tcp_transport *)base;
    thread_pool_destroy(&transport->send_pool);
    thread_pool_destroy(&transport->recv_pool);
}

static ferryResult_t tcp_register_memory(struct memory_region *region) {
    struct tcp_transport *transport = get_tcp_transport(region->nic);
    if (region->memory.is_on_gpu)
        return FAIL(ferryUnsupported,
                    "TCP cannot access GPU memory; stage the data in host memory");
    if (region->memory.access == NET_SOURCE_ONLY) return ferrySuccess;
    TRY(fill_random_bytes(&region->key, sizeof region->key));
    region->key |= 1; /* 0 marks a region that is not in `regions` */
    pthread_rwlock_wrlock(&transport->regions_lock);
    LIST_INSERT_HEAD(&transport->regions, region, list_entry);
    pthread_rwlock_unlock(&transport->regions_lock);
    return ferrySuccess;
}

static void tcp_deregister_memory(struct memory_region *region) {
    struct tcp_transport *transport = get_tcp_transport(region->nic);
    if (!region->key) return;
    pthread_rwlock_wrlock(&transport->regions_lock);
    LIST_REMOVE(region, list_entry);
    pthread_rwlock_unlock(&transport->regions_lock);
}

static ferryResult_t tcp_open_connection(struct net_connection *base) {
    TAILQ_INIT(&get_tcp_connection(base)->unexpected_messages);
    get_tcp_connection(base)->send_fd = get_tcp_connection(base)->recv_fd = -1;
    return ferrySuccess;
}

static ferryResult_t tcp_start_connection(struct net_connection *base) {
    struct tcp_connection *conn = get_tcp_connection(base);
    struct tcp_transport *transport = get_tcp_transport(base->nic);
    conn->send_fd = base->sockets[base->is_connector];
    conn->recv_fd = base->sockets[!base->is_connector];
    if (base->poller) return tcp_poller_add(conn);

    struct thread_pool *pool = base->is_connector ? &transport->send_pool : &transport->recv_pool;
    for (; conn->stripe_count < base->lane_count - 1; conn->stripe_count++)
        TRY(stripe_open(pool, base->sockets[2 + conn->stripe_count], &conn->stripe_error,
                        &conn->stripes[conn->stripe_count]));
    return ferrySuccess;
}

static void tcp_abort_connection(struct net_connection *base) {
    struct tcp_connection *conn = get_tcp_connection(base);
    while (conn->stripe_count) stripe_close(conn->stripes[--conn->stripe_count]);
    if (base->poller) tcp_poller_remove(conn);
    /* The matched receives fail now, so a later call must not copy these messages to them. */
    for (struct unexpected_message *message = TAILQ_FIRST(&conn->unexpected_messages); message;
         message = TAILQ_NEXT(message, list_entry))
        message->staging.pending_count += message->matched_recv != nullptr;
}

static void tcp_close_connection(struct net_connection *base) {
    tcp_abort_connection(base);
    for (struct unexpected_message *
             message = TAILQ_FIRST(&get_tcp_connection(base)->unexpected_messages),
            *next;
         message; message = next) {
        next = TAILQ_NEXT(message, list_entry);
        free(message);
    }
}

const struct transport_ops tcp_ops = {
    .name = "TCP",
    .protocol = 0x5401,
    .transport_size = sizeof(struct tcp_transport),
    .region_size = sizeof(struct memory_region),
    .connection_size = sizeof(struct tcp_connection),
    .poller_size = sizeof(struct net_poller),
    .open = tcp_open,
    .close = tcp_close,
    .register_memory = tcp_register_memory,
    .deregister_memory = tcp_deregister_memory,
    .open_connection = tcp_open_connection,
    .start_connection = tcp_start_connection,
    .abort_connection = tcp_abort_connection,
    .close_connection = tcp_close_connection,
    .send = tcp_send,
    .receive = tcp_receive,
    .progress = tcp_progress,
    .open_poller = tcp_poller_open,
    .close_poller = tcp_poller_close,
    .put = tcp_post_puts,
    .poll = tcp_poll,
};
