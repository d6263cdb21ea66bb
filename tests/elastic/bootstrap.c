/* Rounds of the socket bootstrap, stepped by one thread with a simulated clock. */
#include <criterion/criterion.h>

#include "bootstrap/socket_bootstrap.h"

/* Rank 0 is delayed in round 1 while rank 1 sends its message of round 2 twice. */
Test(plain, probe_keeps_the_message_of_the_previous_round) {
    enum { RANK_COUNT = 2, TIMEOUT_MS = 10000 };
    struct host_status status = {};
    struct socket_bootstrap *ranks[RANK_COUNT];
    struct bootstrap_address addresses[RANK_COUNT] = {};
    for (int rank = 0; rank < RANK_COUNT; rank++)
        cr_assert(
            !bootstrap_open(rank, RANK_COUNT, nullptr, &status, &ranks[rank], &addresses[rank]));
    for (int rank = 0; rank < RANK_COUNT; rank++) {
        memcpy(bootstrap_get_addresses(ranks[rank]), addresses, sizeof addresses);
        bootstrap_begin_generation(ranks[rank], &(struct rank_set){}, TIMEOUT_MS);
        cr_assert(!bootstrap_begin_round(ranks[rank], nullptr, 0));
        cr_assert(!bootstrap_progress_round(ranks[rank]));
    }
    cr_assert_eq(bootstrap_get_exchange_state(ranks[1], 0), EXCHANGE_COMPLETE);
    cr_assert(!bootstrap_begin_round(ranks[1], nullptr, 0));
    cr_assert(!bootstrap_progress_round(ranks[1]));
    status.running_ms += TIMEOUT_MS / 2;
    cr_assert(!bootstrap_progress_round(ranks[1]));

    cr_assert(!bootstrap_progress_round(ranks[0]));
    cr_assert_eq(bootstrap_get_exchange_state(ranks[0], 1), EXCHANGE_COMPLETE);
    for (int rank = 0; rank < RANK_COUNT; rank++) bootstrap_close(ranks[rank]);
}
