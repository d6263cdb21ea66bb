/* Failure reporting for the tests and the benchmark. */
#pragma once
#include <stddef.h>

#include "ferry.h"

#define PRINTF_LIKE [[gnu::format(printf, 1, 2)]]

#define ARRAY_SIZE(array) ((int)(sizeof(array) / sizeof *(array)))

/* Exits the process unless the Ferry call succeeds. */
#define CHECK_SUCCESS(call) check_success((call), #call)

/* Sets the prefix of this thread's later messages. */
PRINTF_LIKE void set_report_context(const char *format, ...);

/* Prints and counts a failure, and returns. */
PRINTF_LIKE void report_failure(const char *format, ...);

/* The number of failures that this process has reported. */
int get_failure_count(void);

/* Prints a failure and exits immediately, since other ranks may be waiting for this one. */
[[noreturn]] PRINTF_LIKE void exit_with_error(const char *format, ...);

void check_success(ferryResult_t result, const char *call);

/* Like calloc, but exits instead of returning null. */
[[gnu::returns_nonnull]] void *allocate_zeroed(size_t count, size_t bytes);
