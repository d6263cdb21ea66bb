/* Logging, and the per-thread message of ferryGetLastError. */
#include "log.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

static thread_local char last_error[LOG_MESSAGE_BYTES];
static thread_local enum log_level failure_level = LOG_WARN;
static log_sink *_Atomic redirect_sink;
static _Atomic enum log_level stderr_level = LOG_WARN;

void log_set_level(enum log_level level) {
    stderr_level = level;
}

void log_redirect(log_sink *sink) {
    redirect_sink = sink;
}

void log_expect_failures(void) {
    failure_level = LOG_INFO;
}

void log_warn_of_failures(void) {
    failure_level = LOG_WARN;
}

static void write_to_stderr(enum log_level level, const char *message) {
    if (level <= stderr_level)
        fprintf(stderr, "ferry[%d] %s %s\n", getpid(), level == LOG_WARN ? "WARN" : "INFO",
                message);
}

static void write_log_line(enum log_level level, const char *message) {
    log_sink *sink = redirect_sink;
    (sink ? sink : write_to_stderr)(level, message);
}

void log_async_error(const char *message) {
    write_to_stderr(LOG_WARN, message);
}

void set_last_error(const char *message) {
    snprintf(last_error, sizeof last_error, "%s", message);
}

#define FORMAT_INTO(message, format)                            \
    do {                                                        \
        va_list arguments;                                      \
        va_start(arguments, format);                            \
        vsnprintf(message, sizeof(message), format, arguments); \
        va_end(arguments);                                      \
    } while (0)

void log_failure(const char *format, ...) {
    char message[LOG_MESSAGE_BYTES]; /* an argument may alias last_error */
    FORMAT_INTO(message, format);
    set_last_error(message);
    write_log_line(failure_level, message);
}

void log_warn(const char *format, ...) {
    char message[LOG_MESSAGE_BYTES];
    FORMAT_INTO(message, format);
    write_log_line(LOG_WARN, message);
}

void log_info(const char *format, ...) {
    char message[LOG_MESSAGE_BYTES];
    FORMAT_INTO(message, format);
    write_log_line(LOG_INFO, message);
}

const char *ferryGetLastError(void) {
    return last_error;
}

const char *ferryGetErrorString(ferryResult_t result) {
    switch (result) {
    case ferrySuccess: return "success";
    case ferryInvalidArgument: return "invalid argument";
    case ferryInvalidUsage: return "invalid usage";
    case ferryOutOfMemory: return "out of memory";
    case ferryOverflow: return "output too small";
    case ferryTimeout: return "timed out";
    case ferryRemoteError: return "remote error";
    case ferryUnsupported: return "unsupported";
    case ferrySystemError: return "system error";
    case ferryCudaError: return "CUDA error";
    case ferryNcclError: return "NCCL error";
    case ferryInvalidIndex: return "expert index out of range";
    case ferryMaskChanged: return "rank mask changed";
    }
    return "unknown result";
}
