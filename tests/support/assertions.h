/* Fatal assertions that are cheap enough for polling loops. Criterion's assertions report every
 * pass to the runner process, and the fuzzers do not link Criterion. */
#pragma once
#include <stdio.h>

#define CHECK(condition) ((condition) ? (void)0 : fail_check(#condition, __FILE__, __LINE__))
#define CHECK_OK(call) CHECK((call) == 0)

/* Each test program defines this: it prints the library's errors and ends the test as failed. */
[[noreturn]] void abort_test(void);

[[noreturn]] static inline void fail_check(const char *condition, const char *file, int line) {
    fprintf(stderr, "%s:%d: expected %s\n", file, line, condition);
    abort_test();
}
