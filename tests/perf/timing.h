/* Collective timing of operations and of a local copy. */
#pragma once
#include "eviction.h"
#include "options.h"
#include "tests/support/batch.h"

enum { BOTH_OUTPUTS = DISPATCH_OUTPUTS | COMBINE_OUTPUTS, DEFAULT_REPLAY_COUNT = 7 };

/* Many iterations of the same calls, back to back on every rank. */
struct timed_loop {
    struct rank *rank;
    struct batch **batches; /* used round-robin */
    int batch_count;
    /* An iteration calls dispatch if this has DISPATCH_OUTPUTS, and then combine if it has
     * COMBINE_OUTPUTS. With neither, an iteration is a barrier. */
    int outputs;
    int split_outputs; /* the calls that are split, as the same bits */
    int iteration_count, warmup_replay_count, replay_count;
    bool eager;
    const struct eviction_buffer *eviction; /* read before each dispatch and combine; or null */

    /* If it is set, an iteration is this function instead. */
    void (*enqueue_iteration)(void *context, int iteration);
    void *context;
};

/* A loop with no batches or calls yet. */
struct timed_loop make_timed_loop(struct rank *rank, const struct options *options,
                                  int iteration_count);

/* Microseconds per iteration on the slowest rank, without evictions: the median over the replays.
 */
double time_loop(const struct timed_loop *loop);

/* Poisons the loop's outputs, runs it once with direct launches, and waits for all ranks. */
void run_loop(const struct timed_loop *loop);

/* Bytes read plus written in a microsecond by a large copy, on all the ranks' devices together. */
double measure_copy_rate(struct rank *rank);

/* Times work on a rank's stream. */
struct event_timer {
    struct rank *rank;
    ferryEvent_t start, end;
};

struct event_timer event_timer_create(struct rank *rank);
void event_timer_destroy(struct event_timer *timer);
void event_timer_start(const struct event_timer *timer);

/* Collective. Waits until every rank is idle, and returns this rank's microseconds. */
double event_timer_stop(const struct event_timer *timer);

/* Sorts `values`. For an even `count`, returns the larger of the two middle values. */
double compute_median(double *values, int count);
