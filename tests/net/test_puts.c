/* Tests of the transport's one-sided API, which the NCCL net plugin does not expose. */
#include <poll.h>

#include "fixture.h"
#include "transport/transport.h"

enum { MAX_TEST_RANKS = 9, SIGNAL_COUNT = 16 };
#define DATA_BYTES (20 * MIB)

/* Rank 0 is connected to every other rank. */
static struct rank {
    const struct net_nic *nic;
    struct net_poller *poller;
    struct net_connection *connections[MAX_TEST_RANKS];
    uint64_t completed_counts[MAX_TEST_RANKS];
    ferryResult_t errors[MAX_TEST_RANKS];
    char *data;
    _Atomic uint64_t *signals;
    struct memory_region *data_region, *signal_region;
    struct net_window data_window, signal_window;
} ranks[MAX_TEST_RANKS];

static struct transport *transport;
static int rank_count;

static struct memory_region *open_region(const struct net_nic *nic, void *base, size_t bytes,
                                         enum net_access access) {
    struct memory_region *region;
    CHECK_OK(net_register_memory(
        nic, &(struct net_memory){.base = base, .bytes = bytes, .access = access}, &region));
    return region;
}

static void open_rank(struct rank *rank, int device, size_t bytes) {
    rank->nic = transport_get_nic(transport, device);
    CHECK_OK(net_poller_open(rank->nic, &rank->poller));
    rank->data = calloc(1, bytes);
    rank->signals = calloc(SIGNAL_COUNT, sizeof *rank->signals);
    rank->data_region = open_region(rank->nic, rank->data, bytes, NET_TARGET);
    rank->signal_region =
        open_region(rank->nic, rank->signals, SIGNAL_COUNT * sizeof(uint64_t), NET_SIGNAL_TARGET);
    rank->data_window = net_get_window(rank->data_region);
    rank->signal_window = net_get_window(rank->signal_region);
}

/* All other ranks connect concurrently to one listener on rank 0. */
static void open_ranks(int count, size_t bytes) {
    CHECK_OK(transport_open(&transport));
    rank_count = count;
    for (int i = 0; i < count; i++) open_rank(&ranks[i], i ? get_peer_device() : 0, bytes);
    struct net_handle handle;
    struct net_listener *listener;
    struct net_connector *connectors[MAX_TEST_RANKS];
    CHECK_OK(net_listen(ranks->nic, ranks->poller, &handle, &listener));
    for (int i = 1; i < count; i++)
        CHECK_OK(
            net_connect(ranks[i].nic, &handle,
                        &(struct net_connect_options){ranks[i].poller, NET_NO_TRAFFIC_CLASS, i},
                        &connectors[i]));
    int accepted_count = 0;
    POLL_UNTIL(accepted_count == count - 1) {
        for (int i = 1; i < count; i++)
            if (!ranks[i].connections[0])
                CHECK_OK(net_connector_poll(connectors[i], &ranks[i].connections[0]));
        struct net_connection *connection;
        CHECK_OK(net_listener_poll(listener, &connection));
        if (connection) ranks->connections[net_connection_get_label(connection)] = connection;
        accepted_count += connection != nullptr;
    }
    for (int i = 1; i < count; i++) net_connector_close(connectors[i]);
    net_listener_close(listener);
}

static void close_ranks(void) {
    for (struct rank *rank = ranks; rank < ranks + rank_count; rank++) {
        for (int i = 0; i < MAX_TEST_RANKS; i++) net_connection_close(rank->connections[i]);
        net_deregister_memory(rank->data_region);
        net_deregister_memory(rank->signal_region);
        net_poller_close(rank->poller);
        free(rank->data);
        free(rank->signals);
    }
    transport_release(transport);
}

TestSuite(puts, .fini = close_ranks, .timeout = 120);

static void poll_all_ranks(void) {
    for (struct rank *rank = ranks; rank < ranks + rank_count; rank++) {
        struct net_completion completions[2];
        int count;
        CHECK_OK(net_poll(rank->poller, completions, 2, &count));
        for (int i = 0; i < count; i++) {
            int peer = rank == ranks ? (int)net_connection_get_label(completions[i].connection) : 0;
            CHECK(completions[i].put_count >= rank->completed_counts[peer] && !rank->errors[peer]);
            rank->completed_counts[peer] = completions[i].put_count;
            rank->errors[peer] = completions[i].result;
        }
    }
}

/* A put to the same offset on dst_rank, which updates the signal with index src_rank. */
static struct net_put make_put(int src_rank, int dst_rank, size_t offset, size_t bytes,
                               enum net_signal signal, uint64_t value) {
    return (struct net_put){ranks[src_rank].data + offset,
                            bytes,
                            ranks[src_rank].data_region,
                            &ranks[dst_rank].data_window,
                            offset,
                            signal,
                            &ranks[dst_rank].signal_window,
                            src_rank * sizeof(uint64_t),
                            value,
                            0};
}

static void post_one_put(int src_rank, int dst_rank, struct net_put put) {
    int started_count;
    CHECK_OK(net_post_puts(ranks[src_rank].connections[dst_rank], &put, 1, &started_count));
    CHECK(started_count == 1);
}

/* Posts more rows than any queue holds; every seventh put sets the signal to the row count so
 * far. */
Test(puts, signal_is_ordered_after_data) {
    enum { ROW_COUNT = 2100, ROW_BYTES = 1500 };
    open_ranks(2, (size_t)ROW_COUNT * ROW_BYTES);
    static struct net_put puts[ROW_COUNT];
    for (size_t row = 0; row < ROW_COUNT; row++) {
        fill_pattern(ranks[1].data + row * ROW_BYTES, ROW_BYTES, row);
        puts[row] = make_put(1, 0, row * ROW_BYTES, ROW_BYTES,
                             row % 7 == 6 ? NET_SIGNAL_REPLACE : 0, row + 1);
        puts[row].previous_value = row - 6;
    }
    int posted_count = 0, started_count;
    size_t checked_count = 0;
    POLL_UNTIL(checked_count == ROW_COUNT && ranks[1].completed_counts[0] == ROW_COUNT) {
        CHECK_OK(net_post_puts(ranks[1].connections[0], puts + posted_count,
                               ROW_COUNT - posted_count, &started_count));
        posted_count += started_count;
        poll_all_ranks();
        CHECK(ranks[1].completed_counts[0] <= (uint64_t)posted_count);
        for (uint64_t signaled_count = ranks->signals[1]; checked_count < signaled_count;
             checked_count++)
            CHECK(has_pattern(ranks->data + checked_count * ROW_BYTES, ROW_BYTES, checked_count));
    }
}

/* No test system reorders writes, so the test passes an incorrect previous value: the result then
 * shows whether the NIC executed an atomic add or a write. */
Test(puts, ordered_signal_uses_nic_atomics_if_supported) {
    open_ranks(2, KIB);
    ranks[1].signals[0] = 100;
    struct net_put put = make_put(0, 1, 0, KIB, NET_SIGNAL_REPLACE, 7);
    put.previous_value = 9;
    post_one_put(0, 1, put);
    POLL_UNTIL(ranks[1].signals[0] != 100) poll_all_ranks();
    cr_assert_eq(ranks[1].signals[0], ranks->nic->has_atomics ? 98 : 7);
}

Test(puts, many_peers_add_to_one_signal_and_receive_replies) {
    open_ranks(MAX_TEST_RANKS, MAX_TEST_RANKS * KIB);
    for (int peer = 1; peer < MAX_TEST_RANKS; peer++) {
        fill_pattern(ranks[peer].data + peer * KIB, KIB, peer);
        struct net_put put =
            make_put(peer, 0, peer * KIB, (size_t)peer * 31, NET_SIGNAL_ADD, 1ULL << 40);
        put.signal_offset = 0;
        post_one_put(peer, 0, put);
        post_one_put(0, peer, make_put(0, peer, 0, 0, NET_SIGNAL_NONE, 0));
        post_one_put(0, peer, make_put(0, peer, 0, 0, NET_SIGNAL_ADD, -peer));
    }
    POLL_UNTIL(ranks->signals[0] == (MAX_TEST_RANKS - 1ULL) << 40) poll_all_ranks();
    for (int peer = 1; peer < MAX_TEST_RANKS; peer++) {
        cr_assert(has_pattern(ranks->data + peer * KIB, (size_t)peer * 31, peer));
        POLL_UNTIL(ranks[peer].signals[0] == (uint64_t)-peer && ranks->completed_counts[peer] == 2)
        poll_all_ranks();
    }
}

Test(puts, put_exceeds_work_request_and_socket_buffer_size) {
    open_ranks(2, DATA_BYTES);
    fill_pattern(ranks->data, DATA_BYTES, 9);
    post_one_put(0, 1, make_put(0, 1, 0, DATA_BYTES, NET_SIGNAL_STORE, 1));
    int fd = net_poller_get_fd(ranks[1].poller);
    if (!is_verbs()) cr_assert_eq(poll(&(struct pollfd){fd, POLLIN, 0}, 1, 60000), 1);
    POLL_UNTIL(ranks[1].signals[0] && ranks->completed_counts[1]) poll_all_ranks();
    cr_assert(has_pattern(ranks[1].data, DATA_BYTES, 9));
}

Test(puts, source_rejects_out_of_bounds_put) {
    open_ranks(2, KIB);
    struct net_put valid_put = make_put(0, 1, 0, KIB, NET_SIGNAL_STORE, 1), invalid_puts[6];
    for (int i = 0; i < 6; i++) invalid_puts[i] = valid_put;
    invalid_puts[0].offset = 1;
    invalid_puts[1].offset = -1;
    invalid_puts[2].source = ranks->data + 1;
    invalid_puts[3].signal_offset = 4;
    invalid_puts[4].signal_offset = SIGNAL_COUNT * sizeof(uint64_t);
    invalid_puts[5].signal_window = valid_put.window;
    for (int i = 0; i < 6; i++) {
        int started_count;
        cr_assert_eq(net_post_puts(ranks->connections[1],
                                   (struct net_put[]){valid_put, invalid_puts[i]}, 2,
                                   &started_count),
                     ferryInvalidArgument, "case %d", i);
        cr_assert_eq(started_count, 0);
    }
    post_one_put(0, 1, valid_put);
    POLL_UNTIL(ranks[1].signals[0] && ranks->completed_counts[1] == 1) poll_all_ranks();
}

/* Each peer uses a window that matches no registration of the target. */
Test(puts, target_rejects_out_of_bounds_put) {
    open_ranks(4, KIB);
    char *guarded = calloc(1, 2 * KIB);
    struct memory_region *target = open_region(ranks->nic, guarded, KIB, NET_TARGET);
    struct memory_region *source = open_region(ranks->nic, guarded + KIB, KIB, NET_SOURCE_ONLY);
    struct net_window invalid_windows[] = {
        {0}, net_get_window(target), net_get_window(target), net_get_window(source)};
    invalid_windows[1].address += KIB - 1;
    invalid_windows[2].key ^= 0x10;
    invalid_windows[3].access = NET_TARGET;
    for (int peer = 1; peer < 4; peer++) {
        fill_pattern(ranks[peer].data, KIB, peer);
        struct net_put put = make_put(peer, 0, 0, KIB, NET_SIGNAL_STORE, 1);
        put.window = &invalid_windows[peer];
        post_one_put(peer, 0, put);
        POLL_UNTIL(ranks[peer].errors[0] && ranks->errors[peer]) poll_all_ranks();
        cr_assert(ranks[peer].errors[0] == ferryRemoteError && !ranks->signals[peer]);
    }
    for (size_t i = 0; i < 2 * KIB; i++) CHECK(!guarded[i]);
    net_deregister_memory(target);
    net_deregister_memory(source);
    free(guarded);
}

Test(puts, peer_disconnect_fails_only_its_connection) {
    open_ranks(3, MIB);
    post_one_put(1, 0, make_put(1, 0, 0, MIB, NET_SIGNAL_NONE, 0));
    net_connection_close(ranks[1].connections[0]);
    ranks[1].connections[0] = nullptr;
    POLL_UNTIL(ranks->errors[1]) poll_all_ranks();
    struct net_put put = make_put(0, 1, 0, 1, NET_SIGNAL_NONE, 0);
    cr_assert_eq(net_post_puts(ranks->connections[1], &put, 1, &(int){0}), ferryRemoteError);
    post_one_put(0, 2, make_put(0, 2, 0, MIB, NET_SIGNAL_STORE, 5));
    POLL_UNTIL(ranks[2].signals[0] == 5 && ranks->completed_counts[2] == 1) poll_all_ranks();
}
