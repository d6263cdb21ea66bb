/* Latency and bandwidth benchmarks of a net plugin's send and receive. */
#include <err.h>
#include <stdlib.h>
#include <string.h>

#include "net_measure.h"
#include "tests/support/threads.h"

enum { QUEUE_DEPTH = 8 };

/* One endpoint of a connection, with a buffer per request. */
struct endpoint {
    struct net_plugin *plugin;
    bool is_sender;
    size_t bytes, stride;
    void *connection, *region;
    char *buffers;
    long started_count, completed_count;
    struct poll_state poll_state;
    void *requests[QUEUE_DEPTH];
};

struct peer {
    struct endpoint sender, receiver;
    bool is_initiator, is_streaming;
    long iteration_count;
};

static char *get_message_buffer(const struct endpoint *endpoint, long message) {
    return endpoint->buffers + message % QUEUE_DEPTH * endpoint->stride;
}

/* The first and last bytes of a message carry its sequence number. */
static bool try_start_message(struct endpoint *endpoint) {
    void *data = get_message_buffer(endpoint, endpoint->started_count),
         **request = &endpoint->requests[endpoint->started_count % QUEUE_DEPTH];
    *request = nullptr;
    if (endpoint->is_sender) {
        ((char *)data)[0] = ((char *)data)[endpoint->bytes - 1] = (char)endpoint->started_count;
        check_nccl(plugin_send(endpoint->plugin, endpoint->connection, data, endpoint->bytes, 0,
                               endpoint->region, request),
                   "isend");
    } else {
        check_nccl(plugin_receive(endpoint->plugin, endpoint->connection, 1, &data,
                                  &endpoint->bytes, &(int){0}, &endpoint->region, request),
                   "irecv");
    }
    if (*request)
        endpoint->started_count++;
    else
        back_off_after_poll(&endpoint->poll_state, false);
    return *request;
}

static bool try_complete_message(struct endpoint *endpoint) {
    int done, bytes;
    check_nccl(endpoint->plugin->common->test(
                   endpoint->requests[endpoint->completed_count % QUEUE_DEPTH], &done, &bytes),
               "test");
    back_off_after_poll(&endpoint->poll_state, done);
    if (!done) return false;
    const char *data = get_message_buffer(endpoint, endpoint->completed_count),
               stamp = (char)endpoint->completed_count++;
    if ((size_t)bytes != endpoint->bytes || data[0] != stamp || data[bytes - 1] != stamp)
        errx(1, "size or data mismatch in message %ld of %zu bytes", endpoint->completed_count,
             endpoint->bytes);
    return true;
}

static void stream_messages(struct endpoint *endpoint, long count) {
    for (long end_count = endpoint->completed_count + count;
         endpoint->completed_count < end_count;) {
        while (endpoint->started_count < end_count &&
               endpoint->started_count < endpoint->completed_count + QUEUE_DEPTH &&
               try_start_message(endpoint)) {
        }
        if (endpoint->completed_count < endpoint->started_count) try_complete_message(endpoint);
    }
}

static int run_peer(int index, void *peers) {
    struct peer *peer = (struct peer *)peers + index;
    if (peer->is_streaming)
        stream_messages(peer->is_initiator ? &peer->sender : &peer->receiver,
                        peer->iteration_count);
    for (long i = 0; !peer->is_streaming && i < peer->iteration_count; i++) {
        while (!try_start_message(&peer->receiver)) {
        }
        if (peer->is_initiator) stream_messages(&peer->sender, 1);
        while (!try_complete_message(&peer->receiver)) {
        }
        if (!peer->is_initiator) stream_messages(&peer->sender, 1);
    }
    return 0;
}

static void run_peers(void *argument, long count) {
    struct peer *peers = argument;
    peers[0].iteration_count = peers[1].iteration_count = count;
    run_on_threads(2, run_peer, peers);
}

static void set_up_endpoint(struct endpoint *endpoint, struct net_plugin *plugin, bool is_sender,
                            size_t bytes) {
    enum { PAGE_BYTES = 4096 };
    endpoint->plugin = plugin;
    endpoint->is_sender = is_sender;
    endpoint->bytes = bytes;
    endpoint->stride = (bytes + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES;
    endpoint->buffers = aligned_alloc(PAGE_BYTES, QUEUE_DEPTH * endpoint->stride);
    if (!endpoint->buffers) errx(1, "cannot allocate %d buffers of %zu bytes", QUEUE_DEPTH, bytes);
    memset(endpoint->buffers, 0xff, QUEUE_DEPTH * endpoint->stride);
    check_nccl(plugin->common->register_memory(endpoint->connection, endpoint->buffers,
                                               QUEUE_DEPTH * endpoint->stride, NCCL_HOST_MEMORY,
                                               &endpoint->region),
               "regMr");
}

static void tear_down_endpoint(struct endpoint *endpoint) {
    const struct nccl_net_v8 *ops = endpoint->plugin->common;
    check_nccl(ops->deregister(endpoint->connection, endpoint->region), "deregMr");
    free(endpoint->buffers);
    check_nccl(
        (endpoint->is_sender ? ops->close_sender : ops->close_receiver)(endpoint->connection),
        "close");
}

double measure_messages(struct benchmark_config *config, struct benchmark_case bench_case) {
    bool is_streaming = bench_case.kind == CASE_STREAM;
    struct peer peers[2] = {{.is_initiator = true, .is_streaming = is_streaming},
                            {.is_streaming = is_streaming}};
    int direction_count = is_streaming ? 1 : 2;
    for (int i = 0; i < direction_count; i++) {
        struct endpoint *sender = &peers[i].sender, *receiver = &peers[!i].receiver;
        check_nccl(plugin_connect_pair(&config->plugin, config->devices[i], config->devices[!i],
                                       &sender->connection, &receiver->connection),
                   "connect");
        set_up_endpoint(sender, &config->plugin, true, bench_case.bytes);
        set_up_endpoint(receiver, &config->plugin, false, bench_case.bytes);
    }

    double seconds = measure_seconds_per_op(config, run_peers, peers);
    for (int i = 0; i < direction_count; i++) {
        tear_down_endpoint(&peers[i].sender);
        tear_down_endpoint(&peers[!i].receiver);
    }
    return seconds / direction_count;
}
