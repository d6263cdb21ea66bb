/* The rows of an unreduced combine on one network connection: kernels/internode/forward_combine.h,
 * packed_rows.h and combine.h, with the proxy of src/proxy/send_queues.c.
 *
 * A chunk has PART_COUNT parts, which different warps write and read. Without PACKED it takes one
 * slot, and the source returns a credit for it in parts. With PACKED it takes from 1 to TOPK slots
 * of the send buffer alone, which are free once they are sent; the source then starts only after
 * the forwarder has exited, as a finish launch may. net_peer.pml covers the FIFO and the epochs. */

#ifndef PACKED
#define PACKED 0
#endif
#define TOPK 2
#define PART_COUNT 2
#define ITEM_COUNT (CHUNK_COUNT * PART_COUNT)

byte first_rows[CHUNK_COUNT + 1];
#define item_chunk (item / PART_COUNT)
#define send_index(row, part) ((row) % SLOT_COUNT * PART_COUNT + (part))
#define recv_index(row, part) (PACKED -> (row) * PART_COUNT + (part) : send_index(row, part))

/* Each holds a row index + 1. Reading zeroes it, so that an assertion detects an overwrite. */
byte send_buffer[SLOT_COUNT * PART_COUNT], recv_buffer[CHUNK_COUNT * TOPK * PART_COUNT];
byte ready_part_counts[CHUNK_COUNT], credit_part_counts[CHUNK_COUNT];
byte arrived_count, credit_count, exited_warp_count;

#ifdef SENDS_INCOMPLETE_CHUNK
#define MIN_READY_PARTS 1
#else
#define MIN_READY_PARTS PART_COUNT
#endif
#ifdef CREDITS_INCOMPLETE_CHUNK
#define MIN_CREDIT_PARTS 1
#else
#define MIN_CREDIT_PARTS PART_COUNT
#endif
#ifdef CHECKS_FIRST_ROW_ONLY
#define has_space (first_rows[item_chunk] + 1 <= credit_count + SLOT_COUNT)
#else
#define has_space (first_rows[item_chunk + 1] <= credit_count + SLOT_COUNT)
#endif

proctype forwarder_warp(byte item) {
    byte row;
    do
    :: item >= ITEM_COUNT -> break
    :: d_step {
        item < ITEM_COUNT && has_space ->
        for (row : first_rows[item_chunk] .. first_rows[item_chunk + 1] - 1) {
            assert(send_buffer[send_index(row, item % PART_COUNT)] == 0);
            send_buffer[send_index(row, item % PART_COUNT)] = row + 1
        }
        row = 0
        }
        d_step { ready_part_counts[item_chunk]++; item = item + WARP_COUNT }
    od;
    exited_warp_count++
}

/* The forwarder's proxy and the network. */
proctype send_chunks() {
    byte row, part;
    do
    :: arrived_count == CHUNK_COUNT -> break
    :: arrived_count < CHUNK_COUNT && ready_part_counts[arrived_count] >= MIN_READY_PARTS ->
#ifdef CREDITS_POSTED_ROWS
        credit_count = first_rows[arrived_count + 1];
#endif
        for (row : first_rows[arrived_count] .. first_rows[arrived_count + 1] - 1) {
            d_step {
                for (part : 0 .. PART_COUNT - 1) {
                    assert(send_buffer[send_index(row, part)] == row + 1);
                    assert(recv_buffer[recv_index(row, part)] == 0);
                    recv_buffer[recv_index(row, part)] = row + 1;
                    send_buffer[send_index(row, part)] = 0
                }
                part = 0
            }
        }
        arrived_count++;
        if
        :: PACKED -> credit_count = row
        :: else
        fi
    od
}

/* The source's proxy and the network. */
proctype send_credits() {
end_idle:
    do
    :: d_step {
        !PACKED && credit_count < CHUNK_COUNT &&
        credit_part_counts[credit_count] >= MIN_CREDIT_PARTS -> credit_count++
        }
    od
}

proctype source_warp(byte item) {
    byte row;
    !PACKED || exited_warp_count == WARP_COUNT;
    do
    :: item >= ITEM_COUNT -> break
    :: d_step {
        item < ITEM_COUNT && arrived_count > item_chunk ->
        for (row : first_rows[item_chunk] .. first_rows[item_chunk + 1] - 1) {
            assert(recv_buffer[recv_index(row, item % PART_COUNT)] == row + 1);
            recv_buffer[recv_index(row, item % PART_COUNT)] = 0
        }
        row = 0
        }
        d_step { credit_part_counts[item_chunk]++; item = item + PEER_WARP_COUNT }
    od
}

init {
    byte index;
    atomic {
        for (index : 0 .. CHUNK_COUNT - 1) {
            if
            :: first_rows[index + 1] = first_rows[index] + 1
            :: PACKED -> first_rows[index + 1] = first_rows[index] + TOPK
            fi
        }
        run send_chunks();
        run send_credits();
        for (index : 0 .. WARP_COUNT - 1) { run forwarder_warp(index) }
        for (index : 0 .. PEER_WARP_COUNT - 1) { run source_warp(index) }
    }
}
