/* ferryPlacementPlan and ferryPlacementEncode, and placement.h. */
#include "placement.h"

#include "plan/placement.h"
#include "plan/shape.h"

ferryResult_t parse_placement(struct request *request, const struct group *group,
                              const ferryPlacement_t *placement) {
    if (!placement->table && !placement->experts) return ferrySuccess;
    struct kernel_params *params = &request->launches[request->launch_count - 1].params;
    TRY(check_range("args.placement.experts", placement->experts, 1, FERRY_MAX_EXPERTS));
    REQUIRE(!params->options.dispatch.cached_route,
            "args.placement must be zero with args.keptRoute; the route already has the slots");
    params->options.extended.has_placement = true;
    params->placement = (struct placement_io){placement->table, placement->experts, false};
    size_t word_count = placement->experts + 1 + params->shape.expert_count;
    return parse_arrays(request, group,
                        (struct array_argument[]){{"args.placement.table", placement->table,
                                                   word_count * sizeof(uint32_t), 4, true},
                                                  {}});
}

/* `values` may be NULL. */
static ferryResult_t check_elements(const char *name, const int32_t *values, int count, int min,
                                    int max) {
    for (int i = 0; values && i < count; i++)
        REQUIRE(values[i] >= min && values[i] <= max, "%s[%d] is %d; it must be from %d to %d",
                name, i, values[i], min, max);
    return ferrySuccess;
}

ferryResult_t ferryPlacementEncode(int experts, int slots, const int32_t *slotExperts,
                                   const int32_t *slotWeights, uint32_t *table) {
    TRY(check_range("experts", experts, 1, FERRY_MAX_EXPERTS));
    TRY(check_range("slots", slots, 1, FERRY_MAX_EXPERTS));
    TRY(check_not_null("slotExperts", slotExperts));
    TRY(check_not_null("table", table));
    TRY(check_elements("slotExperts", slotExperts, slots, -1, experts - 1));
    TRY(check_elements("slotWeights", slotWeights, slots, 0, FERRY_MAX_REPLICA_WEIGHT));
    uint16_t replica_counts[FERRY_MAX_EXPERTS] = {};
    for (int slot = 0; slot < slots; slot++)
        if (slotExperts[slot] >= 0) replica_counts[slotExperts[slot]]++;
    for (int expert = 0; expert < experts; expert++)
        REQUIRE(replica_counts[expert] <= FERRY_MAX_REPLICAS,
                "slotExperts has %d replicas of expert %d; the maximum is %d",
                replica_counts[expert], expert, FERRY_MAX_REPLICAS);

    memset(table, 0, (experts + 1 + slots) * sizeof *table);
    for (int expert = 0; expert < experts; expert++)
        table[expert + 1] = table[expert] + replica_counts[expert];
    for (int slot = 0; slot < slots; slot++) {
        int expert = slotExperts[slot];
        if (expert >= 0)
            table[experts + 1 + table[expert + 1] - replica_counts[expert]--] =
                pack_replica(slot, slotWeights ? slotWeights[slot] : FERRY_MAX_REPLICA_WEIGHT);
    }
    return ferrySuccess;
}

static ferryResult_t check_usable_slots(const ferryPlacementPlanArgs_t *args) {
    if (!args->usableSlots) return ferrySuccess;
    struct shape shape = compute_shape(&(ferryRoute_t){.experts = args->slots}, args->ranks);
    int total = 0;
    for (int rank = 0; rank < args->ranks; rank++) {
        int slot_count = get_local_expert_count(&shape, rank);
        REQUIRE(args->usableSlots[rank] >= 0 && args->usableSlots[rank] <= slot_count,
                "args.usableSlots[%d] is %d; it must be from 0 to %d", rank,
                args->usableSlots[rank], slot_count);
        total += args->usableSlots[rank];
    }
    REQUIRE(total >= args->experts, "args.usableSlots has %d slots in all; args.experts is %d",
            total, args->experts);
    return ferrySuccess;
}

ferryResult_t ferryPlacementPlan(const ferryPlacementPlanArgs_t *args) {
    TRY(CHECK_STRUCT("args", args));
    TRY(check_range("args.ranks", args->ranks, 1, FERRY_MAX_RANKS));
    TRY(check_range("args.experts", args->experts, 1, FERRY_MAX_EXPERTS));
    TRY(check_range("args.slots", args->slots, args->experts, FERRY_MAX_EXPERTS));
    REQUIRE(args->tolerance >= 0 && args->tolerance <= FERRY_MAX_RANKS,
            "args.tolerance is %g; it must be from 0 to %d", args->tolerance, FERRY_MAX_RANKS);
    TRY(check_not_null("args.loads", args->loads));
    TRY(check_not_null("args.slotExperts", args->slotExperts));
    TRY(check_not_null("args.slotWeights", args->slotWeights));
    for (int expert = 0; expert < args->experts; expert++)
        REQUIRE(args->loads[expert] >= 0, "args.loads[%d] is %" PRId64 "; it must be at least 0",
                expert, args->loads[expert]);
    TRY(check_usable_slots(args));
    TRY(check_elements("args.previousSlotExperts", args->previousSlotExperts, args->slots, -1,
                       args->experts - 1));
    return plan_placement(args);
}
