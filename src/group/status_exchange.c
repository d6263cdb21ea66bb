/* The allgather of group creation, and the exchange of each step's result between the ranks. */
#include <stdio.h>

#include "setup.h"

/* Exchanged in stack memory, since a rank may be out of heap memory. */
struct rank_status {
    uint8_t result;
    bool is_busy;
    bool is_out_of_memory; /* it has no error_messages array */
};

ferryResult_t setup_allgather(const struct group_setup *setup, const void *send_data,
                              void *recv_data, size_t bytes) {
    if (setup->bootstrap) return bootstrap_allgather(setup->bootstrap, send_data, recv_data, bytes);
    int status = setup->allgather(setup->allgather_context, send_data, recv_data, bytes);
    return status ? FAIL(ferryRemoteError, "the allgather callback returned %d", status)
                  : ferrySuccess;
}

/* ferryRemoteError is a consequence of another rank's error, so it has the lowest priority. */
static int get_error_priority(struct rank_status status) {
    return status.result == ferrySuccess ? 0 : status.result == ferryRemoteError ? 1 : 2;
}

ferryResult_t exchange_busy_status(struct group_setup *setup, ferryResult_t result, bool is_busy) {
    struct rank_status self_status = {result, is_busy, !setup->error_messages},
                       statuses[MAX_RANKS] = {};
    struct error_message message = {""};
    if (result) snprintf(message.text, sizeof message.text, "%s", ferryGetLastError());
    ferryResult_t allgather_result =
        setup_allgather(setup, &self_status, statuses, sizeof self_status);
    int failed_rank = setup->rank;
    bool is_out_of_memory = setup->is_any_rank_busy = false;
    for (int rank = 0; !allgather_result && rank < setup->rank_count; rank++) {
        if (get_error_priority(statuses[rank]) > get_error_priority(statuses[failed_rank]))
            failed_rank = rank;
        setup->is_any_rank_busy |= statuses[rank].is_busy;
        is_out_of_memory |= statuses[rank].is_out_of_memory;
    }
    if (!allgather_result && statuses[failed_rank].result && !is_out_of_memory)
        allgather_result = setup_allgather(setup, &message, setup->error_messages, sizeof message);
    if (allgather_result) return result ? FAIL(result, "%s", message.text) : allgather_result;
    if (failed_rank == setup->rank) return result;
    return FAIL(ferryRemoteError, "rank %d could not %s the group: %.*s", failed_rank,
                setup->action ? setup->action : "join", (int)sizeof message.text,
                is_out_of_memory ? ferryGetErrorString(statuses[failed_rank].result)
                                 : setup->error_messages[failed_rank].text);
}

ferryResult_t exchange_status(struct group_setup *setup, ferryResult_t result) {
    return exchange_busy_status(setup, result, false);
}
