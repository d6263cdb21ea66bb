/* Conformance tests of send and receive. */
#include <sched.h>
#include <time.h>
#include <unistd.h>

#include "fixture.h"

TEST_ALL_VERSIONS(sizes_around_protocol_thresholds_transfer_intact) {
    open_plugin(version);
    struct endpoint_pair pair = open_pair(3 * MIB);
    static const size_t thresholds[] = {1,        80,       96,        1 * KIB, 8 * KIB, 16 * KIB,
                                        32 * KIB, 64 * KIB, 256 * KIB, 1 * MIB, 2 * MIB};
    for (size_t i = 0; i < sizeof thresholds / sizeof *thresholds; i++)
        for (size_t bytes = thresholds[i] - 1; bytes <= thresholds[i] + 1; bytes++)
            check_transfer(&pair, bytes, bytes);
    close_pair(&pair);
}

TEST_ALL_VERSIONS(short_and_empty_sends_report_their_sizes) {
    open_plugin(version);
    struct endpoint_pair pair = open_pair(MIB);
    static const size_t sizes[] = {0, 5, 0, 0, 70001, 0, 300001, 7};
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) check_transfer(&pair, sizes[i], MIB);

    void *send, *receive;
    int size = -1;
    CHECK_OK(plugin_receive(&net_plugin, pair.receiver.connection, 1, &(void *){nullptr},
                            &(size_t){0}, &(int){0}, &(void *){nullptr}, &receive));
    CHECK_OK(plugin_send(&net_plugin, pair.sender.connection, nullptr, 0, 0, nullptr, &send));
    wait_for_transfer(send, receive, &size);
    cr_assert_eq(size, 0);
    close_pair(&pair);
}

/* NCCL's maximum in flight: 32 receives of 8 buffers each, and one send per buffer. */
TEST_ALL_VERSIONS(tags_select_buffers_in_32_grouped_receives) {
    enum { GROUP_COUNT = 32, GROUP_SIZE = 8, SLOT_BYTES = 4 * KIB };
    open_plugin(version);
    struct endpoint_pair pair = open_pair((size_t)GROUP_COUNT * GROUP_SIZE * SLOT_BYTES);
    void *receives[GROUP_COUNT], *sends[GROUP_COUNT * GROUP_SIZE];
    for (size_t group = 0; group < GROUP_COUNT; group++) {
        void *data[GROUP_SIZE], *regions[GROUP_SIZE];
        size_t sizes[GROUP_SIZE];
        int tags[GROUP_SIZE];
        for (int i = 0; i < GROUP_SIZE; i++) {
            data[i] = pair.receiver.memory + (group * GROUP_SIZE + i) * SLOT_BYTES;
            regions[i] = pair.receiver.region;
            sizes[i] = SLOT_BYTES;
            tags[i] = 1000 * i - 1;
        }
        CHECK_OK(plugin_receive(&net_plugin, pair.receiver.connection, GROUP_SIZE, data, sizes,
                                tags, regions, &receives[group]));
        cr_assert_not_null(receives[group]);
    }
    cr_assert_null(try_receive(&pair.receiver, 0, 1, 0), "the 33rd receive must be deferred");

    for (size_t n = 0; n < (size_t)GROUP_COUNT * GROUP_SIZE; n++) {
        size_t slot = n ^ 5; /* out of order within each group */
        fill_pattern(pair.sender.memory + slot * SLOT_BYTES, slot * 16, slot);
        sends[n] = post_send(&pair.sender, slot * SLOT_BYTES, slot * 16,
                             1000 * (int)(slot % GROUP_SIZE) - 1);
    }
    for (size_t group = 0; group < GROUP_COUNT; group++) {
        int sizes[GROUP_SIZE];
        POLL_UNTIL(test_request(&receives[group], sizes)) {
            for (size_t i = 0; i < GROUP_SIZE; i++)
                test_request(&sends[group * GROUP_SIZE + i], nullptr);
        }
        for (size_t i = 0, slot = group * GROUP_SIZE; i < GROUP_SIZE; i++, slot++) {
            CHECK((size_t)sizes[i] == slot * 16);
            CHECK(has_pattern(pair.receiver.memory + slot * SLOT_BYTES, sizes[i], slot));
        }
    }
    for (int n = 0; n < GROUP_COUNT * GROUP_SIZE; n++)
        POLL_UNTIL(test_request(&sends[n], nullptr)) {}
    close_pair(&pair);
}

/* The sender completes and closes before the receiver tests the last messages. */
TEST_ALL_VERSIONS(pipelined_large_messages_arrive_in_order) {
    enum { MESSAGE_COUNT = 32, SLOT_BYTES = 300 * KIB + 1 };
    open_plugin(version);
    struct endpoint_pair pair = open_pair((size_t)MESSAGE_COUNT * SLOT_BYTES);
    void *receives[MESSAGE_COUNT], *sends[MESSAGE_COUNT];
    for (size_t i = 0; i < MESSAGE_COUNT; i++) {
        fill_pattern(pair.sender.memory + i * SLOT_BYTES, SLOT_BYTES, i);
        cr_assert_not_null(receives[i] =
                               try_receive(&pair.receiver, i * SLOT_BYTES, SLOT_BYTES, 0));
    }
    for (size_t i = 0; i < MESSAGE_COUNT; i++)
        sends[i] = post_send(&pair.sender, i * SLOT_BYTES, SLOT_BYTES, 0);
    int received_count = 0;
    for (int i = 0; i < MESSAGE_COUNT; i++) POLL_UNTIL(test_request(&sends[i], nullptr)) {
            if (received_count < MESSAGE_COUNT)
                received_count += test_request(&receives[received_count], nullptr);
        }
    close_sender(&pair.sender);
    for (size_t i = 0; i < MESSAGE_COUNT; i++) {
        POLL_UNTIL(test_request(&receives[i], nullptr)) {}
        CHECK(has_pattern(pair.receiver.memory + i * SLOT_BYTES, SLOT_BYTES, i));
    }
    close_receiver(&pair.receiver);
}

TEST_ALL_VERSIONS(eager_messages_are_received_after_sender_closes) {
    enum { MESSAGE_COUNT = 12, SLOT_BYTES = 1000 };
    open_plugin(version);
    struct endpoint_pair pair = open_pair((size_t)MESSAGE_COUNT * SLOT_BYTES);
    for (size_t i = 0; i < MESSAGE_COUNT; i++) {
        fill_pattern(pair.sender.memory, i * 80, i);
        void *send = try_send(&pair.sender, 0, i * 80, (int)i % 2);
        cr_assert_not_null(send);
        POLL_UNTIL(test_request(&send, nullptr)) {}
    }
    close_sender(&pair.sender);
    for (size_t n = 0; n < MESSAGE_COUNT; n++) {
        size_t i = n ^ 1;
        int size;
        void *receive = try_receive(&pair.receiver, i * SLOT_BYTES, SLOT_BYTES, (int)i % 2);
        POLL_UNTIL(test_request(&receive, &size)) {}
        cr_assert(size == (int)i * 80 &&
                  has_pattern(pair.receiver.memory + i * SLOT_BYTES, size, i));
    }
    close_receiver(&pair.receiver);
}

TEST_ALL_VERSIONS(shared_connection_handles_randomly_interleaved_tags) {
    open_plugin(version);
    struct endpoint_pair pair = open_pair(is_verbs() ? MIB : 16 * MIB);
    exchange_random_messages(&pair, 300);
    close_pair(&pair);
}

Test(transfers, unmatched_tag_is_throttled_without_blocking_other_tags, .timeout = 120) {
    open_plugin(12);
    struct endpoint_pair pair = open_pair(KIB);
    void *receive = try_receive(&pair.receiver, 0, KIB, 2), *send;
    int unmatched_count = 0;
    for (; (send = try_send(&pair.sender, 0, 1000, 1)); unmatched_count++) {
        CHECK(unmatched_count < 1000);
        POLL_UNTIL(test_request(&send, nullptr)) {}
        CHECK(!test_request(&receive, nullptr));
    }
    int size;
    send = post_send(&pair.sender, 0, 77, 2);
    wait_for_transfer(send, receive, &size);
    cr_assert_eq(size, 77);

    for (; unmatched_count; unmatched_count--) {
        receive = try_receive(&pair.receiver, 0, KIB, 1);
        POLL_UNTIL(test_request(&receive, &size)) {}
        CHECK(size == 1000);
    }
    receive = try_receive(&pair.receiver, 0, KIB, 1);
    send = post_send(&pair.sender, 0, 78, 1);
    wait_for_transfer(send, receive, &size);
    cr_assert_eq(size, 78);
    close_pair(&pair);
}

#ifdef __SANITIZE_THREAD__
#define HUGE_BYTES (64 * MIB) /* touching TSan's shadow memory for 1 GiB takes 30 s */
#else
#define HUGE_BYTES (1024 * MIB)
#endif

/* Soft-RoCE limits a work request to 8 MiB, and would need 30 s for 1 GiB. */
TEST_ALL_VERSIONS(huge_messages_transfer_intact) {
    size_t bytes = get_peer_device() ? 17 * MIB + 3 : HUGE_BYTES;
    open_plugin(version);
    struct endpoint_pair pair = open_pair(bytes);
    check_transfer(&pair, bytes, bytes);
    close_pair(&pair);
}

TEST_ALL_VERSIONS(oversize_message_fails_without_writing) {
    open_plugin(version);
    for (size_t bytes = 100; bytes < MIB; bytes *= 70) {
        struct endpoint_pair pair = open_pair(bytes);
        fill_pattern(pair.sender.memory, bytes, 1);
        void *receive = try_receive(&pair.receiver, 0, bytes - 1, 0);
        post_send(&pair.sender, 0, bytes, 0);
        cr_assert_eq(wait_for_error(receive), NCCL_INVALID_USAGE);
        for (size_t i = 0; i < bytes; i++) CHECK(!pair.receiver.memory[i]);
        close_pair(&pair);
    }
    cr_assert_not_null(strstr(get_warning_log(), "sent 100 bytes for a buffer of 99"), "%s",
                       get_warning_log());
}

TEST_ALL_VERSIONS(invalid_arguments_are_rejected_and_connection_stays_usable) {
    open_plugin(version);
    struct endpoint_pair pair = open_pair(KIB);
    struct test_endpoint *sender = &pair.sender, *receiver = &pair.receiver;
    void *request, *data[9] = {receiver->memory}, *regions[9] = {receiver->region};
    size_t sizes[9] = {KIB + 1};
    int tags[9] = {};
    cr_assert_eq(plugin_send(&net_plugin, sender->connection, sender->memory + 1, KIB, 0,
                             sender->region, &request),
                 NCCL_INVALID_ARGUMENT);
    cr_assert_eq(plugin_send(&net_plugin, sender->connection, sender->memory, -1, 0, sender->region,
                             &request),
                 NCCL_INVALID_ARGUMENT);
    cr_assert_eq(plugin_send(&net_plugin, receiver->connection, receiver->memory, 1, 0,
                             receiver->region, &request),
                 NCCL_INVALID_USAGE);
    cr_assert_eq(
        plugin_receive(&net_plugin, receiver->connection, 1, data, sizes, tags, regions, &request),
        NCCL_INVALID_ARGUMENT);
    sizes[0] = 1;
    for (int count = 0; count <= 9; count += 9)
        cr_assert_eq(plugin_receive(&net_plugin, receiver->connection, count, data, sizes, tags,
                                    regions, &request),
                     NCCL_INVALID_ARGUMENT);
    cr_assert_eq(plugin_receive(&net_plugin, receiver->connection, 1, (void **)&sender->memory,
                                sizes, tags, &sender->region, &request),
                 NCCL_INVALID_ARGUMENT);
    cr_assert_null(request);
    check_transfer(&pair, KIB, KIB);
    close_pair(&pair);
}

TEST_ALL_VERSIONS(overlapping_registrations_are_independent) {
    open_plugin(version);
    struct endpoint_pair pair = open_pair(MIB);
    struct endpoint_pair inner = pair;
    struct test_endpoint *inner_endpoints[] = {&inner.sender, &inner.receiver},
                         *outer_endpoints[] = {&pair.sender, &pair.receiver};
    for (int i = 0; i < 2; i++) {
        inner_endpoints[i]->memory += 4099;
        inner_endpoints[i]->bytes = 100000;
        CHECK_OK(net_plugin.common->register_memory(
            inner_endpoints[i]->connection, inner_endpoints[i]->memory, inner_endpoints[i]->bytes,
            NCCL_HOST_MEMORY, &inner_endpoints[i]->region));
    }
    void *receive = try_receive(&inner.receiver, 0, 100000, 0);
    for (int i = 0; i < 2; i++) {
        CHECK_OK(net_plugin.common->deregister(outer_endpoints[i]->connection,
                                               outer_endpoints[i]->region));
        outer_endpoints[i]->region = inner_endpoints[i]->region;
    }
    fill_pattern(inner.sender.memory, 100000, 3);
    void *send = post_send(&inner.sender, 0, 100000, 0);
    wait_for_transfer(send, receive, nullptr);
    cr_assert(has_pattern(inner.receiver.memory, 100000, 3));
    close_pair(&pair);
}

Test(transfers, tcp_threads_sleep_while_idle_or_stalled, .timeout = 120) {
    require_tcp();
    setenv("NCCL_SOCKET_NTHREADS", "2", true);
    open_plugin(12);
    struct endpoint_pair pair = open_pair(64 * MIB);
    check_transfer(&pair, 4 * MIB, 4 * MIB);
    void *send = post_send(&pair.sender, 0, 64 * MIB, 0); /* exceeds socket buffers */
    usleep(300000);
    clock_t start_cpu_time = clock();
    usleep(500000);
    cr_assert_lt(clock() - start_cpu_time, CLOCKS_PER_SEC / 20);
    wait_for_transfer(send, try_receive(&pair.receiver, 0, 64 * MIB, 0), nullptr);
    close_pair(&pair);
}

Test(transfers, tcp_starts_no_threads_on_two_cores, .timeout = 120) {
    require_tcp();
    unsetenv("NCCL_SOCKET_NTHREADS");
    cpu_set_t cores;
    CHECK_OK(sched_getaffinity(0, sizeof cores, &cores));
    for (int core = 0; CPU_COUNT(&cores) > 2; core++) CPU_CLR(core, &cores);
    CHECK_OK(sched_setaffinity(0, sizeof cores, &cores));
    int thread_count = count_directory_entries("/proc/self/task");
    open_plugin(12);
    struct endpoint_pair pair = open_pair(4 * MIB);
    check_transfer(&pair, 4 * MIB, 4 * MIB);
    cr_assert_eq(count_directory_entries("/proc/self/task"), thread_count);
    close_pair(&pair);
}
