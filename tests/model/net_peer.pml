/* Both ends of a network connection over several calls: kernels/common/wire.h, and in
 * kernels/internode/ net_peer.h and notify.h, with forward_dispatch.h for a dispatch, or
 * forward_combine.h and combine.h for a combine. The proxy is src/proxy/send_queues.c.
 *
 * Rank 0 has TOKEN_COUNT tokens for the other node and rank 1 PEER_TOKEN_COUNT, of one chunk each;
 * a metadata chunk holds one token's metadata. Bit n of COMBINE_MASK is set if call n is a combine.
 * The network reads a send buffer only as it delivers, so a slot that is written too early loses
 * its data. mailbox.pml covers the mailboxes between a forwarder and its local ranks. */

#define METADATA_SLOTS 2
#define CACHED_METADATA 1
#define MAX_QUEUED_PUTS 2

#define ROWS 0
#define METADATA 1
#define CREDITS 2
#define NOTIFY 3
#define CHANNEL_COUNT 4

#ifndef SET_COUNT
#define SET_COUNT 2
#endif
#ifndef FIFO_SLOTS /* as in src/plan/region_layout.c, with one message instead of five */
#define FIFO_SLOTS (2 * (2 * SLOT_COUNT + METADATA_SLOTS + 1))
#endif
#define CAPACITY (SLOT_COUNT + METADATA_SLOTS)

#define peer_rank (1 - rank)
#define token_count(rank) (rank == 0 -> TOKEN_COUNT : PEER_TOKEN_COUNT)
#define warp_count(rank) (rank == 0 -> WARP_COUNT : PEER_WARP_COUNT)
#define slot_count(channel) \
    (channel == NOTIFY -> 1 : (channel == METADATA -> METADATA_SLOTS : SLOT_COUNT))
#define queue_index(rank, set, channel) (((rank) * SET_COUNT + (set)) * CHANNEL_COUNT + (channel))
#define slot_index(queue, chunk) \
    ((queue) * CAPACITY + (chunk) % slot_count((queue) % CHANNEL_COUNT))
#define QUEUE_COUNT (2 * SET_COUNT * CHANNEL_COUNT)

/* Epochs count calls from 1. Reading zeroes a slot, so that an assertion detects an overwrite. */
#define make_flag(epoch, value) ((epoch) << 4 | (value))
byte send_buffers[QUEUE_COUNT * CAPACITY], recv_buffers[QUEUE_COUNT * CAPACITY];
byte signals[QUEUE_COUNT];

typedef fifo_entry { byte queue; byte value }
fifo_entry fifo[2 * FIFO_SLOTS];
byte fifo_tails[2];

/* The proxy */

byte queue_epochs[QUEUE_COUNT], next_chunks[QUEUE_COUNT];
bit is_enqueued[QUEUE_COUNT * CAPACITY];
chan puts[2] = [MAX_QUEUED_PUTS] of { byte, byte, byte, byte }; /* queue, epoch, chunk range */

#define head_entry fifo[rank * FIFO_SLOTS + fifo_head]
#define is_ready(queue, chunk) \
    ((chunk) - next_chunks[queue] < slot_count((queue) % CHANNEL_COUNT) && \
     is_enqueued[slot_index(queue, chunk)])
#define may_post(n) \
    (n < SET_COUNT * CHANNEL_COUNT && \
     is_ready(rank * SET_COUNT * CHANNEL_COUNT + n, \
              next_chunks[rank * SET_COUNT * CHANNEL_COUNT + n]))

inline pop_fifo_entry() {
    queue = head_entry.queue;
    if
    :: queue_epochs[queue] != head_entry.value >> 4 ->
        queue_epochs[queue] = head_entry.value >> 4; next_chunks[queue] = 0
    :: else
    fi;
#ifdef PROXY_REORDERS
    next_chunks[queue] = head_entry.value % 16;
#endif
    assert(!is_enqueued[slot_index(queue, head_entry.value % 16)]);
    is_enqueued[slot_index(queue, head_entry.value % 16)] = 1;
    head_entry.queue = 0; head_entry.value = 0;
    fifo_head = (fifo_head + 1) % FIFO_SLOTS;
    queue = 0
}

inline post_put(n) {
    queue = rank * SET_COUNT * CHANNEL_COUNT + n;
    end = next_chunks[queue];
    do
    :: is_ready(queue, end) -> is_enqueued[slot_index(queue, end)] = 0; end++
    :: else -> break
    od;
    puts[rank] ! queue, queue_epochs[queue], next_chunks[queue], end;
    next_chunks[queue] = end;
    queue = 0; end = 0
}

#define POST(n) :: d_step { may_post(n) && len(puts[rank]) < MAX_QUEUED_PUTS -> post_put(n) }

proctype proxy(byte rank) {
    byte fifo_head, queue, end;
end_idle:
    do
    :: d_step { head_entry.value -> pop_fifo_entry() }
    POST(0) POST(1) POST(2) POST(3) POST(4) POST(5) POST(6) POST(7)
    od
}

#define peer_queue(queue) ((queue + SET_COUNT * CHANNEL_COUNT) % QUEUE_COUNT)

proctype network(byte rank) {
    byte queue, epoch, chunk, end;
end_idle:
    do
    :: atomic {
        puts[rank] ? queue, epoch, chunk, end;
#ifdef SIGNAL_BEFORE_DATA
        signals[peer_queue(queue)] = make_flag(epoch, end)
#endif
        }
        do
        :: d_step {
            chunk < end && queue % CHANNEL_COUNT != CREDITS ->
            assert(send_buffers[slot_index(queue, chunk)] == make_flag(epoch, chunk));
            assert(recv_buffers[slot_index(peer_queue(queue), chunk)] == 0);
            recv_buffers[slot_index(peer_queue(queue), chunk)] = make_flag(epoch, chunk);
            send_buffers[slot_index(queue, chunk)] = 0;
            chunk++
            }
        :: atomic {
            chunk == end || queue % CHANNEL_COUNT == CREDITS ->
            signals[peer_queue(queue)] = make_flag(epoch, end);
            queue = 0; epoch = 0; chunk = 0; end = 0;
            break
            }
        od
    od
}

/* The warps. Warp 0 of a rank is its control warp. */

byte call_counts[2], exited_warp_counts[2];
bool has_notify[2];

#define current_epoch (call_counts[rank] + 1)
#define self_queue(channel) queue_index(rank, call_counts[rank] % SET_COUNT, channel)
#define is_combine (COMBINE_MASK >> call_counts[rank] & 1)
#define send_chunk_count (is_combine -> token_count(peer_rank) : token_count(rank))
#define recv_chunk_count (is_combine -> token_count(rank) : token_count(peer_rank))

#ifdef SIGNALS_HAVE_NO_EPOCH
#define has_signal_reached(signal, count) (signal % 16 >= (count))
#else
#define has_signal_reached(signal, count) (signal >> 4 == current_epoch && signal % 16 >= (count))
#endif
#define has_reached(channel, count) \
    ((count) <= 0 || has_signal_reached(signals[self_queue(channel)], count))
#define required_credits(chunk) ((chunk) + 1 - SLOT_COUNT)

#ifdef LAST_CREDIT_MISSING
#define needs_credit(chunk) (recv_chunk_count - (chunk) - 1 > SLOT_COUNT)
#else
#define needs_credit(chunk) (recv_chunk_count - (chunk) - 1 >= SLOT_COUNT)
#endif

inline reserve_fifo_slot() {
    d_step {
        slot = rank * FIFO_SLOTS + fifo_tails[rank];
        fifo_tails[rank] = (fifo_tails[rank] + 1) % FIFO_SLOTS
    }
}

inline write_fifo_entry(channel, chunk) {
    d_step {
        assert(fifo[slot].value == 0);
        fifo[slot].queue = self_queue(channel); fifo[slot].value = make_flag(current_epoch, chunk);
        slot = 0
    }
}

inline write_chunk(channel, chunk) {
    d_step {
        assert(send_buffers[slot_index(self_queue(channel), chunk)] == 0);
        send_buffers[slot_index(self_queue(channel), chunk)] = make_flag(current_epoch, chunk)
    }
}

inline read_chunk(channel, chunk) {
    d_step {
        assert(recv_buffers[slot_index(self_queue(channel), chunk)] ==
               make_flag(current_epoch, chunk));
        recv_buffers[slot_index(self_queue(channel), chunk)] = 0
    }
}

inline send_chunk(channel, chunk) {
    reserve_fifo_slot();
#ifdef EARLY_FIFO_ENTRY
    write_fifo_entry(channel, chunk); write_chunk(channel, chunk)
#else
    write_chunk(channel, chunk); write_fifo_entry(channel, chunk)
#endif
}

inline send_credit(chunk) {
    if
    :: needs_credit(chunk) -> reserve_fifo_slot(); write_fifo_entry(CREDITS, chunk)
    :: else
    fi
}

/* Sending rows: a source's tokens in dispatch, or a forwarder's node sums in combine. */
#define needs_metadata (is_combine && send_index >= CACHED_METADATA)
#define has_metadata \
    (has_reached(NOTIFY, 1) && has_reached(METADATA, send_index - CACHED_METADATA + 1))
#define is_send_ready \
    (has_reached(CREDITS, required_credits(send_index)) && (!needs_metadata || has_metadata))

inline send_row() {
    if
    :: needs_metadata -> read_chunk(METADATA, send_index - CACHED_METADATA)
    :: else
    fi;
#ifdef WAITS_WITH_FIFO_SLOT
    reserve_fifo_slot(); is_send_ready;
    write_chunk(ROWS, send_index); write_fifo_entry(ROWS, send_index);
#else
    send_chunk(ROWS, send_index);
#endif
    send_index = send_index + warp_count(rank)
}

#ifdef WAITS_WITH_FIFO_SLOT
#define may_send (send_index < send_chunk_count && !is_combine)
#else
#define may_send (send_index < send_chunk_count && is_send_ready)
#endif

/* Receiving rows: forwarding them in dispatch, or reducing them in combine. */
#define may_receive \
    (recv_index < recv_chunk_count && (is_combine || has_notify[rank]) && \
     has_reached(ROWS, recv_index + 1))

inline receive_row() {
#ifdef EARLY_CREDIT
    send_credit(recv_index); read_chunk(ROWS, recv_index);
#else
    read_chunk(ROWS, recv_index); send_credit(recv_index);
#endif
    recv_index = recv_index + warp_count(rank)
}

/* In combine, the control warp resends the token metadata that the forwarder has not cached. */
#define has_metadata_to_resend \
    (index == 0 && is_combine && CACHED_METADATA + resent_count < token_count(rank))
#ifdef EARLY_METADATA
#define required_row_count (CACHED_METADATA + resent_count - METADATA_SLOTS)
#else
#define required_row_count (CACHED_METADATA + resent_count - (METADATA_SLOTS - 1))
#endif
#define may_resend \
    (has_metadata_to_resend && \
     (resent_count < METADATA_SLOTS || has_reached(ROWS, required_row_count)))

#ifdef NO_WAIT_FOR_NOTIFY
#define may_exit (has_notify[rank] || index == 0)
#else
#define may_exit has_notify[rank]
#endif

inline exit_call() {
    atomic {
        send_index = index; recv_index = index; resent_count = 0;
        exited_warp_counts[rank]++;
        if
        :: exited_warp_counts[rank] == warp_count(rank) ->
            recv_buffers[slot_index(self_queue(NOTIFY), 0)] = 0;
            exited_warp_counts[rank] = 0; has_notify[rank] = false; call_counts[rank]++
        :: else
        fi;
        call++
    }
}

proctype warp(byte rank; byte index) {
    byte call, send_index = index, recv_index = index, resent_count, slot;
    do
    :: call == CALL_COUNT -> break
    :: call < CALL_COUNT && call == call_counts[rank] ->
        if
        :: index == 0 -> send_chunk(NOTIFY, 0)
        :: else
        fi;
        do
        :: atomic {
            index == 0 && !has_notify[rank] && has_reached(NOTIFY, 1) ->
            assert(recv_buffers[slot_index(self_queue(NOTIFY), 0)] == make_flag(current_epoch, 0));
            has_notify[rank] = true
            }
        :: may_send -> send_row()
        :: may_receive -> receive_row()
        :: may_resend -> send_chunk(METADATA, resent_count); resent_count++
        :: send_index >= send_chunk_count && recv_index >= recv_chunk_count &&
           !has_metadata_to_resend && may_exit -> break
        od;
        exit_call()
    od
}

init {
    byte rank, index;
    atomic {
        for (rank : 0 .. 1) {
            run proxy(rank);
            run network(rank);
            for (index : 0 .. warp_count(rank) - 1) { run warp(rank, index) }
        }
    }
}
