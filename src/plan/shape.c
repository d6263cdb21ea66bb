/* See shape.h. */
#include "shape.h"

struct shape compute_shape(const ferryRoute_t *route, uint32_t rank_count) {
    uint32_t experts_per_rank = route->experts / rank_count;
    return (struct shape){
        .rank_count = rank_count,
        .token_count = route->tokens,
        .topk = route->topk,
        .expert_count = route->experts,
        .by_expert = route->layout != ferryByRank,
        .strided = route->strided != 0,
        .alignment = max_u32(route->alignment, 1),
        .merges_repeats = route->layout == ferryByDistinctExpert,
        .experts_per_rank = experts_per_rank,
        .ranks_with_extra = route->experts % rank_count,
        .rank_count_reciprocal = compute_reciprocal(rank_count),
        .topk_reciprocal = compute_reciprocal(route->topk),
        .experts_per_rank_reciprocal = compute_reciprocal(experts_per_rank),
        .experts_with_extra_reciprocal = compute_reciprocal(experts_per_rank + 1),
    };
}

uint32_t compute_bin_count(const struct shape *shape, bool counts_experts,
                           uint32_t node_bin_count) {
    return (counts_experts ? get_expert_bin(shape, shape->expert_count) : shape->rank_count) +
           node_bin_count + 1;
}

uint32_t compute_route_fingerprint(const struct shape *shape, uint32_t nonce) {
    const uint32_t words[] = {shape->token_count, shape->topk,          shape->expert_count,
                              shape->by_expert,   shape->strided,       shape->alignment,
                              shape->capacity,    shape->merges_repeats};
    uint32_t hash = nonce;
    for (size_t i = 0; i < sizeof words / sizeof *words; i++)
        hash = (hash ^ words[i]) * 0x9E3779B1u;
    return hash ? hash : 1;
}

static void *reserve_array(uintptr_t *end, size_t bytes) {
    uintptr_t address = *end;
    *end += align_u64(bytes, 16);
    return (void *)address;
}

static struct internode_table reserve_internode_table(const struct kernel_params *params,
                                                      uintptr_t *end) {
    const struct internode_params *internode = &params->internode;
    size_t word_bytes = sizeof(uint32_t), token_count = params->shape.token_count,
           topk = params->shape.topk;
    bool resends_metadata = token_count > internode->cached_metadata_count;
    size_t node_token_count =
        resends_metadata ? token_count * min_u32(topk, internode->node_count) : 0;
    size_t metadata_count = (size_t)internode->remote_src_count * internode->cached_metadata_count;
    struct internode_table table;
    table.node_token_indices = reserve_array(end, token_count * topk * word_bytes);
    table.node_token_sources = reserve_array(end, node_token_count * word_bytes);
    table.node_token_offsets = reserve_array(end, internode->net_peer_count * word_bytes);
    table.remote_token_counts = reserve_array(end, internode->remote_src_count * word_bytes);
    table.cached_metadata = reserve_array(end, metadata_count * get_metadata_bytes(topk));
    return table;
}

struct route_table_layout compute_route_table_layout(const struct kernel_params *params,
                                                     void *memory) {
    const struct shape *shape = &params->shape;
    size_t record_count =
        shape->by_expert ? get_row_count(shape, params->group.rank) << shape->merges_repeats : 0;
    size_t base_row_count = is_internode(params) ? get_internode_base_row_capacity(params) +
                                                       get_saved_count_capacity(params)
                                                 : get_bucket_count(shape);
    uintptr_t end = (uintptr_t)memory;
    struct route_table_layout layout = {};
    struct route_table *table = &layout.table;
    table->header = reserve_array(&end, sizeof(struct route_header));
    table->recv_summaries = reserve_array(&end, shape->rank_count * sizeof(struct recv_summary));
    table->sent_counts = reserve_array(&end, params->bin_count * sizeof(uint32_t));
    table->base_rows = reserve_array(&end, base_row_count * sizeof(uint32_t));
    table->entries =
        reserve_array(&end, sizeof(struct packed_entry) * shape->token_count * shape->topk);
    table->recv_records =
        reserve_array(&end, sizeof(struct recv_entry) * record_count * (1 + shape->topk));
    if (is_internode(params)) layout.internode = reserve_internode_table(params, &end);
    layout.bytes = end - (uintptr_t)memory;
    return layout;
}
