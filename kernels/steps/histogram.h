/* The histogram: turns top-k indices into entries with their positions in each bin, and posts the
 * bin totals to every rank.
 *
 * One thread per entry sets the token's bit in the bitmaps of the entry's bins. A bin's total is
 * then its population count, and an entry's index is the number of bits below its own. Only an
 * expert that a token names twice needs more: the indices are then searched.
 *
 * A small batch is one such pass, which every block runs redundantly; each warp then assigns
 * indices only to the tokens that it sends. A large batch is divided into tiles of several passes.
 * Their blocks exchange totals, add them to their entries in the route table, and synchronize. */
#pragma once
#include "handshake.h"
#include "replicas.h"

/* smem.histogram is [bin] counts of earlier passes, [bin] repeats in this pass, and [word, bin]
 * token bitmaps. */
DEVICE_INLINE uint32_t *get_prior_count(const struct warp_context *ctx, uint32_t bin) {
    return &ctx->smem.histogram[bin];
}

DEVICE_INLINE uint32_t *get_repeat_count(const struct warp_context *ctx, uint32_t bin) {
    return &ctx->smem.histogram[ctx->params->bin_count + bin];
}

DEVICE_INLINE uint32_t *get_bitmap_word(const struct warp_context *ctx, uint32_t bin,
                                        uint32_t word) {
    return &ctx->smem.histogram[(2 + word) * ctx->params->bin_count + bin];
}

DEVICE_INLINE uint32_t get_node_token_bin(const struct warp_context *ctx, uint32_t dst_rank) {
    return get_node_bin(ctx->params, get_rank_location(ctx, dst_rank).node);
}

struct count_pass {
    uint32_t first_token, token_count;
    struct packed_entry *entries; /* without indices yet; null if only totals are needed */
};

/* Returns whether the token's bit in the bin was already set. */
DEVICE_INLINE bool set_token_bit(const struct warp_context *ctx, uint32_t bin, uint32_t token) {
    return smem_fetch_or(get_bitmap_word(ctx, bin, token / 32), 1u << token % 32) >> token % 32 & 1;
}

DEVICE_INLINE void count_entry(const struct warp_context *ctx, struct count_pass pass,
                               uint32_t entry_index, int64_t index, float weight,
                               bool counts_experts) {
    uint32_t token = divide_by_reciprocal(entry_index, ctx->shape.topk_reciprocal);
    struct topk_entry entry = make_entry(ctx->params, index, weight);
    if (entry.dst_rank != INVALID_RANK && is_masked(ctx, entry.dst_rank))
        entry = make_entry(ctx->params, index = -1, weight);
    if (pass.entries) pass.entries[entry_index] = pack_entry(entry);
    if (entry.dst_rank == INVALID_RANK) {
        if (index == -1) return;
        set_token_bit(ctx, get_invalid_index_bin(ctx->params), token);
        store_relaxed_sys(
            &ctx->params->group.host_status->invalid_index,
            pack_invalid_index(pass.first_token + token, entry_index - token * ctx->shape.topk));
        return;
    }
    bool is_multi_entry = set_token_bit(ctx, entry.dst_rank, token);
    if (ctx->is_internode) set_token_bit(ctx, get_node_token_bin(ctx, entry.dst_rank), token);
    if (!counts_experts) return;
    if (set_token_bit(ctx, get_expert_bin(&ctx->shape, entry.expert), token) &&
        !ctx->shape.merges_repeats)
        smem_increment(get_repeat_count(ctx, get_expert_bin(&ctx->shape, entry.expert)));
    if (is_multi_entry) set_token_bit(ctx, get_multi_entry_bin(&ctx->shape, entry.dst_rank), token);
}

/* Every rank calls this for every source, so that all report the error in the same call. */
DEVICE_INLINE void report_invalid_index(const struct warp_context *ctx, uint32_t src_rank,
                                        bool has_invalid_index) {
    if (has_invalid_index && !ctx->options.dispatch.cached_route)
        store_relaxed_sys(&ctx->params->group.host_status->invalid_index_rank, 1 + src_rank);
}

DEVICE_INLINE void count_placed_entries(const struct warp_context *ctx, struct count_pass pass,
                                        bool counts_experts) {
    const float *weights = ctx->params->weights;
    uint32_t topk = ctx->shape.topk;
    FOR_EACH_THREAD (entry_index, pass.token_count * topk) {
        uint32_t token = divide_by_reciprocal(entry_index, ctx->shape.topk_reciprocal);
        float weight = weights ? weights[pass.first_token * topk + entry_index] : 1;
        count_entry(ctx, pass, entry_index,
                    select_slot(ctx, pass.first_token + token, entry_index - token * topk), weight,
                    counts_experts);
    }
}

DEVICE_INLINE void count_pass_entries(const struct warp_context *ctx, struct count_pass pass,
                                      bool counts_experts) {
    enum { BATCH_SIZE = 2 }; /* entries that a thread loads before it uses any */
    if (ctx->options.extended.has_placement) {
        count_placed_entries(ctx, pass, counts_experts);
        return;
    }
    const struct kernel_params *params = ctx->params;
    uint32_t entry_count = pass.token_count * ctx->shape.topk,
             first = pass.first_token * ctx->shape.topk;
    ROLLED_FOR (uint32_t base = get_reverse_thread_index(0); base < entry_count;
                base += BATCH_SIZE * get_thread_count()) {
        int64_t indices[BATCH_SIZE];
        float weights[BATCH_SIZE];
        UNROLLED_FOR (uint32_t i = 0, entry_index = base; i < BATCH_SIZE;
                      i++, entry_index += get_thread_count()) {
            indices[i] = entry_index < entry_count ? load_index(params, first + entry_index) : -1;
            weights[i] = entry_index < entry_count && params->weights
                             ? params->weights[first + entry_index]
                             : 1;
        }
        UNROLLED_FOR (uint32_t i = 0, entry_index = base; i < BATCH_SIZE;
                      i++, entry_index += get_thread_count())
            if (entry_index < entry_count)
                count_entry(ctx, pass, entry_index, indices[i], weights[i], counts_experts);
    }
}

/* Returns a bin's count before `token` of this pass, excluding this pass's repeats. */
DEVICE_INLINE uint32_t count_tokens_before(const struct warp_context *ctx, uint32_t bin,
                                           uint32_t token) {
    uint32_t count = *get_prior_count(ctx, bin);
    ROLLED_FOR (uint32_t word = 0; word * 32 < token; word++)
        count +=
            count_bits(*get_bitmap_word(ctx, bin, word) << (32 - min_u32(token - word * 32, 32)));
    return count;
}

DEVICE_INLINE uint32_t get_bin_total(const struct warp_context *ctx, struct count_pass pass,
                                     uint32_t bin) {
    return count_tokens_before(ctx, bin, pass.token_count) + *get_repeat_count(ctx, bin);
}

/* With a placement, only the pass's entries have the slots. */
DEVICE_INLINE bool has_expert(const struct warp_context *ctx, struct count_pass pass,
                              uint32_t entry_index, uint32_t expert) {
    if (!ctx->options.extended.has_placement)
        return load_index(ctx->params, pass.first_token * ctx->shape.topk + entry_index) == expert;
    struct topk_entry entry = unpack_entry(pass.entries[entry_index]);
    return entry.dst_rank != INVALID_RANK && entry.expert == expert;
}

/* Returns expert_entry_index for an entry whose expert some token of the pass names twice. */
DEVICE_INLINE uint32_t count_entries_before(const struct warp_context *ctx, struct count_pass pass,
                                            struct topk_entry entry, uint32_t entry_index) {
    uint32_t bin = get_expert_bin(&ctx->shape, entry.expert), topk = ctx->shape.topk,
             entry_count = *get_prior_count(ctx, bin);
    ROLLED_FOR (uint32_t word = 0; word * 32 * topk < entry_index; word++)
        FOR_EACH_BIT (bit, *get_bitmap_word(ctx, bin, word)) {
            uint32_t first = (word * 32 + bit) * topk;
            ROLLED_FOR (uint32_t other = first; other < min_u32(first + topk, entry_index); other++)
                entry_count += has_expert(ctx, pass, other, entry.expert);
        }
    return entry_count;
}

/* The warp computes the indices of one token's entries and, if internode, of its node tokens. */
DEVICE_INLINE void assign_token_indices(const struct warp_context *ctx, struct count_pass pass,
                                        uint32_t token, struct packed_entry *entries,
                                        uint32_t *node_token_indices) {
    uint32_t topk = ctx->shape.topk, dst_ranks[OPERANDS_PER_LANE] = {INVALID_RANK},
             match_masks[OPERANDS_PER_LANE];
    FOR_EACH_OPERAND (k, topk) {
        entries[LANE_OPERAND(k)] = pass.entries[token * topk + k];
        dst_ranks[LANE_OPERAND(k)] = unpack_entry(entries[LANE_OPERAND(k)]).dst_rank;
    }
    match_operands(dst_ranks, topk, match_masks);
    FOR_EACH_OPERAND (k, topk) {
        struct topk_entry entry = unpack_entry(entries[LANE_OPERAND(k)]);
        if (entry.dst_rank == INVALID_RANK) continue;
        uint32_t rank_entry_index = count_bits(match_masks[LANE_OPERAND(k)] & ((1u << k) - 1));
        entry.rank_entry_count = rank_entry_index ? 0 : count_bits(match_masks[LANE_OPERAND(k)]);
        entry.is_second_entry = ctx->shape.by_expert && rank_entry_index == 1;
        entry.rank_token_index = count_tokens_before(
            ctx,
            entry.is_second_entry ? get_multi_entry_bin(&ctx->shape, entry.dst_rank)
                                  : entry.dst_rank,
            token);
        if (ctx->shape.by_expert) {
            uint32_t bin = get_expert_bin(&ctx->shape, entry.expert);
            entry.expert_entry_index =
                *get_repeat_count(ctx, bin)
                    ? count_entries_before(ctx, pass, entry, token * topk + k)
                    : count_tokens_before(ctx, bin, token);
        }
        if (ctx->is_internode)
            node_token_indices[LANE_OPERAND(k)] =
                count_tokens_before(ctx, get_node_token_bin(ctx, entry.dst_rank), token);
        entries[LANE_OPERAND(k)] = pack_entry(entry);
    }
}

DEVICE_INLINE void record_token_entries(const struct warp_context *ctx, uint32_t token,
                                        const struct packed_entry *entries,
                                        const uint32_t *node_token_indices) {
    FOR_EACH_OPERAND (k, ctx->shape.topk) {
        ctx->params->table.entries[token * ctx->shape.topk + k] = entries[LANE_OPERAND(k)];
        if (ctx->is_internode)
            ctx->params->internode.table.node_token_indices[token * ctx->shape.topk + k] =
                node_token_indices[LANE_OPERAND(k)];
    }
}

DEVICE_INLINE struct count_pass get_batch_pass(const struct warp_context *ctx,
                                               struct packed_entry *entries) {
    struct count_pass pass = {0, ctx->shape.token_count, entries};
    return pass;
}

DEVICE_INLINE uint32_t get_tile_token_count(const struct warp_context *ctx) {
    return clip_length(get_block_index() * ctx->params->histogram.tokens_per_tile,
                       ctx->params->histogram.tokens_per_tile, ctx->shape.token_count);
}

/* Returns the pass of this block's tile that starts at token_offset. */
DEVICE_INLINE struct count_pass get_tile_pass(const struct warp_context *ctx, uint32_t token_offset,
                                              struct packed_entry *entries) {
    uint32_t first = get_block_index() * ctx->params->histogram.tokens_per_tile + token_offset;
    struct count_pass pass = {first,
                              clip_length(token_offset,
                                          32 * ctx->params->histogram.bitmap_word_count,
                                          get_tile_token_count(ctx)),
                              entries};
    return pass;
}

DEVICE_INLINE struct count_pass get_first_pass(const struct warp_context *ctx) {
    return ctx->options.schedule.tiled ? get_tile_pass(ctx, 0, ctx->smem.entries)
                                       : get_batch_pass(ctx, ctx->smem.entries);
}

/* The whole block adds a pass to the prior counts, and clears the bitmaps. */
DEVICE_INLINE void finish_pass(const struct warp_context *ctx, struct count_pass pass) {
    sync_block();
    FOR_EACH_THREAD (bin, ctx->params->bin_count) {
        *get_prior_count(ctx, bin) = get_bin_total(ctx, pass, bin);
        *get_repeat_count(ctx, bin) = 0;
        ROLLED_FOR (uint32_t word = 0; word < ctx->params->histogram.bitmap_word_count; word++)
            *get_bitmap_word(ctx, bin, word) = 0;
    }
    sync_block();
}

DEVICE_INLINE uint64_t *get_tile_done_flag(const struct warp_context *ctx, uint32_t tile) {
    return (uint64_t *)(ctx->self_buffer_set + ctx->params->buffer_sets.tiles +
                        tile * ctx->params->buffer_sets.tile_bytes);
}

DEVICE_INLINE uint64_t *get_tile_count_flag(const struct warp_context *ctx, uint32_t tile,
                                            uint32_t bin) {
    return get_tile_done_flag(ctx, tile) + 1 + bin;
}

/* Internode totals are sent later, together, in count records. */
DEVICE_INLINE void post_count(const struct warp_context *ctx, uint32_t bin, uint32_t count) {
    if (ctx->is_internode) {
        ctx->smem.sent_counts[bin] = count;
        return;
    }
    FOR_EACH_PEER_OF_BLOCK (peer, ctx)
        store_relaxed_sys(&get_control_at_peer(ctx, peer)->counts[bin],
                          make_flag(ctx->epoch, count));
}

/* Sums flag_count flags that are stride_bytes apart. Writes the exclusive prefix sums to
 * prefix_sums, unless it is null, and the one at prefix_index to *prefix_sum. Flag i is written by
 * rank i, or by this rank if is_self_written. */
DEVICE_INLINE bool scan_flag_column(const struct warp_context *ctx, const uint64_t *column,
                                    uint32_t stride_bytes, uint32_t flag_count,
                                    bool is_self_written, uint32_t prefix_index,
                                    uint32_t *prefix_sum, uint32_t *prefix_sums, uint32_t *total) {
    enum { BATCH_SIZE = 8 }; /* loads in flight */
    struct timeout_state timeout = {};
    *total = 0;
    for (uint32_t first = 0; first < flag_count;) {
        uint64_t flags[BATCH_SIZE];
        int missing_index = -1;
        UNROLLED_FOR (uint32_t i = 0; i < BATCH_SIZE; i++)
            flags[i] =
                first + i < flag_count
                    ? load_relaxed_sys(column + (first + i) * (stride_bytes / sizeof *column))
                    : make_flag(ctx->epoch, 0);
        UNROLLED_FOR (int i = BATCH_SIZE - 1; i >= 0; i--)
            if (flags[i] >> 32 != ctx->epoch) missing_index = first + i;
        if (missing_index >= 0) {
            if (poll_timeout(ctx->params, &timeout, PHASE_COUNTS,
                             is_self_written ? (int)ctx->params->group.rank : missing_index))
                continue;
            return false;
        }
        UNROLLED_FOR (uint32_t i = 0; i < BATCH_SIZE; i++, first++) {
            if (first == prefix_index) *prefix_sum = *total;
            if (prefix_sums && first < flag_count) prefix_sums[first] = *total;
            *total = min_u32(*total + (uint32_t)flags[i], INT32_MAX);
        }
    }
    return true;
}

/* Computes a bin's total over all tiles, and sets its prior count to that of the lower tiles. */
DEVICE_INLINE bool sum_tile_counts(const struct warp_context *ctx, uint32_t bin, uint32_t *total) {
    uint32_t prefix_sum = 0;
    if (get_block_index() < ctx->params->histogram.tile_count)
        store_relaxed_sys(get_tile_count_flag(ctx, get_block_index(), bin),
                          make_flag(ctx->epoch, *get_prior_count(ctx, bin)));
    bool ok = scan_flag_column(
        ctx, get_tile_count_flag(ctx, 0, bin), ctx->params->buffer_sets.tile_bytes,
        ctx->params->histogram.tile_count, true, get_block_index(), &prefix_sum, nullptr, total);
    *get_prior_count(ctx, bin) = prefix_sum;
    return ok;
}

DEVICE_INLINE void publish_total(const struct warp_context *ctx, uint32_t bin, uint32_t total) {
    post_count(ctx, bin, total);
    if (is_last_block()) ctx->params->table.sent_counts[bin] = total;
}

DEVICE_INLINE void assign_tile_indices(const struct warp_context *ctx) {
    ROLLED_FOR (uint32_t token_offset = 0; token_offset < get_tile_token_count(ctx);
                token_offset += 32 * ctx->params->histogram.bitmap_word_count) {
        struct count_pass pass = get_tile_pass(ctx, token_offset, ctx->smem.entries);
        if (token_offset) count_pass_entries(ctx, pass, ctx->shape.by_expert);
        sync_block();
        ROLLED_FOR (uint32_t token = ctx->warp_index; token < pass.token_count;
                    token += ctx->params->roles.warp_count) {
            struct packed_entry entries[OPERANDS_PER_LANE];
            uint32_t node_token_indices[OPERANDS_PER_LANE] = {};
            assign_token_indices(ctx, pass, token, entries, node_token_indices);
            record_token_entries(ctx, pass.first_token + token, entries, node_token_indices);
        }
        finish_pass(ctx, pass);
    }
}

DEVICE_INLINE void add_tile_offsets(const struct warp_context *ctx) {
    uint32_t first = get_tile_pass(ctx, 0, nullptr).first_token * ctx->shape.topk;
    struct packed_entry *entries = ctx->params->table.entries + first;
    FOR_EACH_THREAD (entry_index, get_tile_token_count(ctx) * ctx->shape.topk) {
        struct topk_entry entry = unpack_entry(entries[entry_index]);
        if (entry.dst_rank == INVALID_RANK) continue;
        entry.rank_token_index += *get_prior_count(
            ctx, entry.is_second_entry ? get_multi_entry_bin(&ctx->shape, entry.dst_rank)
                                       : entry.dst_rank);
        if (ctx->shape.by_expert)
            entry.expert_entry_index +=
                *get_prior_count(ctx, get_expert_bin(&ctx->shape, entry.expert));
        if (ctx->is_internode)
            ctx->params->internode.table.node_token_indices[first + entry_index] +=
                *get_prior_count(ctx, get_node_token_bin(ctx, entry.dst_rank));
        entries[entry_index] = pack_entry(entry);
    }
    sync_block();
}

DEVICE_INLINE bool wait_for_tiles(const struct warp_context *ctx) {
    bool ok = true;
    uint32_t value;
    if (is_first_thread() && get_block_index() < ctx->params->histogram.tile_count) {
        fence_gpu();
        store_relaxed_sys(get_tile_done_flag(ctx, get_block_index()), make_flag(ctx->epoch, 0));
    }
    FOR_EACH_THREAD (tile, ctx->params->histogram.tile_count)
        ok = ok && wait_for_flag(ctx->params, ctx->epoch, get_tile_done_flag(ctx, tile),
                                 PHASE_COUNTS, ctx->params->group.rank, &value);
    return block_vote_all(ok);
}

/* The next three are called by the whole block, and each ends with the totals posted. The first two
 * follow count_pass_entries on the first pass. */
DEVICE_INLINE bool finish_tiled_histogram(const struct warp_context *ctx) {
    if (!block_vote_all(!ctx->failure)) return false;
    assign_tile_indices(ctx);
    bool ok = true;
    FOR_EACH_THREAD (bin, ctx->params->bin_count) {
        uint32_t total;
        if ((ok = ok && sum_tile_counts(ctx, bin, &total))) publish_total(ctx, bin, total);
    }
    if (!block_vote_all(ok)) return false;
    add_tile_offsets(ctx);
    return wait_for_tiles(ctx);
}

DEVICE_INLINE bool finish_untiled_histogram(const struct warp_context *ctx) {
    if (!block_vote_all(!ctx->failure)) return false;
    FOR_EACH_THREAD (bin, ctx->params->bin_count)
        publish_total(ctx, bin, get_bin_total(ctx, get_batch_pass(ctx, nullptr), bin));
    return true;
}

DEVICE_INLINE bool post_cached_histogram(const struct warp_context *ctx,
                                         struct route_header route_header) {
    if (!block_vote_all(!ctx->failure && check_route_fingerprint(ctx, route_header))) return false;
    FOR_EACH_THREAD (bin, ctx->params->bin_count)
        post_count(ctx, bin, ctx->params->table.sent_counts[bin]);
    return true;
}
