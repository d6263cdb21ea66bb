/* The main function of ThreadSanitizer builds, in which Criterion cannot start. It runs the suites
 * of the host backends through tsan_runner.h. */
#include <stdio.h>
#include <stdlib.h>

#include "fixture.h"
#include "tests/support/tsan_runner.h"

#ifdef __SANITIZE_THREAD__
static void run_suite_or_exit(const void *suite) {
    if (run_suite(*(const struct test_suite *)suite)) exit(EXIT_FAILURE);
}

void register_test(struct test_suite suite) {
    if (!(suite.backend & HOST_BACKENDS)) return;
    struct test_suite *copy = allocate_zeroed(1, sizeof *copy);
    *copy = suite;
    register_tsan_test(
        (struct tsan_test){.name = suite.name, .body = run_suite_or_exit, .argument = copy});
}

int main(int argc, char **argv) {
    fputs("skipped all but host/* and shm/*: Criterion cannot run under ThreadSanitizer\n", stderr);
    return run_tsan_tests(argc, argv);
}
#endif
