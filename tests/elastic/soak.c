/* Processes are killed at random times and replaced, while the others replay the same graphs.
 *
 * Each rank of the job only starts workers, and replaces one that was killed. Workers share no
 * barrier, since any may die inside it. FERRY_TEST_KILLS sets the number of kills. */
#include <dirent.h>
#include <inttypes.h>
#include <malloc.h>
#include <math.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "layer.h"
#include "util/clock.h"

enum {
    TOKEN_COUNT = 24,
    HIDDEN = 128,
    TOPK = 4,
    EXPERTS_PER_RANK = 3,
    MAX_RANK_COUNT = 6,
    MAX_KILLS = 4096
};
enum { MAX_ROW_COUNT = TOKEN_COUNT * TOPK * MAX_RANK_COUNT, GRAPH_COUNT = 2 };

static struct shared_state {
    ferryGroupId_t id;
    atomic_int admitted_cycle; /* 1 + the cycle whose ID is there */
    atomic_int last_steps[MAX_KILLS], started_counts[MAX_KILLS];
    _Atomic int64_t kill_time_ms, max_resume_ms;
    atomic_int discarded_cycle_count; /* in which some survivor discarded a step */
    atomic_bool has_discarded[MAX_KILLS];
} *shared;

struct worker {
    struct rank *rank;
    graph_t graphs[GRAPH_COUNT]; /* of unsplit and of split calls */
    int64_t indices[TOKEN_COUNT][TOPK];
    float weights[TOKEN_COUNT][TOPK];
    alignas(16) float tokens[TOKEN_COUNT][HIDDEN], sums[TOKEN_COUNT][HIDDEN],
        rows[MAX_ROW_COUNT][HIDDEN];
    void *table;
};

static int get_kill_count(void) {
    return get_env_count("FERRY_TEST_KILLS", 3) % MAX_KILLS;
}

static uint64_t get_cycle_seed(int cycle) {
    return hash_combine(get_test_seed(), cycle);
}

static int get_killed_rank(const struct rank *rank, int cycle) {
    return get_cycle_seed(cycle) % rank->rank_count;
}

/* The experts return their rows unchanged. */
static void capture_graphs(struct worker *worker) {
    struct rank *rank = worker->rank;
    ferryRoute_t route = {sizeof route,  TOKEN_COUNT,
                          TOPK,          EXPERTS_PER_RANK * rank->rank_count,
                          ferryByExpert, .capacity = MAX_ROW_COUNT};
    CHECK_SUCCESS(ferryRouteGetBytes(rank->group, &route, &route.tableBytes));
    route.table = worker->table = allocate_zeroed(1, route.tableBytes);
    enable_graphs(rank);
    for (int is_split = 0; is_split < GRAPH_COUNT; is_split++) {
        ferryBatch_t sent, *split = is_split ? &sent : nullptr;
        const ferryDispatchArgs_t dispatch = {
            sizeof dispatch,          HIDDEN,        ferryFloat32, worker->tokens, worker->indices,
            .recvRows = worker->rows, .split = split};
        const ferryCombineArgs_t combine = {sizeof combine,
                                            HIDDEN,
                                            ferryFloat32,
                                            worker->rows,
                                            worker->sums,
                                            .weighting = ferryGivenWeights,
                                            .weights = *worker->weights,
                                            .split = split};
        rank->device->capture_begin(nullptr);
        CHECK_SUCCESS(ferryDispatch(rank->group, &route, &dispatch, nullptr));
        if (split) CHECK_SUCCESS(finish_split_call(rank, sent));
        CHECK_SUCCESS(ferryCombine(rank->group, &route, &combine, nullptr));
        if (split) CHECK_SUCCESS(finish_split_call(rank, sent));
        worker->graphs[is_split] = rank->device->capture_end(nullptr);
    }
}

/* The values are small integers, so every sum is exact. */
static void generate_inputs(struct worker *worker, uint64_t seed) {
    uint64_t state = hash_combine(seed, worker->rank->id);
    for (int token = 0; token < TOKEN_COUNT; token++) {
        for (int k = 0; k < TOPK; k++) {
            worker->indices[token][k] =
                random_below(&state, EXPERTS_PER_RANK * worker->rank->rank_count);
            worker->weights[token][k] = (float)(1 + random_below(&state, 100));
        }
        for (int i = 0; i < HIDDEN; i++)
            worker->tokens[token][i] = (float)random_below(&state, 1000);
    }
}

static bool has_exact_sums(const struct worker *worker, uint64_t mask) {
    for (int token = 0; token < TOKEN_COUNT; token++) {
        float weight = 0;
        for (int k = 0; k < TOPK; k++)
            if (!(mask >> worker->indices[token][k] / EXPERTS_PER_RANK & 1))
                weight += worker->weights[token][k];
        for (int i = 0; i < HIDDEN; i++)
            if (worker->sums[token][i] != weight * worker->tokens[token][i]) return false;
    }
    return true;
}

static bool is_discarded(const struct worker *worker) {
    for (int token = 0; token < TOKEN_COUNT; token++)
        for (int i = 0; i < HIDDEN; i++)
            if (!isnan(worker->sums[token][i])) return false;
    return true;
}

static void run_step(struct worker *worker, int cycle, int step) {
    generate_inputs(worker, hash_combine(get_cycle_seed(cycle), step));
    worker->rank->device->graph_launch(worker->graphs[(cycle + step) % GRAPH_COUNT], nullptr);
    ferryResult_t result = ferryGroupGetAsyncError(worker->rank->group);
    if (result != ferryMaskChanged) CHECK_SUCCESS(result);
}

static void record_resume_time(void) {
    int64_t resume_ms = get_time_ms() - shared->kill_time_ms, max_ms = shared->max_resume_ms;
    while (resume_ms > max_ms &&
           !atomic_compare_exchange_weak(&shared->max_resume_ms, &max_ms, resume_ms))
        continue;
}

/* In every third cycle, the rank dies before the first step, and then none may be discarded. */
static bool is_killed_between_steps(int cycle) {
    return cycle % 3 == 2;
}

static void kill_between_steps(const struct rank *rank, int cycle) {
    shared->started_counts[cycle]++;
    if (rank->id != get_killed_rank(rank, cycle)) return;
    while (shared->started_counts[cycle] < rank->rank_count) usleep(1000);
    shared->kill_time_ms = get_time_ms();
    raise(SIGKILL);
}

static void schedule_kill(int cycle) {
    enum { MAX_DELAY_US = 20000 };
    long delay_us = 1 + (long)(get_cycle_seed(cycle) >> 32) % MAX_DELAY_US;
    shared->kill_time_ms = get_time_ms() + delay_us / 1000;
    schedule_sigkill(delay_us);
}

/* Every step is exact for one of the two masks, or is discarded. A rank that has an exact step
 * without the killed rank has run it with all survivors, so they can all stop two steps later. */
static void run_until_masked(struct worker *worker, int cycle) {
    uint64_t mask = 1ull << get_killed_rank(worker->rank, cycle);
    bool has_resumed = false;
    if (is_killed_between_steps(cycle)) kill_between_steps(worker->rank, cycle);
    if (mask >> worker->rank->id & 1) schedule_kill(cycle);
    for (int step = 0; !shared->last_steps[cycle] || step <= shared->last_steps[cycle]; step++) {
        run_step(worker, cycle, step);
        uint64_t current_mask = read_mask(worker->rank);
        if (current_mask == mask && has_exact_sums(worker, mask)) {
            if (!has_resumed) record_resume_time();
            has_resumed = true;
            atomic_compare_exchange_strong(&shared->last_steps[cycle], &(int){0}, step + 2);
        } else if (has_resumed || is_killed_between_steps(cycle) || current_mask & ~mask ||
                   !(has_exact_sums(worker, 0) || is_discarded(worker))) {
            exit_with_error("step %d of cycle %d is wrong, with mask %#" PRIx64, step, cycle,
                            current_mask);
        } else if (is_discarded(worker) && !atomic_exchange(&shared->has_discarded[cycle], true)) {
            shared->discarded_cycle_count++;
        }
    }
}

static void admit_replacement(struct worker *worker, int cycle) {
    struct rank *rank = worker->rank;
    uint8_t joining[MAX_RANK_COUNT] = {};
    int killed_rank = get_killed_rank(rank, cycle);
    joining[killed_rank] = 1;
    if (rank->id == (killed_rank + 1) % rank->rank_count) {
        CHECK_SUCCESS(ferryGroupGetId(rank->group, &shared->id));
        shared->admitted_cycle = 1 + cycle;
    }
    CHECK_SUCCESS(ferryGroupAdmit(rank->group, joining));
}

static int count_directory_entries(const char *path) {
    DIR *directory = opendir(path);
    if (!directory) exit_with_error("cannot open %s: %m", path);
    int entry_count = 0;
    while (readdir(directory)) entry_count++;
    closedir(directory);
    return entry_count;
}

struct usage {
    int descriptor_count, thread_count;
    size_t mapped_bytes, heap_bytes;
};

static struct usage measure_usage(void) {
    struct mallinfo2 heap = mallinfo2();
    return (struct usage){count_directory_entries("/proc/self/fd"),
                          count_directory_entries("/proc/self/task"),
                          get_mapped_file_bytes("ferry"), heap.uordblks + heap.hblkhd};
}

/* The supervisor may be reading a few sockets. */
static void expect_flat_usage(struct usage first, struct usage last) {
    enum { MAX_EXTRA_DESCRIPTORS = 2, MAX_EXTRA_HEAP_BYTES = 256 * KIB };
    if (last.descriptor_count > first.descriptor_count + MAX_EXTRA_DESCRIPTORS ||
        last.thread_count != first.thread_count || last.mapped_bytes != first.mapped_bytes ||
        last.heap_bytes > first.heap_bytes + MAX_EXTRA_HEAP_BYTES)
        exit_with_error("usage grew from %d descriptors, %d threads, %zu mapped and %zu heap bytes "
                        "to %d, %d, %zu and %zu",
                        first.descriptor_count, first.thread_count, first.mapped_bytes,
                        first.heap_bytes, last.descriptor_count, last.thread_count,
                        last.mapped_bytes, last.heap_bytes);
}

/* `first_cycle` is 0 for an original worker, and otherwise follows its predecessor's last. */
static void run_worker(struct rank *rank, int first_cycle) {
    static struct worker worker;
    worker.rank = rank;
    char node_id[16];
    snprintf(node_id, sizeof node_id, "%d", rank->rank_nodes[rank->id]);
    ferryConfig_t config = {sizeof config,     .mailboxBytes = (size_t)16 * KIB,
                            .splitDepth = 1,   .splitTokens = TOKEN_COUNT,
                            .splitTopk = TOPK, .splitRowBytes = sizeof *worker.rows,
                            .nodeId = node_id, .elasticity = ferryElasticAutomatic};
    choose_soft_roce_port(rank);
    while (shared->admitted_cycle < first_cycle) usleep(1000);
    CHECK_SUCCESS(first_cycle ? ferryGroupJoin(&shared->id, rank->id, &config, &rank->group)
                              : rank_create_group(rank, config));
    capture_graphs(&worker);
    struct usage first_usage = {};
    for (int cycle = first_cycle;; cycle++) {
        run_step(&worker, cycle, GRAPH_COUNT * MAX_KILLS);
        struct usage usage = measure_usage();
        if (cycle <= first_cycle + 1) first_usage = usage;
        expect_flat_usage(first_usage, usage);
        if (!has_exact_sums(&worker, 0)) exit_with_error("the step after cycle %d is wrong", cycle);
        rank_barrier(rank);
        if (cycle == get_kill_count()) break;
        CHECK_SUCCESS(ferryBarrier(rank->group, true, nullptr, nullptr));
        run_until_masked(&worker, cycle);
        admit_replacement(&worker, cycle);
    }
    rank_destroy_group(rank);
}

static void test_kills_and_rejoins(struct rank *rank) {
    for (int first_cycle = 0, status;; first_cycle++) {
        pid_t process_id = fork();
        if (!process_id) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            run_worker(rank, first_cycle);
            _exit(EXIT_SUCCESS);
        }
        if (waitpid(process_id, &status, 0) < 0) exit_with_error("cannot run a worker: %m");
        if (!status) return;
        if (!WIFSIGNALED(status) || WTERMSIG(status) != SIGKILL)
            exit_with_error("a worker ended with status %#x", status);
        while (get_killed_rank(rank, first_cycle) != rank->id) first_cycle++;
    }
}

static const struct test_case on_one_node[] = {TEST_CASE(test_kills_and_rejoins, 4)};
static const struct test_case on_three_nodes[] = {
    TEST_CASE(test_kills_and_rejoins, 6, .nodes = "aabbbc")};

static void run_soak(struct test_suite suite) {
    shared =
        mmap(nullptr, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    cr_assert_neq(shared, MAP_FAILED);
    setenv("FERRY_TIMEOUT_MS", "60000", false); /* which also sets the watchdog */
    assert_suite_passes(suite);
    fprintf(stderr,
            "%d kills and rejoins, %d with a discarded step; the slowest survivor resumed %" PRId64
            " ms after a kill\n",
            get_kill_count(), (int)shared->discarded_cycle_count, (int64_t)shared->max_resume_ms);
}

Test(shm, rejoins) {
    run_soak(SUITE(shm, on_one_node));
}

Test(shm, rejoins_internode) {
    run_soak(SUITE(shm, on_three_nodes));
}

Test(verbs, rejoins) {
    if (!getenv("FERRY_TEST_SOFT_ROCE")) skip_test("make soak-elastic runs it");
    run_soak(SUITE(shm, on_three_nodes));
}
