/* The agreement on a rank mask (src/bootstrap/agreement.h), in a recovery.
 *
 * Each rank has the latest message of every other, which may lag behind that rank's state by any
 * number of generations. Up to CRASH_COUNT ranks exit at any point, having reached only some peers,
 * and up to TIMEOUT_COUNT waits time out although the peer runs. A rank that is done restarts when a
 * member's message has a later generation, as its supervisor does.
 *
 * Checked: two ranks that are done in one generation, and of which one includes the other, have the
 * same mask; and in the end all ranks that include each other are done with the same mask.
 *
 * Faults: IGNORES_OTHER_MASKS, KEEPS_GENERATION and STAYS_DONE. */

#define BIT(rank) (1 << (rank))
#define LINK(dst, src) ((dst) * RANK_COUNT + (src))
#define INCLUDES(rank, peer) (!(mask[rank] & BIT(peer)))

mtype = { RUNNING, DONE, LEFT };

mtype state[RANK_COUNT] = RUNNING;
byte generation[RANK_COUNT] = 1, mask[RANK_COUNT];
byte received_generation[RANK_COUNT * RANK_COUNT], received_mask[RANK_COUNT * RANK_COUNT];
byte crash_count, timeout_count;

#define HAS_NEWS(dst, src) (generation[src] > received_generation[LINK(dst, src)])
#define IS_PENDING(dst, src) (received_generation[LINK(dst, src)] < generation[dst])

inline restart(next_generation, next_mask) {
    generation[self] = next_generation;
    mask[self] = next_mask;
    state[self] = RUNNING
}

/* Steps 2 and 3, after a message from `peer`. */
inline review_message() {
    peer_generation = received_generation[LINK(self, peer)];
    peer_mask = received_mask[LINK(self, peer)];
    if
    :: peer_mask & BIT(self) -> state[self] = LEFT
#ifdef STAYS_DONE
    :: !(peer_mask & BIT(self)) && state[self] == DONE
#endif
    :: else ->
        if
        :: peer_generation > generation[self] -> restart(peer_generation, mask[self] | peer_mask)
        :: else
        fi;
        if
#ifndef IGNORES_OTHER_MASKS
        :: peer_generation == generation[self] && peer_mask != mask[self] ->
            restart(generation[self] + 1, mask[self] | peer_mask)
#endif
        :: else
        fi
    fi;
    peer_generation = 0;
    peer_mask = 0
}

inline mask_peer() {
#ifdef KEEPS_GENERATION
    restart(generation[self], mask[self] | BIT(peer))
#else
    restart(generation[self] + 1, mask[self] | BIT(peer))
#endif
}

/* Step 4. */
inline check_completion() {
    is_complete = state[self] == RUNNING;
    for (other : 0 .. RANK_COUNT - 1) {
        is_complete = is_complete &&
                      (other == self || !INCLUDES(self, other) || !IS_PENDING(self, other))
    }
    if
    :: is_complete ->
        state[self] = DONE;
        for (other : 0 .. RANK_COUNT - 1) {
            assert(state[other] != DONE || generation[other] != generation[self] ||
                   !(INCLUDES(self, other) || INCLUDES(other, self)) || mask[other] == mask[self])
        }
    :: else
    fi;
    is_complete = false;
    other = 0
}

/* What rank `self` does about one peer. */
proctype link(byte self; byte peer) {
    byte peer_generation, peer_mask, other;
    bool is_complete;
#define IS_WATCHING (state[self] != LEFT && INCLUDES(self, peer))
#define IS_WAITING (IS_WATCHING && state[self] == RUNNING && IS_PENDING(self, peer))
end:
    do
    :: d_step {
            IS_WATCHING && HAS_NEWS(self, peer) ->
            received_generation[LINK(self, peer)] = generation[peer];
            received_mask[LINK(self, peer)] = mask[peer];
            review_message();
            check_completion()
        }
    /* A rank that has left sends nothing more, so the wait for it is refused or times out. */
    :: d_step { IS_WAITING && state[peer] == LEFT -> mask_peer(); check_completion() }
    :: d_step {
            IS_WAITING && state[peer] != LEFT && timeout_count < TIMEOUT_COUNT ->
            timeout_count++;
            mask_peer();
            check_completion()
        }
    od
}

init {
    byte rank, peer;
    atomic {
        if
        :: mask[0] = BIT(RANK_COUNT - 1) /* proposals may differ */
        :: skip
        fi;
        for (rank : 0 .. RANK_COUNT - 1) {
            for (peer : 0 .. RANK_COUNT - 1) {
                if
                :: peer != rank -> run link(rank, peer)
                :: else
                fi
            }
        }
    }
    do
    :: atomic {
            crash_count < CRASH_COUNT ->
            select (rank : 0 .. RANK_COUNT - 1);
            state[rank] = LEFT;
            crash_count++;
            rank = 0
        }
    :: break
    od;
    timeout;
    for (rank : 0 .. RANK_COUNT - 1) {
        for (peer : 0 .. RANK_COUNT - 1) {
            assert(state[rank] != RUNNING);
            assert(state[rank] == LEFT || state[peer] == LEFT || !INCLUDES(rank, peer) ||
                   (mask[rank] == mask[peer] && generation[rank] == generation[peer]))
        }
    }
}
