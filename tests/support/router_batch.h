/* A router's arrays with synthetic data, and a check of its results against an FP64 reference.
 * Like buffers, these may be used only while every rank is idle. */
#pragma once
#include "batch.h"

/* `router` has the shape and the options, and no pointers. */
struct router_model {
    const char *name;
    ferryRouter_t router;
    bool has_bias, has_selection_bias;
};

/* Of open models. */
enum { ROUTER_MODEL_COUNT = 10 };
extern const struct router_model router_models[ROUTER_MODEL_COUNT];

enum router_array {
    ROUTER_INPUT,
    ROUTER_WEIGHT,
    ROUTER_BIAS,
    ROUTER_SELECTION_BIAS,
    ROUTER_VALID_TOKENS,
    ROUTER_GIVEN_INDICES,
    ROUTER_INDICES,
    ROUTER_WEIGHTS,
    ROUTER_LOGITS,
    ROUTER_WORKSPACE,
    ROUTER_ARRAY_COUNT,
};

struct router_batch {
    struct rank *rank;
    ferryRouter_t router; /* validTokens and givenIndices are null until a test sets them */
    struct buffer buffers[ROUTER_ARRAY_COUNT];
    void *host_copies[ROUTER_ARRAY_COUNT];
    int64_t ambiguous_token_count; /* in the last check: their keys differ by less than rounding */
};

/* Logits have a standard deviation near 1.5. A token's input depends only on `seed`, the rank and
 * its index. */
struct router_batch *router_batch_create(struct rank *rank, const struct router_model *model,
                                         int token_count, uint64_t seed,
                                         enum memory_kind input_memory);
void router_batch_destroy(struct router_batch *batch);

/* Copies the inputs from host_copies, which a test may change, and poisons the outputs. */
void router_batch_upload(struct router_batch *batch);

/* Waits for the stream, and copies the outputs to host_copies. */
void router_batch_download(struct router_batch *batch);

/* Launches ferrySelectExperts on the rank's stream. */
ferryResult_t router_batch_select(struct router_batch *batch);

/* Returns the number of wrong tokens and guards, and reports the first. The selection is checked
 * for every token, and the logits of a large batch for a sample. */
int64_t router_batch_check(struct router_batch *batch);

/* Makes `batch` dispatch the router's input: with the router if is_fused, and otherwise with the
 * outputs of a preceding router_batch_select. */
void attach_router(struct batch *batch, const struct router_batch *router_batch, bool is_fused);

/* A hash of all of dispatch's outputs. */
uint64_t hash_dispatch_outputs(const struct batch *batch);
