/* Runs the same test cases on every backend. A test case is a function that all ranks run. A
 * Criterion test runs one suite of test cases on one backend, since initializing CUDA for each test
 * case would take too long. Criterion tests are named BACKEND/SUITE:
 *
 *   host     threads on the host backend        shm    processes on the host backend
 *   cuda     threads on one GPU                 nccl   processes on NCCL communicators
 *   vector   as cuda, with FERRY_MOVERS=vector  plain  tests that need no ranks
 *
 * A suffix of a suite's name selects a variant of the same test cases:
 *
 *   _internode   on several simulated nodes
 *   _small       with a default workload that is small enough for the low-latency protocol
 *   _simple      with FERRY_PROTOCOL=simple
 *
 * FERRY_TEST_ONLY=TEXT runs only the test cases whose names contain TEXT, FERRY_TEST_SEED=N varies
 * the data and the random shapes, and FERRY_TIMEOUT_MS overrides the backends' short timeouts. */
#pragma once
#include <criterion/criterion.h>

#include "tests/support/batch.h"
#include "tests/support/report.h"

enum test_backend {
    BACKEND_host = 1,
    BACKEND_cuda = 2,
    BACKEND_vector = 4,
    BACKEND_shm = 8,
    BACKEND_nccl = 16
};

enum {
    HOST_BACKENDS = BACKEND_host | BACKEND_shm,
    GPU_BACKENDS = BACKEND_cuda | BACKEND_vector | BACKEND_nccl
};

enum { RANK_PER_GPU = -1 };

struct test_case {
    const char *name;
    void (*body)(struct rank *rank);
    int rank_count;
    int backend_mask; /* backends to run on; 0 for all */
    enum bootstrap bootstrap;
    const char *nodes;   /* one node letter per rank, first used in alphabetical order */
    int ranks_per_node;  /* alternative to `nodes` */
    bool allows_sigkill; /* its processes may be killed */
};

#define TEST_CASE(function, ...) {.name = #function, .body = function, .rank_count = __VA_ARGS__}

enum suite_variant { SUITE_DEFAULT, SUITE_INTERNODE, SUITE_SMALL, SUITE_SIMPLE };

struct test_suite {
    enum test_backend backend;
    const char *name;
    const struct test_case *test_cases;
    int count;
    enum suite_variant variant;
};

#define SUITE_VARIANT(backend, name, list, variant) \
    ((struct test_suite){BACKEND_##backend, #backend "/" #name, list, ARRAY_SIZE(list), variant})
#define SUITE(backend, list) SUITE_VARIANT(backend, list, list, SUITE_DEFAULT)

#define RUN_VARIANT(backend, name, list, variant) \
    DEFINE_TEST(backend, name, SUITE_VARIANT(backend, name, list, variant))
#define RUN_ON(backend, list) RUN_VARIANT(backend, list, list, SUITE_DEFAULT)
#define RUN_INTERNODE(backend, list) RUN_VARIANT(backend, list##_internode, list, SUITE_INTERNODE)
#define RUN_SMALL(backend, list) RUN_VARIANT(backend, list##_small, list, SUITE_SMALL)
#define RUN_SIMPLE(backend, list) RUN_VARIANT(backend, list##_simple, list, SUITE_SIMPLE)

#ifdef __SANITIZE_THREAD__ /* see tsan_main.c */
#define DEFINE_TEST(backend, name, suite)                             \
    __attribute__((constructor)) static void backend##_##name(void) { \
        register_test(suite);                                         \
    }
void register_test(struct test_suite suite);
#else
#define DEFINE_TEST(backend, name, suite) \
    Test(backend, name) {                 \
        assert_suite_passes(suite);       \
    }
#endif

/* The body of a Criterion test. */
void assert_suite_passes(struct test_suite suite);

/* Returns the number of failed test cases. On HOST_BACKENDS it does not need Criterion. */
int run_suite(struct test_suite suite);

/* Ends the test, and prints `reason` even when Criterion is not verbose. */
void skip_test(const char *reason);

void skip_unless_on_soft_roce(void);

/* In the Soft-RoCE VM, assigns nodes alternately to the two devices, so that their traffic crosses
 * the veth pair. Returns whether this process runs in that VM. */
bool choose_soft_roce_port(const struct rank *rank);

bool is_on_gpu(const struct rank *rank);

/* Of the default workload in the running suite. */
int get_default_token_count(void);

/* FERRY_TEST_SEED, or 0. */
uint64_t get_test_seed(void);

/* The value of the environment variable if it is positive, or else `default_count`. */
int64_t get_env_count(const char *variable, int64_t default_count);

/* Kills this process after a delay of under one second. */
void schedule_sigkill(long delay_us);

/* A long test case calls this whenever it makes progress. */
void reset_watchdog(void);

/* Adds `text` to the prefix of this rank's later failure messages. */
void set_test_context(const struct rank *rank, const char *text);

/* Criterion's assertions work only on the test's main thread, so ranks use these. */
#define EXPECT(condition) \
    ((condition) ? (void)0 : report_failure("%s:%d: expected %s", __FILE__, __LINE__, #condition))

#define EXPECT_ERROR(call, error, substring) \
    expect_error((call), error, substring, __FILE__, __LINE__)

/* Expects `result` to equal `error`, and its message to contain `substring`. */
void expect_error(ferryResult_t result, ferryResult_t error, const char *substring,
                  const char *file, int line);
