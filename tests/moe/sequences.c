/* Seeded random topologies, and on each a random interleaving of several batches' calls. */
#include <stdlib.h>

#include "cases.h"

enum { BATCH_COUNT = 10, MAX_DEPTH = 3 };

enum stage { STAGE_DISPATCH, STAGE_COMBINE, STAGE_DONE };

struct sequence {
    struct rank *rank;
    struct batch *batches[BATCH_COUNT];
    enum stage stages[BATCH_COUNT];
    ferryBatch_t
        dependencies[BATCH_COUNT]; /* the split call that must finish before its next call */
    ferryBatch_t sent, finished;
    int depth;
};

static void finish_through(struct sequence *sequence, ferryBatch_t batch) {
    if (batch <= sequence->finished) return;
    CHECK_SUCCESS(finish_split_call(sequence->rank, batch));
    sequence->finished = batch;
}

static void advance_batch(struct sequence *sequence, int i, bool split) {
    struct batch *batch = sequence->batches[i];
    bool is_dispatch = sequence->stages[i]++ == STAGE_DISPATCH;
    finish_through(sequence, sequence->dependencies[i]);
    if (!split) {
        CHECK_SUCCESS(is_dispatch ? batch_dispatch(batch) : batch_combine(batch));
        return;
    }
    if (sequence->sent - sequence->finished == (uint64_t)sequence->depth)
        finish_through(sequence, sequence->finished + 1);
    CHECK_SUCCESS((is_dispatch ? send_dispatch : send_combine)(batch, &sequence->sent));
    sequence->dependencies[i] = sequence->sent;
}

static void interleave_calls(struct sequence *sequence, uint64_t *shared_state) {
    struct rank *rank = sequence->rank;
    uint64_t rank_state = hash_combine(*shared_state, rank->id);
    for (int remaining_count = 2 * BATCH_COUNT; remaining_count;) {
        int i = random_below(shared_state, BATCH_COUNT);
        if (sequence->stages[i] == STAGE_DONE) continue;
        if (!random_below(&rank_state, 8)) delay_stream(rank, 1);
        advance_batch(sequence, i, random_below(shared_state, 2));
        remaining_count--;
        if (!random_below(shared_state, 6))
            CHECK_SUCCESS(ferryBarrier(rank->group, 1, nullptr, rank->stream));
        if (!random_below(shared_state, 6)) finish_through(sequence, sequence->sent);
    }
    finish_through(sequence, sequence->sent);
}

/* Nodes are numbered by their lowest rank. */
static void randomize_nodes(struct rank *rank, uint64_t *state) {
    int max_node_count = 1 + random_below(state, rank->rank_count);
    for (int peer = 0, node_count = 0; peer < rank->rank_count; peer++) {
        rank->rank_nodes[peer] =
            random_below(state, node_count < max_node_count ? node_count + 1 : node_count);
        node_count += rank->rank_nodes[peer] == node_count;
    }
}

static void run_sequence(struct rank *rank, uint64_t *state) {
    struct sequence sequence = {rank, .depth = 1 + random_below(state, MAX_DEPTH)};
    ferryConfig_t config = {.mailboxBytes = (size_t)16 * KIB << random_below(state, 3),
                            .sms = 1 + hash_combine(*state, rank->id) % 4};
    struct workload workloads[BATCH_COUNT];
    for (int i = 0; i < BATCH_COUNT; i++) {
        struct workload workload = get_default_workload();
        workload.seed = *state;
        workload.token_count = 1 + random_below(state, 1 << random_below(state, 8));
        workload.has_uneven_tokens = random_below(state, 2);
        workload.routing = random_below(state, 4);
        workload.memory = random_below(state, MEMORY_PINNED);
        workload.sum_weights = !random_below(state, 3);
        workloads[i] = apply_layout(workload, random_below(state, LAYOUT_COUNT));
        workload_configure_split(&workloads[i], sequence.depth, &config);
    }
    randomize_nodes(rank, state);
    create_test_group(rank, config);
    for (int i = 0; i < BATCH_COUNT; i++) sequence.batches[i] = begin_batch(rank, workloads[i]);
    interleave_calls(&sequence, state);
    for (int i = 0; i < BATCH_COUNT; i++) end_batch(sequence.batches[i], ALL_ARRAYS);
    rank_destroy_group(rank);
}

static void test_random_sequences(struct rank *rank) {
    uint64_t state = hash_combine(get_test_seed(), rank->rank_count);
    for (int64_t remaining_count = get_env_count("FERRY_TEST_ROUNDS", is_on_gpu(rank) ? 2 : 6);
         remaining_count--; reset_watchdog())
        run_sequence(rank, &state);
}

static const struct test_case sequences[] = {
    TEST_CASE(test_random_sequences, 3, .ranks_per_node = 1),
    TEST_CASE(test_random_sequences, 7, .ranks_per_node = 1),
};

RUN_ON(host, sequences)
RUN_ON(cuda, sequences)
