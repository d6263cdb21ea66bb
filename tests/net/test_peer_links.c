/* Tests of the choice between peer access and the network, on mock GPUs. */
#include <stdio.h>

#include "bootstrap/peer_links.h"
#include "fixture.h"
#include "util/log.h"

enum { RANK_COUNT = 3 };

static int warning_count;
static char last_warning[LOG_MESSAGE_BYTES];

static void record_warning(enum log_level level, const char *message) {
    if (level != LOG_WARN) return;
    warning_count++;
    snprintf(last_warning, sizeof last_warning, "%s", message);
}

static ferryResult_t get_mock_link(void *link, const struct device *, ferryLink_t *result) {
    *result = *(ferryLink_t *)link;
    return ferrySuccess;
}

/* Three GPUs of one host that sysfs does not list, so a PCIe link has DISTANCE_SYSTEM. */
static ferryLink_t select_link(ferryLink_t hardware_link, uint64_t peer_node_hash) {
    struct peer_info infos[RANK_COUNT];
    for (int rank = 0; rank < RANK_COUNT; rank++)
        infos[rank] = (struct peer_info){.rank = rank,
                                         .node_name.hash = rank ? peer_node_hash : 0,
                                         .device = {.uuid = {(char)rank}}};
    static const struct host_description host;
    ferryLink_t links[RANK_COUNT];
    log_redirect(record_warning);
    CHECK_OK(find_peer_links(&host, &(struct backend){.get_link = get_mock_link}, &hardware_link,
                             infos, infos, RANK_COUNT, &(struct rank_set){}, links));
    cr_assert(links[0] == ferryLinkSelf && links[1] == links[2]);
    return links[1];
}

Test(peer_links, distant_pcie_gpus_use_the_network_with_one_warning) {
    cr_assert_eq(select_link(ferryLinkNvlink, 0), ferryLinkNvlink);
    cr_assert_eq(warning_count, 0);
    cr_assert_eq(select_link(ferryLinkPcie, 0), ferryLinkNetwork);
    cr_assert(warning_count == 1 && strstr(last_warning, "NCCL_P2P_LEVEL=SYS"));
    setenv("NCCL_P2P_LEVEL", "SYS", true);
    cr_assert_eq(select_link(ferryLinkPcie, 0), ferryLinkPcie);
}

Test(peer_links, p2p_disable_overrides_the_level_except_within_a_gpu) {
    setenv("NCCL_P2P_LEVEL", "SYS", true);
    setenv("NCCL_P2P_DISABLE", "1", true);
    cr_assert_eq(select_link(ferryLinkSameGpu, 0), ferryLinkSameGpu);
    cr_assert_eq(select_link(ferryLinkNvlink, 0), ferryLinkNetwork);
    cr_assert(warning_count == 1 && strstr(last_warning, "NCCL_P2P_DISABLE"));
}

Test(peer_links, hidden_gpus_get_a_warning) {
    cr_assert_eq(select_link(ferryLinkNetwork, 0), ferryLinkNetwork);
    cr_assert(warning_count == 1 && strstr(last_warning, "no peer access"));
}

Test(peer_links, different_node_names_on_one_host_get_a_warning) {
    cr_assert_eq(select_link(ferryLinkNvlink, 1), ferryLinkNetwork);
    cr_assert(warning_count == 1 && strstr(last_warning, "FERRY_NODE_ID"));
}

Test(peer_links, levels_are_parsed_as_in_nccl) {
    static const struct {
        const char *text;
        enum distance distance;
    } cases[] = {
        {"LOC", DISTANCE_SAME_DEVICE}, {"0", DISTANCE_SAME_DEVICE}, {" nvl,", DISTANCE_NVLINK},
        {"PIX", DISTANCE_PCI_SWITCH},  {"2", DISTANCE_PCI_SWITCH},  {"PHB", DISTANCE_HOST_BRIDGE},
        {"3", DISTANCE_HOST_BRIDGE},   {"10", DISTANCE_SYSTEM},     {"", DISTANCE_C2C},
        {"NUMA", DISTANCE_C2C}};
    log_redirect(record_warning);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        setenv("NCCL_NET_GDR_LEVEL", cases[i].text, true);
        cr_assert_eq(read_max_distance("NCCL_NET_GDR_LEVEL", DISTANCE_C2C), cases[i].distance, "%s",
                     cases[i].text);
    }
    cr_assert(warning_count == 1 && strstr(last_warning, "NCCL_NET_GDR_LEVEL='NUMA'"));
}
