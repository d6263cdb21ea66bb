/* Runs the registered tests of a ThreadSanitizer build. */
#include "tsan_runner.h"

#include <err.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MAX_TESTS = 512 };
static struct tsan_test tests[MAX_TESTS];
static int test_count;

#ifdef __SANITIZE_THREAD__
/* By default a process with threads takes an extra second to exit, which the liveness tests would
 * count as detection time. */
const char *__tsan_default_options(void) {
    return "atexit_sleep_ms=0";
}
#endif

void register_tsan_test(struct tsan_test test) {
    if (test_count == MAX_TESTS)
        errx(EXIT_FAILURE, "cannot register %s: MAX_TESTS is %d", test.name, MAX_TESTS);
    tests[test_count++] = test;
}

/* The options of a suite, if it has any, replace those of its tests. */
static const struct tsan_test *find_options(const struct tsan_test *test) {
    for (const struct tsan_test *suite = tests; suite < tests + test_count; suite++)
        if (!suite->body && !strncmp(suite->name, test->name, strlen(suite->name))) return suite;
    return test;
}

/* Returns the child's exit status, or -1 if it did not exit normally. */
static int run_in_child(const struct tsan_test *test) {
    int status = -1;
    pid_t child = fork();
    if (child)
        return waitpid(child, &status, 0) > 0 && WIFEXITED(status) ? WEXITSTATUS(status) : -1;

    const struct tsan_test *options = find_options(test);
    alarm(options->timeout);
    if (options->init) options->init();
    test->body(test->argument);
    if (options->fini) options->fini();
    exit(EXIT_SUCCESS); /* ThreadSanitizer's exit handler changes the status if it found a race */
}

int run_tsan_tests(int argc, char **argv) {
    const char *filter = "*";
    for (int i = 1; i + 1 < argc; i++)
        if (!strcmp(argv[i], "--filter")) filter = argv[i + 1];
    int passed_count = 0, skipped_count = 0, failed_count = 0;
    for (const struct tsan_test *test = tests; test < tests + test_count; test++) {
        if (!test->body || fnmatch(filter, test->name, FNM_EXTMATCH)) continue;
        int status = run_in_child(test);
        if (status == EXIT_SUCCESS) {
            passed_count++;
        } else if (status == TEST_EXIT_SKIPPED) {
            skipped_count++;
        } else {
            failed_count++;
            fprintf(stderr, "[FAIL] %s\n", test->name);
        }
    }
    if (skipped_count)
        fprintf(stderr, "SKIPPED: %d tests that need another transport or the VM\n", skipped_count);
    fprintf(stderr, "Passing: %d | Failing: %d\n", passed_count, failed_count);
    return failed_count || !passed_count ? EXIT_FAILURE : EXIT_SUCCESS;
}
