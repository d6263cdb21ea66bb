/* In-band transfers between two ranks: kernels/steps/in_band.h and kernels/low_latency.
 *
 * In each of CALL_COUNT calls a rank sends its peer one vector, an escaped one, or none. Nothing
 * orders a launch's stores, so they are performed one at a time in any order, and all by its end. As
 * in combine, the receiver knows whether to expect a vector, and polls without waiting for the
 * header. A call may overflow, and then discards what it receives. */

#ifndef SET_COUNT
#define SET_COUNT 2
#endif

#define NOTHING 0
#define PLAIN 1
#define ESCAPED 2
#define MARK_ESCAPED 255

/* By buffer set and receiver. A mark or an escape byte holds the epoch of its call, or 0. */
byte headers[2 * SET_COUNT], marks[2 * SET_COUNT], escapes[2 * SET_COUNT];
/* By epoch and sender; 1 + the payload kind, chosen by the first rank that needs it. */
byte payloads[2 * (CALL_COUNT + 1)];

#define peer (1 - rank)
#define slot(receiver) (epoch % SET_COUNT * 2 + (receiver))
#define payload(sender) payloads[2 * epoch + (sender)]

inline choose_payload(sender, kind) {
    if
    :: payload(sender) -> kind = payload(sender) - 1; payload(sender) = 0
    :: else -> select (kind : NOTHING .. ESCAPED); payload(sender) = 1 + kind
    fi
}

inline check_received(value) {
    assert(value == epoch);
    recv_kind = NOTHING;
#ifndef NO_ZEROING
    must_zero_mark = true
#endif
}

active [2] proctype caller() {
    byte rank = _pid, epoch, send_kind, recv_kind;
    bit must_post_header, must_send_escape, must_zero_mark, must_zero_escape, has_header;
    for (epoch : 1 .. CALL_COUNT) {
        atomic {
            choose_payload(rank, send_kind);
            choose_payload(peer, recv_kind);
            must_post_header = true;
            must_send_escape = send_kind == ESCAPED;
            has_header = false
        }
        do
        :: d_step { must_post_header -> headers[slot(peer)] = epoch; must_post_header = false }
        :: d_step {
            send_kind != NOTHING ->
            assert(!marks[slot(peer)]);
            marks[slot(peer)] = (send_kind == ESCAPED -> MARK_ESCAPED : epoch);
            send_kind = NOTHING
            }
        :: d_step {
            must_send_escape ->
            assert(!escapes[slot(peer)]);
            escapes[slot(peer)] = epoch;
            must_send_escape = false
            }
        :: d_step { !has_header && headers[slot(rank)] == epoch -> has_header = true }
#ifdef NO_WAIT_FOR_HEADER
        :: d_step { !has_header -> has_header = true }
#endif
#ifdef OVERFLOW_RECEIVES_NOTHING
        :: d_step { has_header && recv_kind != NOTHING -> recv_kind = NOTHING }
#endif
        :: d_step {
            recv_kind != NOTHING && marks[slot(rank)] && marks[slot(rank)] != MARK_ESCAPED ->
            check_received(marks[slot(rank)])
            }
        :: d_step {
#ifdef NO_WAIT_FOR_ESCAPE
            recv_kind != NOTHING && marks[slot(rank)] == MARK_ESCAPED ->
#else
            recv_kind != NOTHING && marks[slot(rank)] == MARK_ESCAPED && escapes[slot(rank)] ->
#endif
#ifndef ESCAPE_NOT_ZEROED
            must_zero_escape = true;
#endif
            check_received(escapes[slot(rank)])
            }
        :: d_step { must_zero_mark -> marks[slot(rank)] = 0; must_zero_mark = false }
        :: d_step { must_zero_escape -> escapes[slot(rank)] = 0; must_zero_escape = false }
        :: !must_post_header && send_kind == NOTHING && !must_send_escape && has_header &&
           recv_kind == NOTHING && !must_zero_mark && !must_zero_escape -> break
        od
    }
}
