/* Repeats batches, and compares their outputs with saved copies of the first round. */
#include "rounds.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

enum {
    AFTER_DISPATCH,
    AFTER_COMBINE,
    CHECKPOINT_COUNT,
    STRESS_INTERVAL = 16,
    STRESS_BYTES = 1 << 20
};

struct repeated_batch {
    struct batch *batch;
    bool split;
    char *copies; /* each array's initial and expected contents */
    size_t copies_bytes;
    struct verify_list verify_lists[CHECKPOINT_COUNT];
};

static struct verify_range get_buffer_range(const struct buffer *buffer) {
    size_t bytes = (buffer->prefix_bytes + array_get_bytes(&buffer->array)) / VERIFY_UNIT_BYTES *
                       VERIFY_UNIT_BYTES +
                   VERIFY_UNIT_BYTES;
    return buffer->data
               ? (struct verify_range){(char *)buffer->data - buffer->prefix_bytes, .bytes = bytes}
               : (struct verify_range){};
}

static bool is_combine_input(int id) {
    return id == EXPERT_ROWS || id == ROW_WEIGHTS;
}

static bool is_verified(const struct batch *batch, int id) {
    return batch->buffers[id].data && (id >= TOKENS_PER_RANK || is_combine_input(id));
}

static void add_range(struct verify_list *ranges, struct verify_range range) {
    ranges->items[ranges->count++] = range;
}

/* The expert rows are valid only between dispatch and combine, and the route table only until
 * combine ends. */
static void build_verify_lists(struct repeated_batch *repeated) {
    const struct batch *batch = repeated->batch;
    char *copy = repeated->copies;
    for (int id = 0; id < ARRAY_COUNT; id++) {
        if (!is_verified(batch, id)) continue;
        struct verify_range range = get_buffer_range(&batch->buffers[id]), poison = range;
        range.next_contents = copy;
        range.expected = is_combine_input(id) ? nullptr : copy + range.bytes;
        copy += 2 * range.bytes;
        add_range(&repeated->verify_lists[id >= COMBINED ? AFTER_COMBINE : AFTER_DISPATCH], range);
        if (is_combine_input(id)) add_range(&repeated->verify_lists[AFTER_COMBINE], poison);
    }
    add_range(&repeated->verify_lists[AFTER_COMBINE], get_buffer_range(&batch->table));
}

static void save_copies(const struct repeated_batch *repeated, bool is_expected_output) {
    struct rank *rank = repeated->batch->rank;
    for (const struct verify_list *ranges = repeated->verify_lists;
         ranges < repeated->verify_lists + CHECKPOINT_COUNT; ranges++)
        for (const struct verify_range *range = ranges->items;
             range < ranges->items + ranges->count; range++) {
            char *dst = is_expected_output ? range->expected : range->next_contents;
            if (dst) rank->device->copy(dst, range->data, range->bytes, rank->stream);
        }
    synchronize_ranks(rank);
}

static void prepare_batch(struct rank *rank, struct repeated_batch *repeated,
                          struct workload workload) {
    struct batch *batch = repeated->batch = begin_batch(rank, workload);
    for (int id = 0; id < ARRAY_COUNT; id++)
        if (is_verified(batch, id))
            repeated->copies_bytes += 2 * get_buffer_range(&batch->buffers[id]).bytes;
    repeated->copies = rank->device->allocate(repeated->copies_bytes, false);
    build_verify_lists(repeated);
    save_copies(repeated, false);
    run_calls(batch, repeated->split);
    save_copies(repeated, true);
    batch_check(batch, ALL_ARRAYS);
    batch_reset(batch, COUNT_OUTPUTS | DISPATCH_OUTPUTS | COMBINE_OUTPUTS);
}

static void verify_ranges(struct rank *rank, const struct verify_list *ranges,
                          struct verify_counters *counters) {
    if (is_on_gpu(rank)) {
        EXPECT(launch_verify_ranges(ranges, POISON, counters, rank->stream));
        return;
    }
    for (const struct verify_range *range = ranges->items; range < ranges->items + ranges->count;
         range++) {
        counters->mismatch_count +=
            range->expected && memcmp(range->data, range->expected, range->bytes) != 0;
        if (range->next_contents)
            memcpy(range->data, range->next_contents, range->bytes);
        else
            memset(range->data, POISON, range->bytes);
    }
    counters->pass_count++;
}

static void run_iteration(struct rank *rank, const struct repeated_batch *batches, int count,
                          struct verify_counters *counters) {
    for (const struct repeated_batch *repeated = batches; repeated < batches + count; repeated++) {
        if (repeated->batch->reference.plan.workload.calls_count)
            CHECK_SUCCESS(batch_count(repeated->batch));
        CHECK_SUCCESS(run_dispatch(repeated->batch, repeated->split));
        verify_ranges(rank, &repeated->verify_lists[AFTER_DISPATCH], counters);
        CHECK_SUCCESS(run_combine(repeated->batch, repeated->split));
        verify_ranges(rank, &repeated->verify_lists[AFTER_COMBINE], counters);
    }
}

/* Periodically, another stream saturates pinned host memory with stores. */
static void replay_iterations(struct rank *rank, const struct repeated_batch *batches, int count,
                              int64_t iteration_count, struct verify_counters *counters) {
    const struct device *device = rank->device;
    ferryStream_t stress_stream = device->stream_create();
    void *stress_buffer = device->allocate(STRESS_BYTES, true);
    synchronize_ranks(rank);
    device->capture_begin(rank->stream);
    run_iteration(rank, batches, count, counters);
    graph_t graph = device->capture_end(rank->stream);
    for (int64_t iteration = 0; iteration < iteration_count; iteration++) {
        if (iteration % STRESS_INTERVAL == 0) {
            synchronize_ranks(rank);
            CHECK_SUCCESS(ferryGroupGetAsyncError(rank->group));
            reset_watchdog();
            if (!rank->id) EXPECT(launch_store_stress(stress_buffer, STRESS_BYTES, stress_stream));
        }
        device->graph_launch(graph, rank->stream);
    }
    synchronize_ranks(rank);
    device->graph_destroy(graph);
    device->synchronize(stress_stream);
    device->stream_destroy(stress_stream);
    device->release(stress_buffer, STRESS_BYTES, true);
}

int64_t run_rounds(struct rank *rank, const struct workload_list *workloads, bool may_split,
                   int64_t round_count) {
    const struct device *device = rank->device;
    int count = workloads->count;
    int64_t iteration_count = (round_count + count - 1) / count;
    struct repeated_batch *batches = allocate_zeroed(count, sizeof *batches);
    for (int i = 0; i < count; i++) {
        batches[i].split = may_split && i % 3 == 2;
        prepare_batch(rank, &batches[i], workloads->items[i]);
    }
    set_test_context(rank, "in later rounds");
    struct verify_counters *counters = device->allocate(sizeof *counters, false), host_counters;
    device->fill(counters, 0, sizeof *counters, rank->stream);
    if (is_on_gpu(rank)) replay_iterations(rank, batches, count, iteration_count, counters);
    for (int64_t iteration = 0; !is_on_gpu(rank) && iteration < iteration_count;
         iteration++, reset_watchdog())
        run_iteration(rank, batches, count, counters);

    CHECK_SUCCESS(wait_for_result(rank, ferrySuccess));
    device->copy(&host_counters, counters, sizeof host_counters, rank->stream);
    synchronize_ranks(rank);
    EXPECT(host_counters.pass_count == (uint64_t)(CHECKPOINT_COUNT * iteration_count * count));
    if (host_counters.mismatch_count)
        report_failure("%llu outputs differ from their first round's",
                       host_counters.mismatch_count);
    device->release(counters, sizeof *counters, false);
    for (int i = 0; i < count; i++) {
        device->release(batches[i].copies, batches[i].copies_bytes, false);
        batch_destroy(batches[i].batch);
    }
    free(batches);
    return iteration_count * count;
}
