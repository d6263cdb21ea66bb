/* Tests of the decisions that depend on adapters and GPUs, on mocks of them. */
#include <dlfcn.h>
#include <endian.h>
#include <stdio.h>

#include "group_fixture.h"
#include "rma/rma.h"

static int warning_count;

static void count_warning(enum log_level level, const char *message) {
    warning_count += level == LOG_WARN && strstr(message, "GPU does not support dma-buf");
}

static bool is_gin_direct(bool has_peer_memory, bool has_dma_buf) {
    static const struct transport_ops ops = {.is_rdma = true};
    static struct transport transport = {.ops = &ops};
    const struct net_nic nic = {.transport = &transport,
                                .has_peer_memory = has_peer_memory,
                                .has_dma_buf = has_dma_buf,
                                .has_atomics = true};
    uint32_t capabilities;
    CHECK_OK(rma_get_capabilities(&nic, &capabilities));
    return capabilities & RMA_CAPABILITY_DIRECT;
}

Test(adapters, direct_gin_needs_dma_buf_in_both_nic_and_gpu_or_peer_memory) {
    atomic_bool *gpu_has_dma_buf = dlsym(use_fake_gpu(), "fake_gpu_has_dma_buf");
    log_redirect(count_warning);
    cr_assert(is_gin_direct(true, true) && !warning_count);
    cr_assert(!is_gin_direct(false, true) && !is_gin_direct(false, true) && warning_count == 1);
    *gpu_has_dma_buf = true;
    cr_assert(is_gin_direct(false, true) && !is_gin_direct(false, false));
}

#if FERRY_VERBS
#include "transport/verbs/rails.h"

static int query_mock_pkey(struct ibv_context *, uint8_t, int index, __be16 *key) {
    static const uint16_t keys[] = {0xffff, 0x0601, 0x8600};
    *key = htobe16(keys[index]);
    return 0;
}

Test(adapters, partition_key_is_found_regardless_of_membership) {
    verbs.ibv_query_pkey = query_mock_pkey;
    const struct verbs_port port = {&(struct verbs_device){}, .attributes.pkey_tbl_len = 3};
    static const int cases[][2] = {{-1, 7}, {0x7fff, 0}, {0x8601, 1}, {0x600, 2}, {0x8602, -1}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        const int64_t nccl_values[NCCL_SETTING_COUNT] = {[IB_PKEY] = 7,
                                                         [IB_PKEY_VALUE] = cases[i][0]};
        cr_assert_eq(find_pkey_index(&port, nccl_values), cases[i][1], "case %zu", i);
    }
}

static struct verbs_transport mock_transport;

/* `adapters` has one letter for each port's adapter; 'x' is a ConnectX-7. */
static void add_ports(const char *adapters) {
    static struct verbs_device devices[] = {
        {.attributes = {.vendor_id = 0x02c9, .fw_ver = "82.48.1000"}},
        {.attributes = {.vendor_id = 0x02c9, .fw_ver = "28.39.1002"}}};
    static char pci_paths[NET_NICS_MAX][2];
    memset(&mock_transport, 0, sizeof mock_transport);
    for (int i = 0; adapters[i]; i++) {
        pci_paths[i][0] = adapters[i];
        transport_add_nic(&mock_transport.base)->pci_path = pci_paths[i];
        mock_transport.ports[i].device = &devices[adapters[i] == 'x'];
    }
}

/* `rails` and `planes` have one digit for each port, or '-' for none. */
static void expect_layout(const char *policy, const char *rails, const char *planes) {
    int64_t value;
    setenv("NCCL_IB_RAIL_POLICY", policy, true);
    CHECK_OK(setting_read(&nccl_settings[IB_RAIL_POLICY], &value));
    assign_rails_and_planes(&mock_transport, value);
    for (int i = 0; rails[i]; i++) {
        const struct net_nic *nic = &mock_transport.base.nics[i];
        cr_assert(nic->rail == (rails[i] == '-' ? -1 : rails[i] - '0') &&
                      nic->plane == (planes[i] == '-' ? -1 : planes[i] - '0'),
                  "policy=%s, port %d: rail=%d, plane=%d", policy, i, nic->rail, nic->plane);
    }
}

Test(adapters, rail_policies_match_nccl) {
    static const char *const cases[][4] = {
        {"", "abcdefgh", "01102332", "00110011"},
        {"cx9:flip", "abcdefghijklmnop", "0011110022333322", "0101232301012323"},
        {"CX9:ALT", "abcdefgh", "01012323", "00110011"},
        {"CX9:BLOCK", "abcdefgh", "00112233", "01010101"},
        {"CX9", "aabbxcdefgh", "0011-102332", "01010220011"},
        {"NONE", "abcdefgh", "--------", "--------"},
        {"CX9", "abcdefgx", "--------", "--------"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        add_ports(cases[i][1]);
        expect_layout(cases[i][0], cases[i][2], cases[i][3]);
    }
}

Test(adapters, rail_policy_keeps_what_nccl_ib_hca_assigned) {
    add_ports("abcdefgh");
    mock_transport.base.nics[0].rail = 7;
    mock_transport.base.nics[1].plane = 5;
    expect_layout("CX9", "71102332", "05100011");
}
#endif
