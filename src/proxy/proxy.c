/* The proxy thread's progress loop, sleep policy and failure propagation. */
#include "proxy.h"

#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "util/clock.h"
#include "util/system.h"

/* Without traffic the thread spins, then yields, then sleeps briefly, then sleeps longer. Each
 * *_PHASE_NS is the time since the last traffic at which that phase ends. */
enum {
    NS_PER_US = 1000,
    NS_PER_MS = 1000 * NS_PER_US,
    SPIN_PHASE_NS = 100 * NS_PER_US,
    YIELD_PHASE_NS = 10 * NS_PER_MS,
    SHORT_SLEEP_PHASE_NS = 1000 * NS_PER_MS,
    SHORT_SLEEP_NS = 50 * NS_PER_US,
    LONG_SLEEP_NS = NS_PER_MS,
    IDLE_SLEEP_NS = 100 * NS_PER_MS, /* between calls, when only an abort flag can arrive */
    ABORT_SEND_TIMEOUT_MS = 200,     /* to propagate a failure before the thread exits */
    POLL_BATCH_SIZE = 16,
};

struct proxy {
    /* Shared with the calling threads; accessed atomically. */
    alignas(LINE_BYTES) uint32_t call_count;
    uint32_t is_call_running;
    bool is_sleeping, is_stopping;

    int wakeup_fd;
    pthread_t thread;
    struct proxy_peer *peers_by_connection[MAX_RANKS];
    struct proxy_params params;
    struct send_queues *queues;
};

static void mark_disconnected(struct proxy *proxy, struct proxy_peer *peer) {
    peer->is_disconnected = true;
    set_rank_bit(proxy->params.host_status->disconnected, peer->rank);
}

static void mark_all_disconnected(struct proxy *proxy) {
    for (int i = 0; i < proxy->params.peer_count; i++)
        mark_disconnected(proxy, &proxy->params.peers[i]);
}

static int compare_connections(const void *first, const void *second) {
    uintptr_t a = (uintptr_t)(*(struct proxy_peer *const *)first)->connection;
    uintptr_t b = (uintptr_t)(*(struct proxy_peer *const *)second)->connection;
    return (a > b) - (a < b);
}

static struct proxy_peer *find_peer(const struct proxy *proxy, struct net_connection *connection) {
    const struct proxy_peer *key = &(struct proxy_peer){.connection = connection};
    struct proxy_peer **found = bsearch(&key, proxy->peers_by_connection, proxy->params.peer_count,
                                        sizeof(struct proxy_peer *), compare_connections);
    return *found;
}

static bool poll_connections(struct proxy *proxy) {
    struct net_completion completions[POLL_BATCH_SIZE];
    int completion_count = 0;
    if (proxy->params.poller &&
        net_poll(proxy->params.poller, completions, POLL_BATCH_SIZE, &completion_count))
        mark_all_disconnected(proxy);
    for (int i = 0; i < completion_count; i++) {
        struct proxy_peer *peer = find_peer(proxy, completions[i].connection);
        peer->completed_count = completions[i].put_count;
        if (completions[i].result) mark_disconnected(proxy, peer);
    }
    return completion_count;
}

/* Copies a remote failure to host_status, and sends a failure to all peers. Returns the group's
 * failure, or 0. */
static uint64_t propagate_failure(struct proxy *proxy) {
    uint64_t *local_failure = &proxy->params.host_status->failure,
             failure = __atomic_load_n(local_failure, __ATOMIC_ACQUIRE);
    if (!failure &&
        (failure = __atomic_load_n(proxy->params.buffers->abort_flag, __ATOMIC_ACQUIRE)))
        __atomic_store_n(local_failure, failure, __ATOMIC_RELEASE);
    for (int i = 0; failure && i < proxy->params.peer_count; i++) {
        struct proxy_peer *peer = &proxy->params.peers[i];
        struct net_put abort_put = {.signal = NET_SIGNAL_STORE,
                                    .signal_window = &peer->windows[WINDOW_SIGNALS],
                                    .signal_value = failure};
        peer->is_abort_sent = peer->is_abort_sent || post_to_peer(peer, &abort_put, 1);
    }
    return failure;
}

static bool progress_proxy(struct proxy *proxy) {
    bool has_progressed = send_queues_progress(proxy->queues);
    return poll_connections(proxy) || has_progressed;
}

/* Returns whether data arrived on a socket. */
static bool wait_for_wakeup(struct proxy *proxy, uint32_t call_count, long timeout_ns) {
    struct pollfd poll_fds[] = {
        {proxy->wakeup_fd, POLLIN, 0},
        {proxy->params.poller ? net_poller_get_fd(proxy->params.poller) : -1, POLLIN, 0}};
    __atomic_store_n(&proxy->is_sleeping, true, __ATOMIC_SEQ_CST);
    if (call_count == __atomic_load_n(&proxy->call_count, __ATOMIC_SEQ_CST))
        ppoll(poll_fds, 2, &(struct timespec){0, timeout_ns}, nullptr);
    __atomic_store_n(&proxy->is_sleeping, false, __ATOMIC_RELAXED);
    if (poll_fds[0].revents) eventfd_read(proxy->wakeup_fd, &(eventfd_t){0});
    return poll_fds[1].revents;
}

static void run_progress_loop(struct proxy *proxy) {
    const struct proxy_params *params = &proxy->params;
    uint64_t inactive_since_ns = 0;
    for (uint32_t last_call_count = 0; !__atomic_load_n(&proxy->is_stopping, __ATOMIC_ACQUIRE);) {
        uint32_t call_count = __atomic_load_n(&proxy->call_count, __ATOMIC_ACQUIRE);
        bool is_idle =
            params->is_synchronous && !__atomic_load_n(&proxy->is_call_running, __ATOMIC_ACQUIRE);
        bool has_progressed = progress_proxy(proxy);
        /* After a failure, puts to a dead peer may never complete, so they do not count as
         * traffic. */
        if ((!propagate_failure(proxy) && has_progressed) || call_count != last_call_count)
            inactive_since_ns = 0;
        last_call_count = call_count;
        if (has_progressed && !inactive_since_ns && !params->is_synchronous) continue;

        uint64_t now_ns = get_time_ns();
        if (!inactive_since_ns) inactive_since_ns = now_ns;
        uint64_t inactive_ns = now_ns - inactive_since_ns;
        if (inactive_ns >= (is_idle ? SPIN_PHASE_NS : YIELD_PHASE_NS)) {
            bool may_sleep_long = is_idle && !has_progressed;
            if (wait_for_wakeup(proxy, call_count,
                                may_sleep_long                       ? IDLE_SLEEP_NS
                                : inactive_ns < SHORT_SLEEP_PHASE_NS ? SHORT_SLEEP_NS
                                                                     : LONG_SLEEP_NS))
                inactive_since_ns = 0;
        } else if (params->is_synchronous || inactive_ns >= SPIN_PHASE_NS) {
            sched_yield(); /* a host-backend rank may need this core */
        }
    }
}

static bool has_puts_in_flight(const struct proxy *proxy) {
    for (int i = 0; i < proxy->params.peer_count; i++) {
        const struct proxy_peer *peer = &proxy->params.peers[i];
        if (!peer->is_disconnected && peer->completed_count != peer->posted_count) return true;
    }
    return false;
}

/* Peers may still need the data of this rank's last call. */
static void drain_send_queues(struct proxy *proxy) {
    for (int64_t start_ms = get_time_ms();; usleep(SHORT_SLEEP_NS / NS_PER_US)) {
        bool has_progressed = progress_proxy(proxy), has_failed = propagate_failure(proxy);
        if (!has_progressed && !has_puts_in_flight(proxy)) return;
        if (get_time_ms() - start_ms >=
            (has_failed ? min_u32(ABORT_SEND_TIMEOUT_MS, proxy->params.timeout_ms)
                        : (uint32_t)proxy->params.timeout_ms))
            return;
    }
}

static void *run_proxy_thread(void *proxy) {
    prctl(PR_SET_NAME, "ferry-proxy");
    prctl(PR_SET_TIMERSLACK, NS_PER_US);
    log_expect_failures(); /* every connection is closed eventually */
    run_progress_loop(proxy);
    drain_send_queues(proxy);
    return nullptr;
}

static void free_proxy(struct proxy *proxy) {
    if (proxy->wakeup_fd >= 0) close(proxy->wakeup_fd);
    send_queues_destroy(proxy->queues);
    free(proxy);
}

static ferryResult_t start_proxy_thread(struct proxy *proxy, const cpu_set_t *cores) {
    const struct proxy_params *params = &proxy->params;
    if ((proxy->wakeup_fd = eventfd(0, EFD_CLOEXEC)) < 0) return SYSTEM_FAILURE("eventfd");
    proxy->queues =
        send_queues_create(params->layout, params->buffers, params->peers, params->peer_count);
    if (!proxy->queues)
        return FAIL(ferryOutOfMemory, "cannot allocate the send queues for %d peers",
                    params->peer_count);
    for (int i = 0; i < params->peer_count; i++) proxy->peers_by_connection[i] = &params->peers[i];
    qsort(proxy->peers_by_connection, params->peer_count, sizeof(struct proxy_peer *),
          compare_connections);

    int error = thread_start(&proxy->thread, cores, run_proxy_thread, proxy);
    return error ? FAIL(ferrySystemError, "cannot start the proxy thread: %s", strerror(error))
                 : ferrySuccess;
}

ferryResult_t proxy_start(const struct proxy_params *params, const cpu_set_t *cores,
                          struct proxy **started) {
    struct proxy *proxy = aligned_alloc(alignof(struct proxy), sizeof *proxy);
    if (!proxy)
        return FAIL(ferryOutOfMemory, "cannot allocate %zu bytes for the proxy", sizeof *proxy);
    *proxy = (struct proxy){.params = *params};
    ferryResult_t result = start_proxy_thread(proxy, cores);
    if (result == ferrySuccess)
        *started = proxy;
    else
        free_proxy(proxy);
    return result;
}

static void wake_proxy(struct proxy *proxy) {
    __atomic_fetch_add(&proxy->call_count, 1, __ATOMIC_SEQ_CST);
    if (__atomic_load_n(&proxy->is_sleeping, __ATOMIC_SEQ_CST)) eventfd_write(proxy->wakeup_fd, 1);
}

void proxy_stop(struct proxy *proxy) {
    if (!proxy) return;
    __atomic_store_n(&proxy->is_stopping, true, __ATOMIC_RELEASE);
    eventfd_write(proxy->wakeup_fd, 1);
    pthread_join(proxy->thread, nullptr);
    free_proxy(proxy);
}

void proxy_begin_call(struct proxy *proxy) {
    __atomic_store_n(&proxy->is_call_running, true, __ATOMIC_RELEASE);
    wake_proxy(proxy);
}

void proxy_end_call(struct proxy *proxy) {
    __atomic_store_n(&proxy->is_call_running, false, __ATOMIC_RELEASE);
}
