/* Tests of the parsing and validation of environment variables. */
#include <arpa/inet.h>
#include <stdio.h>
#include <unistd.h>

#include "fixture.h"
#include "transport/nccl_settings.h"
#include "transport/selectors.h"
#include "util/environment.h"
#if FERRY_VERBS
#include "transport/verbs/gid.h"
#endif

TEST_ALL_VERSIONS(invalid_setting_fails_init_with_name_and_value) {
    static const char *const cases[][2] = {
        {"FERRY_TCP_SPIN_US", "abc"},   {"FERRY_IB_EAGER_BYTES", "4096"},
        {"NCCL_IB_TC", "256"},          {"NCCL_IB_TIMEOUT", "20s"},
        {"NCCL_SOCKET_FAMILY", "ipv5"}, {"NCCL_IB_QPS_PER_CONNECTION", "0"},
        {"NCCL_SOCKET_IFNAME", "lo:x"}, {"NCCL_SOCKET_IFNAME", "LO"},
        {"FERRY_TRANSPORT", "unknown"},
    };
    load_plugin(version);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        setenv(cases[i][0], cases[i][1], true);
        cr_assert_eq(init_plugin(), NCCL_INVALID_ARGUMENT, "%s", cases[i][0]);
        cr_assert(strstr(get_warning_log(), cases[i][0]) && strstr(get_warning_log(), cases[i][1]),
                  "%s", get_warning_log());
        CHECK_OK(plugin_finalize(&net_plugin));
        unsetenv(cases[i][0]);
    }
}

Test(settings, numbers_are_parsed_as_in_nccl) {
    setenv("NCCL_IB_TC", " 0x6a ", true);
    setenv("NCCL_IB_SL", "010,", true);
    setenv("NCCL_IB_RETRY_CNT", "13", true);
    setenv("NCCL_IB_TIMEOUT", "", true);
    setenv("NCCL_SOCKET_FAMILY", "af_inet6", true);
    int64_t values[NCCL_SETTING_COUNT];
    CHECK_OK(nccl_settings_read(values));
    cr_assert(values[IB_TC] == 106 && values[IB_SL] == 8 && values[IB_RETRY_CNT] == 7 &&
              values[IB_TIMEOUT] == 20 && values[SOCKET_FAMILY] == FAMILY_IPV6);
}

Test(settings, configuration_file_applies_where_the_environment_is_silent) {
    char path[] = "/tmp/ferry-conf-XXXXXX";
    CHECK_OK(close(mkstemp(path)));
    FILE *file = fopen(path, "w");
    CHECK(file != nullptr);
    fputs("#NCCL_IB_TC=1\nNCCL_IB_TC\n\nNCCL_IB_TC=106\r\nNCCL_IB_TC=2\nNCCL_IB_SL=3\nNCCL_IB_HCA=="
          "mlx5_1",
          file);
    CHECK_OK(fclose(file));
    setenv("NCCL_CONF_FILE", path, true);
    setenv("NCCL_IB_SL", "4", true);
    int64_t values[NCCL_SETTING_COUNT];
    CHECK_OK(nccl_settings_read(values));
    CHECK_OK(unlink(path));
    cr_assert(values[IB_TC] == 106 && values[IB_SL] == 4);
    cr_assert_str_eq(get_environment_value("NCCL_IB_HCA"), "=mlx5_1");
    cr_assert_null(getenv("NCCL_IB_TC"));
}

static bool is_selected(const char *text, const char *name, int port) {
    struct name_list list;
    CHECK_OK(name_list_parse("LIST", text, &list));
    return name_list_selects(&list, name, port);
}

Test(settings, name_lists_select_devices_and_ports) {
    cr_assert(is_selected(nullptr, "mlx5_0", 1) && is_selected(" , ", "mlx5_0", 1));
    cr_assert(is_selected("mlx5_1", "mlx5_10", 1) && !is_selected("=mlx5_1", "mlx5_10", 1));
    cr_assert(is_selected("=mlx5_0:1, mlx5_1:2,", "mlx5_1", 2) &&
              !is_selected("mlx5_1:2", "mlx5_1", 1));
    cr_assert(is_selected("^=mlx5_1", "mlx5_10", 1) && !is_selected(" ^ mlx5_1", "mlx5_10", 1));
    cr_assert(is_selected("mlx5_0::0:1", "mlx5_0", 2) && !is_selected("mlx5_0:1:0:1", "mlx5_0", 2));
    struct name_list list;
    cr_assert_eq(name_list_parse("LIST", "eth0,^lo", &list), ferryInvalidArgument);
    cr_assert_eq(name_list_parse("LIST", "mlx5_0;mlx5_1", &list), ferryInvalidArgument);
    cr_assert_eq(name_list_parse("LIST", ":1", &list), ferryInvalidArgument);
}

static bool is_in_range(const char *text, const char *address) {
    struct address_range range;
    uint8_t raw[16];
    CHECK_OK(address_range_parse(text, &range));
    CHECK(inet_pton(AF_INET6, address, raw) == 1);
    return address_range_contains(&range, raw);
}

Test(settings, address_ranges_match_by_prefix) {
    cr_assert(is_in_range(nullptr, "::1") && is_in_range(" 10.2.0.0/15, ", "::ffff:10.3.9.9"));
    cr_assert(!is_in_range("10.2.0.0/15", "::ffff:10.4.0.1") &&
              !is_in_range("0.0.0.0/0", "fd00::1"));
    cr_assert(is_in_range("fd00::1/128", "fd00::1") && !is_in_range("fd00::1/128", "fd00::2"));
    static const char *const invalid_ranges[] = {"10.0.0.0", "10.0.0.0/33", "10.0.0/8",
                                                 "fd00::/129", "::/x"};
    for (size_t i = 0; i < sizeof invalid_ranges / sizeof *invalid_ranges; i++) {
        cr_assert_eq(address_range_parse(invalid_ranges[i], &(struct address_range){0}),
                     ferryInvalidArgument);
        cr_assert_not_null(strstr(ferryGetLastError(), "NCCL_IB_ADDR_RANGE"));
    }
}

#if FERRY_VERBS
static struct ibv_gid_entry make_gid_entry(uint32_t port, uint32_t index, uint32_t type,
                                           const char *address) {
    struct ibv_gid_entry entry = {.gid_index = index, .port_num = port, .gid_type = type};
    CHECK(inet_pton(AF_INET6, address, entry.gid.raw) == 1);
    return entry;
}

/* Soft-RoCE has neither RoCE v1 nor InfiniBand, so the GID table is synthetic. */
static int select_gid_index(uint32_t port, const char *setting, const char *value) {
    const struct ibv_gid_entry entries[] = {
        make_gid_entry(1, 0, IBV_GID_TYPE_ROCE_V1, "fe80::1"),
        make_gid_entry(1, 1, IBV_GID_TYPE_ROCE_V2, "fe80::1"),
        make_gid_entry(1, 3, IBV_GID_TYPE_ROCE_V2, "::ffff:169.254.0.1"),
        make_gid_entry(1, 5, IBV_GID_TYPE_ROCE_V2, "fd00::1"),
        make_gid_entry(1, 8, IBV_GID_TYPE_ROCE_V1, "::ffff:198.51.100.1"),
        make_gid_entry(1, 9, IBV_GID_TYPE_ROCE_V2, "::ffff:198.51.100.1"),
        make_gid_entry(1, 13, IBV_GID_TYPE_ROCE_V2, "::ffff:203.0.113.1"),
        make_gid_entry(3, 3, IBV_GID_TYPE_ROCE_V2, "::ffff:203.0.113.1"),
        make_gid_entry(3, 7, IBV_GID_TYPE_ROCE_V2, "::ffff:127.0.0.1"),
        make_gid_entry(2, 0, IBV_GID_TYPE_IB, "fe80::1"),
        make_gid_entry(2, 1, IBV_GID_TYPE_IB, "fec0:0:77:2::1"),
    };
    int64_t values[NCCL_SETTING_COUNT];
    struct address_range range;
    setenv(setting, value, true);
    CHECK_OK(nccl_settings_read(values));
    CHECK_OK(address_range_parse(getenv("NCCL_IB_ADDR_RANGE"), &range));
    unsetenv(setting);
    const struct ibv_gid_entry *selected =
        gid_choose(entries, sizeof entries / sizeof *entries, port, values, &range);
    return selected ? (int)selected->gid_index : -1;
}

Test(settings, gid_selection_follows_settings) {
    cr_assert_eq(select_gid_index(1, "NCCL_IB_GID_INDEX", ""), 9);
    cr_assert_eq(select_gid_index(1, "NCCL_IB_GID_INDEX", "0"), 0);
    cr_assert_eq(select_gid_index(1, "NCCL_IB_GID_INDEX", "2"), -1);
    cr_assert_eq(select_gid_index(1, "NCCL_IB_ROCE_VERSION_NUM", "1"), 8);
    cr_assert_eq(select_gid_index(1, "NCCL_IB_ADDR_FAMILY", "AF_INET6"), 5);
    cr_assert_eq(select_gid_index(1, "NCCL_IB_ADDR_RANGE", "203.0.113.0/24"), 13);
    cr_assert_eq(select_gid_index(1, "NCCL_IB_ADDR_RANGE", "10.2.0.0/16"), -1);
    cr_assert_eq(select_gid_index(3, "NCCL_IB_GID_INDEX", ""), 7, "only GID 7 has a local address");
    cr_assert_eq(select_gid_index(2, "NCCL_IB_GID_INDEX", "3"), 1);
    cr_assert_eq(select_gid_index(2, "NCCL_IB_ROUTABLE_FLID_GID_INDEX", "2"), 0);
}
#endif
