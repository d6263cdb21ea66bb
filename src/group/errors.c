/* Decodes the error words of the host status into messages and results. */
#include "errors.h"

#include <stdio.h>

#include "kernels/common/params.h"
#include "util/clock.h"

static const char *const operation_names[] = {[OP_COUNT] = "count",
                                              [OP_DISPATCH] = "dispatch",
                                              [OP_COMBINE] = "combine",
                                              [OP_BARRIER] = "barrier",
                                              [OP_APPLY_WEIGHTS] = "dispatch"};

static const char *const phase_descriptions[] = {
    [PHASE_HEADER] =
        "header: the peer has not made this call, or only one of the two ranks split it",
    [PHASE_NOTIFY] = "notify: the peer has not made this call or is unreachable",
    [PHASE_OFFSETS] = "offsets: the peer has not sent its row offsets",
    [PHASE_OVERFLOW_STATUS] = "overflow status: the peer has not sent its node's overflow status",
    [PHASE_COUNTS] = "counts: the peer has not sent its token counts",
    [PHASE_CREDIT] = "credit: the peer has not freed a mailbox slot",
    [PHASE_READY] = "ready: its own args.readyCounters have not reached args.readyValue",
    [PHASE_ROWS] = "rows: the peer has not sent all its rows",
    [PHASE_DONE] = "done: the peer has not finished accessing the arena",
    [PHASE_MASK] = "mask: the ranks have not agreed on a rank mask",
};

#define HEADER_WORD(member) [offsetof(struct call_header, member) / sizeof(uint32_t)]
static const char *const header_field_names[HEADER_AGREED_WORDS] = {
    HEADER_WORD(op) = "the operation",
    HEADER_WORD(hidden) = "hidden",
    HEADER_WORD(data_type) = "dataType",
    HEADER_WORD(quantize) = "quantize",
    HEADER_WORD(scale_bytes) = "scaleBytes",
    HEADER_WORD(topk) = "topk",
    HEADER_WORD(expert_count) = "experts",
    HEADER_WORD(layout) = "layout",
    HEADER_WORD(strided) = "strided",
    HEADER_WORD(alignment) = "alignment",
    HEADER_WORD(weighting) = "weighting",
    HEADER_WORD(sum_weights) = "sumWeights",
    HEADER_WORD(combine_flags) = "singleReduction, or whether readyValue is 0",
    HEADER_WORD(max_tokens) = "maxTokens",
    HEADER_WORD(route_id) = "the route, or keptRoute",
};

/* Peers write these words, so an index may be out of range. */
#define GET_NAME(names, index) ((index) < sizeof(names) / sizeof *(names) ? (names)[index] : "?")

#define FORMAT_MESSAGE(message, ...) snprintf(message, LOG_MESSAGE_BYTES, __VA_ARGS__)

static ferryResult_t describe_failure(const struct error_state *errors, uint64_t word,
                                      char message[LOG_MESSAGE_BYTES]) {
    struct failure failure;
    memcpy(&failure, &word, sizeof failure);
    const char *operation = GET_NAME(operation_names, failure.op),
               *phase = GET_NAME(phase_descriptions, failure.detail);
    unsigned rank = failure.reporting_rank, peer = failure.peer;
    switch (failure.kind) {
    case FAILURE_ARGUMENT_MISMATCH:
        FORMAT_MESSAGE(message, "%s: ranks %u and %u disagree on %s", operation, rank, peer,
                       GET_NAME(header_field_names, failure.detail));
        return ferryInvalidUsage;
    case FAILURE_SPLIT_MISMATCH:
        FORMAT_MESSAGE(
            message,
            "%s: rank %u replayed a graph with split calls while another batch was in flight",
            operation, rank);
        return ferryInvalidUsage;
    case FAILURE_INVALID_ROUTE:
        FORMAT_MESSAGE(
            message,
            "%s: rank %u's route.table was not written by a dispatch of this group with this "
            "route's shape",
            operation, rank);
        return ferryInvalidUsage;
    case FAILURE_DISCONNECTED:
        FORMAT_MESSAGE(
            message,
            "%s: rank %u lost its link to rank %u (FERRY_DEBUG=info logs the cause) in phase %s",
            operation, rank, peer, phase);
        return ferryRemoteError;
    case FAILURE_PEER_EXITED:
        FORMAT_MESSAGE(
            message,
            "%s: rank %u has exited or destroyed the group; rank %u waited for it in phase %s",
            operation, peer, rank, phase);
        return ferryRemoteError;
    case FAILURE_INTERRUPTED:
        FORMAT_MESSAGE(message, "%s: rank %u was interrupted while waiting for rank %u in phase %s",
                       operation, rank, peer, phase);
        return ferryRemoteError;
    case FAILURE_MASK_CHANGING:
        FORMAT_MESSAGE(message, "rank %u is changing the rank mask", rank);
        return ferryRemoteError;
    case FAILURE_MASKED:
        FORMAT_MESSAGE(message, "rank %u has been masked by the other ranks; see ferryGroupSetMask",
                       rank);
        return ferryRemoteError;
    case FAILURE_MASK_CHANGE_FAILED:
        FORMAT_MESSAGE(message, "rank %u could not change the rank mask: %s", rank,
                       errors->mask_change_error);
        return failure.detail;
    default:
        FORMAT_MESSAGE(message, "%s: rank %u timed out waiting for rank %u in phase %s", operation,
                       rank, peer, phase);
        return ferryTimeout;
    }
}

static uint64_t consume_word(uint64_t *word) {
    return __atomic_load_n(word, __ATOMIC_RELAXED) ? __atomic_exchange_n(word, 0, __ATOMIC_ACQUIRE)
                                                   : 0;
}

/* A loop of graph replays may repeat an error thousands of times a second. */
static void record_message(struct recoverable_error *error, const char *message) {
    enum { REPEAT_INTERVAL_MS = 1000 };
    if (!*error->message || get_time_ms() - error->logged_ms >= REPEAT_INTERVAL_MS) {
        log_async_error(message);
        error->logged_ms = get_time_ms();
    }
    FORMAT_MESSAGE(error->message, "%s", message);
}

static void read_host_status(struct error_state *errors) {
    struct host_status *host_status = errors->host_status;
    char message[LOG_MESSAGE_BYTES];
    uint64_t word = __atomic_load_n(errors->fatal_failure, __ATOMIC_ACQUIRE);
    if (word && !host_status->is_failure_logged) {
        describe_failure(errors, word, message);
        log_async_error(message);
        __atomic_store_n(&host_status->is_failure_logged, true, __ATOMIC_RELEASE);
    }
    if ((word = consume_word(&host_status->overflow))) {
        FORMAT_MESSAGE(message,
                       "rank %u needs a route.capacity of %u rows; no rank received that batch",
                       (uint32_t)(word >> 32), (uint32_t)word);
        record_message(&errors->overflow, message);
        errors->overflow.is_pending = true;
    }
    uint64_t rank_word = consume_word(&host_status->invalid_index_rank);
    if ((word = consume_word(&host_status->invalid_index))) {
        FORMAT_MESSAGE(message,
                       "indices[%u][%u] was neither -1 nor an expert with a valid slot, and was "
                       "treated as -1",
                       (uint32_t)(word >> 32), (uint32_t)word - 1);
        record_message(&errors->invalid_index, message);
    } else if (rank_word && !*errors->invalid_index.message) {
        FORMAT_MESSAGE(
            message,
            "one of rank %u's indices was neither -1 nor an expert with a valid slot, and was "
            "treated as -1",
            (uint32_t)rank_word - 1);
        record_message(&errors->invalid_index, message);
    }
    errors->invalid_index.is_pending |= rank_word != 0;
}

void log_reported_errors(struct error_state *errors) {
    pthread_mutex_lock(&errors->lock);
    read_host_status(errors);
    pthread_mutex_unlock(&errors->lock);
}

ferryResult_t report_failure_word(struct error_state *errors, uint64_t word) {
    if (!word) return ferrySuccess;
    char message[LOG_MESSAGE_BYTES];
    pthread_mutex_lock(&errors->lock);
    ferryResult_t result = describe_failure(errors, word, message);
    pthread_mutex_unlock(&errors->lock);
    set_last_error(message);
    return result;
}

void set_mask_change_error(struct error_state *errors, const char *message) {
    pthread_mutex_lock(&errors->lock);
    snprintf(errors->mask_change_error, sizeof errors->mask_change_error, "%s", message);
    pthread_mutex_unlock(&errors->lock);
}

void clear_fatal_failure(struct error_state *errors) {
    pthread_mutex_lock(&errors->lock);
    __atomic_store_n(errors->fatal_failure, 0, __ATOMIC_RELAXED);
    __atomic_store_n(&errors->host_status->is_failure_logged, false, __ATOMIC_RELAXED);
    errors->was_failure_returned = false;
    pthread_mutex_unlock(&errors->lock);
}

ferryResult_t check_failure(struct error_state *errors) {
    uint64_t word = __atomic_load_n(errors->fatal_failure, __ATOMIC_ACQUIRE);
    if (!word) return ferrySuccess;
    log_reported_errors(errors);
    errors->was_failure_returned = true;
    return report_failure_word(errors, word);
}

static ferryResult_t clear_recoverable_error(struct recoverable_error *error,
                                             ferryResult_t result) {
    if (!error->is_pending) return ferrySuccess;
    set_last_error(error->message);
    error->is_pending = false;
    *error->message = 0;
    return result;
}

ferryResult_t collect_error(struct error_state *errors) {
    TRY(check_failure(errors));
    pthread_mutex_lock(&errors->lock);
    read_host_status(errors);
    ferryResult_t invalid_index =
        clear_recoverable_error(&errors->invalid_index, ferryInvalidIndex);
    ferryResult_t overflow = clear_recoverable_error(&errors->overflow, ferryOverflow);
    pthread_mutex_unlock(&errors->lock);
    if (overflow || invalid_index) return overflow ? overflow : invalid_index;
    if (!consume_word(&errors->host_status->mask_changed)) return ferrySuccess;
    set_last_error(
        "the rank mask has changed; a call that could not run without the masked ranks, or along "
        "its route, was discarded and has zero counts or NaN outputs");
    return ferryMaskChanged;
}
