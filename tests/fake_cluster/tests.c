/* Groups on a fake cluster: NVLink between hosts, launch attributes, and several GPUs in a process.
 */
#include <criterion/criterion.h>
#include <cuda_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fake_cluster.h"
#include "plugin/torch/ferry_torch.h"
#include "tests/elastic/graphs.h"
#include "tests/support/batch.h"
#include "tests/support/report.h"
#undef PRINTF_LIKE
#include "util/log.h"

#define EXPECT_EQUAL(actual, expected) expect_equal(#actual, actual, expected)

static void expect_equal(const char *name, int actual, int expected) {
    if (actual != expected) report_failure("%s is %d; expected %d", name, actual, expected);
}

/* The strings have one character for each host. */
struct cluster {
    int gpus_per_host;
    const char *cliques;      /* letters of one case are cliques of one cluster; '-' is no clique */
    const char *imex_domains; /* '-' is no channel; null is one domain */
    const char *expected_nodes;      /* letters, in alphabetical order of first use */
    const char *expected_slow_paths; /* '1' for ferrySlowPathNetworkInClique; null for none */
    const char *expected_warning;    /* its cause, on the hosts with a slow path; null for none */
    bool resets, suspends, is_elastic;
};

static int warning_count;
static char last_warning[LOG_MESSAGE_BYTES];

static void record_warning(enum log_level level, const char *message) {
    if (level != LOG_WARN) return;
    warning_count++;
    snprintf(last_warning, sizeof last_warning, "%s", message);
}

static void join_host(const struct rank *rank, const struct cluster *cluster) {
    int host = rank->id / cluster->gpus_per_host;
    char clique = cluster->cliques[host],
         domain = cluster->imex_domains ? cluster->imex_domains[host] : 'x';
    fake_host =
        (struct fake_host){.index = host, .has_imex_channel = domain != '-', .imex_domain = domain};
    if (clique != '-') fake_host.cluster_id = clique >= 'a' ? 1 : 2;
    fake_host.clique_id = clique % 32;
    char host_id[16];
    snprintf(host_id, sizeof host_id, "host%d", host);
    setenv("NCCL_HOSTID", host_id, true);
    cudaSetDevice(rank->id % cluster->gpus_per_host);
}

/* Ranks have different arena sizes, so each must import a region with its exporter's size. */
static ferryConfig_t get_config(const struct rank *rank) {
    return (ferryConfig_t){.size = sizeof(ferryConfig_t),
                           .arenaBytes = (size_t)(1 + rank->id % 3) << 21,
                           .mailboxBytes = 16 << 10};
}

static void check_round_trips(struct rank *rank) {
    for (ferryLayout_t layout = ferryByRank; layout <= ferryByExpert; layout++) {
        struct workload workload = {.token_count = 40,
                                    .hidden = 64,
                                    .expert_count = 144,
                                    .topk = 8,
                                    .layout = layout,
                                    .memory = MEMORY_BY_RANK};
        struct batch *batch = batch_create(rank, &workload);
        rank_barrier(rank);
        CHECK_SUCCESS(batch_dispatch(batch));
        CHECK_SUCCESS(batch_combine(batch));
        synchronize_ranks(rank);
        batch_check(batch, DISPATCH_OUTPUTS | COMBINE_OUTPUTS);
        batch_destroy(batch);
    }
}

static void check_links(const struct rank *rank, const struct cluster *cluster) {
    for (int peer = 0; peer < rank->rank_count; peer++) {
        int expected_node = cluster->expected_nodes[peer / cluster->gpus_per_host] - 'a';
        ferryLink_t link;
        CHECK_SUCCESS(ferryGroupGetLink(rank->group, peer, &link));
        EXPECT_EQUAL(rank->rank_nodes[peer], expected_node);
        if (peer != rank->id)
            EXPECT_EQUAL(link, expected_node == rank->rank_nodes[rank->id] ? ferryLinkNvlink
                                                                           : ferryLinkNetwork);
    }
    EXPECT_EQUAL(fake_host.has_network_bootstrap, true);
    int slow_paths;
    bool is_slow =
        cluster->expected_slow_paths && cluster->expected_slow_paths[fake_host.index] == '1';
    CHECK_SUCCESS(ferryGroupGetSlowPaths(rank->group, &slow_paths));
    EXPECT_EQUAL(slow_paths & ~ferrySlowPathTcp, is_slow ? ferrySlowPathNetworkInClique : 0);
    EXPECT_EQUAL(warning_count, is_slow && cluster->expected_warning);
    if (warning_count && !(cluster->expected_warning && strstr(last_warning, "nvidia-imex") &&
                           strstr(last_warning, cluster->expected_warning)))
        report_failure("unexpected warning: %s", last_warning);
}

static void check_replay_after_suspension(struct rank *rank) {
    struct workload workload = {.token_count = 40, .hidden = 64, .expert_count = 144, .topk = 8};
    struct batch *batch = batch_create(rank, &workload);
    enable_graphs(rank);
    rank->device->capture_begin(rank->stream);
    CHECK_SUCCESS(batch_dispatch(batch));
    CHECK_SUCCESS(batch_combine(batch));
    graph_t graph = rank->device->capture_end(rank->stream);
    CHECK_SUCCESS(ferryGroupSuspend(rank->group));
    EXPECT_EQUAL(get_mapped_file_bytes("fake-gpu"), 0);
    EXPECT_EQUAL(fake_allocation_count, 0);
    CHECK_SUCCESS(ferryGroupResume(rank->group));
    batch_reset(batch, ALL_ARRAYS);
    rank_barrier(rank);
    rank->device->graph_launch(graph, rank->stream);
    batch_check(batch, DISPATCH_OUTPUTS | COMBINE_OUTPUTS);
    rank->device->graph_destroy(graph);
    batch_destroy(batch);
}

static void run_cluster_rank(struct rank *rank) {
    const struct cluster *cluster = rank->job->argument;
    join_host(rank, cluster);
    log_redirect(record_warning);
    ferryConfig_t config = get_config(rank);
    config.elasticity = cluster->is_elastic ? ferryElasticAutomatic : ferryElasticNone;
    CHECK_SUCCESS(rank_create_group(rank, config));
    if (cluster->is_elastic) CHECK_SUCCESS(ferryGroupSetMask(rank->group, nullptr));
    check_links(rank, cluster);
    check_round_trips(rank);
    if (cluster->suspends) check_replay_after_suspension(rank);
    if (cluster->resets) {
        ferryGroup_t new_group;
        CHECK_SUCCESS(ferryGroupReset(rank->group, nullptr, nullptr, &new_group));
        rank_destroy_group(rank);
        rank->group = new_group;
        rank_query_nodes(rank);
        check_links(rank, cluster);
        check_round_trips(rank);
    }
    rank_destroy_group(rank);
    EXPECT_EQUAL(fake_resource_count, 0);
}

/* The harness's own memory is the CPU's, which the fake GPUs can access. */
static void run_job(struct job job) {
    struct device device = host_device;
    device.backend = ferryBackendCuda;
    job.device = &device;
    setenv("NCCL_SOCKET_IFNAME", "lo", true);
    setenv("FERRY_TRANSPORT", "tcp", true);
    cr_assert(job_run(&job));
}

static void run_cluster(struct cluster cluster) {
    run_job((struct job){.rank_count = cluster.gpus_per_host * (int)strlen(cluster.cliques),
                         .use_processes = true,
                         .body = run_cluster_rank,
                         .argument = &cluster});
}

Test(fabric, nvl72_rack_is_one_node) {
    run_cluster((struct cluster){4, "aaaaaaaaaaaaaaaaaa", .expected_nodes = "aaaaaaaaaaaaaaaaaa"});
}

Test(fabric, nodes_follow_clique_id_and_cluster_uuid) {
    run_cluster((struct cluster){2, "abAab--", .expected_nodes = "abcabde"});
}

Test(fabric, hosts_without_a_clique_need_no_imex) {
    run_cluster((struct cluster){2, "--", "--", .expected_nodes = "ab"});
}

Test(fabric, reset_keeps_the_clique_in_one_node) {
    run_cluster((struct cluster){2, "aaa", .expected_nodes = "aaa", .resets = true});
}

Test(fabric, suspension_frees_local_and_fabric_memory) {
    run_cluster((struct cluster){2, "aab", .expected_nodes = "aab", .suspends = true});
}

Test(fabric, elastic_group_changes_its_view_and_suspends) {
    run_cluster(
        (struct cluster){2, "aab", .expected_nodes = "aab", .suspends = true, .is_elastic = true});
}

Test(fabric, missing_imex_channels_give_the_network_and_one_warning) {
    run_cluster((struct cluster){2, "aa", "--", "ab", "11", "cuMemCreate: operation not permitted",
                                 false, false, false});
}

Test(fabric, one_host_without_a_channel_leaves_the_others_in_one_node) {
    run_cluster((struct cluster){2, "aaab", "x-xx", "abac", "1110", "NCCL_MNNVL_ENABLE", false,
                                 false, false});
}

Test(fabric, failed_import_gives_the_network_and_one_warning) {
    run_cluster((struct cluster){2, "aaaa", "xyxy", "abab", "1111",
                                 "cuMemImportFromShareableHandle", false, false, false});
}

Test(fabric, mnnvl_enable_0_gives_the_network_without_a_warning) {
    setenv("NCCL_MNNVL_ENABLE", "0", true);
    run_cluster((struct cluster){2, "aa", .expected_nodes = "ab", .expected_slow_paths = "11"});
}

Test(fabric, clique_id_can_be_replaced) {
    setenv("NCCL_MNNVL_CLIQUE_ID", "0x7", true);
    run_cluster((struct cluster){1, "abA", .expected_nodes = "aab"});
}

static void run_rank_with_node_name(struct rank *rank) {
    setenv("FERRY_NODE_ID", rank->id < 2 ? "first" : "second", true);
    run_cluster_rank(rank);
}

Test(fabric, explicit_node_names_divide_a_clique) {
    struct cluster cluster = {1, "aaa", .expected_nodes = "aab", .expected_slow_paths = "111"};
    run_job((struct job){.rank_count = 3,
                         .use_processes = true,
                         .body = run_rank_with_node_name,
                         .argument = &cluster});
}

static void check_launch_domain(struct rank *rank, struct cluster cluster, int ordinal,
                                bool is_remote_expected) {
    join_host(rank, &cluster);
    cudaSetDevice(ordinal);
    CHECK_SUCCESS(rank_create_group(rank, get_config(rank)));
    EXPECT_EQUAL(was_launched_in_remote_domain, is_remote_expected);
    rank_destroy_group(rank);
}

static void check_launch_domains(struct rank *rank) {
    struct cluster one_host = {2, .cliques = "-"};
    check_launch_domain(rank, one_host, 0, false);
    check_launch_domain(rank, one_host, rank->id, true);
    check_launch_domain(rank, (struct cluster){1, .cliques = "aa"}, 0, true);
    setenv("NCCL_MEM_SYNC_DOMAIN", "0", true);
    check_launch_domain(rank, one_host, rank->id, false);
}

Test(launch, remote_domain_is_used_only_with_peers_on_other_gpus) {
    run_job((struct job){.rank_count = 2, .use_processes = true, .body = check_launch_domains});
}

static void create_group_from_communicator(struct rank *rank) {
    ferryConfig_t config = get_config(rank);
    config.backend = ferryBackendCuda;
    is_slow_rank = rank->id == 1;
    CHECK_SUCCESS(ferryGroupCreate((struct ncclComm *)rank, &config, &rank->group));
    rank_query_nodes(rank);
    check_round_trips(rank);
    rank_destroy_group(rank);
}

Test(nccl, no_rank_allocates_while_a_kernel_of_its_process_waits_for_it) {
    run_job((struct job){.rank_count = 3, .body = create_group_from_communicator});
    cr_assert_eq(fake_resource_count, 0);
}

/* Three segments of PyTorch's, with two small tensors in the first and one in the last. */
static void keep_tensors_after_destroy(struct rank *rank) {
    const size_t mib = 1 << 20, segment_bytes = 20 * mib, tensor_bytes = 1024;
    CHECK_SUCCESS(rank_create_group(rank, (ferryConfig_t){.arenaBytes = 1024 * mib}));
    ferryTorchSetAllocatorGroup(rank->group, nullptr);
    char *segments[3];
    for (int i = 0; i < 3; i++) segments[i] = ferryTorchAlloc(segment_bytes, 0, nullptr);
    char *tensors[] = {segments[0], segments[0] + tensor_bytes, segments[2] + 9 * mib};
    ferryTorchRange_t ranges[3];
    for (int i = 0; i < 3; i++) {
        memset(tensors[i], 1 + i, tensor_bytes);
        ranges[i] = (ferryTorchRange_t){tensors[i], tensor_bytes};
    }
    CHECK_SUCCESS(ferryTorchTrimArena(0, ranges, 3));
    EXPECT_EQUAL(get_mapped_file_bytes("fake-gpu") > 1024 * mib, true);
    rank_destroy_group(rank);
    ferryTorchFree(segments[1], segment_bytes, 0, nullptr);
    CHECK_SUCCESS(ferryTorchTrimArena(0, ranges, 3));
    EXPECT_EQUAL(get_mapped_file_bytes("fake-gpu"), 4 * mib);
    for (int i = 0; i < 3; i++) EXPECT_EQUAL(tensors[i][tensor_bytes - 1], 1 + i);
    ferryTorchFree(segments[0], segment_bytes, 0, nullptr);
    EXPECT_EQUAL(get_mapped_file_bytes("fake-gpu"), 2 * mib);
    EXPECT_EQUAL(*tensors[2], 3);
    ferryTorchFree(segments[2], segment_bytes, 0, nullptr);
    EXPECT_EQUAL(fake_resource_count, 0);
}

Test(arena, only_the_pages_of_live_tensors_outlast_the_group) {
    run_job(
        (struct job){.rank_count = 2, .use_processes = true, .body = keep_tensors_after_destroy});
}
