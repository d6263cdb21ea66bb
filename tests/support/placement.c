/* See placement.h. The choice of a replica is written from ferry.h alone. */
#include "placement.h"

#include <string.h>

#include "report.h"

void index_placement(struct placement *placement, int slot_count) {
    int replica_count = 0;
    for (int expert = 0; expert < placement->expert_count; expert++) {
        placement->first_replicas[expert] = replica_count;
        for (int slot = 0; slot < slot_count; slot++)
            if (placement->slot_experts[slot] == expert)
                placement->slots_by_expert[replica_count++] = slot;
    }
    placement->first_replicas[placement->expert_count] = replica_count;
}

uint32_t get_placement_word(const struct placement *placement, int index) {
    if (index <= placement->expert_count) return placement->first_replicas[index];
    int replica = index - placement->expert_count - 1;
    if (replica >= placement->first_replicas[placement->expert_count]) return 0;
    int slot = placement->slots_by_expert[replica];
    return placement->slot_weights[slot] * 65536u + slot;
}

/* A token's candidates for one top-k entry. */
struct candidates {
    int expert, count;
    int slots[2], ranks[2];
};

static int get_slot_rank(const struct plan *plan, int slot) {
    return get_expert_rank(plan->workload.expert_count, plan->rank_count, slot);
}

static void list_candidates(const struct plan *plan, int src_rank, int token, int64_t expert,
                            struct candidates *candidates) {
    const struct placement *placement = plan->workload.placement;
    candidates->count = 0;
    if (expert < 0 || expert >= placement->expert_count) return;
    const int16_t *slots = placement->slots_by_expert + placement->first_replicas[expert];
    int count = placement->first_replicas[expert + 1] - placement->first_replicas[expert];
    uint64_t weight_ends[FERRY_MAX_REPLICAS] = {}, total = 0;
    for (int i = 0; i < count; i++) {
        bool is_masked = plan->rank_nodes[get_slot_rank(plan, slots[i])] == MASKED;
        weight_ends[i] = total += is_masked ? 0 : placement->slot_weights[slots[i]];
    }
    const uint64_t multiplier = 0x9E3779B9;
    uint32_t hash = ((1024ull * token + src_rank) * multiplier + expert) * multiplier;
    hash = (hash ^ hash / 65536) * multiplier;
    candidates->expert = expert;
    for (int c = 0; total && c < 2; c++) {
        uint64_t position = (hash * total / (1ull << 32) + c * total / 2) % total;
        int i = 0;
        while (weight_ends[i] <= position) i++;
        candidates->slots[c] = slots[i];
        candidates->ranks[candidates->count++] = get_slot_rank(plan, slots[i]);
    }
}

enum preference { ON_REACHED_RANK, ON_REACHED_NODE, ANYWHERE };

static bool meets_preference(const struct plan *plan, int src_rank,
                             const struct candidates *entries, int expert, int rank,
                             enum preference preference) {
    const uint16_t *nodes = plan->rank_nodes;
    if (preference == ANYWHERE) return true;
    if (preference == ON_REACHED_NODE && nodes[rank] == nodes[src_rank]) return true;
    for (const struct candidates *other = entries; other < entries + plan->workload.topk; other++)
        if (other->count && other->expert != expert &&
            (preference == ON_REACHED_RANK ? other->ranks[0] == rank
                                           : nodes[other->ranks[0]] == nodes[rank]))
            return true;
    return false;
}

static int choose_slot(const struct plan *plan, int src_rank, const struct candidates *entries,
                       const struct candidates *candidates) {
    for (int preference = ON_REACHED_RANK; preference <= ANYWHERE; preference++)
        for (int c = 0; c < candidates->count; c++)
            if (meets_preference(plan, src_rank, entries, candidates->expert, candidates->ranks[c],
                                 preference))
                return candidates->slots[c];
    return -1;
}

void map_indices_to_slots(const struct plan *plan, int src_rank, int token, int64_t *indices) {
    struct candidates entries[FERRY_MAX_TOPK];
    int topk = plan->workload.topk;
    for (int entry = 0; entry < topk; entry++)
        list_candidates(plan, src_rank, token, indices[entry], &entries[entry]);
    for (int entry = 0; entry < topk; entry++)
        indices[entry] = choose_slot(plan, src_rank, entries, &entries[entry]);
}

void sample_expert_loads(struct workload workload, int rank_count, int64_t *loads) {
    enum { TOKEN_COUNT = 4096 };
    int expert_count = workload_get_logical_expert_count(&workload);
    memset(loads, 0, expert_count * sizeof *loads);
    workload.seed = hash_combine(workload.seed, UINT64_MAX);
    for (int rank = 0; rank < rank_count; rank++)
        for (int token = 0; token < TOKEN_COUNT; token++) {
            int64_t indices[FERRY_MAX_TOPK];
            workload_generate_indices(&workload, rank_count, rank, token, indices);
            for (int entry = 0; entry < workload.topk; entry++)
                if (indices[entry] >= 0 && indices[entry] < expert_count) loads[indices[entry]]++;
        }
}

void apply_planned_placement(struct workload *workload, int rank_count, int spare_slot_count,
                             struct placement *placement) {
    int64_t loads[FERRY_MAX_EXPERTS];
    sample_expert_loads(*workload, rank_count, loads);
    const ferryPlacementPlanArgs_t args = {.size = sizeof args,
                                           .ranks = rank_count,
                                           .experts = workload->expert_count,
                                           .slots = workload->expert_count + spare_slot_count,
                                           .loads = loads,
                                           .slotExperts = placement->slot_experts,
                                           .slotWeights = placement->slot_weights};
    CHECK_SUCCESS(ferryPlacementPlan(&args));
    placement->expert_count = args.experts;
    index_placement(placement, args.slots);
    workload->expert_count = args.slots;
    workload->placement = placement;
}
