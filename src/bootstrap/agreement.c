/* See agreement.h. */
#include "agreement.h"

#include <sys/param.h>

#include "util/backoff.h"

static bool is_member(const struct membership *membership) {
    return !has_rank(&membership->masked, membership->rank);
}

enum agreement_result check_membership(const struct socket_bootstrap *bootstrap,
                                       struct membership *membership) {
    enum agreement_result result = AGREEMENT_REACHED;
    if (!is_member(membership)) return result;
    FOR_EACH_UNMASKED (rank, &membership->masked, membership->rank_count) {
        const struct rank_set *masked;
        uint64_t generation = bootstrap_get_peer_generation(bootstrap, rank, &masked);
        if (generation <= membership->generation || generation % PURPOSE_COUNT == PURPOSE_CALL)
            continue;
        if (has_rank(masked, membership->rank)) {
            membership->masked = *masked;
            membership->generation = generation;
            return AGREEMENT_MASKED;
        }
        if (generation % PURPOSE_COUNT == PURPOSE_RECOVERY) result = AGREEMENT_PREEMPTED;
    }
    return result;
}

/* One generation of an agreement, and what the next is to be. */
struct attempt {
    uint64_t generation, next_generation;
    struct rank_set masked, next_masked;
    bool is_waiting, has_timed_out;
};

static void require_generation_after(struct attempt *attempt, uint64_t generation) {
    attempt->next_generation =
        MAX(attempt->next_generation,
            get_next_generation(generation, attempt->generation % PURPOSE_COUNT));
}

/* Steps 2 and 3 for one peer. A recovery overtakes generations of other purposes, whose ranks then
 * join it. A rank that returns from being masked overtakes those that exclude it. */
static void review_peer(const struct socket_bootstrap *bootstrap, int self_rank, int rank,
                        struct attempt *attempt) {
    const struct rank_set *masked;
    uint64_t generation = bootstrap_get_peer_generation(bootstrap, rank, &masked);
    enum purpose purpose = attempt->generation % PURPOSE_COUNT;
    enum exchange_state state = bootstrap_get_exchange_state(bootstrap, rank);
    if (generation >= attempt->generation) {
        bool has_same_purpose = generation % PURPOSE_COUNT == purpose;
        if (has_rank(masked, self_rank) || (!has_same_purpose && purpose == PURPOSE_RECOVERY)) {
            require_generation_after(attempt, generation);
        } else if (has_same_purpose) {
            add_ranks(&attempt->next_masked, masked);
            require_generation_after(attempt, generation - 1);
            if (!is_same_set(masked, &attempt->masked))
                require_generation_after(attempt, attempt->generation);
        }
    }
    attempt->is_waiting |= state == EXCHANGE_PENDING;
    attempt->has_timed_out |= state == EXCHANGE_TIMED_OUT;
    if (state <= EXCHANGE_COMPLETE) return;
    add_rank(&attempt->next_masked, rank);
    require_generation_after(attempt, attempt->generation);
}

/* Returns AGREEMENT_REACHED also if the attempt is to be restarted. */
static enum agreement_result run_attempt(struct socket_bootstrap *bootstrap,
                                         struct membership *membership, struct attempt *attempt) {
    bool is_recovery = attempt->generation % PURPOSE_COUNT == PURPOSE_RECOVERY;
    for (struct backoff backoff = BOOTSTRAP_BACKOFF;; sleep_with_backoff(&backoff)) {
        if (bootstrap_progress_round(bootstrap)) return AGREEMENT_FAILED;
        enum agreement_result result = check_membership(bootstrap, membership);
        if (result == AGREEMENT_MASKED || (result == AGREEMENT_PREEMPTED && !is_recovery))
            return result;
        attempt->is_waiting = false;
        FOR_EACH_UNMASKED (rank, &attempt->next_masked, membership->rank_count)
            if (rank != membership->rank) review_peer(bootstrap, membership->rank, rank, attempt);
        /* The members may just not want this rank back, so it must not continue without them. */
        if (attempt->has_timed_out && !is_member(membership)) return AGREEMENT_MASKED;
        if (!attempt->is_waiting || attempt->next_generation != attempt->generation)
            return AGREEMENT_REACHED;
    }
}

enum agreement_result agree_on_mask(struct socket_bootstrap *bootstrap,
                                    struct membership *membership,
                                    const struct agreement *agreement) {
    struct attempt attempt = {
        .next_generation = get_next_generation(
            MAX(bootstrap_get_generation(bootstrap), membership->generation), agreement->purpose),
        .next_masked = agreement->masked};
    while (attempt.generation != attempt.next_generation) {
        attempt.generation = attempt.next_generation;
        attempt.masked = attempt.next_masked;
        bootstrap_enter_generation(bootstrap, attempt.generation, &attempt.masked,
                                   agreement->timeout_ms);
        if (bootstrap_begin_round(bootstrap, agreement->vote, agreement->vote_bytes))
            return AGREEMENT_FAILED;
        enum agreement_result result = run_attempt(bootstrap, membership, &attempt);
        bootstrap_end_round(bootstrap);
        if (result != AGREEMENT_REACHED) return result;
    }
    bootstrap_copy_payloads(bootstrap, agreement->votes, agreement->vote_bytes);
    membership->masked = attempt.masked;
    membership->generation = attempt.generation;
    return AGREEMENT_REACHED;
}
