/* Converts the errors that launches report (kernels/common/host_status.h) into log messages and
 * results. All functions are thread-safe. */
#pragma once
#include <pthread.h>
#include <stdatomic.h>

#include "kernels/common/host_status.h"
#include "util/log.h"

struct recoverable_error {
    bool is_pending;
    int64_t logged_ms;
    char message[LOG_MESSAGE_BYTES]; /* empty once collected */
};

struct error_state {
    struct host_status *host_status;
    uint64_t *fatal_failure; /* host_status->failure, from which only an elastic group recovers */
    atomic_bool was_failure_returned;
    pthread_mutex_t lock; /* guards the fields below, and host_status->is_failure_logged */
    struct recoverable_error overflow, invalid_index;
    char mask_change_error[LOG_MESSAGE_BYTES / 2]; /* the cause of FAILURE_MASK_CHANGE_FAILED */
};

/* Logs the errors reported since the previous call. */
void log_reported_errors(struct error_state *errors);

/* Returns the group's fatal error, if it has one. */
ferryResult_t check_failure(struct error_state *errors);

/* Returns the error of a failure word, or ferrySuccess for 0, and sets its message. */
ferryResult_t report_failure_word(struct error_state *errors, uint64_t word);

/* For elastic groups. */
void set_mask_change_error(struct error_state *errors, const char *message);
void clear_fatal_failure(struct error_state *errors);

/* Returns the fatal error, or else one recoverable error. It clears all recoverable errors, so that
 * ranks with different ones from the same calls each return exactly one. */
ferryResult_t collect_error(struct error_state *errors);
