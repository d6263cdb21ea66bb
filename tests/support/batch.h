/* One rank's arrays for a workload, with the arguments that pass them to Ferry. Like buffers,
 * batches may be created, reset, checked and destroyed only while every rank is idle. */
#pragma once
#include "buffer.h"

/* Bits of an `array_sets` mask. */
enum {
    INPUTS = 1,
    COUNT_OUTPUTS = 2,
    DISPATCH_OUTPUTS = 4,
    COMBINE_OUTPUTS = 8,
    ALL_ARRAYS = 15,
};

struct batch {
    struct rank *rank;
    struct reference reference;
    struct buffer buffers[ARRAY_COUNT], table;
    ferryRoute_t route;
    ferryCountArgs_t count;
    ferryDispatchArgs_t dispatch;
    ferryCombineArgs_t combine;
};

/* The arena size that the batch requires. */
size_t batch_get_arena_bytes(const struct rank *rank, const struct workload *workload);

/* Inputs are filled in and outputs poisoned. */
struct batch *batch_create(struct rank *rank, const struct workload *workload);
void batch_destroy(struct batch *batch);

void batch_reset(struct batch *batch, int array_sets);

/* Regenerates routing and data in the same memory. The workload must have a fixed token count and
 * capacity. */
void batch_reseed(struct batch *batch, uint64_t seed);

/* Returns the number of mismatched elements, and reports the first in each array. */
int64_t batch_check(struct batch *batch, int array_sets);

/* These launch on the rank's stream. */
ferryResult_t batch_count(struct batch *batch);
ferryResult_t batch_dispatch(struct batch *batch);
ferryResult_t batch_combine(struct batch *batch);
