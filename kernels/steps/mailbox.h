/* Mailboxes: one ring of chunks in each direction between a source's ingress rank and a destination
 * rank, located in the consumer's buffer set.
 *
 * Every slot has a `full` flag in the consumer's memory and a `free` flag in the producer's. They
 * hold the index of the last chunk written to or read from the slot. Any warp can therefore write
 * or read any chunk, and ranks need not have equal warp counts. A call starts at chunk 0 of a
 * buffer set that is known to be idle, so it needs no credit until the ring wraps.
 *
 * Deadlock freedom: a warp never blocks on one task while it has another that it could try. Each
 * warp processes its chunks in ascending order, so the lowest unread chunk of a ring is some warp's
 * next chunk. So is the lowest unwritten chunk, whose slot must by then be free. Waits for call
 * headers may block, since no header depends on a chunk. */
#pragma once
#include "local_ranks.h"

/* The rings between a source and a destination rank, as seen from one end. A destination rank
 * indexes its rings by source rank; an ingress rank, by served source and destination rank. In a
 * compact buffer set, a destination indexes them by served source and ingress rank, so that the
 * forwarded rings come last at both ends. */
struct mailbox_ring {
    uint32_t local_rank;             /* of the other end */
    uint32_t self_index, peer_index; /* the ring's index on this rank and on the peer */
};

DEVICE_INLINE bool is_compact_split(const struct warp_context *ctx) {
    return ctx->is_internode && ctx->options.compact_split;
}

DEVICE_INLINE struct mailbox_ring get_ring_to_dst(const struct warp_context *ctx,
                                                  struct served_src src, uint32_t dst_rank) {
    struct mailbox_ring ring = {
        dst_rank, src.index * ctx->params->group.local_rank_count + dst_rank, src.rank};
    if (is_compact_split(ctx))
        ring.peer_index = ring.self_index - dst_rank + ctx->params->group.local_rank;
    return ring;
}

DEVICE_INLINE struct mailbox_ring get_ring_to_src(const struct warp_context *ctx,
                                                  uint32_t src_rank) {
    struct mailbox_ring ring = {src_rank, src_rank, ctx->params->group.rank};
    if (!ctx->is_internode) return ring;
    ring.local_rank = get_rank_location(ctx, src_rank).ingress_rank;
    ring.peer_index =
        get_rank_location(ctx, src_rank).served_src_index * ctx->params->group.local_rank_count +
        ctx->params->group.local_rank;
    if (is_compact_split(ctx))
        ring.self_index = ring.peer_index - ctx->params->group.local_rank + ring.local_rank;
    return ring;
}

/* Returns the number of forwarded rings before ring_index. */
DEVICE_INLINE uint32_t count_forwarded_rings(const struct warp_context *ctx, uint32_t ring_index) {
    return is_compact_split(ctx)
               ? ring_index - min_u32(ring_index, ctx->params->group.local_rank_count)
               : 0;
}

/* In a buffer set. */
DEVICE_INLINE uint64_t get_ring_offset(const struct warp_context *ctx, uint32_t ring_index) {
    const struct buffer_sets *buffer_sets = &ctx->params->buffer_sets;
    uint32_t forwarded_count = count_forwarded_rings(ctx, ring_index);
    return buffer_sets->rings + (ring_index - forwarded_count) * buffer_sets->ring_bytes +
           (uint64_t)forwarded_count * FORWARDED_RING_BYTES;
}

DEVICE_INLINE char *get_send_chunk(const struct warp_context *ctx, struct mailbox_ring ring,
                                   const struct chunk_layout *layout, uint32_t chunk) {
    return get_buffer_set(ctx, ring.local_rank) +
           (ctx->is_internode ? get_ring_offset(ctx, ring.peer_index)
                              : ctx->params->buffer_sets.self_ring) +
           (uint64_t)(chunk & layout->slot_mask) * layout->chunk_bytes;
}

DEVICE_INLINE char *get_recv_chunk(const struct warp_context *ctx, struct mailbox_ring ring,
                                   const struct chunk_layout *layout, uint32_t chunk) {
    return ctx->self_buffer_set + get_ring_offset(ctx, ring.self_index) +
           (uint64_t)(chunk & layout->slot_mask) * layout->chunk_bytes;
}

DEVICE_INLINE uint32_t get_slot_index(const struct warp_context *ctx, uint32_t ring_index,
                                      const struct chunk_layout *layout, uint32_t chunk) {
    uint32_t forwarded_count = count_forwarded_rings(ctx, ring_index);
    return (ring_index - forwarded_count) * ctx->params->buffer_sets.ring_slot_count +
           forwarded_count * FORWARDED_SLOT_COUNT + (chunk & layout->slot_mask);
}

/* A combine's weights are stored per slot of the row's first chunk, in the consumer's buffer
 * set. */
DEVICE_INLINE float *get_slot_weights(const struct warp_context *ctx, char *buffer_set,
                                      uint32_t ring_index, const struct chunk_layout *layout,
                                      uint32_t chunk) {
    return (float *)(buffer_set + ctx->params->buffer_sets.weights +
                     (uint64_t)get_slot_index(ctx, ring_index, layout, chunk) * WEIGHTS_BYTES);
}

DEVICE_INLINE void post_flag(const struct warp_context *ctx, struct mailbox_ring ring,
                             uint64_t flags_offset, const struct chunk_layout *layout,
                             uint32_t chunk) {
    store_relaxed_sys((uint64_t *)(get_buffer_set(ctx, ring.local_rank) + flags_offset) +
                          get_slot_index(ctx, ring.peer_index, layout, chunk),
                      make_flag(ctx->epoch, chunk));
}

/* Call after staging_release. */
DEVICE_INLINE void mark_slot_full(const struct warp_context *ctx, struct mailbox_ring ring,
                                  const struct chunk_layout *layout, uint32_t chunk) {
    post_flag(ctx, ring, ctx->params->buffer_sets.full_flags, layout, chunk);
}

/* Call after every load from the chunk has returned its value; no fence is then needed. */
DEVICE_INLINE void mark_slot_free(const struct warp_context *ctx, struct mailbox_ring ring,
                                  const struct chunk_layout *layout, uint32_t chunk) {
    post_flag(ctx, ring, ctx->params->buffer_sets.free_flags, layout, chunk);
}

/* A flag, and the chunk index that a task needs it to hold. A task has at most one per operand. */
struct flag_condition {
    const uint64_t *flag;
    uint32_t chunk, local_rank;
};

DEVICE_INLINE struct flag_condition
make_flag_condition(const struct warp_context *ctx, struct mailbox_ring ring, uint64_t flags_offset,
                    const struct chunk_layout *layout, uint32_t chunk) {
    struct flag_condition condition = {(const uint64_t *)(ctx->self_buffer_set + flags_offset) +
                                           get_slot_index(ctx, ring.self_index, layout, chunk),
                                       chunk, ring.local_rank};
    return condition;
}

DEVICE_INLINE struct flag_condition make_full_condition(const struct warp_context *ctx,
                                                        struct mailbox_ring ring,
                                                        const struct chunk_layout *layout,
                                                        uint32_t chunk) {
    return make_flag_condition(ctx, ring, ctx->params->buffer_sets.full_flags, layout, chunk);
}

DEVICE_INLINE struct flag_condition make_free_condition(const struct warp_context *ctx,
                                                        struct mailbox_ring ring,
                                                        const struct chunk_layout *layout,
                                                        uint32_t chunk) {
    struct flag_condition none = {};
    return chunk > layout->slot_mask
               ? make_flag_condition(ctx, ring, ctx->params->buffer_sets.free_flags, layout,
                                     chunk - layout->slot_mask - 1)
               : none;
}

/* The result of one attempt at a task: the rank that blocks it, or one of these values. */
enum { PROGRESS_MADE = -1, PROGRESS_DONE = -2 };
enum { BLOCKED_BY_PRODUCER = MAX_RANKS }; /* in place of a rank; see ready_rows.h */

/* Returns a rank whose flag is missing, or PROGRESS_MADE. With may_spin the warp has no other task
 * to try, and polls here for the lowest latency. */
DEVICE_INLINE int poll_conditions(const struct warp_context *ctx,
                                  const struct flag_condition *conditions, uint32_t count,
                                  bool may_spin) {
    ROLLED_FOR (uint32_t poll_count = may_spin ? SPIN_POLL_COUNT : 1;;) {
        uint32_t missing_rank = 0;
        FOR_EACH_OPERAND (k, count) {
            struct flag_condition condition = conditions[LANE_OPERAND(k)];
            if (condition.flag &&
                load_acquire_sys(condition.flag) != make_flag(ctx->epoch, condition.chunk))
                missing_rank = get_global_rank(ctx, condition.local_rank) + 1;
        }
        missing_rank = warp_reduce_max(missing_rank);
        if (!missing_rank || !--poll_count) return (int)missing_rank - 1;
    }
}

/* Returns whether a loop continues after one attempt to send chunks and one to receive them. */
DEVICE_INLINE bool should_continue(const struct warp_context *ctx, struct timeout_state *timeout,
                                   int send_progress, int recv_progress, bool *ok) {
    if (send_progress == PROGRESS_DONE && recv_progress == PROGRESS_DONE) return false;
    if (send_progress == PROGRESS_MADE || recv_progress == PROGRESS_MADE) {
        timeout->poll_count = timeout->start_ms = 0, timeout->since_ns = 0;
        return true;
    }
    if (ctx->options.extended.waits_for_rows && send_progress == BLOCKED_BY_PRODUCER)
        return *ok = warp_vote_all(
                   poll_timeout(ctx->params, timeout, PHASE_READY, ctx->params->group.rank));
    /* If both are blocked, timeout checks alternate between the peers: either may have exited. */
    bool checks_recv =
        recv_progress >= 0 && (send_progress < 0 || timeout->poll_count / POLLS_PER_CHECK % 2);
    *ok = warp_vote_all(poll_timeout(ctx->params, timeout, checks_recv ? PHASE_ROWS : PHASE_CREDIT,
                                     checks_recv ? recv_progress : send_progress));
    return *ok;
}
