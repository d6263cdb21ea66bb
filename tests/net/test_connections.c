/* Conformance tests of plugin loading, device properties and connection setup. */
#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

#include "fixture.h"
#include "transport/transport.h"

#define CHECK_PROPERTIES(ops, type)                                                       \
    struct type actual;                                                                   \
    memset(&actual, 0x5a, sizeof actual);                                                 \
    CHECK_OK((ops)->get_properties(0, &actual));                                          \
    CHECK(is_verbs() ? actual.guid != 0 && actual.port > 0 : !strcmp(actual.name, "lo")); \
    CHECK((actual.memory_types & NCCL_HOST_MEMORY) != 0);                                 \
    CHECK(is_verbs() || actual.memory_types == NCCL_HOST_MEMORY);                         \
    CHECK(actual.speed_mbps > 0 && actual.max_connections > 1 && actual.max_recvs == 8);  \
    CHECK(!actual.regions_are_global && !actual.net_device_type);                         \
    CHECK((ops)->get_properties(99, &actual) == NCCL_INVALID_ARGUMENT)

#define CHECK_V10_PROPERTIES(ops, type)                                         \
    CHECK_PROPERTIES(ops, type);                                                \
    CHECK(actual.vdevice_props.count == 1 && !actual.vdevice_props.devices[0]); \
    CHECK(!actual.force_flush && actual.max_message_bytes >= 1024 * MIB)

TEST_ALL_VERSIONS(device_properties_are_valid) {
    open_plugin(version);
    cr_assert_str_eq(net_plugin.common->name, "ferry");
    cr_assert_not_null(strstr(get_info_log(), is_verbs() ? "over verbs" : "over TCP"), "%s",
                       get_info_log());
    int device_count;
    CHECK_OK(net_plugin.common->devices(&device_count));
    cr_assert_gt(device_count, get_peer_device());
    if (version == 8) {
        CHECK_PROPERTIES(net_plugin.v8, nccl_properties_v8);
    } else if (version == 10) {
        CHECK_V10_PROPERTIES(net_plugin.v10, nccl_properties_v10);
    } else if (version == 11) {
        CHECK_V10_PROPERTIES(net_plugin.v11, nccl_properties_v11);
        CHECK(actual.max_multi_request == 1);
    } else {
        CHECK_V10_PROPERTIES(net_plugin.v12, nccl_properties_v12);
        CHECK(actual.max_multi_request == 1 && actual.rail == -1 && actual.plane == -1);
    }
}

struct test_listener {
    char misalignment, handle[NCCL_HANDLE_BYTES];
    void *listener;
};

static void create_listener(struct test_listener *server) {
    memset(server->handle, 0xff, sizeof server->handle);
    CHECK_OK(plugin_listen(&net_plugin, get_peer_device(), server->handle, &server->listener));
}

static void connect_and_transfer(struct test_listener *server) {
    struct endpoint_pair pair;
    CHECK_OK(plugin_connect_and_accept(&net_plugin, 0, server->handle, server->listener,
                                       &pair.sender.connection, &pair.receiver.connection));
    CHECK_OK(net_plugin.common->close_listener(server->listener));
    set_up_buffer(&pair.sender, 4 * KIB, NCCL_HOST_MEMORY);
    set_up_buffer(&pair.receiver, 4 * KIB, NCCL_HOST_MEMORY);
    check_transfer(&pair, 4 * KIB, 4 * KIB);
    close_pair(&pair);
}

static void expect_no_connection(struct test_listener *server) {
    void *connection = server;
    CHECK_OK(net_plugin.common->accept(server->listener, &connection, nullptr));
    CHECK(!connection);
}

static void start_connect(struct test_listener *server) {
    void *connection = server;
    CHECK_OK(plugin_connect(&net_plugin, 0, server->handle, &connection));
    CHECK(!connection);
}

TEST_ALL_VERSIONS(one_thread_sets_up_concurrent_connections) {
    open_plugin(version);
    struct test_listener servers[8];
    for (int i = 0; i < 8; i++) {
        create_listener(&servers[i]);
        expect_no_connection(&servers[i]);
        start_connect(&servers[i]);
    }
    for (int i = 8; i--;) connect_and_transfer(&servers[i]);
}

static int connect_with_garbage(const struct test_listener *server, size_t bytes) {
    struct net_handle handle;
    memcpy(&handle, server->handle, sizeof handle);
    int fd = socket(handle.address.any.sa_family, SOCK_STREAM, 0);
    CHECK_OK(fd < 0 || connect(fd, &handle.address.any, socket_get_address_size(&handle.address)));
    char garbage[512];
    fill_pattern(garbage, bytes, fd);
    CHECK(write(fd, garbage, bytes) == (ssize_t)bytes);
    return fd;
}

TEST_ALL_VERSIONS(unauthenticated_sockets_do_not_affect_connection_setup) {
    open_plugin(version);
    struct test_listener server;
    create_listener(&server);
    for (int i = 0; i < 100; i++) {
        if (i == 50) start_connect(&server);
        connect_with_garbage(&server, 0);
        connect_with_garbage(&server, 3);
        connect_with_garbage(&server, 512);
        close(connect_with_garbage(&server, 1));
        if (i < 50) expect_no_connection(&server);
    }
    connect_and_transfer(&server);
    cr_assert_str_empty(get_warning_log());
}

TEST_ALL_VERSIONS(invalid_token_is_rejected) {
    open_plugin(version);
    struct test_listener server;
    create_listener(&server);
    struct test_listener bad_token = server;
    bad_token.handle[offsetof(struct net_handle, token) + 15] ^= 1;
    nccl_status status = NCCL_OK;
    POLL_UNTIL(status) {
        void *connection;
        status = plugin_connect(&net_plugin, 0, bad_token.handle, &connection);
        CHECK(!connection);
        expect_no_connection(&server);
    }
    cr_assert_eq(status, NCCL_REMOTE_ERROR);
    connect_and_transfer(&server);
}

Test(connections, invalid_handles_return_errors, .timeout = 120) {
    setenv("NCCL_SOCKET_RETRY_CNT", "2", true);
    setenv("NCCL_SOCKET_RETRY_SLEEP_MSEC", "10", true);
    open_plugin(12);
    void *connection;
    struct test_listener zeroed = {}, closed, other_protocol;
    cr_assert_eq(plugin_connect(&net_plugin, 0, zeroed.handle, &connection), NCCL_INVALID_ARGUMENT);

    create_listener(&closed);
    other_protocol = closed;
    other_protocol.handle[offsetof(struct net_handle, protocol)] ^= 1;
    cr_assert_eq(plugin_connect(&net_plugin, 0, other_protocol.handle, &connection),
                 NCCL_INVALID_USAGE);
    cr_assert_not_null(strstr(get_warning_log(), "another transport or version"));

    CHECK_OK(net_plugin.common->close_listener(closed.listener));
    nccl_status status;
    POLL_UNTIL((status = plugin_connect(&net_plugin, 0, closed.handle, &connection)))
    CHECK(!connection);
    cr_assert_eq(status, NCCL_REMOTE_ERROR);
    cr_assert_not_null(strstr(get_warning_log(), "Connection refused"), "%s", get_warning_log());
}

TEST_ALL_VERSIONS(reload_leaks_no_descriptors_or_threads) {
    int fd_count = 0, threads = 0;
    for (int iteration = 0; iteration < 4; iteration++) {
        void *library = load_plugin(version);
        CHECK_OK(init_plugin());
        struct test_listener used, half_open, unused;
        create_listener(&used);
        connect_and_transfer(&used);
        if (version >= 11) { /* NCCL relies on finalize to close these */
            create_listener(&unused);
            create_listener(&half_open);
            start_connect(&half_open);
            expect_no_connection(&half_open);
        }
        CHECK_OK(plugin_finalize(&net_plugin));
        CHECK_OK(dlclose(library));
        if (!iteration) {
            fd_count = count_directory_entries("/proc/self/fd");
            threads = count_directory_entries("/proc/self/task");
        }
        cr_assert_eq(count_directory_entries("/proc/self/fd"), fd_count);
        POLL_UNTIL(count_directory_entries("/proc/self/task") <= threads) {}
    }
}

/* NCCL 2.28.3 to 2.29.7 load libnccl-net.so after destroying their last communicator. */
Test(connections, default_library_name_resolves_after_unload) {
    void *library = load_plugin(11);
    CHECK_OK(init_plugin());
    const void *first = net_plugin.ops;
    CHECK_OK(plugin_finalize(&net_plugin));
    CHECK_OK(dlclose(library));
    library = dlopen("libnccl-net.so", RTLD_NOW | RTLD_LOCAL);
    cr_assert(library && plugin_find(&net_plugin, library, 11) && net_plugin.ops == first);
}

Test(connections, finalizing_one_context_keeps_another_usable, .timeout = 120) {
    open_plugin(12);
    struct net_plugin first = net_plugin;
    CHECK_OK(init_plugin());
    struct test_listener server;
    create_listener(&server);
    start_connect(&server);
    CHECK_OK(plugin_finalize(&first));
    CHECK_OK(net_plugin.v12->finalize(nullptr));
    connect_and_transfer(&server);
    CHECK_OK(plugin_finalize(&net_plugin));
}

static void *run_registration_loop(void *argument) {
    struct test_endpoint *endpoint = argument;
    for (int i = 0; i < 200; i++) {
        void *region;
        if (net_plugin.common->register_memory(endpoint->connection, endpoint->memory + i, 5000,
                                               NCCL_HOST_MEMORY, &region) ||
            net_plugin.common->deregister(endpoint->connection, region))
            return endpoint;
    }
    return nullptr;
}

Test(connections, registration_is_safe_during_transfers, .timeout = 120) {
    open_plugin(12);
    struct endpoint_pair pair = open_pair(MIB);
    pthread_t threads[2];
    CHECK_OK(pthread_create(&threads[0], nullptr, run_registration_loop, &pair.sender));
    CHECK_OK(pthread_create(&threads[1], nullptr, run_registration_loop, &pair.receiver));
    exchange_random_messages(&pair, 100);
    for (int i = 0; i < 2; i++) {
        void *failed;
        CHECK_OK(pthread_join(threads[i], &failed));
        cr_assert_null(failed);
    }
    close_pair(&pair);
}
