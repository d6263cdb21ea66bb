/* Agreement on a rank mask, among ranks of which any may exit or stall at any time.
 * tests/model/mask_agreement.pml is its model.
 *
 *  1. A rank sends its mask and its vote to all others, as the first round of a generation.
 *  2. It ignores the ranks that it has masked. It adds the masks of the others to its own, and the
 *     ranks that refuse the connection or do not reply within the timeout.
 *  3. If its mask has grown, or another's differs, it restarts at step 1 in the next generation. If
 *     another rank is in a later generation, it restarts in that one.
 *  4. It is done once every unmasked rank has sent the same mask in this generation.
 *
 * A rank sends one mask in each generation, so two ranks that are done in the same generation and
 * include each other have the same mask and votes. Masks only grow, so the restarts end. A rank
 * that finds itself in another's mask leaves. A partition that passes no message gives two groups.
 */
#pragma once
#include "socket_bootstrap.h"

/* A rank's knowledge of who is in the group. */
struct membership {
    int rank, rank_count;
    struct rank_set masked; /* includes this rank once it has been masked */
    uint64_t generation;    /* of the agreement on that mask */
};

enum agreement_result {
    AGREEMENT_REACHED,
    AGREEMENT_PREEMPTED, /* a member has begun a recovery, which goes first */
    AGREEMENT_MASKED,    /* this rank is not in the group */
    AGREEMENT_FAILED,    /* ferryGetLastError has the cause */
};

struct agreement {
    enum purpose purpose;
    struct rank_set masked; /* the proposal; with another purpose than recovery, it may unmask */
    int64_t timeout_ms;
    const void *vote;
    void *votes; /* by rank */
    size_t vote_bytes;
};

/* Updates `membership` if the result is AGREEMENT_REACHED or AGREEMENT_MASKED. After the former,
 * further rounds can follow in the same generation. */
enum agreement_result agree_on_mask(struct socket_bootstrap *bootstrap,
                                    struct membership *membership,
                                    const struct agreement *agreement);

/* For a rank that is in no agreement. Returns AGREEMENT_PREEMPTED, AGREEMENT_MASKED if it has just
 * been masked, or otherwise AGREEMENT_REACHED. Call bootstrap_receive first. */
enum agreement_result check_membership(const struct socket_bootstrap *bootstrap,
                                       struct membership *membership);
