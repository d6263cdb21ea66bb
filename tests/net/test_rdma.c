/* Tests of verbs-only features: queue pairs, fused NICs, GPU memory and GID selection. */
#include <stdio.h>

#include "fixture.h"

TestSuite(rdma, .init = require_verbs, .fini = restore_network, .timeout = 120);

static void run_traffic_and_close(struct endpoint_pair pair) {
    exchange_random_messages(&pair, 100);
    check_transfer(&pair, pair.sender.bytes, pair.sender.bytes);
    close_pair(&pair);
}

Test(rdma, messages_use_queue_pairs_round_robin) {
    setenv("NCCL_IB_QPS_PER_CONNECTION", "3", true);
    setenv("NCCL_IB_USE_INLINE", "0", true);
    open_plugin(12);
    run_traffic_and_close(open_pair(2 * MIB));
}

Test(rdma, messages_are_split_across_queue_pairs) {
    setenv("NCCL_IB_QPS_PER_CONNECTION", "4", true);
    setenv("NCCL_IB_SPLIT_DATA_ON_QPS", "1", true);
    open_plugin(12);
    run_traffic_and_close(open_pair(2 * MIB));
}

Test(rdma, adaptive_routing_without_eager_messages) {
    setenv("NCCL_IB_ADAPTIVE_ROUTING", "1", true);
    setenv("FERRY_IB_EAGER_BYTES", "0", true);
    load_plugin(12);
    net_plugin.config.traffic_class = 106;
    CHECK_OK(init_plugin());
    struct endpoint_pair pair = open_pair(MIB);
    cr_assert_null(try_send(&pair.sender, 0, 0, 0));
    run_traffic_and_close(pair);
}

static nccl_status fuse_devices(int first, int second, int *device) {
    struct nccl_vdevice_props_v10 members_v10 = {2, {first, second}};
    if (net_plugin.version == 10) return net_plugin.v10->make_vdevice(device, &members_v10);
    if (net_plugin.version == 11) return net_plugin.v11->make_vdevice(device, &members_v10);
    return net_plugin.v12->make_vdevice(device,
                                        &(struct nccl_vdevice_props_v12){2, {first, second}});
}

static long read_tx_bytes(const char *interface) {
    char path[64], line[32];
    snprintf(path, sizeof path, "/sys/class/net/%s/statistics/tx_bytes", interface);
    FILE *file = fopen(path, "r");
    CHECK(file && fgets(line, sizeof line, file));
    fclose(file);
    return strtol(line, nullptr, 10);
}

Test(rdma, fused_nics_use_both_ports_and_reset_on_finalize) {
    require_vm();
    setenv("NCCL_IB_HCA", "rxe0::3:1,rxe1:1:3:1", true);
    for (int version = 10; version <= 12; version++) {
        open_plugin(version);
        int count, forward, backward, duplicate;
        CHECK_OK(net_plugin.common->devices(&count));
        cr_assert_eq(count, 2);
        CHECK_OK(fuse_devices(0, 1, &forward));
        CHECK_OK(fuse_devices(1, 0, &backward));
        CHECK_OK(fuse_devices(0, 1, &duplicate));
        CHECK_OK(net_plugin.common->devices(&count));
        cr_assert(forward == 2 && backward == 3 && duplicate == 2 && count == 4);

        struct endpoint_pair pair =
            open_pair_on_devices(forward, backward, 2 * MIB, NCCL_HOST_MEMORY);
        long initial_tx_bytes[] = {read_tx_bytes("veth0"), read_tx_bytes("veth1")};
        check_transfer(&pair, 2 * MIB, 2 * MIB);
        cr_assert_geq(read_tx_bytes("veth0") - initial_tx_bytes[0], (long)MIB);
        cr_assert_geq(read_tx_bytes("veth1") - initial_tx_bytes[1], (long)MIB);
        run_traffic_and_close(pair);
        cr_assert_eq(fuse_devices(0, 7, &duplicate), NCCL_INVALID_ARGUMENT);
        if (version < 12) CHECK_OK(plugin_finalize(&net_plugin));
    }
    struct nccl_properties_v12 single, fused;
    CHECK_OK(net_plugin.v12->get_properties(0, &single));
    CHECK_OK(net_plugin.v12->get_properties(2, &fused));
    cr_assert_str_eq(fused.name, "rxe0+rxe1");
    cr_assert(fused.speed_mbps == 2 * single.speed_mbps && fused.vdevice_props.count == 2);
    cr_assert(single.rail == 3 && single.plane == 1 && fused.rail == 3 && fused.plane == 1);
}

Test(rdma, fused_nics_are_ordered_by_plane) {
    require_vm();
    setenv("NCCL_IB_HCA", "rxe0::3:1,rxe1::3:0", true);
    open_plugin(12);
    int device;
    struct nccl_properties_v12 fused;
    CHECK_OK(fuse_devices(0, 1, &device));
    CHECK_OK(net_plugin.v12->get_properties(device, &fused));
    cr_assert_str_eq(fused.name, "rxe1+rxe0");
    cr_assert(fused.plane > 1, "fusing planes 0 and 1 must yield a new plane ID");
}

/* Soft-RoCE has one key, 0xffff, so index 5 is invalid. */
Test(rdma, partition_key_value_overrides_the_index) {
    require_vm();
    setenv("NCCL_IB_PKEY", "5", true);
    setenv("NCCL_IB_PKEY_VALUE", "0x7fff", true);
    open_plugin(12);
    run_traffic_and_close(open_pair(MIB));
    CHECK_OK(plugin_finalize(&net_plugin));

    setenv("NCCL_IB_PKEY_VALUE", "0x8001", true);
    CHECK_OK(init_plugin());
    char handle[NCCL_HANDLE_BYTES];
    void *listener, *connection;
    CHECK_OK(plugin_listen(&net_plugin, 0, handle, &listener));
    cr_assert_eq(plugin_connect(&net_plugin, 0, handle, &connection), NCCL_INVALID_USAGE);
    cr_assert_not_null(strstr(get_warning_log(), "NCCL_IB_PKEY_VALUE is 0x8001"));
    CHECK_OK(net_plugin.common->close_listener(listener));
}

/* With nvidia-peermem, GPU memory is registered like host memory, so host memory can substitute. */
TEST_ALL_VERSIONS(gpu_memory_uses_gpudirect_and_flush) {
    require_verbs();
    open_plugin(version);
    struct endpoint_pair pair = open_pair_on_devices(0, get_peer_device(), MIB, NCCL_GPU_MEMORY);
    exchange_random_messages(&pair, 60);

    struct test_endpoint *receiver = &pair.receiver;
    void *flushes[32], *data[] = {receiver->memory, nullptr},
                       *regions[] = {receiver->region, nullptr};
    for (int i = 0; i < 32; i++) {
        CHECK_OK(net_plugin.common->flush(receiver->connection, 2, data, (int[]){100, 0}, regions,
                                          &flushes[i]));
        CHECK(flushes[i]);
    }
    for (int i = 0; i < 32; i++) POLL_UNTIL(test_request(&flushes[i], nullptr)) {
        }
    flushes[0] = receiver;
    CHECK_OK(net_plugin.common->flush(receiver->connection, 1, data, (int[]){0}, regions, flushes));
    cr_assert_null(flushes[0], "an empty receive needs no flush");
    close_pair(&pair);
}

Test(rdma, invalid_dma_buf_is_rejected) {
    open_plugin(12);
    struct endpoint_pair pair = open_pair(KIB);
    void *region;
    cr_assert_eq(net_plugin.common->register_dma_buf(pair.sender.connection, pair.sender.memory,
                                                     KIB, NCCL_GPU_MEMORY, 0, 1, &region),
                 NCCL_SYSTEM_ERROR);
    cr_assert_not_null(strstr(get_warning_log(), "dma-buf"));
    close_pair(&pair);
}

static void expect_region_count(int count) {
    char command[128];
    snprintf(command, sizeof command, "rdma resource show rxe0 | grep -q ' mr %d '", count);
    run_command(command);
}

Test(rdma, repeated_registration_hits_the_cache) {
    require_vm();
    open_plugin(12);
    struct endpoint_pair pair = open_pair(MIB);
    expect_region_count(2); /* the control buffer and the data buffer */
    void *regions[10];
    for (size_t i = 0; i < 10; i++)
        CHECK_OK(net_plugin.common->register_memory(pair.sender.connection, pair.sender.memory + i,
                                                    MIB - i, NCCL_HOST_MEMORY, &regions[i]));
    expect_region_count(2);
    for (int i = 0; i < 10; i++)
        CHECK_OK(net_plugin.common->deregister(pair.sender.connection, regions[i]));
    close_pair(&pair);
    expect_region_count(0);
}

static void expect_selection(const char *setting, const char *value, const char *expected_log) {
    setenv(setting, value, true);
    CHECK_OK(init_plugin());
    cr_assert_not_null(strstr(get_info_log(), expected_log), "%s=%s: %s", setting, value,
                       get_info_log());
}

static void expect_working_gid(const char *setting, const char *value, const char *expected_log) {
    expect_selection(setting, value, expected_log);
    struct endpoint_pair pair = open_pair(64 * KIB);
    check_transfer(&pair, 64 * KIB, 64 * KIB);
    close_pair(&pair);
    CHECK_OK(plugin_finalize(&net_plugin));
    unsetenv(setting);
}

Test(rdma, gid_selection_skips_table_gaps) {
    require_vm();
    run_command("set -e; for i in 0 1; do"
                "    ip address add 10.78.0.$((1 + i))/24 dev veth$i; sleep 0.2;"
                "    ip address add fd00::$((1 + i))/64 dev veth$i nodad; sleep 0.2;"
                "    ip address del 10.78.0.$((1 + i))/24 dev veth$i; "
                "done; sleep 0.2");
    load_plugin(12);
    expect_working_gid("NCCL_IB_GID_INDEX", "-1", "GID 1 = ::ffff:10.77.0.1 (v2)");
    expect_working_gid("NCCL_IB_ADDR_FAMILY", "af_inet6", "GID 3 = fd00::1 (v2)");
    expect_working_gid("NCCL_IB_ADDR_RANGE", "fd00::/64", "GID 3 = fd00::2 (v2)");
    expect_working_gid("NCCL_IB_GID_INDEX", "3", "GID 3");

    setenv("NCCL_IB_GID_INDEX", "2", true);
    cr_assert_eq(init_plugin(), NCCL_INVALID_ARGUMENT);
    cr_assert_not_null(strstr(get_warning_log(), "NCCL_IB_GID_INDEX is 2"), "%s",
                       get_warning_log());
}

Test(rdma, settings_select_ports_or_tcp) {
    require_vm();
    load_plugin(12);
    unsetenv("FERRY_TRANSPORT");
    static const char *const cases[][3] = {
        {"NCCL_IB_HCA", "^rxe0", "[0] rxe1 over verbs"},
        {"NCCL_IB_HCA", " =rxe1:1, ", "[0] rxe1 over verbs"},
        {"NCCL_IB_HCA", "rxe:2", "[0] lo over TCP"},
        {"NCCL_IB_HCA", "rxe", "[1] rxe1 over verbs"},
        {"NCCL_IB_DISABLE", "1", "[0] lo over TCP"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        expect_selection(cases[i][0], cases[i][1], cases[i][2]);
        CHECK_OK(plugin_finalize(&net_plugin));
    }
}

Test(rdma, tcp_beside_an_rdma_device_gets_one_warning) {
    setenv("FERRY_TRANSPORT", "auto", true);
    setenv("NCCL_IB_DISABLE", "1", true);
    open_plugin(12);
    cr_assert(strstr(get_warning_log(), "slower TCP") &&
                  strstr(get_warning_log(), "NCCL_IB_DISABLE"),
              "%s", get_warning_log());
    CHECK_OK(plugin_finalize(&net_plugin));
    CHECK_OK(init_plugin());
    cr_assert_str_empty(get_warning_log());
}
