/* The mailboxes of one call on one node. In kernels/steps/: mailbox.h and scheduler.h, with
 * dispatch_send.h and dispatch_recv.h for a dispatch, or combine_send.h and combine_reduce.h for a
 * COMBINE. The call starts in an idle buffer set, which buffer_sets.pml proves.
 *
 * Each token of rank 0 has any set of destination ranks; every token of another rank goes to
 * rank 0. All of a rank's warps process its tokens, and share every source rank's ring round-robin.
 * If SPECIALIZED, the first warp only processes tokens; the others process rings, and in a combine
 * may claim a work item at any time. A flag that a task needs keeps its value until that task is
 * done, so one pass of the scheduler is a choice among guards.
 *
 * Memory is sequentially consistent: a missing release is modelled as a flag that is written before
 * its data. */

#ifndef COMBINE
#define COMBINE 0
#endif
#ifndef SPECIALIZED
#define SPECIALIZED 0
#endif
#ifndef SLICE_LOG2
#define SLICE_LOG2 0 /* a row has 2^SLICE_LOG2 chunks */
#endif
#ifndef RANGE_SIZE
#define RANGE_SIZE 1 /* chunks that combine sends in one step, of one row or of several */
#endif

#define token_count(rank) (rank == 0 -> TOKEN_COUNT : PEER_TOKEN_COUNT)
#define warp_count(rank) (rank == 0 -> WARP_COUNT : PEER_WARP_COUNT)
#define token_warp_count(rank) (SPECIALIZED -> 1 : warp_count(rank))
#define ring_warp_count(rank) (warp_count(rank) - SPECIALIZED)
#define NO_WORK 200
#define UNCLAIMED 201
#define item_count(rank) (token_count(rank) << SLICE_LOG2)
#define ALL_RANKS_MASK ((1 << RANK_COUNT) - 1)
#define MAX_TOKENS (TOKEN_COUNT + PEER_TOKEN_COUNT)

/* The route. A combine reads its own rows in place. */
#define ring_index(src, dst) ((src) * RANK_COUNT + (dst))
byte rank_token_counts[RANK_COUNT * RANK_COUNT];
byte rank_token_numbers[RANK_COUNT * RANK_COUNT * MAX_TOKENS]; /* index + 1; 0 if not sent */
#define rank_token_number(src, dst, item) \
    rank_token_numbers[ring_index(src, dst) * MAX_TOKENS + ((item) >> SLICE_LOG2)]
#define chunk_index(src, dst, item) \
    ((rank_token_number(src, dst, item) - 1) << SLICE_LOG2 | (item) % (1 << SLICE_LOG2))
#define chunk_count(src, dst) (rank_token_counts[ring_index(src, dst)] << SLICE_LOG2)

/* Each holds a chunk index + 1. Reading zeroes a slot, so an assertion detects an overwrite. */
byte slots[RANK_COUNT * RANK_COUNT * SLOT_COUNT], full_flags[RANK_COUNT * RANK_COUNT * SLOT_COUNT];
byte free_flags[RANK_COUNT * RANK_COUNT * SLOT_COUNT];
#define slot_index(ring, chunk) ((ring) * SLOT_COUNT + (chunk) % SLOT_COUNT)

#ifdef EXTRA_INITIAL_CREDIT
#define INITIAL_CREDITS (SLOT_COUNT + 1)
#else
#define INITIAL_CREDITS SLOT_COUNT
#endif

#define is_free(ring, chunk) \
    ((chunk) < INITIAL_CREDITS || free_flags[slot_index(ring, chunk)] == (chunk) - SLOT_COUNT + 1)
#define is_full(ring, chunk) (full_flags[slot_index(ring, chunk)] == (chunk) + 1)

#ifdef LAST_CREDIT_MISSING
#define is_slot_reused(chunk, total_chunks) ((total_chunks) - (chunk) - 1 > SLOT_COUNT)
#else
#define is_slot_reused(chunk, total_chunks) ((total_chunks) - (chunk) - 1 > SLOT_COUNT - 1)
#endif

inline write_chunk(ring, chunk) {
    d_step {
        assert(slots[slot_index(ring, chunk)] == 0);
        slots[slot_index(ring, chunk)] = chunk + 1
    }
}

inline read_chunk(ring, chunk) {
    d_step {
        assert(slots[slot_index(ring, chunk)] == chunk + 1);
        slots[slot_index(ring, chunk)] = 0
    }
}

inline send_chunk(ring, chunk) {
#ifdef EARLY_FULL
    full_flags[slot_index(ring, chunk)] = chunk + 1; write_chunk(ring, chunk)
#else
    write_chunk(ring, chunk); full_flags[slot_index(ring, chunk)] = chunk + 1
#endif
}

inline mark_free(ring, chunk, total_chunks) {
    d_step {
        if
        :: is_slot_reused(chunk, total_chunks) -> free_flags[slot_index(ring, chunk)] = chunk + 1
        :: else
        fi
    }
}

inline receive_chunk(ring, chunk, total_chunks) {
#ifdef EARLY_CREDIT
    mark_free(ring, chunk, total_chunks); read_chunk(ring, chunk)
#else
    read_chunk(ring, chunk); mark_free(ring, chunk, total_chunks)
#endif
}

/* A work item waits for all its destination ranks: for credits to send, or for chunks to reduce. */
#if COMBINE
#define is_ready_on(ring, chunk) is_full(ring, chunk)
#else
#define is_ready_on(ring, chunk) is_free(ring, chunk)
#endif
#define item_chunk(dst) chunk_index(rank, dst, item)
#define is_dst_ready(dst) \
    (dst >= RANK_COUNT || !rank_token_number(rank, dst, item) || \
     is_ready_on(ring_index(rank, dst), item_chunk(dst)))
#define has_item (item < item_count(rank))
#define is_item_ready (has_item && is_dst_ready(0) && is_dst_ready(1) && is_dst_ready(2))

byte claimed_counts[RANK_COUNT];

inline claim_item() {
    d_step { item = token_warp_count(rank) + claimed_counts[rank]; claimed_counts[rank]++ }
}

inline process_item() {
    for (i : 0 .. RANK_COUNT - 1) {
        if
        :: rank_token_number(rank, i, item) ->
#if COMBINE
            receive_chunk(ring_index(rank, i), item_chunk(i), chunk_count(rank, i))
#else
            send_chunk(ring_index(rank, i), item_chunk(i))
#endif
        :: else
        fi
    }
    atomic {
        i = 0;
#if COMBINE
        if
        :: is_ring_warp -> item = UNCLAIMED
        :: else -> claim_item()
        fi
#else
        item = item + token_warp_count(rank)
#endif
    }
}

/* A ring cursor waits for one source rank: for a chunk to receive, or credits for a chunk range. */
#define has_ring_work(src) \
    (src < RANK_COUNT && cursors[src % RANK_COUNT] < chunk_count(src % RANK_COUNT, rank))
#define cursor_chunk(src, i) (cursors[src % RANK_COUNT] + (i))
#if COMBINE
#define is_in_range(src, i) \
    (i < RANGE_SIZE && cursor_chunk(src, i) < chunk_count(src % RANK_COUNT, rank))
#define is_chunk_ready(src, i) \
    (!is_in_range(src, i) || is_free(ring_index(src, rank), cursor_chunk(src, i)))
#define is_cursor_ready(src) \
    (is_chunk_ready(src, 0) && is_chunk_ready(src, 1) && is_chunk_ready(src, 2) && \
     is_chunk_ready(src, 3))
#else
#define is_cursor_ready(src) is_full(ring_index(src, rank), cursor_chunk(src, 0))
#endif

#ifdef BLOCKS_ON_TOKEN
#define may_process_ring(src) (!has_item && has_ring_work(src) && is_cursor_ready(src))
#else
#define may_process_ring(src) (has_ring_work(src) && is_cursor_ready(src))
#endif

inline process_ring(src) {
#if COMBINE
    do
    :: is_in_range(src, i) -> send_chunk(ring_index(src, rank), cursor_chunk(src, i)); i++
    :: else -> break
    od;
#else
    receive_chunk(ring_index(src, rank), cursor_chunk(src, 0), chunk_count(src, rank));
#endif
    atomic { i = 0; cursors[src] = cursors[src] + ring_warp_count(rank) * RANGE_SIZE }
}

proctype warp(byte rank; byte item) {
    bool is_ring_warp = SPECIALIZED && item > 0;
    byte cursors[RANK_COUNT] =
        (SPECIALIZED && !is_ring_warp -> NO_WORK : (item - SPECIALIZED) * RANGE_SIZE), i;
#if SPECIALIZED
    item = (!is_ring_warp -> item : (COMBINE -> UNCLAIMED : NO_WORK));
#endif
    do
    :: item == UNCLAIMED -> claim_item()
    :: is_item_ready -> process_item()
    :: may_process_ring(0) -> process_ring(0)
    :: may_process_ring(1) -> process_ring(1)
#if RANK_COUNT > 2
    :: may_process_ring(2) -> process_ring(2)
#endif
    :: item != UNCLAIMED && !has_item &&
       !has_ring_work(0) && !has_ring_work(1) && !has_ring_work(2) -> break
    od
}

init {
    byte src, token, dst, dst_mask;
    atomic {
        for (src : 0 .. RANK_COUNT - 1) {
            for (token : 0 .. token_count(src) - 1) {
                if
                :: src == 0 -> select (dst_mask : 1 .. ALL_RANKS_MASK)
                :: else -> dst_mask = 1
                fi;
                for (dst : 0 .. RANK_COUNT - 1) {
                    if
                    :: (dst_mask >> dst & 1) && !(COMBINE && dst == src) ->
                        rank_token_counts[ring_index(src, dst)]++;
                        rank_token_number(src, dst, token << SLICE_LOG2) =
                            rank_token_counts[ring_index(src, dst)]
                    :: else
                    fi
                }
            }
        }
        for (src : 0 .. RANK_COUNT - 1) {
            for (token : 0 .. warp_count(src) - 1) { run warp(src, token) }
        }
        dst_mask = 0
    }
    _nr_pr == 1;
    atomic {
        for (token : 0 .. RANK_COUNT * RANK_COUNT * SLOT_COUNT - 1) { assert(slots[token] == 0) }
    }
}
