/* Tests of groups whose ranks have two RDMA ports. They need both links of the Soft-RoCE VM. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>

#include "cases.h"

static void create_two_port_group(struct rank *rank, ferryConfig_t config) {
    setenv("NCCL_IB_HCA", rank->rank_nodes[rank->id] % 2 ? "=rxe1,rxe3" : "=rxe0,rxe2", 1);
    setenv("NCCL_IB_TIMEOUT", "20", 1); /* the default; a shorter one expires while packets queue */
    config.arenaBytes = (size_t)32 * MIB;
    create_test_group(rank, config);
}

/* Collective. Sets the delay of each link, in both directions. Retransmissions would count as sent
 * bytes, so no queue may overflow, and one CPU receives, since two would reorder packets. */
static void set_link_delays(struct rank *rank, int first_link_ms, int second_link_ms) {
    rank_barrier(rank);
    if (!rank->id) EXPECT(!system("echo 100000 >/proc/sys/net/core/netdev_max_backlog"));
    for (int veth = 0; veth < 4 && !rank->id; veth++) {
        char command[192];
        snprintf(command, sizeof command,
                 "echo 1 >/sys/class/net/veth%d/queues/rx-0/rps_cpus && "
                 "tc qdisc replace dev veth%d root netem limit 100000 delay %dms",
                 veth, veth, veth < 2 ? first_link_ms : second_link_ms);
        EXPECT(!system(command));
    }
    rank_barrier(rank);
}

static int64_t read_sent_bytes(int veth) {
    char path[64], line[32] = "";
    snprintf(path, sizeof path, "/sys/class/net/veth%d/statistics/tx_bytes", veth);
    FILE *file = fopen(path, "r");
    EXPECT(file && fgets(line, sizeof line, file));
    if (file) fclose(file);
    return strtoll(line, nullptr, 10);
}

static struct workload get_large_workload(void) {
    struct workload workload = get_default_workload();
    workload.token_count = 300;
    workload.hidden = 3584;
    return workload;
}

/* Rings wrap around, and later rows arrive before earlier ones. */
static void test_unequal_delays(struct rank *rank) {
    create_two_port_group(rank, (ferryConfig_t){.mailboxBytes = (size_t)512 * KIB});
    struct workload workload = get_large_workload();
    workload.token_count = 100;
    for (int round = 0; round < 2; round++, workload.seed++) {
        set_link_delays(rank, round ? 0 : 25, round ? 25 : 0);
        run_round_trip(rank, apply_layout(workload, round));
    }
    rank_destroy_group(rank);
}

static void test_unequal_delays_with_flush_and_adaptive_routing(struct rank *rank) {
    setenv("NCCL_NET_FORCE_FLUSH", "1", 1);
    setenv("NCCL_IB_ADAPTIVE_ROUTING", "1", 1);
    test_unequal_delays(rank);
}

static void test_equal_delays_balance_the_ports(struct rank *rank) {
    create_two_port_group(rank, (ferryConfig_t){});
    set_link_delays(rank, 1, 1);
    int64_t bytes[2];
    for (int port = 0; port < 2; port++) bytes[port] = -read_sent_bytes(rank->id + 2 * port);
    rank_barrier(rank);
    struct workload workload = get_large_workload();
    for (int round = 0; round < 3; round++, workload.seed++) run_round_trip(rank, workload);
    for (int port = 0; port < 2; port++) bytes[port] += read_sent_bytes(rank->id + 2 * port);
    fprintf(stderr, "rank %d sent %" PRId64 " and %" PRId64 " bytes on its ports\n", rank->id,
            bytes[0], bytes[1]);
    EXPECT(bytes[0] + bytes[1] >= (int64_t)rank_get_counters(rank, !rank->id).networkBytes);
    EXPECT(MAX(bytes[0], bytes[1]) <= 1.2 * MIN(bytes[0], bytes[1]));
    rank_destroy_group(rank);
}

Test(verbs, stripes) {
    static const struct test_case two_ports[] = {
        TEST_CASE(test_unequal_delays, 4, .ranks_per_node = 2),
        TEST_CASE(test_unequal_delays_with_flush_and_adaptive_routing, 2, .ranks_per_node = 1),
        TEST_CASE(test_equal_delays_balance_the_ports, 2, .ranks_per_node = 1)};
    skip_unless_on_soft_roce();
    assert_suite_passes(SUITE(shm, two_ports));
}
