/* Combine's readiness counters, with a producer that writes the rows while the call runs. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "cases.h"
#include "kernels.h"
#include "util/clock.h"

enum { READY_VALUE = 3, BATCH_COUNT = 3, BATCH_DELAY_MS = 2 };

/* Stands for a GEMM on another stream. The batch's rows are poison until it writes them. */
struct producer {
    struct batch *batch;
    struct buffer rows, counters, final_counters;
    int block_rows, blocks_per_segment;
    ferryStream_t stream;
};

static void write_initial_counter(struct reference *, int64_t row, void *out) {
    *(uint32_t *)out = row % READY_VALUE;
}

static void write_final_counter(struct reference *, int64_t row, void *out) {
    *(uint32_t *)out = READY_VALUE + row % 2;
}

static struct buffer create_counters(struct batch *batch, int count, row_writer *writer) {
    struct array array = {"readyCounters", count, 4, 4, 4, .write_initial = writer};
    struct buffer buffer = buffer_create(batch->rank, array, MEMORY_KIND_USER, false);
    buffer_reset(batch->rank, &buffer, &batch->reference);
    return buffer;
}

static struct producer create_producer(struct batch *batch, int block_rows) {
    struct rank *rank = batch->rank;
    const struct plan *plan = &batch->reference.plan;
    struct producer producer = {batch, clone_buffer(batch, EXPERT_ROWS),
                                .block_rows = block_rows ? block_rows : MAX(plan->capacity, 1),
                                .stream = rank->device->stream_create()};
    producer.blocks_per_segment = howmany(plan->capacity, producer.block_rows);
    int count = producer.blocks_per_segment * (plan->workload.strided ? plan->segment_count : 1);
    producer.counters = create_counters(batch, count, write_initial_counter);
    producer.final_counters = create_counters(batch, count, write_final_counter);
    copy_after_delay(rank, &batch->buffers[EXPERT_ROWS], nullptr, 0, rank->stream);
    batch->combine.readyCounters = producer.counters.data;
    batch->combine.readyValue = READY_VALUE;
    batch->combine.readyBlockRows = block_rows;
    synchronize_ranks(rank);
    return producer;
}

static void destroy_producer(struct producer *producer) {
    struct rank *rank = producer->batch->rank;
    rank->device->synchronize(producer->stream);
    synchronize_ranks(rank);
    rank->device->stream_destroy(producer->stream);
    buffer_destroy(rank, &producer->rows);
    buffer_destroy(rank, &producer->counters);
    buffer_destroy(rank, &producer->final_counters);
}

static void produce_block(const struct producer *producer, int block, int delay_ms) {
    const struct batch *batch = producer->batch;
    int64_t capacity = batch->route.capacity,
            first_row = (int64_t)(block % producer->blocks_per_segment) * producer->block_rows;
    size_t row_bytes = producer->rows.array.row_bytes,
           offset = (block / producer->blocks_per_segment * capacity + first_row) * row_bytes,
           bytes = MIN(producer->block_rows, capacity - first_row) * row_bytes;
    char *dst = (char *)batch->buffers[EXPERT_ROWS].data + offset,
         *src = (char *)producer->rows.data + offset;
    uint32_t *counter = (uint32_t *)producer->counters.data + block,
             *final_counter = (uint32_t *)producer->final_counters.data + block;
    if (is_on_gpu(batch->rank)) {
        EXPECT(launch_delayed_copy(dst, src, 0, bytes, delay_ms, producer->stream));
        EXPECT(launch_delayed_copy(counter, final_counter, 0, 4, 0, producer->stream));
        return;
    }
    if (delay_ms) usleep(delay_ms * 1000);
    memcpy(dst, src, bytes);
    __atomic_store_n(counter, *final_counter, __ATOMIC_RELEASE);
}

/* In batches of interleaved blocks, each from its last block down. */
static void *produce_all_blocks(void *argument) {
    const struct producer *producer = argument;
    for (int i = 0; i < BATCH_COUNT; i++)
        for (int block = producer->counters.array.row_count - 1 - i, delay_ms = BATCH_DELAY_MS;
             block >= 0; block -= BATCH_COUNT, delay_ms = 0)
            produce_block(producer, block, delay_ms);
    return nullptr;
}

/* A host call returns only when it is complete, so the producer then needs a thread. */
static void combine_during(struct producer *producer, void *produce(void *), bool split) {
    bool has_thread = !is_on_gpu(producer->batch->rank);
    pthread_t thread = {};
    if (has_thread && pthread_create(&thread, nullptr, produce, producer))
        exit_with_error("cannot create the producer's thread");
    if (!has_thread) produce(producer);
    CHECK_SUCCESS(run_combine(producer->batch, split));
    if (has_thread) pthread_join(thread, nullptr);
}

static void run_overlapped_workloads(struct rank *rank, ferryConfig_t config) {
    bool split = config.splitDepth;
    create_test_group(rank, config);
    for (int i = 0; i < 2 * LAYOUT_COUNT; i++) {
        struct workload workload = apply_layout(get_default_workload(), i);
        workload.seed += i;
        workload.token_count = i % 3 ? 6 : 64;
        workload.hidden = i % 3 == 1 ? 2304 : 256;
        workload.expert_count = 12;
        workload.memory = i < LAYOUT_COUNT ? MEMORY_ARENA : MEMORY_USER;
        workload.combine_quantize = i % 5 == 1 ? ferryQuantizeFp8 : ferryQuantizeNone;
        if (i % 4 == 3) workload.weighting = ferryGivenWeights;
        workload.single_reduction = i == 5;
        workload.is_combine_split = split;
        struct batch *batch = begin_batch(rank, workload);
        CHECK_SUCCESS(batch_dispatch(batch));
        synchronize_ranks(rank);
        struct producer producer = create_producer(batch, i / 2 == 1 ? 0 : 7);
        batch->combine.sms = i % 2;
        combine_during(&producer, produce_all_blocks, split);
        destroy_producer(&producer);
        end_batch(batch, COMBINE_OUTPUTS);
    }
    rank_destroy_group(rank);
}

static void test_combine_waits_for_its_rows(struct rank *rank) {
    run_overlapped_workloads(rank, (ferryConfig_t){.sms = 2, .mailboxBytes = (size_t)16 * KIB});
    ferryConfig_t config = {
        .sms = 2, .splitDepth = 1, .splitTokens = 64, .splitTopk = 4, .splitRowBytes = 4608};
    run_overlapped_workloads(rank, config);
    config.elasticity = ferryElasticManual;
    run_overlapped_workloads(rank, config);
}

static void test_rows_that_are_never_ready(struct rank *rank) {
    create_test_group(rank, (ferryConfig_t){.timeoutMs = 1000});
    struct batch *batch = begin_batch(rank, apply_layout(get_default_workload(), 3));
    CHECK_SUCCESS(wait_for_result(rank, batch_dispatch(batch)));
    struct producer producer = create_producer(batch, 0);
    EXPECT_ERROR(wait_for_result(rank, batch_combine(batch)), ferryTimeout, "args.readyCounters");
    expect_invalidated(batch, COMBINED);
    destroy_producer(&producer);
    batch_destroy(batch);
    rank_destroy_group(rank);
}

static void test_invalid_readiness_arguments(struct rank *rank) {
    create_test_group(rank, (ferryConfig_t){});
    struct batch *batch = begin_batch(rank, apply_layout(get_default_workload(), 1));
    CHECK_SUCCESS(wait_for_result(rank, batch_dispatch(batch)));
    struct producer producer = create_producer(batch, 8);
    struct batch changed = *batch;
    changed.combine.readyBlockRows = 0;
    EXPECT_ERROR(batch_combine(&changed), ferryInvalidArgument, "args.readyBlockRows is 0");
    changed.combine.readyValue = 0;
    EXPECT_ERROR(batch_combine(&changed), ferryInvalidArgument, "need args.readyValue");
    changed.combine = batch->combine;
    changed.combine.readyCounters = nullptr;
    EXPECT_ERROR(batch_combine(&changed), ferryInvalidArgument, "args.readyCounters is NULL");
    changed.combine.readyValue = changed.combine.readyBlockRows = 0;
    EXPECT_ERROR(wait_for_result(rank, batch_combine(rank->id ? batch : &changed)),
                 ferryInvalidUsage, "readyValue");
    destroy_producer(&producer);
    batch_destroy(batch);
    rank_destroy_group(rank);
}

static const struct test_case ready_rows[] = {
    TEST_CASE(test_combine_waits_for_its_rows, 4),
    TEST_CASE(test_rows_that_are_never_ready, 1),
    TEST_CASE(test_invalid_readiness_arguments, 2),
};

RUN_ON(host, ready_rows)
RUN_ON(cuda, ready_rows)
RUN_INTERNODE(host, ready_rows)
RUN_INTERNODE(cuda, ready_rows)

/* Withholds expert 0 until the call waits for it. By then the other rows must have been sent, so
 * they are overwritten. ThreadSanitizer does not see that order, which a relaxed counter gives. */
#ifndef __SANITIZE_THREAD__
static void *produce_first_expert_last(void *argument) {
    const struct producer *producer = argument;
    struct rank *rank = producer->batch->rank;
    for (int64_t deadline_ms = get_time_ms() + 10000;
         !rank_get_counters(rank, rank->id).waitedNs && get_time_ms() < deadline_ms;)
        usleep(1000);
    const struct buffer *rows = &producer->batch->buffers[EXPERT_ROWS];
    memset(rows->data, POISON, array_get_bytes(&rows->array));
    produce_block(producer, 0, 0);
    return nullptr;
}

static void test_ready_rows_pass_earlier_rows(struct rank *rank) {
    struct workload workload = apply_layout(get_default_workload(), 3);
    workload.token_count = 30;
    workload.topk = 1;
    workload.expert_count = 3;
    create_test_group(rank, (ferryConfig_t){});
    struct batch *batch = begin_batch(rank, workload);
    CHECK_SUCCESS(batch_dispatch(batch));
    struct producer producer = create_producer(batch, 0);
    for (int expert = 1; expert < workload.expert_count; expert++)
        produce_block(&producer, expert, 0);
    combine_during(&producer, produce_first_expert_last, false);
    destroy_producer(&producer);
    end_batch(batch, COMBINE_OUTPUTS);
    rank_destroy_group(rank);
}

static const struct test_case ready_order[] = {TEST_CASE(test_ready_rows_pass_earlier_rows, 1)};

RUN_ON(host, ready_order)
#endif
