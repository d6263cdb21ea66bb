/* Error propagation and logging. An error is logged once, where its cause is known. */
#pragma once
#include "ferry.h"

#define PRINTF_LIKE(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

/* Returns from the calling function unless `call` succeeds. */
#define TRY(call)                                            \
    do {                                                     \
        ferryResult_t try_result_ = (call);                  \
        if (try_result_ != ferrySuccess) return try_result_; \
    } while (0)

/* Stores a message for ferryGetLastError, logs it, and evaluates to `result`. */
#define FAIL(result, ...) (log_failure(__VA_ARGS__), (result))

/* Warns the first time that a process gets here. Later messages are logged at LOG_INFO. */
#define LOG_WARN_ONCE(...)                                                               \
    do {                                                                                 \
        static bool has_warned_;                                                         \
        (__atomic_test_and_set(&has_warned_, __ATOMIC_RELAXED) ? log_info                \
                                                               : log_warn)(__VA_ARGS__); \
    } while (0)

enum { LOG_MESSAGE_BYTES = 512 };

enum log_level { LOG_NONE, LOG_WARN, LOG_INFO };

typedef void log_sink(enum log_level level, const char *message);

/* Sets the most verbose level that is written to stderr. A sink receives every level. */
void log_set_level(enum log_level level);

/* Sends all later messages to `sink` instead of stderr; nullptr restores stderr. */
void log_redirect(log_sink *sink);

/* Makes FAIL log at LOG_INFO instead of LOG_WARN on the calling thread. */
void log_expect_failures(void);

/* Reverses log_expect_failures. */
void log_warn_of_failures(void);

/* Stores the message for ferryGetLastError without logging it. */
void set_last_error(const char *message);

/* Logs an asynchronous error, which no API call might return. It goes to stderr even if the log is
 * redirected, since NCCL's log is silent by default. */
void log_async_error(const char *message);

PRINTF_LIKE(1) void log_failure(const char *format, ...);
PRINTF_LIKE(1) void log_warn(const char *format, ...);
PRINTF_LIKE(1) void log_info(const char *format, ...);
