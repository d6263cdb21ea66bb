/* Calls in long sequences, in graphs, on several streams and from several threads. */

#include "cases.h"
#include "tests/support/threads.h"

/* Long enough for a call that omitted its wait to complete. */
enum { DELAY_MS = 15 };

static void test_back_to_back_calls(struct rank *rank) {
    enum { BATCH_COUNT = 100 };
    create_test_group(
        rank, (ferryConfig_t){.arenaBytes = (size_t)64 * MIB, .mailboxBytes = (size_t)32 * KIB});
    struct batch *batches[BATCH_COUNT];
    struct workload workload = get_default_workload();
    uint64_t shared_state = get_test_seed(), rank_state = hash_combine(shared_state, rank->id);
    workload.outputs = OUTPUTS_TYPICAL;
    for (int i = 0; i < BATCH_COUNT; i++, workload.seed++) {
        workload.token_count = 1 << random_below(&shared_state, 8);
        workload.has_uneven_tokens = random_below(&shared_state, 2);
        workload.routing = random_below(&shared_state, 4);
        workload.memory = random_below(&shared_state, MEMORY_SCATTERED);
        workload.calls_count = !random_below(&shared_state, 8);
        batches[i] =
            begin_batch(rank, apply_layout(workload, random_below(&shared_state, LAYOUT_COUNT)));
    }
    for (int i = 0; i < BATCH_COUNT; i++) {
        if (!random_below(&rank_state, 16)) delay_stream(rank, 1);
        run_calls(batches[i], false);
        if (!random_below(&shared_state, 8))
            CHECK_SUCCESS(ferryBarrier(rank->group, 1, nullptr, rank->stream));
    }
    for (int i = 0; i < BATCH_COUNT; i++) end_batch(batches[i], ALL_ARRAYS & ~INPUTS);
    rank_destroy_group(rank);
}

/* A signal from exactly 64 calls earlier carries the sequence number that is expected again. */
static void test_links_idle_for_sequence_wraparound(struct rank *rank) {
    create_test_group(rank, (ferryConfig_t){});
    struct workload workload = get_default_workload();
    for (int i = 0; i < 12; i++, workload.seed++) {
        workload.memory = i < 6 ? MEMORY_USER : MEMORY_ARENA;
        workload.token_count = i % 6 < 3 ? 2 : 64;
        struct batch *batch = begin_batch(rank, apply_layout(workload, i / 3));
        if (rank->id == i % rank->rank_count) delay_stream(rank, 1);
        run_calls(batch, false);
        for (int call = 2; call < 64; call++)
            CHECK_SUCCESS(ferryBarrier(rank->group, 1, nullptr, rank->stream));
        end_batch(batch, ALL_ARRAYS);
    }
    rank_destroy_group(rank);
}

/* Every run equals the reference, which is independent of timing, SM count and other tokens. */
static void test_bitwise_determinism(struct rank *rank) {
    create_test_group(rank, (ferryConfig_t){});
    struct workload workload = apply_layout(get_default_workload(), 1);
    uint64_t rank_state = hash_combine(get_test_seed(), rank->id);
    struct batch *batch = begin_batch(rank, workload);
    for (int run = 0; run < 100; run++) {
        batch->dispatch.sms = 1 + random_below(&rank_state, 9);
        batch->combine.sms = 1 + random_below(&rank_state, 9);
        if (!random_below(&rank_state, 8)) delay_stream(rank, 1);
        run_calls(batch, false);
        synchronize_ranks(rank);
        batch_check(batch, COMBINE_OUTPUTS);
        batch_reset(batch, COMBINE_OUTPUTS);
        rank_barrier(rank);
    }
    end_batch(batch, INPUTS);
    workload.token_count = 1;
    run_round_trip(rank, workload);
    rank_destroy_group(rank);
}

/* A rank may use its arrays until its call starts, and again as soon as the call ends. */
static void test_array_reuse_around_calls(struct rank *rank) {
    create_test_group(rank, (ferryConfig_t){});
    struct workload workload = get_default_workload();
    for (int i = 0; i < 8; i++, workload.seed++) {
        workload.token_count = i < 4 ? 3 : 64;
        workload.memory = i & 2 ? MEMORY_USER : MEMORY_ARENA;
        struct batch *batch = begin_batch(rank, apply_layout(workload, i % 2));
        const struct buffer *buffers = batch->buffers;
        struct buffer results = clone_buffer(batch, EXPERT_ROWS),
                      received = clone_buffer(batch, RECV_ROWS);
        int delay_ms = rank->id == i % rank->rank_count ? 3 : 0;
        copy_after_delay(rank, &buffers[EXPERT_ROWS], nullptr, 0, rank->stream);
        synchronize_ranks(rank);

        copy_after_delay(rank, &buffers[RECV_ROWS], nullptr, delay_ms, rank->stream);
        CHECK_SUCCESS(batch_dispatch(batch));
        copy_after_delay(rank, &received, &buffers[RECV_ROWS], 0, rank->stream);
        copy_after_delay(rank, &buffers[TOKENS], nullptr, 0, rank->stream);
        copy_after_delay(rank, &buffers[EXPERT_ROWS], &results, delay_ms, rank->stream);
        CHECK_SUCCESS(batch_combine(batch));
        copy_after_delay(rank, &buffers[EXPERT_ROWS], nullptr, 0, rank->stream);

        synchronize_ranks(rank);
        buffer_check(rank, &received, &batch->reference);
        buffer_destroy(rank, &results);
        buffer_destroy(rank, &received);
        end_batch(batch, DISPATCH_OUTPUTS | COMBINE_OUTPUTS);
    }
    rank_destroy_group(rank);
}

static void test_graphs_between_uncaptured_calls(struct rank *rank) {
    create_test_group(rank, (ferryConfig_t){.arenaBytes = (size_t)32 * MIB});
    struct batch *batches[LAYOUT_COUNT];
    graph_t graphs[LAYOUT_COUNT];
    struct workload workload = get_default_workload(), uncaptured = workload;
    workload.token_count = 8;
    workload.calls_count = true;
    workload.capacity = (int64_t)rank->rank_count * workload.token_count * workload.topk;
    for (int i = 0; i < LAYOUT_COUNT; i++) {
        workload.memory = i;
        batches[i] = begin_batch(rank, apply_layout(workload, i));
        graphs[i] = capture_calls(batches[i], false);
    }
    for (int round = 0; round < 6; round++, uncaptured.seed++) {
        for (int i = 0; i < LAYOUT_COUNT; i++) {
            int index = (i + round) % LAYOUT_COUNT;
            replay_with_seed(graphs[index], batches[index], uncaptured.seed * LAYOUT_COUNT + i);
        }
        uncaptured.token_count = round % 3 ? 70 : 4096;
        uncaptured.memory = round % 2 ? MEMORY_USER : MEMORY_ARENA;
        run_round_trip(rank, apply_layout(uncaptured, round / 2));
    }
    for (int i = 0; i < LAYOUT_COUNT; i++) {
        rank->device->graph_destroy(graphs[i]);
        end_batch(batches[i], ALL_ARRAYS);
    }
    rank_destroy_group(rank);
}

/* An input that one stream writes after a delay, and a snapshot of an array from another stream. */
struct stream_probe {
    struct batch *batch;
    struct buffer input_copy, snapshot;
    const struct buffer *input, *observed;
    ferryStream_t producer, observer;
};

static struct stream_probe begin_stream_probe(struct rank *rank, enum array_id input,
                                              enum array_id observed) {
    struct workload workload = get_default_workload();
    workload.calls_count = workload.bias[0] = true;
    struct batch *batch = begin_batch(rank, workload);
    struct stream_probe probe = {
        .batch = batch,
        .input_copy = clone_buffer(batch, input),
        .snapshot = clone_buffer(batch, observed),
        .input = &batch->buffers[input],
        .observed = &batch->buffers[observed],
        .producer = rank->device->stream_create(),
        .observer = rank->device->stream_create(),
    };
    copy_after_delay(rank, probe.input, nullptr, 0, rank->stream);
    copy_after_delay(rank, &probe.snapshot, nullptr, 0, rank->stream);
    synchronize_ranks(rank);
    return probe;
}

static void produce_after_delay(struct stream_probe *probe) {
    copy_after_delay(probe->batch->rank, probe->input, &probe->input_copy, DELAY_MS,
                     probe->producer);
}

static void copy_snapshot(struct stream_probe *probe) {
    copy_after_delay(probe->batch->rank, &probe->snapshot, probe->observed, 0, probe->observer);
}

static void end_stream_probe(struct stream_probe *probe, int array_sets) {
    struct rank *rank = probe->batch->rank;
    rank->device->synchronize(probe->producer);
    rank->device->synchronize(probe->observer);
    synchronize_ranks(rank);
    buffer_check(rank, &probe->snapshot, &probe->batch->reference);
    buffer_destroy(rank, &probe->input_copy);
    buffer_destroy(rank, &probe->snapshot);
    end_batch(probe->batch, array_sets);
    CHECK_SUCCESS(ferryGroupForgetStream(rank->group, probe->producer));
    CHECK_SUCCESS(ferryGroupForgetStream(rank->group, probe->observer));
    rank->device->stream_destroy(probe->producer);
    rank->device->stream_destroy(probe->observer);
}

enum call_kind {
    CALL_COUNT,
    CALL_DISPATCH,
    CALL_COMBINE,
    CALL_FINISH,
    CALL_LOCAL_BARRIER,
    CALL_COLLECTIVE_BARRIER,
    CALL_KIND_COUNT
};

static ferryResult_t call_with_events(struct batch *batch, enum call_kind call,
                                      ferryEvents_t events) {
    struct rank *rank = batch->rank;
    ferryBatch_t sent = 0;
    if (call == CALL_COMBINE) CHECK_SUCCESS(batch_dispatch(batch));
    if (call == CALL_FINISH) CHECK_SUCCESS(send_dispatch(batch, &sent));
    batch->count.events = batch->dispatch.events = batch->combine.events = events;
    switch (call) {
    case CALL_COUNT: return batch_count(batch);
    case CALL_DISPATCH: return batch_dispatch(batch);
    case CALL_COMBINE: return batch_combine(batch);
    case CALL_FINISH: return ferryFinish(rank->group, sent, &events, rank->stream);
    default:
        return ferryBarrier(rank->group, call == CALL_COLLECTIVE_BARRIER, &events, rank->stream);
    }
}

/* The snapshot holds poison if either the wait list or the completion event is ignored. */
static void test_events_of_every_call(struct rank *rank) {
    static const struct {
        const char *name;
        enum array_id input, observed;
    } calls[CALL_KIND_COUNT] = {
        {"ferryCount", INDICES, RECV_PER_EXPERT}, {"ferryDispatch", TOKENS, RECV_ROWS},
        {"ferryCombine", EXPERT_ROWS, COMBINED},  {"ferryFinish", BIAS_0, BIAS_0},
        {"a local barrier", BIAS_0, BIAS_0},      {"a collective barrier", BIAS_0, BIAS_0},
    };
    enum { WAIT_EVENT_COUNT = 3 };
    const struct device *device = rank->device;
    ferryConfig_t config = {};
    struct workload workload = get_default_workload();
    workload_configure_split(&workload, 1, &config);
    create_test_group(rank, config);
    for (enum call_kind call = 0; call < CALL_KIND_COUNT; call++) {
        ferryEvent_t early = device->event_create(), late = device->event_create();
        ferryEvent_t done = device->event_create(), waits[WAIT_EVENT_COUNT] = {early, late, early};
        struct stream_probe probe =
            begin_stream_probe(rank, calls[call].input, calls[call].observed);
        set_test_context(rank, calls[call].name);
        device->record(early, probe.producer);
        produce_after_delay(&probe);
        device->record(late, probe.producer);
        CHECK_SUCCESS(
            call_with_events(probe.batch, call, (ferryEvents_t){waits, WAIT_EVENT_COUNT, done}));
        device->wait(done, probe.observer);
        copy_snapshot(&probe);
        end_stream_probe(&probe, INPUTS);
        device->event_destroy(early);
        device->event_destroy(late);
        device->event_destroy(done);
    }
    rank_destroy_group(rank);
}

/* Only the order of the calls keeps combine from reading an unwritten route table. */
static void test_calls_on_different_streams(struct rank *rank) {
    create_test_group(rank, (ferryConfig_t){});
    struct stream_probe probe = begin_stream_probe(rank, TOKENS, COMBINED);
    struct batch *batch = probe.batch;
    produce_after_delay(&probe);
    CHECK_SUCCESS(ferryDispatch(rank->group, &batch->route, &batch->dispatch, probe.producer));
    CHECK_SUCCESS(batch_count(batch));
    CHECK_SUCCESS(ferryCombine(rank->group, &batch->route, &batch->combine, probe.observer));
    copy_snapshot(&probe);
    end_stream_probe(&probe, ALL_ARRAYS);
    rank_barrier(rank);
    CHECK_SUCCESS(
        ferryBarrier(rank->group, 1, nullptr, rank->stream)); /* must skip destroyed streams */
    rank_destroy_group(rank);
}

static void test_barrier_orders_every_stream(struct rank *rank) {
    create_test_group(rank, (ferryConfig_t){});
    for (int is_collective = 0; is_collective < 2; is_collective++) {
        struct stream_probe probe = begin_stream_probe(rank, TOKENS, TOKENS);
        struct batch *batch = probe.batch;
        CHECK_SUCCESS(ferryGroupAddStream(rank->group, probe.producer));
        CHECK_SUCCESS(ferryGroupAddStream(rank->group, probe.observer));
        CHECK_SUCCESS(batch_count(batch));
        produce_after_delay(&probe);
        CHECK_SUCCESS(ferryBarrier(rank->group, is_collective, nullptr, rank->stream));
        copy_snapshot(&probe);
        end_stream_probe(&probe, COUNT_OUTPUTS);
    }
    rank_destroy_group(rank);
}

static void test_barrier_after_streams_are_destroyed(struct rank *rank) {
    create_test_group(rank, (ferryConfig_t){});
    struct batch *batch = begin_batch(rank, get_default_workload());
    for (int i = 0; i < 20; i++) {
        ferryStream_t stream = rank->device->stream_create();
        delay_stream(rank, 1);
        CHECK_SUCCESS(ferryDispatch(rank->group, &batch->route, &batch->dispatch, stream));
        rank->device->stream_destroy(stream);
        CHECK_SUCCESS(ferryBarrier(rank->group, i % 2, nullptr, rank->stream));
    }
    end_batch(batch, DISPATCH_OUTPUTS);
    rank_destroy_group(rank);
}

/* Rank 0 writes every rank's tokens after a delay. It can address them because ranks are
 * threads. */
static void test_barrier_orders_ranks(struct rank *rank) {
    create_test_group(rank, (ferryConfig_t){});
    struct stream_probe probe = begin_stream_probe(rank, TOKENS, TOKENS), *local_probe = &probe,
                        *gathered[rank->rank_count];
    rank_allgather(rank, &local_probe, gathered, sizeof(struct stream_probe *));
    for (int peer = 0; !rank->id && peer < rank->rank_count; peer++)
        copy_after_delay(rank, gathered[peer]->input, &gathered[peer]->input_copy,
                         peer ? 0 : DELAY_MS, rank->stream);
    CHECK_SUCCESS(ferryBarrier(rank->group, 1, nullptr, rank->stream));
    copy_after_delay(rank, &probe.snapshot, probe.input, 0, rank->stream);
    end_stream_probe(&probe, INPUTS);
    rank_destroy_group(rank);
}

struct caller {
    struct batch *batch;
    ferryStream_t stream;
};

static int run_dispatch_thread(int index, void *callers) {
    struct caller *caller = (struct caller *)callers + index;
    struct batch *batch = caller->batch;
    struct rank *rank = batch->rank;
    set_test_context(rank, "on a dispatch thread");
    for (int i = 0; i < 20; i++) {
        void *block;
        CHECK_SUCCESS(ferryMemAlloc(rank->group, KIB, &block));
        CHECK_SUCCESS(ferryDispatch(rank->group, &batch->route, &batch->dispatch, caller->stream));
        CHECK_SUCCESS(ferryGroupGetAsyncError(rank->group));
        CHECK_SUCCESS(ferryMemFree(rank->group, block));
    }
    return 0;
}

/* The threads send equal batches, so that the ranks agree however their calls interleave. */
static void test_calls_from_several_threads(struct rank *rank) {
    create_test_group(rank, (ferryConfig_t){});
    struct caller callers[3];
    struct workload workload = get_default_workload();
    for (int i = 0; i < ARRAY_SIZE(callers); i++) {
        workload.memory = i % 2 ? MEMORY_USER : MEMORY_ARENA;
        callers[i].stream = rank->device->stream_create();
        callers[i].batch = begin_batch(rank, workload);
    }
    run_on_threads(ARRAY_SIZE(callers), run_dispatch_thread, callers);
    CHECK_SUCCESS(ferryBarrier(rank->group, 0, nullptr, rank->stream));
    for (int i = 0; i < ARRAY_SIZE(callers); i++) end_batch(callers[i].batch, DISPATCH_OUTPUTS);
    rank_destroy_group(rank);
    for (int i = 0; i < ARRAY_SIZE(callers); i++) rank->device->stream_destroy(callers[i].stream);
}

static const struct test_case ordering[] = {
    TEST_CASE(test_back_to_back_calls, 4),
    TEST_CASE(test_links_idle_for_sequence_wraparound, 3),
    TEST_CASE(test_bitwise_determinism, 4),
    TEST_CASE(test_array_reuse_around_calls, 3),
    TEST_CASE(test_graphs_between_uncaptured_calls, 4, .backend_mask = GPU_BACKENDS),
    TEST_CASE(test_barrier_orders_ranks, 3),
    TEST_CASE(test_events_of_every_call, 2, .backend_mask = BACKEND_cuda),
    TEST_CASE(test_calls_on_different_streams, 2, .backend_mask = BACKEND_cuda),
    TEST_CASE(test_barrier_orders_every_stream, 2, .backend_mask = BACKEND_cuda),
    TEST_CASE(test_barrier_after_streams_are_destroyed, 1, .backend_mask = BACKEND_cuda),
    TEST_CASE(test_calls_from_several_threads, 2),
};

RUN_ON(host, ordering)
RUN_ON(cuda, ordering)
RUN_ON(vector, ordering)
RUN_INTERNODE(host, ordering)
RUN_INTERNODE(cuda, ordering)
