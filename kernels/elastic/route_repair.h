/* Adapts a route to a view in which further ranks are masked, so that a combine can follow it.
 *
 *  1. One warp of each source drops the entries on masked ranks, and renumbers its node tokens.
 *  2. The ranks run a dispatch of empty rows along the route. It gives the new forwarders their
 *     token metadata and base rows, and removes the masked sources from the receive summaries.
 * Their saved counts stand in for their count records, so every other row keeps its index.
 *
 * Both steps can be repeated, from any point, in a later view. */
#pragma once
#include "kernels/internode/notify.h"

/* Called by one block, after a dispatch that has computed its route. */
DEVICE_INLINE void save_counts(const struct warp_context *ctx) {
    const struct kernel_params *params = ctx->params;
    const uint64_t *records = get_count_records(ctx, params->group.local_rank);
    struct saved_counts counts = get_saved_counts(params);
    FOR_EACH_THREAD (i, params->internode.record_word_count * ctx->shape.rank_count) {
        uint32_t word = divide_by_reciprocal(i, ctx->shape.rank_count_reciprocal);
        counts.words[i] = is_masked(ctx, i - word * ctx->shape.rank_count)
                              ? get_masked_count_word(word)
                              : (uint32_t)load_relaxed_sys(&records[i]);
    }
    if (is_first_thread()) *counts.is_repaired = false;
}

/* In the current view; INVALID_NODE for a masked rank or INVALID_RANK. */
DEVICE_INLINE uint32_t get_view_node(const struct kernel_params *params, uint32_t rank) {
    const struct internode_params *view = &params->elastic.state->view.internode;
    const struct rank_location *locations =
        (const struct rank_location *)((const struct net_peer *)view->topology_table +
                                       view->net_peer_count);
    return rank == INVALID_RANK ? (uint32_t)INVALID_NODE : locations[rank].node;
}

/* One lane numbers the node tokens of `node`, and returns their count. token_sources may be null.
 */
DEVICE_INLINE uint32_t number_node_tokens(const struct kernel_params *params, uint32_t node,
                                          uint32_t *token_sources) {
    uint32_t node_token_count = 0, topk = params->shape.topk;
    ROLLED_FOR (uint32_t token = 0; token < params->shape.token_count; token++) {
        bool is_on_node = false;
        ROLLED_FOR (uint32_t i = token * topk; i < (token + 1) * topk; i++) {
            if (get_view_node(params, unpack_entry(params->table.entries[i]).dst_rank) != node)
                continue;
            params->internode.table.node_token_indices[i] = node_token_count;
            is_on_node = true;
        }
        if (is_on_node && token_sources) token_sources[node_token_count] = token;
        node_token_count += is_on_node;
    }
    return node_token_count;
}

/* Step 1. `params` are frozen ones. */
DEVICE_INLINE void repair_source_route(const struct kernel_params *params) {
    const struct route_table *table = &params->table;
    const struct internode_params *internode = &params->internode;
    FOR_EACH_LANE (i, params->shape.token_count * params->shape.topk)
        if (get_view_node(params, unpack_entry(table->entries[i]).dst_rank) == INVALID_NODE)
            table->entries[i] = pack_entry(make_entry(params, -1, table->entries[i].weight));
    FOR_EACH_LANE (rank, params->shape.rank_count)
        if (get_view_node(params, rank) == INVALID_NODE) table->sent_counts[rank] = 0;
    sync_warp();
    uint32_t *node_token_counts = table->sent_counts + get_node_bin(params, 0);
    FOR_EACH_LANE (node, internode->node_count)
        node_token_counts[node] = number_node_tokens(params, node, nullptr);
    sync_warp();
    bool resends_metadata = params->shape.token_count > internode->cached_metadata_count;
    FOR_EACH_LANE (node, resends_metadata ? internode->node_count : 0) {
        uint32_t *token_sources = internode->table.node_token_sources;
        ROLLED_FOR (uint32_t lower_node = 0; lower_node < node; lower_node++)
            token_sources += node_token_counts[lower_node];
        number_node_tokens(params, node, token_sources);
    }
    if (get_lane_index()) return;
    *get_saved_counts(params).is_repaired = true;
    table->header->fingerprint =
        params->route_fingerprint + (uint32_t)params->elastic.state->view.version;
}
