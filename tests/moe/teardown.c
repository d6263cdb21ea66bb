/* Groups can be destroyed in any order, and leak nothing. */
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cases.h"
#include "kernels.h"
#include "resource_snapshot.h"
#include "util/clock.h"

static ferryConfig_t make_config(const struct rank *rank, const struct workload *workload) {
    ferryConfig_t config = {.arenaBytes = batch_get_arena_bytes(rank, workload)};
    workload_configure_split(workload, 1, &config);
    return config;
}

static void expect_bounded_growth(const char *resource_name, int64_t bytes) {
    enum { NOISE_BYTES = 16 * MIB }; /* all cycles together allocate over 200 MiB a rank */
    if (bytes > NOISE_BYTES) report_failure("%s grew by %" PRId64 " bytes", resource_name, bytes);
}

static void test_create_destroy_cycles_do_not_leak(struct rank *rank) {
    enum { WARMUP_COUNT = 4, CYCLE_COUNT = 100 };
    struct workload workload = get_default_workload();
    workload.token_count = 20;
    struct resource_snapshot before = {};
    begin_resource_tracking(rank);
    for (int cycle = 0; cycle < WARMUP_COUNT + CYCLE_COUNT; cycle++, workload.seed++) {
        if (cycle == WARMUP_COUNT) before = take_resource_snapshot(rank);
        workload = apply_layout(workload, cycle);
        create_test_group(rank, make_config(rank, &workload));
        struct batch *batch = begin_batch(rank, workload);
        run_calls(batch, cycle % 3 == 0);
        end_batch(batch, ALL_ARRAYS);
        rank_destroy_group(rank);
    }
    struct resource_snapshot after = expect_no_leak(rank, &before);
    expect_bounded_growth("GPU memory", before.free_gpu_bytes - after.free_gpu_bytes);
#if !defined __SANITIZE_ADDRESS__ && !defined __SANITIZE_THREAD__ /* which retain freed memory */
    expect_bounded_growth("resident memory", after.resident_bytes - before.resident_bytes);
#endif
}

static int count_permutations(int rank_count) {
    return rank_count > 1 ? rank_count * count_permutations(rank_count - 1) : 1;
}

/* The rank that exits at `step` in the permutation with this index. */
static int get_exiting_rank(int rank_count, int permutation, int step) {
    uint32_t exited_mask = 0;
    for (int i = 0;; permutation /= rank_count - i++) {
        int rank = 0;
        for (int skipped = permutation % (rank_count - i); exited_mask >> rank & 1 || skipped--;)
            rank++;
        if (i == step) return rank;
        exited_mask |= 1u << rank;
    }
}

/* The timeout is short, and only ferryGroupDestroy waits for peers. */
enum { TIMEOUT_MS = 100, SLACK_MS = 5000 };

/* Leaves a split dispatch unfinished. */
static struct batch *create_group_and_send(struct rank *rank, struct workload workload) {
    workload.memory = MEMORY_USER; /* which outlives the group */
    ferryConfig_t config = make_config(rank, &workload);
    config.timeoutMs = TIMEOUT_MS;
    create_test_group(rank, config);
    struct batch *batch = begin_batch(rank, workload);
    CHECK_SUCCESS(send_dispatch(batch, &(ferryBatch_t){}));
    return batch;
}

static void expect_timely_destroy(struct rank *rank) {
    int64_t start_ms = get_time_ms();
    CHECK_SUCCESS(ferryGroupDestroy(rank->group));
    EXPECT(get_time_ms() - start_ms < TIMEOUT_MS + SLACK_MS);
}

static void test_destroy_in_every_order(struct rank *rank) {
    struct resource_snapshot before = {};
    begin_resource_tracking(rank);
    for (int permutation = -1; permutation < count_permutations(rank->rank_count); permutation++) {
        struct batch *batch = create_group_and_send(rank, get_default_workload());
        synchronize_ranks(rank);
        for (int step = 0; step < rank->rank_count; step++) {
            if (get_exiting_rank(rank->rank_count, abs(permutation), step) == rank->id)
                expect_timely_destroy(rank);
            rank_barrier(rank);
        }
        batch_destroy(batch);
        before = permutation < 0 ? take_resource_snapshot(rank) : expect_no_leak(rank, &before);
    }
}

/* A child process acts as the rank, and stops. Its peers' sockets fill, since it reads no more. */
static pid_t start_stopped_process(struct rank *rank) {
    fflush(nullptr);
    pid_t child = fork();
    int status;
    if (child < 0) exit_with_error("could not start a process: %m");
    if (child) {
        if (waitpid(child, &status, WUNTRACED) < 0 || !WIFSTOPPED(status))
            exit_with_error("the rank's child process exited instead of stopping");
        return child;
    }
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    struct workload workload = get_default_workload();
    workload.hidden = 4096;
    int initial_failure_count = get_failure_count();
    setenv("NCCL_SOCKET_SNDBUF", "4096", 1);
    create_group_and_send(rank, workload);
    raise(SIGSTOP);
    expect_timely_destroy(rank);
    _exit(get_failure_count() == initial_failure_count ? EXIT_SUCCESS : EXIT_FAILURE);
}

/* At its step each process is killed, or resumes to destroy its group. The others stay stopped. */
static void test_process_exit_in_every_order(struct rank *rank) {
    for (int permutation = 0; permutation < count_permutations(rank->rank_count); permutation++)
        for (int kill_step = -1; kill_step < rank->rank_count - 1; kill_step++) {
            pid_t child = start_stopped_process(rank);
            for (int step = 0, status; step < rank->rank_count; step++) {
                rank_barrier(rank);
                if (get_exiting_rank(rank->rank_count, permutation, step) != rank->id) continue;
                kill(child, step == kill_step ? SIGKILL : SIGCONT);
                EXPECT(waitpid(child, &status, 0) == child && (step == kill_step || !status));
            }
            rank_barrier(rank);
        }
}

static const struct test_case teardown[] = {
    TEST_CASE(test_create_destroy_cycles_do_not_leak, 3,
              .backend_mask = BACKEND_shm | BACKEND_cuda),
    TEST_CASE(test_create_destroy_cycles_do_not_leak, 3, .nodes = "aba",
              .backend_mask = BACKEND_host | BACKEND_cuda),
    TEST_CASE(test_destroy_in_every_order, 3),
    TEST_CASE(test_destroy_in_every_order, 4, .nodes = "abbc"),
    TEST_CASE(test_process_exit_in_every_order, 3, .nodes = "aba", .backend_mask = BACKEND_shm),
};

RUN_ON(host, teardown)
RUN_ON(shm, teardown)
RUN_ON(cuda, teardown)

#if FERRY_CUDA
/* The group's monitor thread keeps running, and must not use memory that the context owned. */
static void reset_gpu_under_a_live_group(struct rank *rank) {
    CHECK_SUCCESS(rank_create_group(rank, (ferryConfig_t){}));
    EXPECT(reset_gpu());
    usleep(100 * 1000);
    exit(get_failure_count() != 0);
}

Test(cuda, process_survives_device_reset_with_a_live_group) {
    if (!count_gpus(true)) skip_test("there is no GPU");
    cr_assert(job_run(&(struct job){.device = cuda_device,
                                    .rank_count = 1,
                                    .gpu_count = 1,
                                    .use_processes = true,
                                    .body = reset_gpu_under_a_live_group}));
}
#endif
