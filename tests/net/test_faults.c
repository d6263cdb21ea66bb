/* Conformance tests of killed peers, protocol errors, teardown with pending requests, and network
 * faults. */
#include <signal.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "fixture.h"
#include "transport/tcp/tcp.h"

/* Body of the child process: creates one endpoint of a connection, then waits to be killed. */
static void run_peer_process(int socket_fd, bool is_sender) {
    char handle[NCCL_HANDLE_BYTES];
    void *listener = nullptr, *connection = nullptr;
    alarm(100);
    if (init_plugin()) _exit(1);
    if (is_sender ? read(socket_fd, handle, sizeof handle) <= 0
                  : plugin_listen(&net_plugin, get_peer_device(), handle, &listener) ||
                        write(socket_fd, handle, sizeof handle) <= 0)
        _exit(1);
    while (!connection)
        if (is_sender ? plugin_connect(&net_plugin, 0, handle, &connection)
                      : net_plugin.common->accept(listener, &connection, nullptr))
            _exit(1);
    if (write(socket_fd, "", 1) == 1) pause();
    _exit(1);
}

static struct test_endpoint connect_and_kill_peer(int version, bool is_peer_sender) {
    int sockets[2];
    load_plugin(version);
    CHECK_OK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets));
    pid_t peer_pid = fork();
    if (!peer_pid) run_peer_process(sockets[1], is_peer_sender);
    CHECK(peer_pid > 0);
    close(sockets[1]);

    CHECK_OK(init_plugin());
    char handle[NCCL_HANDLE_BYTES];
    struct test_endpoint endpoint = {};
    if (is_peer_sender) {
        void *listener;
        CHECK_OK(plugin_listen(&net_plugin, get_peer_device(), handle, &listener));
        CHECK(write(sockets[0], handle, sizeof handle) > 0);
        POLL_UNTIL(endpoint.connection)
        CHECK_OK(net_plugin.common->accept(listener, &endpoint.connection, nullptr));
        CHECK_OK(net_plugin.common->close_listener(listener));
    } else {
        CHECK(read(sockets[0], handle, sizeof handle) > 0);
        POLL_UNTIL(endpoint.connection)
        CHECK_OK(plugin_connect(&net_plugin, 0, handle, &endpoint.connection));
    }
    CHECK(read(sockets[0], handle, 1) == 1);
    set_up_buffer(&endpoint, MIB, NCCL_HOST_MEMORY);
    CHECK_OK(kill(peer_pid, SIGKILL));
    CHECK(waitpid(peer_pid, nullptr, 0) == peer_pid);
    return endpoint;
}

TEST_ALL_VERSIONS(killed_sender_returns_remote_error) {
    struct test_endpoint endpoint = connect_and_kill_peer(version, true);
    cr_assert_eq(wait_for_error(try_receive(&endpoint, 0, MIB, 0)), NCCL_REMOTE_ERROR);
    cr_assert_not_null(strstr(get_warning_log(), "the peer at "), "%s", get_warning_log());
    close_receiver(&endpoint);
}

/* Over TCP, the first sends may complete into the socket buffer. */
static nccl_status send_until_failure(struct test_endpoint *endpoint) {
    nccl_status status = NCCL_OK;
    void *request = nullptr;
    POLL_UNTIL(status) {
        int done = 0;
        status = request ? net_plugin.common->test(request, &done, nullptr)
                         : plugin_send(&net_plugin, endpoint->connection, endpoint->memory,
                                       endpoint->bytes, 0, endpoint->region, &request);
        if (done) request = nullptr;
    }
    return status;
}

TEST_ALL_VERSIONS(killed_receiver_returns_remote_error) {
    struct test_endpoint endpoint = connect_and_kill_peer(version, false);
    cr_assert_eq(send_until_failure(&endpoint), NCCL_REMOTE_ERROR);
    cr_assert_eq(send_until_failure(&endpoint), NCCL_REMOTE_ERROR, "the error must persist");
    close_sender(&endpoint);
}

static struct endpoint_pair start_traffic(void *sends[8]) {
    struct endpoint_pair pair = open_pair(32 * MIB);
    fill_pattern(pair.sender.memory, 32 * MIB, 1);
    void *receives[8];
    for (size_t i = 0; i < 8; i++)
        receives[i] = try_receive(&pair.receiver, i * 4 * MIB, 4 * MIB, 0);
    for (size_t i = 0; i < 8; i++) sends[i] = post_send(&pair.sender, i * 4 * MIB, 4 * MIB, 0);
    test_request(&receives[0], nullptr);
    try_receive(&pair.receiver, 0, 1, 0); /* never matched */
    return pair;
}

TEST_ALL_VERSIONS(teardown_with_requests_pending) {
    open_plugin(version);
    void *sends[8];
    struct endpoint_pair pair = start_traffic(sends);
    close_pair(&pair);

    /* NCCL frees a buffer right after deregistering it. */
    pair = start_traffic(sends);
    CHECK_OK(net_plugin.common->deregister(pair.receiver.connection, pair.receiver.region));
    memset(pair.receiver.memory, 0, 32 * MIB);
    for (int64_t deadline_ms = get_time_ms() + 300; get_time_ms() < deadline_ms;) {
        int done = 0;
        if (sends[7] && net_plugin.common->test(sends[7], &done, nullptr)) break;
        if (done) sends[7] = nullptr;
    }
    CHECK(!pair.receiver.memory[0] &&
          !memcmp(pair.receiver.memory, pair.receiver.memory + 1, 32 * MIB - 1));
    pair.receiver.region = nullptr;
    close_receiver(&pair.receiver);
    close_sender(&pair.sender);
    CHECK_OK(plugin_finalize(&net_plugin));
}

TEST_ALL_VERSIONS(network_loss_and_delay_preserve_data, .fini = restore_network) {
    require_vm();
    setenv("NCCL_IB_TIMEOUT", "12", true);
    setenv("NCCL_IB_QPS_PER_CONNECTION", "2", true);
    open_plugin(version);
    struct endpoint_pair pair = open_pair(MIB);
    run_command("for link in lo veth0 veth1; do"
                "    tc qdisc add dev $link root netem loss 2% delay 1ms || exit; "
                "done");
    POLL_UNTIL(system("tc -s qdisc | grep -Eq 'dropped ([5-9]|[1-9][0-9])'") == 0) {
        exchange_random_messages(&pair, 60);
        check_transfer(&pair, MIB, MIB);
    }
    close_pair(&pair);
}

/* The peer is alive, but all packets are dropped. */
Test(faults, network_total_loss_times_out, .timeout = 120, .fini = restore_network) {
    require_vm();
    setenv("FERRY_TIMEOUT_MS", "1000", true);
    open_plugin(12);
    struct endpoint_pair pair = open_pair(KIB);
    check_transfer(&pair, KIB, KIB);
    run_command(is_verbs() ? "tc qdisc add dev veth0 root netem loss 100%"
                           : "tc qdisc add dev lo root netem loss 100%");
    cr_assert_eq(wait_for_error(try_receive(&pair.receiver, 0, KIB, 0)), NCCL_REMOTE_ERROR);
    cr_assert_not_null(strstr(get_warning_log(), is_verbs() ? "FERRY_TIMEOUT_MS" : "timed out"),
                       "%s", get_warning_log());
    close_pair(&pair);
}

Test(faults, network_port_down_returns_remote_error, .timeout = 120, .fini = restore_network) {
    require_vm();
    require_verbs();
    setenv("FERRY_TIMEOUT_MS", "1000", true);
    open_plugin(12);
    struct endpoint_pair pair = open_pair(KIB);
    run_command("ip link set veth0 down");
    cr_assert_eq(send_until_failure(&pair.sender), NCCL_REMOTE_ERROR);
    cr_assert_not_null(strstr(get_warning_log(), "rxe0:1: port error"), "%s", get_warning_log());
    close_pair(&pair);
}

/* The plugin's connection handles are transport connections, so a test can write to their
 * sockets. */
Test(faults, malformed_tcp_headers_return_remote_error, .timeout = 120) {
    require_tcp();
    open_plugin(12);
    static const struct message_header headers[] = {{1ULL << 40, 1, 0}, {1000, 0, 65}};
    for (size_t i = 0; i < sizeof headers / sizeof *headers; i++) {
        struct endpoint_pair pair = open_pair(KIB);
        int fd = get_tcp_connection(pair.sender.connection)->send_fd;
        CHECK(write(fd, &headers[i], sizeof *headers) == sizeof *headers);
        cr_assert_eq(wait_for_error(try_receive(&pair.receiver, 0, KIB, 0)), NCCL_REMOTE_ERROR);
        close_pair(&pair);
    }
    cr_assert_not_null(strstr(get_warning_log(), "broke the protocol"));
}
