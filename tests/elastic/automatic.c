/* Groups that mask exited and late ranks by themselves. */
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include "layer.h"

static struct layer create_automatic_layer(struct rank *rank, int timeout_ms) {
    create_test_group(rank, configure_layer((ferryConfig_t){.elasticity = ferryElasticAutomatic,
                                                            .timeoutMs = timeout_ms}));
    struct layer layer = capture_layer(rank);
    wait_for_all_ranks(rank);
    return layer;
}

static int get_short_timeout_ms(const struct rank *rank) {
    return is_on_gpu(rank) ? 300 : 1000;
}

/* The replay itself masks the ranks, and is exact without them. */
static void replay_and_expect_mask(struct layer *layer, int graph, uint64_t mask) {
    struct rank *rank = layer->batches[graph]->rank;
    batch_reset(layer->batches[graph], ALL_ARRAYS);
    rank->device->graph_launch(layer->graphs[graph], rank->stream);
    EXPECT_ERROR(wait_for_result(rank, ferrySuccess), ferryMaskChanged, "mask");
    EXPECT(read_mask(rank) == mask);
    rank_query_nodes(rank);
    rank_barrier(rank);
    check_for_current_mask(layer->batches[graph], DISPATCH_OUTPUTS);
    replay_layer(layer);
}

static void finish_test(struct rank *rank, struct layer *layer) {
    destroy_layer(layer);
    rank_destroy_group(rank);
}

static void test_killed_ranks_are_masked(struct rank *rank) {
    struct layer layer = create_automatic_layer(rank, 0);
    for (int killed_rank = 0; killed_rank < 3; killed_rank++) {
        if (rank->id == killed_rank) raise(SIGKILL);
        replay_and_expect_mask(&layer, 1 + killed_rank, (2ull << killed_rank) - 1);
        rank_barrier(rank);
        usleep(20000); /* until the barrier has released every rank */
    }
    finish_test(rank, &layer);
}

/* The first exit is detected within 60 ms, so the second falls before, into or after the change. */
static void test_second_rank_dies_during_the_change(struct rank *rank) {
    struct layer layer = create_automatic_layer(rank, 0);
    uint64_t state = hash_combine(get_test_seed(), rank->rank_count);
    usleep(20000); /* until the barrier has released every rank */
    if (rank->id == 0) raise(SIGKILL);
    if (rank->id == 3) schedule_sigkill(random_below(&state, 80000));
    for (int call = 0; call < 100; call++, usleep(2000)) {
        ferryResult_t result = ferryBarrier(rank->group, true, nullptr, rank->stream);
        if (result != ferryMaskChanged) CHECK_SUCCESS(result);
    }
    apply_mask(rank, 1 | 8);
    replay_layer(&layer);
    finish_test(rank, &layer);
}

/* Rank 1 misses a split call. It learns that it is masked, and returns as vLLM's retry has it. */
static void test_late_rank_is_masked_and_returns(struct rank *rank) {
    struct layer layer = create_automatic_layer(rank, get_short_timeout_ms(rank));
    if (rank->id != 1) replay_and_expect_mask(&layer, 3, 2);
    wait_for_all_ranks(rank);
    if (rank->id == 1) {
        rank->device->graph_launch(layer.graphs[1], rank->stream);
        EXPECT_ERROR(wait_for_result(rank, ferrySuccess), ferryRemoteError, "has been masked");
        EXPECT(read_mask(rank) == 2);
    }
    wait_for_all_ranks(rank);
    CHECK_SUCCESS(set_mask(rank, 0));
    apply_mask(rank, 0);
    replay_layer(&layer);
    finish_test(rank, &layer);
}

/* Rank 2 makes no call until the others have masked rank 0, which they can do only with its vote.
 */
static void test_idle_rank_votes_and_joins_the_call(struct rank *rank) {
    struct layer layer = create_automatic_layer(rank, 0);
    usleep(20000); /* until the barrier has released every rank */
    if (!rank->id) raise(SIGKILL);
    if (rank->id == 2) wait_for_mask(rank, 1);
    EXPECT_ERROR(ferryBarrier(rank->group, true, nullptr, rank->stream), ferryMaskChanged, "mask");
    rank_query_nodes(rank);
    EXPECT(read_mask(rank) == 1);
    replay_layer(&layer);
    finish_test(rank, &layer);
}

static void test_argument_mismatch_stays_fatal(struct rank *rank) {
    struct layer layer = create_automatic_layer(rank, 0);
    EXPECT_ERROR(
        wait_for_result(rank, rank->id ? batch_dispatch(layer.batches[0])
                                       : ferryBarrier(rank->group, true, nullptr, rank->stream)),
        ferryInvalidUsage, "operation");
    EXPECT(!read_mask(rank));
    wait_for_all_ranks(rank);
    finish_test(rank, &layer);
}

/* Stops the process in the middle of sending: at its first read of a later row. */
static struct {
    char *base;
    size_t bytes;
} protected_rows;

static void stop_at_fault(int) {
    raise(SIGSTOP);
    /* NOLINTNEXTLINE(bugprone-signal-handler): on Linux it is a plain system call */
    mprotect(protected_rows.base, protected_rows.bytes, PROT_READ | PROT_WRITE);
}

static void protect_later_rows(const struct batch *batch) {
    size_t page_bytes = sysconf(_SC_PAGESIZE);
    char *rows = (char *)batch->combine.rows + page_bytes;
    protected_rows.base = rows + -(uintptr_t)rows % page_bytes;
    protected_rows.bytes = page_bytes;
    signal(SIGSEGV, stop_at_fault);
    mprotect(protected_rows.base, protected_rows.bytes, PROT_NONE);
}

/* Rank 0 continues its combine while rows wait in its ring, which rank 1 has taken over. */
static void test_late_writes_damage_nothing(struct rank *rank) {
    struct layer layer = create_automatic_layer(rank, get_short_timeout_ms(rank));
    struct batch *batch = layer.batches[2];
    pid_t process_id = getpid(), process_ids[FERRY_MAX_RANKS];
    rank_allgather(rank, &process_id, process_ids, sizeof process_id);
    ferryBatch_t sent;
    CHECK_SUCCESS(batch_dispatch(batch));
    rank_barrier(rank);
    if (!rank->id) {
        protect_later_rows(batch);
        EXPECT_ERROR(send_combine(batch, &sent), ferryRemoteError, "masked");
        wait_for_all_ranks(rank);
    } else {
        EXPECT_ERROR(run_combine(batch, true), ferryMaskChanged, "mask");
        expect_invalidated(batch, COMBINED); /* the send launches had released their rows */
        rank_query_nodes(rank);
        batch_reseed(batch, 77);
        CHECK_SUCCESS(batch_dispatch(batch));
        CHECK_SUCCESS(send_combine(batch, &sent));
        rank_barrier(rank);
        if (rank->id == 1) kill(process_ids[0], SIGCONT);
        wait_for_all_ranks(rank);
        CHECK_SUCCESS(finish_split_call(rank, sent));
        batch_check(batch, COMBINE_OUTPUTS);
        replay_layer(&layer);
    }
    rank->masked_count = 0;
    finish_test(rank, &layer);
}

static const struct test_case automatic[] = {
    TEST_CASE(test_late_rank_is_masked_and_returns, 3),
    TEST_CASE(test_late_rank_is_masked_and_returns, 4, .nodes = "abab"),
    TEST_CASE(test_argument_mismatch_stays_fatal, 2),
};

static const struct test_case failures[] = {
    TEST_CASE(test_killed_ranks_are_masked, 4, .allows_sigkill = true),
    TEST_CASE(test_killed_ranks_are_masked, 6, .nodes = "abcacc", .allows_sigkill = true),
    TEST_CASE(test_second_rank_dies_during_the_change, 5, .nodes = "aabbb", .allows_sigkill = true),
    TEST_CASE(test_idle_rank_votes_and_joins_the_call, 4, .nodes = "aabb", .allows_sigkill = true),
    TEST_CASE(test_late_writes_damage_nothing, 3),
};

RUN_ON(host, automatic)
RUN_ON(cuda, automatic)
RUN_ON(shm, failures)
