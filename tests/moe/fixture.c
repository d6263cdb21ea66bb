/* Runs a suite's test cases on one backend, with simulated nodes and a watchdog. */
#include "fixture.h"

#include <criterion/options.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <time.h>
#include <unistd.h>

#include "kernels.h"
#include "tests/support/communicator.h"
#include "util/clock.h"

/* Ferry's own timeouts should end a hang first, with a more specific message. */
enum { WATCHDOG_TIMEOUT_FACTOR = 10 };

static const char *volatile current_test_name;

static void handle_watchdog_alarm(int) {
    static const char text[] = "the watchdog timed out in test case ";
    if (write(STDERR_FILENO, text, sizeof text - 1) > 0 &&
        write(STDERR_FILENO, current_test_name, strlen(current_test_name)) > 0)
        (void)!write(STDERR_FILENO, "\n", 1);
    _exit(EXIT_FAILURE);
}

static int64_t get_env_integer(const char *variable) {
    const char *text = getenv(variable);
    return text ? strtoll(text, nullptr, 10) : 0;
}

static enum suite_variant running_variant;

int get_default_token_count(void) {
    return running_variant == SUITE_SMALL ? 12 : 64;
}

uint64_t get_test_seed(void) {
    return get_env_integer("FERRY_TEST_SEED");
}

int64_t get_env_count(const char *variable, int64_t default_count) {
    return get_env_integer(variable) > 0 ? get_env_integer(variable) : default_count;
}

void reset_watchdog(void) {
    alarm(WATCHDOG_TIMEOUT_FACTOR * howmany(get_env_integer("FERRY_TIMEOUT_MS"), 1000));
}

void skip_test(const char *reason) {
    fprintf(stderr, "skipped %s/%s: %s\n", criterion_current_test->category,
            criterion_current_test->name, reason);
    cr_skip_test("%s", reason);
}

static bool is_on_soft_roce(void) {
    return get_env_integer("FERRY_TEST_SOFT_ROCE");
}

void skip_unless_on_soft_roce(void) {
    if (!is_on_soft_roce()) skip_test("make test-moe-verbs runs it");
}

bool choose_soft_roce_port(const struct rank *rank) {
    if (is_on_soft_roce())
        setenv("NCCL_IB_HCA", rank->rank_nodes[rank->id] % 2 ? "=rxe1" : "=rxe0", 1);
    return is_on_soft_roce();
}

bool is_on_gpu(const struct rank *rank) {
    return rank->device->backend == ferryBackendCuda;
}

void set_test_context(const struct rank *rank, const char *text) {
    const struct test_case *test_case = rank->job->argument;
    set_report_context("%s, rank %d of %d%s%s", test_case->name, rank->id, rank->rank_count,
                       *text ? ", " : "", text);
}

void expect_error(ferryResult_t result, ferryResult_t error, const char *substring,
                  const char *file, int line) {
    const char *message = result == ferrySuccess ? "" : ferryGetLastError();
    if (result != error || !strstr(message, substring))
        report_failure("%s:%d: expected %s with '%s' in its message, but got %s: %s", file, line,
                       ferryGetErrorString(error), substring, ferryGetErrorString(result), message);
}

static void run_test_body(struct rank *rank) {
    const struct test_case *test_case = rank->job->argument;
    set_test_context(rank, "");
    test_case->body(rank);
}

static struct job configure_job(enum test_backend backend) {
    struct job job = {.device = &host_device,
                      .use_processes = backend & (BACKEND_shm | BACKEND_nccl),
                      .body = run_test_body};
    setenv("FERRY_DEBUG", "none", 0);
    setenv("FERRY_TRANSPORT", "tcp", 0);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    /* Processes are time-sliced on a GPU, and host ranks may far outnumber the cores. */
    setenv("FERRY_TIMEOUT_MS",
           backend & HOST_BACKENDS ? "20000"
           : job.use_processes     ? "6000"
                                   : "3000",
           0);
    if (backend & HOST_BACKENDS) return job;

    setenv("FERRY_MOVERS", backend == BACKEND_vector ? "vector" : "auto", 1);
    if (!cuda_device) skip_test("this build has no CUDA");
    job.device = cuda_device;
    job.gpu_count = count_gpus(job.use_processes);
    if (!job.gpu_count) skip_test("there is no GPU");
    if (!job.use_processes) load_test_kernels();
    return job;
}

static bool is_selected(struct test_suite suite, const struct test_case *test_case) {
    const char *name_filter = getenv("FERRY_TEST_ONLY");
    return (!test_case->backend_mask || test_case->backend_mask & suite.backend) &&
           (suite.variant != SUITE_INTERNODE || test_case->rank_count > 1) &&
           (!name_filter || strstr(test_case->name, name_filter));
}

/* Unless the test case specifies nodes, they have unequal sizes and interleaved ranks. */
static bool simulate_nodes(const struct test_case *test_case, bool is_internode,
                           uint16_t *rank_nodes) {
    static const char *const patterns[] = {[2] = "ab",    [3] = "aba",    [4] = "abba",
                                           [5] = "ababb", [6] = "abcbcc", [8] = "aaabbbbb"};
    const char *nodes = test_case->nodes;
    if (!nodes && !test_case->ranks_per_node && !is_internode) return false;
    if (!nodes && test_case->rank_count < ARRAY_SIZE(patterns))
        nodes = patterns[test_case->rank_count];
    for (int rank = 0; rank < test_case->rank_count; rank++)
        rank_nodes[rank] = test_case->ranks_per_node ? rank / test_case->ranks_per_node
                           : nodes                   ? nodes[rank] - 'a'
                                                     : rank % 7 % 4;
    return true;
}

static bool run_test_case(struct job job, const struct test_case *test_case, bool is_internode) {
    uint16_t rank_nodes[FERRY_MAX_RANKS];
    if (simulate_nodes(test_case, is_internode, rank_nodes)) job.rank_nodes = rank_nodes;
    job.argument = test_case;
    job.rank_count = test_case->rank_count == RANK_PER_GPU ? job.gpu_count : test_case->rank_count;
    job.bootstrap = test_case->bootstrap;
    job.allows_sigkill = test_case->allows_sigkill;
    if (!job.bootstrap) job.gpu_count = MIN(job.gpu_count, 1);
    if (job.bootstrap && !is_nccl_available()) skip_test("there is no NCCL");

    current_test_name = test_case->name;
    signal(SIGALRM, handle_watchdog_alarm);
    reset_watchdog();
    uint64_t start_ns = get_time_ns();
    set_report_context("%s", test_case->name);
    bool passed = job_run(&job);
    alarm(0);
    if (!passed || criterion_options.logging_threshold <= CRITERION_INFO)
        fprintf(stderr, "%s on %d ranks %s in %.2f s\n", test_case->name, job.rank_count,
                passed ? "passed" : "FAILED", (double)(get_time_ns() - start_ns) * 1e-9);
    return passed;
}

int run_suite(struct test_suite suite) {
    struct job job = configure_job(suite.backend);
    running_variant = suite.variant;
    if (suite.variant == SUITE_SIMPLE) setenv("FERRY_PROTOCOL", "simple", 1);
    int failure_count = 0;
    for (int i = 0; i < suite.count; i++)
        if (is_selected(suite, &suite.test_cases[i]))
            failure_count +=
                !run_test_case(job, &suite.test_cases[i], suite.variant == SUITE_INTERNODE);
    return failure_count;
}

void assert_suite_passes(struct test_suite suite) {
    int selected_count = 0;
    for (int i = 0; i < suite.count; i++)
        selected_count += is_selected(suite, &suite.test_cases[i]);
    if (!selected_count) skip_test("FERRY_TEST_ONLY matches none of its test cases");
    int failure_count = run_suite(suite);
    cr_assert_eq(failure_count, 0, "%d of %d test cases failed", failure_count, selected_count);
}

void schedule_sigkill(long delay_us) {
    timer_t timer;
    struct itimerspec expiration = {.it_value = {0, 1000 * delay_us + 1}};
    struct sigevent kill = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL};
    if (timer_create(CLOCK_MONOTONIC, &kill, &timer) ||
        timer_settime(timer, 0, &expiration, nullptr))
        exit_with_error("cannot set a timer: %m");
}
