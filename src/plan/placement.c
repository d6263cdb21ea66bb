/* See placement.h.
 *
 * The planner starts from the previous placement, and first redistributes each expert's load among
 * its existing replicas, which moves no weights. While the busiest rank is over the limit, it then
 * transfers load from that rank to the lightest one that can take any. Each transfer lowers the sum
 * of the squared rank loads, so no placement recurs. */
#include "placement.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "shape.h"
#include "util/log.h"

enum { NO_SLOT = -1, NO_EXPERT = -1 };

struct planner {
    const ferryPlacementPlanArgs_t *args;
    int16_t first_slots[MAX_RANKS], end_slots[MAX_RANKS]; /* of each rank's usable slots */
    int16_t slot_ranks[FERRY_MAX_EXPERTS];
    double mean_load, load_limit; /* of the ranks that have usable slots */
    double min_transfer;          /* a smaller one is not worth a weight move */

    int16_t slot_experts[FERRY_MAX_EXPERTS];
    uint8_t replica_counts[FERRY_MAX_EXPERTS];
    double slot_loads[FERRY_MAX_EXPERTS], rank_loads[MAX_RANKS];
};

#define FOR_EACH_SLOT(slot, planner, rank) \
    for (int slot = (planner)->first_slots[rank]; slot < (planner)->end_slots[rank]; slot++)

static bool has_usable_slots(const struct planner *planner, int rank) {
    return planner->end_slots[rank] > planner->first_slots[rank];
}

static void add_load(struct planner *planner, int slot, double load) {
    planner->slot_loads[slot] += load;
    planner->rank_loads[planner->slot_ranks[slot]] += load;
}

static void transfer_load(struct planner *planner, int src_slot, int dst_slot, double load) {
    add_load(planner, src_slot, -load);
    add_load(planner, dst_slot, load);
}

static void fill_slot(struct planner *planner, int slot, int expert) {
    planner->slot_experts[slot] = expert;
    planner->replica_counts[expert]++;
}

/* The slot must have no load. */
static void clear_slot(struct planner *planner, int slot) {
    planner->replica_counts[planner->slot_experts[slot]]--;
    planner->slot_experts[slot] = NO_EXPERT;
}

/* `expert` may be NO_EXPERT, to find an empty slot. */
static int find_slot(const struct planner *planner, int rank, int expert) {
    FOR_EACH_SLOT (slot, planner, rank)
        if (planner->slot_experts[slot] == expert) return slot;
    return NO_SLOT;
}

static int find_busiest_rank(const struct planner *planner) {
    int busiest = 0;
    for (int rank = 1; rank < planner->args->ranks; rank++)
        if (planner->rank_loads[rank] > planner->rank_loads[busiest]) busiest = rank;
    return busiest;
}

static double get_max_load(const struct planner *planner) {
    return planner->rank_loads[find_busiest_rank(planner)];
}

/* Returns the rank after `previous` in order of load and then of index, or -1. A `previous` of -1
 * gives the lightest rank. */
static int find_next_lightest_rank(const struct planner *planner, int previous) {
    const double *loads = planner->rank_loads;
    int next = -1;
    for (int rank = 0; rank < planner->args->ranks; rank++) {
        bool is_after = previous < 0 || loads[rank] > loads[previous] ||
                        (loads[rank] == loads[previous] && rank > previous);
        if (is_after && (next < 0 || loads[rank] < loads[next]) && has_usable_slots(planner, rank))
            next = rank;
    }
    return next;
}

static void init_planner(struct planner *planner, const ferryPlacementPlanArgs_t *args) {
    const float default_tolerance = 0.01f;
    struct shape shape = compute_shape(&(ferryRoute_t){.experts = args->slots}, args->ranks);
    int usable_rank_count = 0;
    memset(planner, 0, sizeof *planner);
    planner->args = args;
    for (int rank = 0; rank < args->ranks; rank++) {
        int slot_count = get_local_expert_count(&shape, rank);
        planner->first_slots[rank] = get_first_expert(&shape, rank);
        planner->end_slots[rank] =
            planner->first_slots[rank] + (args->usableSlots ? args->usableSlots[rank] : slot_count);
        usable_rank_count += has_usable_slots(planner, rank);
    }
    for (int slot = 0; slot < args->slots; slot++) {
        planner->slot_ranks[slot] = get_dst_rank(&shape, slot);
        planner->slot_experts[slot] = NO_EXPERT;
    }
    for (int expert = 0; expert < args->experts; expert++)
        planner->mean_load += (double)args->loads[expert];
    planner->mean_load /= usable_rank_count;
    double excess = planner->mean_load * (args->tolerance ? args->tolerance : default_tolerance);
    planner->load_limit = planner->mean_load + excess;
    planner->min_transfer = MAX(excess / 8, planner->mean_load * 1e-6);
}

/* What a plan keeps of the previous placement. Without any, experts start on their owners. */
enum starting_point { KEEP_ALL_REPLICAS, KEEP_ONE_REPLICA, KEEP_NOTHING };

static void fill_initial_slots(struct planner *planner, enum starting_point start) {
    const ferryPlacementPlanArgs_t *args = planner->args;
    int max_replica_count = start == KEEP_ALL_REPLICAS ? FERRY_MAX_REPLICAS : 1;
    struct shape owners = compute_shape(&(ferryRoute_t){.experts = args->experts}, args->ranks);
    for (int rank = 0; rank < args->ranks; rank++)
        FOR_EACH_SLOT (slot, planner, rank) {
            uint32_t index = slot - planner->first_slots[rank];
            int expert = start != KEEP_NOTHING ? args->previousSlotExperts[slot]
                         : index < get_local_expert_count(&owners, rank)
                             ? (int)(get_first_expert(&owners, rank) + index)
                             : NO_EXPERT;
            if (expert != NO_EXPERT && planner->replica_counts[expert] < max_replica_count)
                fill_slot(planner, slot, expert);
        }
    for (int slot = 0; slot < args->slots; slot++) {
        int expert = planner->slot_experts[slot];
        if (expert != NO_EXPERT)
            add_load(planner, slot, (double)args->loads[expert] / planner->replica_counts[expert]);
    }
}

/* Puts each expert that has no replica on the lightest rank with an empty slot. Returns false if
 * there are too few such slots. */
static bool place_missing_experts(struct planner *planner) {
    for (int expert = 0; expert < planner->args->experts; expert++)
        for (int rank = -1; !planner->replica_counts[expert];) {
            if ((rank = find_next_lightest_rank(planner, rank)) < 0) return false;
            int slot = find_slot(planner, rank, NO_EXPERT);
            if (slot == NO_SLOT) continue;
            fill_slot(planner, slot, expert);
            add_load(planner, slot, (double)planner->args->loads[expert]);
        }
    return true;
}

/* Repeatedly equalises the ranks of each replica and of its expert's next one, in a cycle. */
static void redistribute_among_replicas(struct planner *planner) {
    enum { MAX_SWEEP_COUNT = 128 };
    int16_t next_slots[FERRY_MAX_EXPERTS], last_slots[FERRY_MAX_EXPERTS], slots[FERRY_MAX_EXPERTS];
    int slot_count = 0;
    for (int slot = 0; slot < planner->args->slots; slot++) {
        int expert = planner->slot_experts[slot];
        if (expert == NO_EXPERT || planner->replica_counts[expert] == 1) continue;
        slots[slot_count++] = last_slots[expert] = slot;
    }
    for (int i = 0; i < slot_count; i++) {
        int16_t *last_slot = &last_slots[planner->slot_experts[slots[i]]];
        next_slots[i] = *last_slot;
        *last_slot = slots[i];
    }
    for (int sweep = 0; slot_count && sweep < MAX_SWEEP_COUNT; sweep++)
        for (int i = 0; i < slot_count; i++) {
            int slot = slots[i], other = next_slots[i];
            double half_gap = (planner->rank_loads[planner->slot_ranks[slot]] -
                               planner->rank_loads[planner->slot_ranks[other]]) /
                              2;
            transfer_load(
                planner, slot, other,
                MAX(MIN(half_gap, planner->slot_loads[slot]), -planner->slot_loads[other]));
        }
}

static void clear_idle_replicas(struct planner *planner) {
    for (int slot = 0; slot < planner->args->slots; slot++) {
        int expert = planner->slot_experts[slot];
        if (expert != NO_EXPERT && planner->replica_counts[expert] > 1 &&
            planner->slot_loads[slot] <= 0)
            clear_slot(planner, slot);
    }
}

/* A transfer from the busiest rank to a lighter one. */
struct rank_pair {
    int src_rank, dst_rank;
    double excess,
        deficit; /* of the two ranks, relative to the mean; the deficit may be negative */
};

/* Fills the destination up to the mean or, if it is nearly there, equalises the two ranks. */
static double get_target_transfer(const struct planner *planner, struct rank_pair pair) {
    return pair.deficit > planner->min_transfer ? pair.deficit : (pair.excess + pair.deficit) / 2;
}

static bool lowers_max_load(const struct planner *planner, struct rank_pair pair, double load) {
    return load > planner->min_transfer &&
           load < pair.excess + pair.deficit - planner->min_transfer;
}

/* Transfers load between replicas that the two ranks already have. */
static bool try_shift(struct planner *planner, struct rank_pair pair) {
    FOR_EACH_SLOT (slot, planner, pair.src_rank) {
        int expert = planner->slot_experts[slot];
        if (expert == NO_EXPERT || planner->replica_counts[expert] == 1) continue;
        int dst_slot = find_slot(planner, pair.dst_rank, expert);
        double load = MIN(planner->slot_loads[slot], get_target_transfer(planner, pair));
        if (dst_slot == NO_SLOT || !lowers_max_load(planner, pair, load)) continue;
        transfer_load(planner, slot, dst_slot, load);
        if (planner->slot_loads[slot] <= 0) clear_slot(planner, slot);
        return true;
    }
    return false;
}

/* Copies the source's heaviest replica to an empty slot, or moves it if all of its load goes there.
 * Unless may_underfill, the last empty slot is kept for a transfer that fills the deficit. */
static bool try_replicate(struct planner *planner, struct rank_pair pair, bool may_underfill) {
    int src_slot = NO_SLOT, dst_slot = NO_SLOT, empty_count = 0;
    FOR_EACH_SLOT (slot, planner, pair.dst_rank)
        if (planner->slot_experts[slot] == NO_EXPERT && !empty_count++) dst_slot = slot;
    FOR_EACH_SLOT (slot, planner, pair.src_rank) {
        int expert = planner->slot_experts[slot];
        if (expert != NO_EXPERT && planner->replica_counts[expert] < FERRY_MAX_REPLICAS &&
            (src_slot == NO_SLOT || planner->slot_loads[slot] > planner->slot_loads[src_slot]))
            src_slot = slot;
    }
    if (src_slot == NO_SLOT || dst_slot == NO_SLOT) return false;
    double target = get_target_transfer(planner, pair),
           load = MIN(planner->slot_loads[src_slot], target);
    if (!lowers_max_load(planner, pair, load) ||
        (load < target && empty_count == 1 && !may_underfill))
        return false;
    fill_slot(planner, dst_slot, planner->slot_experts[src_slot]);
    transfer_load(planner, src_slot, dst_slot, load);
    if (planner->slot_loads[src_slot] <= 0) clear_slot(planner, src_slot);
    return true;
}

/* Exchanges the two replicas that bring one of the ranks closest to the mean. */
static bool try_swap(struct planner *planner, struct rank_pair pair) {
    int src_slot = NO_SLOT, dst_slot = NO_SLOT;
    double min_error = INFINITY;
    FOR_EACH_SLOT (slot, planner, pair.src_rank)
        FOR_EACH_SLOT (other, planner, pair.dst_rank) {
            double load = planner->slot_loads[slot] - planner->slot_loads[other],
                   error = MIN(fabs(load - pair.excess), fabs(load - pair.deficit));
            if (error < min_error && lowers_max_load(planner, pair, load) &&
                planner->slot_experts[other] != NO_EXPERT)
                min_error = error, src_slot = slot, dst_slot = other;
        }
    if (src_slot == NO_SLOT) return false;
    int16_t expert = planner->slot_experts[src_slot];
    planner->slot_experts[src_slot] = planner->slot_experts[dst_slot];
    planner->slot_experts[dst_slot] = expert;
    transfer_load(planner, src_slot, dst_slot,
                  planner->slot_loads[src_slot] - planner->slot_loads[dst_slot]);
    return true;
}

/* Tries the transfers in order of their weight moves: none, one and two. */
static bool try_unload_rank(struct planner *planner, int src_rank) {
    for (int rank = -1; (rank = find_next_lightest_rank(planner, rank)) >= 0 && rank != src_rank;) {
        struct rank_pair pair = {src_rank, rank, planner->rank_loads[src_rank] - planner->mean_load,
                                 planner->mean_load - planner->rank_loads[rank]};
        if (try_shift(planner, pair) || try_replicate(planner, pair, false) ||
            try_swap(planner, pair) || try_replicate(planner, pair, true))
            return true;
    }
    return false;
}

/* Returns false if the previous replicas leave no slot for an expert that has none. */
static bool balance_ranks(struct planner *planner, const ferryPlacementPlanArgs_t *args,
                          enum starting_point start) {
    enum { MAX_TRANSFERS_PER_SLOT = 4 };
    init_planner(planner, args);
    fill_initial_slots(planner, start);
    if (!place_missing_experts(planner)) return false;
    redistribute_among_replicas(planner);
    if (get_max_load(planner) <= planner->load_limit) return true;
    clear_idle_replicas(planner);
    for (int i = 0; i < MAX_TRANSFERS_PER_SLOT * args->slots; i++) {
        int rank = find_busiest_rank(planner);
        if (planner->rank_loads[rank] <= planner->load_limit || !try_unload_rank(planner, rank))
            break;
    }
    redistribute_among_replicas(planner);
    return true;
}

/* No weight is 0, so that a replica takes over if the ranks of the others are masked. */
static void write_plan(const struct planner *planner) {
    const ferryPlacementPlanArgs_t *args = planner->args;
    for (int slot = 0; slot < args->slots; slot++) {
        int expert = args->slotExperts[slot] = planner->slot_experts[slot];
        double fraction = expert != NO_EXPERT && args->loads[expert]
                              ? planner->slot_loads[slot] / (double)args->loads[expert]
                              : 1;
        args->slotWeights[slot] =
            expert == NO_EXPERT ? 0 : MAX(lround(fraction * FERRY_MAX_REPLICA_WEIGHT), 1);
    }
}

/* The previous placement may occupy the slots that other experts now need. A plan that keeps less
 * of it is used if that lowers the busiest rank's load by more than the tolerance. */
ferryResult_t plan_placement(const ferryPlacementPlanArgs_t *args) {
    struct planner *planners = malloc(2 * sizeof *planners);
    if (!planners)
        return FAIL(ferryOutOfMemory, "cannot allocate %zu bytes of host memory for the planner",
                    2 * sizeof *planners);
    /* Only KEEP_ALL_REPLICAS can leave an expert without a slot. */
    struct planner *best = &planners[0], *other = &planners[1];
    int start = args->previousSlotExperts ? KEEP_ALL_REPLICAS : KEEP_NOTHING;
    if (!balance_ranks(best, args, start)) balance_ranks(best, args, start = KEEP_ONE_REPLICA);
    double excess = best->load_limit - best->mean_load;
    while (++start <= KEEP_NOTHING && get_max_load(best) > best->load_limit + excess) {
        balance_ranks(other, args, start);
        if (get_max_load(other) + excess < get_max_load(best)) *best = *other;
    }
    write_plan(best);
    free(planners);
    return ferrySuccess;
}
