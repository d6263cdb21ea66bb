/* Times loops of operations with events, in CUDA graphs or with direct launches. */
#include "timing.h"

#include <stdlib.h>
#include <sys/param.h>

#include "tests/support/report.h"

/* A thread that fills its launch queue may block the threads that its kernels wait for. */
enum { MAX_QUEUED_ITERATIONS = 64 };

static int compare_doubles(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

double compute_median(double *values, int count) {
    qsort(values, count, sizeof *values, compare_doubles);
    return values[count / 2];
}

struct event_timer event_timer_create(struct rank *rank) {
    return (struct event_timer){rank, rank->device->event_create(), rank->device->event_create()};
}

void event_timer_destroy(struct event_timer *timer) {
    timer->rank->device->event_destroy(timer->start);
    timer->rank->device->event_destroy(timer->end);
}

void event_timer_start(const struct event_timer *timer) {
    timer->rank->device->record(timer->start, timer->rank->stream);
}

double event_timer_stop(const struct event_timer *timer) {
    timer->rank->device->record(timer->end, timer->rank->stream);
    synchronize_ranks(timer->rank);
    return timer->rank->device->get_elapsed_us(timer->start, timer->end);
}

static double get_max_over_ranks(struct rank *rank, double value) {
    double gathered[rank->rank_count];
    rank_allgather(rank, &value, gathered, sizeof value);
    for (int peer = 0; peer < rank->rank_count; peer++) value = MAX(value, gathered[peer]);
    return value;
}

/* A loop and the means to repeat it. */
struct replay {
    const struct timed_loop *loop;
    bool evicts_only;   /* omits the calls, to time the evictions of a GPU */
    double excluded_us; /* the time of the host backend's evictions */
    graph_t graph;
};

/* Host calls are synchronous, so an eviction is timed directly. It takes far longer than a call,
 * and subtracting the time of a separate loop would leave only noise. */
static void evict_before_call(struct replay *replay) {
    struct rank *rank = replay->loop->rank;
    if (rank->job->gpu_count) {
        evict_caches(replay->loop->eviction);
        return;
    }
    struct event_timer timer = event_timer_create(rank);
    event_timer_start(&timer);
    evict_caches(replay->loop->eviction);
    CHECK_SUCCESS(ferryBarrier(rank->group, 1, nullptr, rank->stream));
    rank->device->record(timer.end, rank->stream);
    replay->excluded_us += rank->device->get_elapsed_us(timer.start, timer.end);
    event_timer_destroy(&timer);
}

static void enqueue_call(struct replay *replay, struct batch *batch, int outputs) {
    const struct timed_loop *loop = replay->loop;
    if (!(loop->outputs & outputs)) return;
    if (loop->eviction) evict_before_call(replay);
    if (replay->evicts_only) return;
    ferryBatch_t sent = 0;
    batch->dispatch.split = batch->combine.split = loop->split_outputs & outputs ? &sent : nullptr;
    CHECK_SUCCESS(outputs == DISPATCH_OUTPUTS ? batch_dispatch(batch) : batch_combine(batch));
    if (sent) CHECK_SUCCESS(ferryFinish(loop->rank->group, sent, nullptr, loop->rank->stream));
    batch->dispatch.split = batch->combine.split = nullptr;
}

static void enqueue_iterations(struct replay *replay) {
    const struct timed_loop *loop = replay->loop;
    struct rank *rank = loop->rank;
    for (int i = 0; i < loop->iteration_count; i++) {
        if (loop->enqueue_iteration) {
            loop->enqueue_iteration(loop->context, i);
        } else if (loop->outputs) {
            enqueue_call(replay, loop->batches[i % loop->batch_count], DISPATCH_OUTPUTS);
            enqueue_call(replay, loop->batches[i % loop->batch_count], COMBINE_OUTPUTS);
        } else {
            CHECK_SUCCESS(ferryBarrier(rank->group, 1, nullptr, rank->stream));
        }
        if (loop->eager && (i + 1) % MAX_QUEUED_ITERATIONS == 0) rank_barrier(rank);
    }
}

/* Rank 0 gets one graph in which every rank's loop is a branch, so that all start together. */
static graph_t capture_all_ranks(struct replay *replay) {
    struct rank *rank = replay->loop->rank;
    const struct device *device = rank->device;
    ferryEvent_t local_event = device->event_create(), events[rank->rank_count];
    rank_allgather(rank, &local_event, events, sizeof(ferryEvent_t));
    if (!rank->id) {
        device->capture_begin(rank->stream);
        device->record(local_event, rank->stream);
    }
    for (int capturing_rank = 0; capturing_rank < rank->rank_count; capturing_rank++) {
        if (capturing_rank == rank->id) {
            if (rank->id) device->wait(events[0], rank->stream);
            enqueue_iterations(replay);
            if (rank->id) device->record(local_event, rank->stream);
        }
        rank_barrier(rank);
    }
    for (int peer = 1; !rank->id && peer < rank->rank_count; peer++)
        device->wait(events[peer], rank->stream);
    graph_t graph = rank->id ? nullptr : device->capture_end(rank->stream);
    rank_barrier(rank);
    device->event_destroy(local_event);
    return graph;
}

static graph_t capture_loop(struct replay *replay) {
    struct rank *rank = replay->loop->rank;
    if (!rank->job->use_processes && rank->job->gpu_count == 1) return capture_all_ranks(replay);
    rank->device->capture_begin(rank->stream);
    enqueue_iterations(replay);
    return rank->device->capture_end(rank->stream);
}

/* Returns this rank's microseconds, once every rank is idle. The driver submits a graph more slowly
 * if it is relaunched while it still runs. */
static double run_replay(struct replay *replay) {
    struct rank *rank = replay->loop->rank;
    struct event_timer timer = event_timer_create(rank);
    replay->excluded_us = 0;
    synchronize_ranks(rank);
    event_timer_start(&timer);
    if (replay->loop->eager)
        enqueue_iterations(replay);
    else if (replay->graph)
        rank->device->graph_launch(replay->graph, rank->stream);
    double time_us = event_timer_stop(&timer) - replay->excluded_us;
    event_timer_destroy(&timer);
    CHECK_SUCCESS(ferryGroupGetAsyncError(rank->group));
    return time_us;
}

static void poison_outputs(const struct timed_loop *loop) {
    for (int i = 0; i < loop->batch_count; i++) batch_reset(loop->batches[i], loop->outputs);
}

static double time_replays(struct replay replay) {
    const struct timed_loop *loop = replay.loop;
    synchronize_ranks(loop->rank);
    if (!loop->eager) replay.graph = capture_loop(&replay);
    for (int i = 0; i < loop->warmup_replay_count; i++) run_replay(&replay);
    /* The outputs that are checked afterwards must come from the timed calls. */
    synchronize_ranks(loop->rank);
    poison_outputs(loop);
    double *times_us = allocate_zeroed(loop->replay_count, sizeof *times_us);
    for (int i = 0; i < loop->replay_count; i++)
        times_us[i] = get_max_over_ranks(loop->rank, run_replay(&replay));
    if (replay.graph) loop->rank->device->graph_destroy(replay.graph);
    double median_us = compute_median(times_us, loop->replay_count);
    free(times_us);
    return median_us / loop->iteration_count;
}

struct timed_loop make_timed_loop(struct rank *rank, const struct options *options,
                                  int iteration_count) {
    return (struct timed_loop){
        .rank = rank,
        .iteration_count = iteration_count,
        .warmup_replay_count = options->warmup < 0 ? 1 : howmany(options->warmup, iteration_count),
        .replay_count = options->replay_count,
        .eager = options->eager,
    };
}

double time_loop(const struct timed_loop *loop) {
    bool evicts_on_gpu = loop->eviction && loop->outputs && loop->rank->job->gpu_count;
    double eviction_us =
        evicts_on_gpu ? time_replays((struct replay){loop, .evicts_only = true}) : 0;
    return time_replays((struct replay){.loop = loop}) - eviction_us;
}

void run_loop(const struct timed_loop *loop) {
    struct timed_loop eager_loop = *loop;
    eager_loop.eager = true;
    synchronize_ranks(loop->rank);
    poison_outputs(loop);
    run_replay(&(struct replay){.loop = &eager_loop});
}

/* Far larger than any cache. One rank copies on each GPU; host ranks divide the bytes equally. */
static size_t get_copy_bytes(const struct rank *rank) {
    if (!rank->job->gpu_count) return ((size_t)128 << 20) / rank->local_rank_count;
    return rank->is_first_on_gpu ? (size_t)1 << 30 : 0;
}

double measure_copy_rate(struct rank *rank) {
    const struct device *device = rank->device;
    size_t bytes = get_copy_bytes(rank);
    struct event_timer timer = event_timer_create(rank);
    char *memory = bytes ? device->allocate(2 * bytes, false) : nullptr;
    if (memory) device->fill(memory, POISON, 2 * bytes, rank->stream);
    double times_us[DEFAULT_REPLAY_COUNT];
    for (int i = 0; i < DEFAULT_REPLAY_COUNT; i++) {
        synchronize_ranks(rank);
        event_timer_start(&timer);
        if (memory) device->copy(memory + bytes, memory, bytes, rank->stream);
        times_us[i] = get_max_over_ranks(rank, event_timer_stop(&timer));
    }
    event_timer_destroy(&timer);
    if (memory) device->release(memory, 2 * bytes, false);
    return 2.0 * rank_sum(rank, bytes) / compute_median(times_us, DEFAULT_REPLAY_COUNT);
}
