/* Prints and counts failures, with a per-thread context prefix. */
#include "report.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { MESSAGE_BYTES = 768, MAX_MESSAGES_PER_THREAD = 6 };

static thread_local char context[MESSAGE_BYTES];
static thread_local int message_count;
static atomic_int failure_count;

void set_report_context(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context, sizeof context, format, arguments);
    va_end(arguments);
}

static void print_message(const char *format, va_list arguments) {
    char message[MESSAGE_BYTES];
    vsnprintf(message, sizeof message, format, arguments);
    fflush(stdout);
    fprintf(stderr, "%s%s%s\n", context, *context ? ": " : "", message);
}

void report_failure(const char *format, ...) {
    failure_count++;
    if (message_count++ >= MAX_MESSAGES_PER_THREAD) return;
    va_list arguments;
    va_start(arguments, format);
    print_message(format, arguments);
    va_end(arguments);
}

int get_failure_count(void) {
    return failure_count;
}

void exit_with_error(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print_message(format, arguments);
    va_end(arguments);
    _exit(EXIT_FAILURE);
}

void check_success(ferryResult_t result, const char *call) {
    if (result != ferrySuccess)
        exit_with_error("%s: %s: %s", call, ferryGetErrorString(result), ferryGetLastError());
}

void *allocate_zeroed(size_t count, size_t bytes) {
    void *memory = calloc(count ? count : 1, bytes ? bytes : 1);
    if (!memory) exit_with_error("cannot allocate %zu x %zu bytes of host memory", count, bytes);
    return memory;
}
