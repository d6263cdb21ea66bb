/* See smem_plan.h. kernels/common/smem_layout.h describes the arrays. */
#include "smem_plan.h"

enum {
    WORD_BYTES = sizeof(uint32_t),
    /* Limits of one pass of the histogram. */
    MAX_PASS_ENTRIES = 2048,
    MAX_BITMAP_BYTES = 20 * 1024,
    MAX_BITMAP_WORDS = 8,
};

struct histogram_plan compute_histogram_plan(const struct kernel_params *params) {
    bool is_dispatch = params->header.op == OP_DISPATCH && !params->options.dispatch.cached_route;
    if (!is_dispatch && params->header.op != OP_COUNT) return (struct histogram_plan){};
    uint32_t word_count = max_u32(ceil_shift(params->shape.token_count, 5), 1);
    uint32_t max_words =
        min_u32(MAX_BITMAP_BYTES / (params->bin_count * WORD_BYTES), MAX_BITMAP_WORDS);
    max_words = max_u32(min_u32(max_words, MAX_PASS_ENTRIES / 32 / params->shape.topk), 1);
    bool is_untiled = is_dispatch && word_count <= max_words;
    uint32_t tile_count =
        is_untiled ? 0 : min_u32(min_u32(params->header.block_count, MAX_TILES), word_count);
    if (tile_count) word_count = (word_count + tile_count - 1) / tile_count;
    return (struct histogram_plan){.tile_count = tile_count,
                                   .tokens_per_tile = 32 * word_count,
                                   .bitmap_word_count = min_u32(word_count, max_words)};
}

static uint32_t reserve_bytes(uint32_t *end, size_t bytes) {
    uint32_t offset = *end;
    *end += align_u32(bytes, 16);
    return offset;
}

static uint32_t reserve_words(uint32_t *end, uint32_t word_count) {
    return reserve_bytes(end, (size_t)word_count * WORD_BYTES);
}

static void reserve_row_offset_arrays(const struct kernel_params *params, struct smem_layout *smem,
                                      uint32_t *end) {
    uint32_t rank_count = params->shape.rank_count;
    uint32_t expert_count = params->bin_count > rank_count + 1 ? params->shape.expert_count : 0;
    smem->rank_token_counts = reserve_words(end, (rank_count + 1) * rank_count);
    smem->segment_offsets =
        reserve_words(end, params->shape.by_expert ? expert_count : rank_count * rank_count);
    smem->multi_entry_token_counts = reserve_words(end, rank_count);
    smem->required_capacities = reserve_words(end, rank_count);
    smem->recv_record_offsets = reserve_words(end, rank_count);
    smem->expert_totals = reserve_words(end, expert_count);
    smem->lower_rank_counts = reserve_words(end, expert_count);
    smem->src_offsets = reserve_words(end, expert_count + rank_count);
}

static void reserve_internode_arrays(const struct kernel_params *params, struct smem_layout *smem,
                                     uint32_t *end) {
    const struct internode_params *internode = &params->internode;
    uint32_t rank_count = params->shape.rank_count;
    smem->net_peers = reserve_bytes(end, internode->topology_table_bytes);
    set_topology_table_offsets(smem, internode->net_peer_count, rank_count);
    if (params->header.block_count < internode->remote_src_count)
        smem->remote_src_cursors =
            reserve_bytes(end, internode->remote_src_count * sizeof(struct ring_cursor));
    if (params->header.op != OP_COUNT)
        smem->base_rows = reserve_words(end, get_internode_base_row_capacity(params));
    smem->sent_counts = reserve_words(
        end, internode->record_word_count ? params->bin_count : internode->net_peer_count);
    if (!internode->record_word_count) return;
    smem->count_records = reserve_words(end, internode->record_word_count * rank_count);
    smem->rank_token_counts = smem->count_records + RECORD_RANK_TOKENS * rank_count * WORD_BYTES;
    smem->multi_entry_token_counts =
        smem->count_records + RECORD_MULTI_ENTRY_TOKENS * rank_count * WORD_BYTES;
    smem->src_offsets = smem->count_records + RECORD_ENTRIES * rank_count * WORD_BYTES;
    smem->segment_offsets = reserve_words(end, max_u32(rank_count, internode->max_local_experts));
    smem->expert_totals = reserve_words(end, internode->max_local_experts);
    smem->recv_record_offsets = reserve_words(end, rank_count);
    smem->required_capacities = reserve_words(end, params->group.local_rank_count);
    smem->node_token_offsets = reserve_words(end, internode->node_count);
    smem->count_summary = reserve_bytes(end, sizeof(struct count_summary));
}

struct smem_layout compute_smem_layout(const struct kernel_params *params,
                                       const struct histogram_plan *histogram) {
    const struct shape *shape = &params->shape;
    struct smem_layout smem = {};
    uint32_t end = 0;
    reserve_bytes(&end, params->group.local_rank_count * sizeof(struct call_header));
    if (params->header.block_count < shape->rank_count)
        smem.ring_cursors = reserve_bytes(&end, shape->rank_count * sizeof(struct ring_cursor));
    if (is_internode(params)) {
        reserve_internode_arrays(params, &smem, &end);
    } else if (params->header.op == OP_COMBINE) {
        smem.rank_token_counts = reserve_words(&end, 2 * shape->rank_count);
        smem.base_rows = reserve_words(&end, get_bucket_count(shape));
    } else {
        reserve_row_offset_arrays(params, &smem, &end);
    }
    size_t histogram_bytes = sizeof(struct work_queue);
    if (histogram->bitmap_word_count) {
        size_t entry_count =
            (size_t)min_u32(shape->token_count, 32 * histogram->bitmap_word_count) * shape->topk;
        smem.entries = reserve_bytes(&end, entry_count * sizeof(struct packed_entry));
        histogram_bytes =
            (size_t)WORD_BYTES * (2 + histogram->bitmap_word_count) * params->bin_count;
    }
    smem.histogram = smem.work_queue = reserve_bytes(&end, histogram_bytes);
    smem.latest_signals = reserve_words(&end, params->internode.net_peer_count * CHANNEL_COUNT);
    smem.resent_chunk_counts = reserve_words(&end, params->internode.net_peer_count);
    smem.zeroed_bytes = end - smem.histogram;
    smem.staging_buffers = align_u32(end, LINE_BYTES);
    return smem;
}
