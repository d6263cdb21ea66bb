/* The test runner of ThreadSanitizer builds. Criterion cannot start in them, because it maps its
 * arena at addresses that ThreadSanitizer has reserved. */
#pragma once

enum { TEST_EXIT_SKIPPED = 77 };

/* init, fini and timeout have the names and meanings of Criterion's test options. */
struct tsan_test {
    const char *name; /* SUITE/TEST; or SUITE/, without a body, for options of a whole suite */
    void (*body)(const void *argument);
    const void *argument;
    void (*init)(void), (*fini)(void);
    unsigned timeout; /* in seconds; 0 for none */
};

void register_tsan_test(struct tsan_test test);

/* Runs each test in a child process, whose exit status is the result: 0, TEST_EXIT_SKIPPED, or any
 * other for a failure. Of Criterion's options, only --filter is supported. Returns the program's
 * exit status. */
int run_tsan_tests(int argc, char **argv);
