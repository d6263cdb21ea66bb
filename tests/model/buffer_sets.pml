/* How unsplit and split calls use buffer sets: kernels/common/region.h, kernels/steps/handshake.h
 * and src/ops/submit.c.
 *
 * Ranks make the same CALL_COUNT calls, each unsplit or the send launch of a split call, and finish
 * batches at any time. A rank may have rows for its peers or none. It writes into their buffer sets
 * immediately, with no credit; a send launch waits for no rank. A network peer's buffer sets are
 * used in the same way, with notify messages in place of headers.
 *
 * With INTERNODE these are the local ranks of one node. A finish launch then waits for those of the
 * other local ranks, as dispatch does for offset replies, and a send launch for their headers, as
 * combine does. That is why an internode finish must have the same index in every rank's sequence
 * of launches. */

#ifndef INTERNODE
#define INTERNODE 0
#endif
#ifndef UNSPLIT_SET_COUNT
#define UNSPLIT_SET_COUNT 2
#endif
#ifndef SPLIT_SET_COUNT
#define SPLIT_SET_COUNT (2 * SPLIT_DEPTH)
#endif
#ifndef MAX_IN_FLIGHT
#define MAX_IN_FLIGHT SPLIT_DEPTH
#endif
#define SET_COUNT (UNSPLIT_SET_COUNT + SPLIT_SET_COUNT)

#define UNSPLIT 1
#define SEND 2
#define FINISH 3

/* The first rank to reach a launch index chooses the launch kind for all ranks. */
byte launch_kinds[2 * CALL_COUNT], arrival_counts[2 * CALL_COUNT];

/* One peer control block per (rank, buffer set, peer). Flags hold the epoch of their call, which
 * counts from 1 for each launch kind, and are never cleared. Reading a row zeroes it, so that an
 * assertion detects an overwrite. */
#define BLOCK_COUNT (RANK_COUNT * SET_COUNT * RANK_COUNT)
#define block_index(rank, set, peer) (((rank) * SET_COUNT + (set)) * RANK_COUNT + (peer))
byte headers[BLOCK_COUNT], full_flags[BLOCK_COUNT], offset_replies[BLOCK_COUNT], rows[BLOCK_COUNT];
bit has_rows[BLOCK_COUNT], is_unread[BLOCK_COUNT];

#define unsplit_set(epoch) ((epoch) % UNSPLIT_SET_COUNT)
#define split_set(epoch) (UNSPLIT_SET_COUNT + (epoch) % SPLIT_SET_COUNT)

#ifdef FLAGS_HAVE_NO_EPOCH
#define is_full(block, epoch) full_flags[block]
#else
#define is_full(block, epoch) (full_flags[block] == epoch)
#endif

#define FOR_EACH_PEER for (peer_offset : 1 .. RANK_COUNT - 1)
#define peer ((rank + peer_offset) % RANK_COUNT)
#define send_block(set) block_index(peer, set, rank)
#define recv_block(set) block_index(rank, set, peer)

inline send_rows(set, epoch) {
    FOR_EACH_PEER {
        atomic {
            assert(!is_unread[send_block(set)] && !rows[send_block(set)]);
            is_unread[send_block(set)] = true;
            headers[send_block(set)] = epoch;
            has_rows[send_block(set)] = has_payload
        }
        if
        :: has_payload ->
            d_step { assert(!rows[send_block(set)]); rows[send_block(set)] = epoch }
            full_flags[send_block(set)] = epoch
        :: else
        fi
    }
}

inline receive_rows(set, epoch) {
    FOR_EACH_PEER {
        if
        :: headers[recv_block(set)] == epoch ->
            if
            :: has_rows[recv_block(set)] -> is_full(recv_block(set), epoch)
            :: else
            fi;
            d_step {
                assert(rows[recv_block(set)] == (has_rows[recv_block(set)] -> epoch : 0));
                rows[recv_block(set)] = 0;
                is_unread[recv_block(set)] = false; has_rows[recv_block(set)] = false
            }
#ifdef NO_WAIT_FOR_HEADER
        :: headers[recv_block(set)] != epoch
#endif
        fi
    }
}

inline run_send_launch() {
    sent_count++;
    send_rows(split_set(sent_count), sent_count);
#if INTERNODE
    FOR_EACH_PEER { headers[recv_block(split_set(sent_count))] == sent_count }
#endif
}

inline run_finish_launch() {
    finished_count++;
#if INTERNODE
    FOR_EACH_PEER { offset_replies[send_block(split_set(finished_count))] = finished_count }
    FOR_EACH_PEER { offset_replies[recv_block(split_set(finished_count))] == finished_count }
#endif
    receive_rows(split_set(finished_count), finished_count)
}

#define may_call (unsplit_count + sent_count < CALL_COUNT)
#define may_launch(kind) (launch_kinds[launch_index] == 0 || launch_kinds[launch_index] == kind)

inline record_launch(kind) {
    arrival_counts[launch_index]++;
    /* The last rank resets the entry, which reduces the state count. */
    launch_kinds[launch_index] = (arrival_counts[launch_index] < RANK_COUNT -> kind : 0);
    launch_index++
}

active [RANK_COUNT] proctype caller() {
    byte rank = _pid, launch_index, unsplit_count, sent_count, finished_count, peer_offset;
    bit has_payload;
    select (has_payload : 0 .. 1);
    do
    :: atomic { may_call && may_launch(UNSPLIT) -> record_launch(UNSPLIT); unsplit_count++ }
        send_rows(unsplit_set(unsplit_count), unsplit_count);
        receive_rows(unsplit_set(unsplit_count), unsplit_count)
    :: atomic {
        may_call && sent_count - finished_count < MAX_IN_FLIGHT && may_launch(SEND) ->
        record_launch(SEND)
        }
        run_send_launch()
#if INTERNODE && !defined FINISH_IN_ANY_ORDER
    :: atomic { finished_count < sent_count && may_launch(FINISH) -> record_launch(FINISH) }
        run_finish_launch()
#else
    :: finished_count < sent_count -> run_finish_launch()
#endif
    :: !may_call && finished_count == sent_count -> break
    od
}
