/* ferryPlacementPlan and ferryPlacementEncode, which need no group. */
#include <math.h>
#include <string.h>
#include <sys/param.h>

#include "cases.h"
#include "tests/support/placement.h"

static struct placement placement;
static int64_t loads[FERRY_MAX_EXPERTS];

static ferryPlacementPlanArgs_t make_plan_args(int rank_count, int expert_count, int slot_count) {
    return (ferryPlacementPlanArgs_t){.size = sizeof(ferryPlacementPlanArgs_t),
                                      .ranks = rank_count,
                                      .experts = expert_count,
                                      .slots = slot_count,
                                      .loads = loads,
                                      .slotExperts = placement.slot_experts,
                                      .slotWeights = placement.slot_weights};
}

static struct workload make_skewed_workload(uint64_t seed) {
    return (struct workload){
        .seed = seed, .expert_count = 256, .topk = 8, .routing = ROUTING_SKEWED};
}

/* Plans, checks that the plan is valid, and returns its busiest rank's load. */
static double plan_max_load(const ferryPlacementPlanArgs_t *args) {
    cr_assert_eq(ferryPlacementPlan(args), ferrySuccess, "%s", ferryGetLastError());
    static uint32_t table[2 * FERRY_MAX_EXPERTS + 1];
    cr_assert_eq(ferryPlacementEncode(args->experts, args->slots, args->slotExperts,
                                      args->slotWeights, table),
                 ferrySuccess);
    double rank_loads[FERRY_MAX_RANKS] = {}, max_load = 0;
    const uint32_t *replicas = table + args->experts + 1;
    for (int expert = 0; expert < args->experts; expert++) {
        double total_weight = 0;
        for (uint32_t i = table[expert]; i < table[expert + 1]; i++)
            total_weight += replicas[i] >> 16;
        if (!total_weight) cr_assert_fail("expert %d has no replica with a weight", expert);
        for (uint32_t i = table[expert]; i < table[expert + 1]; i++) {
            int slot = replicas[i] % 65536, rank = get_expert_rank(args->slots, args->ranks, slot);
            if (args->usableSlots &&
                slot - get_first_expert(args->slots, args->ranks, rank) >= args->usableSlots[rank])
                cr_assert_fail("slot %d is not usable", slot);
            rank_loads[rank] += (double)args->loads[expert] * (replicas[i] >> 16) / total_weight;
            max_load = MAX(max_load, rank_loads[rank]);
        }
    }
    return max_load;
}

static int count_moves(const int32_t *previous, int slot_count) {
    int move_count = 0;
    for (int slot = 0; slot < slot_count; slot++)
        move_count +=
            placement.slot_experts[slot] >= 0 && placement.slot_experts[slot] != previous[slot];
    return move_count;
}

/* By the reference's routing, which the placements suite compares with the library's. */
static double measure_imbalance(int rank_count, int node_count, int spare_slot_count) {
    enum { TOKEN_COUNT = 4096 };
    uint16_t nodes[FERRY_MAX_RANKS];
    for (int rank = 0; rank < rank_count; rank++) nodes[rank] = rank * node_count / rank_count;
    struct plan plan = {.workload = make_skewed_workload(get_test_seed()),
                        .rank_count = rank_count,
                        .rank_nodes = nodes};
    apply_planned_placement(&plan.workload, rank_count, spare_slot_count, &placement);
    int row_counts[FERRY_MAX_RANKS] = {}, max_row_count = 0;
    for (int rank = 0; rank < rank_count; rank++)
        for (int token = 0; token < TOKEN_COUNT; token++) {
            struct topk_entries entries = plan_get_topk_entries(&plan, rank, token);
            for (int k = 0; k < plan.workload.topk; k++) row_counts[entries.ranks[k]]++;
        }
    for (int rank = 0; rank < rank_count; rank++)
        max_row_count = MAX(max_row_count, row_counts[rank]);
    return (double)max_row_count / TOKEN_COUNT / plan.workload.topk;
}

Test(plain, planner_balances_unseen_batches) {
    cr_expect_leq(measure_imbalance(8, 1, 32), 1.05);
    cr_expect_leq(measure_imbalance(32, 1, 32), 1.05);
    cr_expect_leq(measure_imbalance(32, 4, 32), 1.05);
    cr_expect_leq(measure_imbalance(64, 8, 64), 1.08);
}

Test(plain, planner_moves_few_weights) {
    int32_t previous[288];
    ferryPlacementPlanArgs_t args = make_plan_args(8, 256, 288);
    for (int expert = 0; expert < 256; expert++) loads[expert] = 1000;
    cr_expect_eq(plan_max_load(&args), 32000);
    for (int slot = 0; slot < 288; slot++)
        previous[slot] = slot % 36 < 32 ? slot / 36 * 32 + slot % 36 : -1;
    cr_expect_eq(count_moves(previous, 288), 0);

    args.previousSlotExperts = previous;
    loads[70] += 16000; /* each other rank must take a share of it */
    cr_expect_leq(plan_max_load(&args), 34000 * 1.01);
    cr_expect_eq(count_moves(previous, 288), 7);

    memcpy(previous, placement.slot_experts, sizeof previous);
    loads[3] += 1500; /* new weights are enough */
    cr_expect_leq(plan_max_load(&args), 34187.5 * 1.01);
    cr_expect_eq(count_moves(previous, 288), 0);
}

Test(plain, planner_reuses_slots_when_loads_change) {
    int32_t previous[288];
    ferryPlacementPlanArgs_t args = make_plan_args(32, 256, 288);
    for (int round = 0; round < 20; round++) {
        for (int expert = 0; expert < 256; expert++) loads[expert] = 100;
        loads[round * 12] += 6400;
        double max_load = plan_max_load(&args);
        cr_expect_leq(max_load, 1000 * 1.02, "round %d: %g", round, max_load);
        args.previousSlotExperts = memcpy(previous, placement.slot_experts, sizeof previous);
    }
}

Test(plain, planner_leaves_ranks_without_experts) {
    const int32_t usable_slots[] = {0, 0, 0, 0, 70, 70, 70, 70};
    ferryPlacementPlanArgs_t args = make_plan_args(8, 256, 8 * 70);
    args.usableSlots = usable_slots;
    sample_expert_loads(make_skewed_workload(1), 8, loads);
    cr_expect_leq(plan_max_load(&args), 8 * 4096 * 8 / 4.0 * 1.011);
}

Test(plain, planner_gives_valid_and_equal_plans_for_any_input) {
    static int32_t previous[FERRY_MAX_EXPERTS], usable_slots[FERRY_MAX_RANKS];
    static struct placement first_placement;
    uint64_t state = get_test_seed();
    for (int i = 0; i < 400; i++) {
        int expert_count = 1 + random_below(&state, 200);
        ferryPlacementPlanArgs_t args =
            make_plan_args(1 + random_below(&state, 70), expert_count,
                           expert_count + random_below(&state, 1 << random_below(&state, 8)));
        for (int expert = 0; expert < expert_count; expert++)
            loads[expert] = (int64_t)random_below(&state, i % 7 * 2)
                            << random_below(&state, i % 50);
        for (int slot = 0; slot < args.slots; slot++)
            previous[slot] = (int)random_below(&state, i % 3 ? expert_count + 1 : 2) - 1;
        for (int rank = 0, spare_count = args.slots - expert_count; rank < args.ranks; rank++) {
            int slot_count = get_first_expert(args.slots, args.ranks, rank + 1) -
                             get_first_expert(args.slots, args.ranks, rank);
            usable_slots[rank] =
                slot_count - random_below(&state, MIN(slot_count, spare_count) + 1);
            spare_count -= slot_count - usable_slots[rank];
        }
        args.previousSlotExperts = i % 2 ? previous : nullptr;
        args.usableSlots = i % 5 < 2 ? usable_slots : nullptr;
        plan_max_load(&args);
        first_placement = placement;
        plan_max_load(&args);
        cr_assert(!memcmp(first_placement.slot_experts, placement.slot_experts,
                          sizeof placement.slot_experts) &&
                  !memcmp(first_placement.slot_weights, placement.slot_weights,
                          sizeof placement.slot_weights));
    }
}

static void expect_rejected(ferryResult_t result, const char *substring) {
    cr_expect(result == ferryInvalidArgument && strstr(ferryGetLastError(), substring),
              "result %d, '%s'; expected '%s'", result, ferryGetLastError(), substring);
}

#define EXPECT_PLAN_REJECTED(change, substring)                  \
    do {                                                         \
        ferryPlacementPlanArgs_t args = make_plan_args(2, 3, 4); \
        args.change;                                             \
        expect_rejected(ferryPlacementPlan(&args), substring);   \
    } while (0)

Test(plain, planner_rejects_invalid_arguments) {
    EXPECT_PLAN_REJECTED(slots = 2, "args.slots is 2");
    EXPECT_PLAN_REJECTED(ranks = 0, "args.ranks is 0");
    EXPECT_PLAN_REJECTED(tolerance = NAN, "args.tolerance");
    EXPECT_PLAN_REJECTED(slotWeights = nullptr, "args.slotWeights");
    EXPECT_PLAN_REJECTED(loads = ((int64_t[]){1, -5, 1}), "args.loads[1] is -5");
    EXPECT_PLAN_REJECTED(usableSlots = ((int32_t[]){2, 3}), "args.usableSlots[1] is 3");
    EXPECT_PLAN_REJECTED(usableSlots = ((int32_t[]){2, 0}), "has 2 slots in all");
    EXPECT_PLAN_REJECTED(previousSlotExperts = ((int32_t[]){0, 1, 3, 2}), "[2] is 3");
}

Test(plain, planner_encodes_an_eplb_map) {
    const int32_t slot_experts[] = {2, 0, -1, 2, 1}, slot_weights[] = {1, 2, 3, 4, 65535};
    const uint32_t expected[] = {0, 1, 2, 4, 0x20001, 0xFFFF0004, 0x10000, 0x40003, 0};
    uint32_t table[ARRAY_SIZE(expected)];
    cr_assert_eq(ferryPlacementEncode(3, 5, slot_experts, slot_weights, table), ferrySuccess);
    cr_expect_arr_eq(table, expected, sizeof expected);
    cr_assert_eq(ferryPlacementEncode(3, 5, slot_experts, nullptr, table), ferrySuccess);
    cr_expect(table[6] == 0xFFFF0000 && table[7] == 0xFFFF0003);

    expect_rejected(ferryPlacementEncode(2, 5, slot_experts, nullptr, table),
                    "slotExperts[0] is 2");
    expect_rejected(ferryPlacementEncode(3, 1, slot_experts, (int32_t[]){65536}, table),
                    "slotWeights[0] is 65536");
    expect_rejected(ferryPlacementEncode(1, 33, (int32_t[33]){}, nullptr, table),
                    "33 replicas of expert 0");
}
