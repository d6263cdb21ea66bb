/* Ranks that join a group, whose members keep their graphs. */
#include <stdio.h>
#include <stdlib.h>

#include "id_secret.h"
#include "layer.h"

enum { MAX_JOB_RANKS = 6 };

static ferryResult_t admit_ranks(struct rank *rank, uint64_t joining) {
    uint8_t flags[FERRY_MAX_RANKS];
    for (int peer = 0; peer < rank->rank_count; peer++) flags[peer] = joining >> peer & 1;
    return ferryGroupAdmit(rank->group, flags);
}

/* Among all ranks of the job. */
static ferryGroupId_t share_id(struct rank *rank, int exporting_rank) {
    ferryGroupId_t id = {}, ids[MAX_JOB_RANKS];
    if (rank->id == exporting_rank) CHECK_SUCCESS(ferryGroupGetId(rank->group, &id));
    int masked_count = rank->masked_count;
    rank->masked_count = 0;
    rank_barrier(rank); /* the members may still be in an allgather of their own */
    rank_allgather(rank, &id, ids, sizeof id);
    rank_barrier(rank);
    rank->masked_count = masked_count;
    return ids[exporting_rank];
}

static ferryResult_t join_with_id(struct rank *rank, const ferryGroupId_t *id, int node) {
    char node_id[16];
    snprintf(node_id, sizeof node_id, "%d", node);
    ferryConfig_t config = configure_layer((ferryConfig_t){sizeof config, .sms = 2});
    config.nodeId = rank->job->rank_nodes ? node_id : nullptr;
    config.splitDepth = 0; /* the ID's counts */
    return ferryGroupJoin(id, rank->id, &config, &rank->group);
}

static int get_job_node(const struct rank *rank) {
    return rank->job->rank_nodes ? rank->job->rank_nodes[rank->id] : 0;
}

/* The first `member_count` ranks of the job create a group for all of them. */
static void create_partial_group(struct rank *rank, int member_count, ferryConfig_t config,
                                 struct layer *layer) {
    config.maxRanks = rank->rank_count;
    config.sms = 2;
    if (rank->id >= member_count) return;
    rank->masked_count = rank->rank_count - member_count;
    rank->rank_count = member_count;
    create_test_group(rank, configure_layer(config));
    rank->rank_count = config.maxRanks;
    rank_query_nodes(rank);
    *layer = capture_layer(rank);
    replay_layer(layer);
}

static void join_and_replay(struct rank *rank, struct layer *layer, uint64_t joining,
                            int exporting_rank) {
    ferryGroupId_t id = share_id(rank, exporting_rank);
    bool is_joining = joining >> rank->id & 1;
    if (!is_joining && !rank->group) return;
    CHECK_SUCCESS(is_joining ? join_with_id(rank, &id, get_job_node(rank))
                             : admit_ranks(rank, joining));
    rank_query_nodes(rank);
    EXPECT(!(read_mask(rank) & joining));
    if (is_joining) *layer = capture_layer(rank);
    replay_layer(layer);
}

static void finish_test(struct rank *rank, struct layer *layer) {
    rank->masked_count = 0;
    rank_barrier(rank);
    if (rank->group) destroy_layer(layer);
    rank_destroy_group(rank);
}

static void test_graphs_through_4_3_4_and_6_ranks(struct rank *rank) {
    struct layer layer;
    ferryConfig_t config = {.elasticity = ferryElasticManual,
                            .maxNodes = rank->job->rank_nodes ? 3 : 1};
    create_partial_group(rank, 4, config, &layer);
    wait_for_all_ranks(rank);
    if (rank->id == 1) {
        destroy_layer(&layer);
        CHECK_SUCCESS(ferryGroupDestroy(rank->group));
        rank->group = nullptr;
    } else if (rank->group) {
        CHECK_SUCCESS(set_mask(rank, 2 | 16 | 32));
        apply_mask(rank, 2 | 16 | 32);
        replay_layer(&layer);
    }
    join_and_replay(rank, &layer, 2, 3);
    join_and_replay(rank, &layer, 16 | 32, 1);
    EXPECT(!read_mask(rank));
    finish_test(rank, &layer);
}

/* The new process is on a node too many. The members continue, and admit it on another. */
static void test_members_continue_after_a_failed_join(struct rank *rank) {
    struct layer layer;
    create_partial_group(
        rank, 2, (ferryConfig_t){.elasticity = ferryElasticAutomatic, .maxNodes = 2}, &layer);
    ferryGroupId_t id = share_id(rank, 0);
    EXPECT_ERROR(rank->group ? admit_ranks(rank, 4) : join_with_id(rank, &id, 7), ferryInvalidUsage,
                 "config.maxNodes is 2");
    if (rank->group) {
        EXPECT(read_mask(rank) == 4);
        replay_layer(&layer);
        EXPECT_ERROR(admit_ranks(rank, rank->id ? 4 : 0), ferryInvalidUsage, "disagree");
        replay_layer(&layer);
    }
    join_and_replay(rank, &layer, 4, 0);
    finish_test(rank, &layer);
}

static void test_invalid_ids(struct rank *rank) {
    create_test_group(rank, (ferryConfig_t){.elasticity = ferryElasticManual});
    ferryGroupId_t id = {};
    ferryGroup_t group;
    EXPECT_ERROR(ferryGroupJoin(&id, 0, nullptr, &group), ferryInvalidArgument, "ferryGroupGetId");
    CHECK_SUCCESS(ferryGroupGetId(rank->group, &id));
    EXPECT_ERROR(ferryGroupJoin(&id, 1, nullptr, &group), ferryInvalidArgument, "rank is 1");
    EXPECT_ERROR(admit_ranks(rank, 1), ferryInvalidArgument, "joining[0]");
    rank_destroy_group(rank);
    EXPECT_ERROR(ferryGroupJoin(&id, 0, nullptr, &group), ferryRemoteError, "cannot reach");
}

static const struct test_case joins[] = {
    TEST_CASE(test_graphs_through_4_3_4_and_6_ranks, 6),
    TEST_CASE(test_graphs_through_4_3_4_and_6_ranks, 6, .nodes = "aabbab"),
    TEST_CASE(test_graphs_through_4_3_4_and_6_ranks, 6, .nodes = "aaaabc"),
    TEST_CASE(test_members_continue_after_a_failed_join, 3, .nodes = "aba"),
    TEST_CASE(test_invalid_ids, 1),
};

RUN_ON(host, joins)
RUN_ON(cuda, joins)

/* Takes the 10 s that a join waits at least, so only `make soak-elastic` runs it. The process has
 * the group's address, but not its secret. */
static void test_wrong_secret_is_not_admitted(struct rank *rank) {
    struct layer layer;
    create_partial_group(
        rank, 2, (ferryConfig_t){.elasticity = ferryElasticManual, .timeoutMs = 1000}, &layer);
    ferryGroupId_t id = share_id(rank, 0);
    ferryConfig_t config = {sizeof config, .timeoutMs = 1000};
    corrupt_id_secret(&id);
    EXPECT_ERROR(rank->group ? admit_ranks(rank, 4) : ferryGroupJoin(&id, 2, &config, &rank->group),
                 ferryTimeout, "rank 2");
    if (rank->group) replay_layer(&layer);
    join_and_replay(rank, &layer, 4, 0);
    finish_test(rank, &layer);
}

static const struct test_case wrong_secret[] = {TEST_CASE(test_wrong_secret_is_not_admitted, 3)};

Test(shm, wrong_secret) {
    if (!getenv("FERRY_TEST_KILLS")) skip_test("make soak-elastic runs it");
    assert_suite_passes(SUITE(shm, wrong_secret));
}
