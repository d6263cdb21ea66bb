/* Reports skipped tests, which Criterion does not; and has main for ThreadSanitizer builds. */
#include <stdio.h>

#include "fixture.h"

#ifdef __SANITIZE_THREAD__
int main(int argc, char **argv) {
    return run_tsan_tests(argc, argv);
}
#else
#include <criterion/hooks.h>
#include <criterion/stats.h>

/* Tests that a filter excluded have no message. */
ReportHook(POST_ALL)(struct criterion_global_stats *stats) {
    int skipped_count = 0;
    for (struct criterion_suite_stats *suite = stats->suites; suite; suite = suite->next)
        for (struct criterion_test_stats *test = suite->tests; test; test = test->next)
            skipped_count += test->test_status == CR_STATUS_SKIPPED && test->message;
    if (skipped_count)
        fprintf(stderr, "SKIPPED: %d tests that need another transport or the VM\n", skipped_count);
}
#endif
