/* The end of a launch, and the outputs of a call that has failed.
 *
 * One block can fail while the others complete, and a slow block can write after a fast one has
 * aborted. So where a fatal error does not trap, blocks count their exits, and the last to exit
 * checks for a failure and overwrites the outputs: no other block can write after it. A launch that
 * traps needs neither step, which keeps the atomics out of ordinary graph replays. */
#pragma once
#include "unused_rows.h"

/* A thread writes every word_stride-th word of `array`, which may be null. */
DEVICE_INLINE void fill_words(void *array, uint64_t word_count, uint32_t value, uint32_t first_word,
                              uint32_t word_stride) {
    ROLLED_FOR (uint64_t i = first_word; array && i < word_count; i += word_stride)
        ((uint32_t *)array)[i] = value;
}

DEVICE_INLINE void zero_counts(int32_t *counts, uint32_t length) {
    fill_words(counts, length, 0, get_thread_index(), get_thread_count());
}

/* For threads first_thread, first_thread + thread_stride and so on. */
DEVICE_NOINLINE void fill_tokens_with_nan(const struct kernel_params *params, uint32_t first_thread,
                                          uint32_t thread_stride) {
    enum { FLOAT32_NAN = 0x7FFFFFFF, HALF_NAN_PAIR = 0x7FFF7FFF };
    uint64_t token_count = params->shape.token_count,
             row_bytes = get_unquantized_row_bytes(params, params->options.extended.quantizes_rows);
    fill_words(params->combine.tokens, token_count * row_bytes / 4,
               params->header.data_type == ferryFloat32 ? FLOAT32_NAN : HALF_NAN_PAIR, first_thread,
               thread_stride);
    fill_words(params->combine.token_weights, token_count * params->shape.topk, FLOAT32_NAN,
               first_thread, thread_stride);
}

DEVICE_INLINE void invalidate_count_outputs(const struct kernel_params *params) {
    const struct count_io *io = &params->count;
    const struct shape *shape = &params->shape;
    zero_counts(io->per_rank, shape->rank_count);
    zero_counts(io->per_node, params->internode.node_count);
    zero_counts(io->per_expert, shape->expert_count);
    zero_counts(io->recv_per_rank, shape->rank_count);
    zero_counts(io->recv_per_expert, get_local_expert_count(shape, params->group.rank));
    zero_counts(io->capacity, 1);
    uint64_t mask_bytes = io->token_in_rank ? (uint64_t)shape->token_count * shape->rank_count : 0;
    ROLLED_FOR (uint64_t i = get_thread_index(); i < mask_bytes; i += get_thread_count())
        io->token_in_rank[i] = 0;
    if (io->reports_capacity && is_first_thread()) params->group.host_status->capacity = 0;
}

/* Called by a whole block. */
DEVICE_NOINLINE void invalidate_outputs(const struct kernel_params *params) {
    uint32_t op = params->header.op;
    if (op == OP_COUNT) invalidate_count_outputs(params);
    if (op == OP_COMBINE) fill_tokens_with_nan(params, get_thread_index(), get_thread_count());
    if (op != OP_DISPATCH && op != OP_APPLY_WEIGHTS) return;
    uint32_t segment_count = get_segment_count(&params->shape, params->group.rank);
    zero_counts(params->dispatch.counts, segment_count);
    zero_counts(params->dispatch.offsets, segment_count + 1);
    zero_counts(params->dispatch.ends, segment_count);
    clear_unused_rows(params, nullptr, get_thread_index() / LANES, params->roles.warp_count);
}

/* In an internode call, rows may arrive before an overflow on another node is known. */
DEVICE_INLINE bool has_partial_rows(const struct warp_context *ctx) {
    const struct kernel_params *params = ctx->params;
    return ctx->is_internode && params->header.op == OP_DISPATCH && has_recv_phase(params) &&
           params->table.header->overflow;
}

/* Every thread of the launch ends here, on success and on failure. If the launch validates its
 * outputs, this returns true in one thread of the last block to exit. */
DEVICE_INLINE bool exit_call(struct warp_context *ctx) {
    const struct kernel_params *params = ctx->params;
    staging_discard(&ctx->staging);
    if (ctx->failure) check_group_failure(params);
    clear_stale_flags(ctx);
    if (!params->exit.validates_outputs) return false;

    struct control_block *control = get_control(params, params->group.local_rank);
    staging_flush(&ctx->staging);
    sync_block();
    bool is_last =
        is_first_thread() && count_block_exit(&control->exited_block_count, get_block_count());
    bool is_invalid =
        is_last && (ctx->failure || check_group_failure(params) || has_partial_rows(ctx));
    if (!block_vote_all(!is_invalid)) {
        invalidate_outputs(params);
        sync_block();
    }
    if (is_last && params->exit.counts_completion)
        increment_release_gpu(&control->completed_launch_count);
    return is_last;
}
