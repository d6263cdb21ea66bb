/* See router_batch.h. */
#include "router_batch.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "reference_math.h"
#include "report.h"
#include "router_reference.h"

#define SHAPE(hidden_size, expert_count, k) \
    .hidden = hidden_size, .experts = expert_count, .topk = k
#define BIASED(function, factor, ...)                                      \
    {__VA_ARGS__, .scoring = function, .renormalize = 1, .scale = factor}, \
        .has_selection_bias = true

const struct router_model router_models[] = {
    {"deepseek-v3", BIASED(ferrySigmoid, 2.5f, SHAPE(7168, 256, 8), .groups = 8, .topkGroups = 4)},
    {"deepseek-v4-flash", BIASED(ferrySqrtSoftplus, 1.5f, SHAPE(4096, 256, 6))},
    {"deepseek-v4-pro", BIASED(ferrySqrtSoftplus, 2.5f, SHAPE(7168, 384, 6))},
    {"glm-5", BIASED(ferrySigmoid, 2.5f, SHAPE(6144, 256, 8))},
    {"kimi-k2", BIASED(ferrySigmoid, 2.827f, SHAPE(7168, 384, 8))},
    {"minimax-m2", BIASED(ferrySigmoid, 1, SHAPE(3072, 256, 8))},
    {"qwen3", .router = {SHAPE(2048, 128, 8), .renormalize = 1}},
    {"qwen3.5", .router = {SHAPE(2048, 256, 8), .renormalize = 1}},
    {"gpt-oss", {SHAPE(2880, 128, 4), .biasInDataType = 1, .renormalize = 1}, .has_bias = true},
    {"llama-4", .router = {SHAPE(5120, 16, 1), .scoring = ferrySigmoid}},
};

static ferryDataType_t get_array_type(const ferryRouter_t *router, enum router_array id) {
    bool has_data_type = id <= ROUTER_WEIGHT || (id == ROUTER_BIAS && router->biasInDataType) ||
                         (id == ROUTER_SELECTION_BIAS && router->selectionBiasInDataType);
    return has_data_type ? router->dataType : ferryFloat32;
}

static void create_array(struct router_batch *batch, enum router_array id, const char *name,
                         int64_t row_count, size_t column_count, enum memory_kind memory_kind) {
    bool has_indices = id == ROUTER_INDICES || id == ROUTER_GIVEN_INDICES;
    size_t element_bytes = has_indices && batch->router.indexType == ferryInt64
                               ? sizeof(int64_t)
                               : get_row_byte_count(get_array_type(&batch->router, id), 1);
    bool has_rows = (id <= ROUTER_WEIGHT && batch->router.hidden) || id == ROUTER_WORKSPACE;
    struct array array = {name, row_count, column_count * element_bytes, element_bytes,
                          .alignment = has_rows ? 16 : element_bytes};
    batch->buffers[id] = buffer_create(batch->rank, array, memory_kind, !has_rows);
    batch->host_copies[id] =
        allocate_zeroed(id == ROUTER_WORKSPACE ? 0 : array_get_bytes(&array), 1);
}

static void generate_uniform(struct router_batch *batch, enum router_array id, uint64_t seed,
                             float bound) {
    const struct array *array = &batch->buffers[id].array;
    int count = (int)(array->row_bytes / array->element_bytes);
    float *values = allocate_zeroed(count, sizeof *values);
    for (int64_t row = 0; row < array->row_count; row++) {
        uint64_t state = hash_combine(hash_combine(seed, id), row);
        for (int i = 0; i < count; i++)
            values[i] = bound * ((float)random_below(&state, 1 << 24) / (1 << 23) - 1);
        reference_narrow(get_array_type(&batch->router, id), values,
                         (char *)batch->host_copies[id] + row * array->row_bytes, count);
    }
    free(values);
}

struct router_batch *router_batch_create(struct rank *rank, const struct router_model *model,
                                         int token_count, uint64_t seed,
                                         enum memory_kind input_memory) {
    struct router_batch *batch = allocate_zeroed(1, sizeof *batch);
    ferryRouter_t *router = &batch->router;
    batch->rank = rank;
    *router = model->router;
    router->size = sizeof *router;
    router->tokens = token_count;
    CHECK_SUCCESS(ferryRouterGetWorkspaceBytes(router, &router->workspaceBytes));
    int expert_count = router->experts, hidden = router->hidden;
    const enum memory_kind user = MEMORY_KIND_USER;
    create_array(batch, ROUTER_INPUT, "input", token_count, hidden ? hidden : expert_count,
                 input_memory);
    create_array(batch, ROUTER_WEIGHT, "weight", expert_count, hidden, input_memory);
    create_array(batch, ROUTER_BIAS, "bias", model->has_bias, expert_count, user);
    create_array(batch, ROUTER_SELECTION_BIAS, "selectionBias", model->has_selection_bias,
                 expert_count, user);
    create_array(batch, ROUTER_VALID_TOKENS, "validTokens", 1, 1, user);
    create_array(batch, ROUTER_GIVEN_INDICES, "givenIndices", token_count, router->topk, user);
    create_array(batch, ROUTER_INDICES, "indices", token_count, router->topk, user);
    create_array(batch, ROUTER_WEIGHTS, "weights", token_count, router->topk, user);
    create_array(batch, ROUTER_LOGITS, "logits", token_count, expert_count, user);
    create_array(batch, ROUTER_WORKSPACE, "workspace", (int64_t)router->workspaceBytes / 4, 1,
                 user);
    router->input = batch->buffers[ROUTER_INPUT].data;
    router->weight = batch->buffers[ROUTER_WEIGHT].data;
    router->bias = batch->buffers[ROUTER_BIAS].data;
    router->selectionBias = batch->buffers[ROUTER_SELECTION_BIAS].data;
    router->indices = batch->buffers[ROUTER_INDICES].data;
    router->weights = batch->buffers[ROUTER_WEIGHTS].data;
    router->logits = batch->buffers[ROUTER_LOGITS].data;
    router->workspace = batch->buffers[ROUTER_WORKSPACE].data;

    generate_uniform(batch, ROUTER_INPUT, hash_combine(seed, rank->id), 2.6f);
    generate_uniform(batch, ROUTER_WEIGHT, seed, sqrtf(3.0f / MAX(hidden, 1)));
    generate_uniform(batch, ROUTER_BIAS, seed, 1);
    generate_uniform(batch, ROUTER_SELECTION_BIAS, seed,
                     router->scoring == ferrySoftmax ? 1.0f / expert_count : 0.1f);
    for (int id = 0; id < ROUTER_ARRAY_COUNT; id++)
        buffer_reset(rank, &batch->buffers[id], nullptr);
    router_batch_upload(batch);
    return batch;
}

void router_batch_destroy(struct router_batch *batch) {
    for (int id = 0; id < ROUTER_ARRAY_COUNT; id++) {
        buffer_destroy(batch->rank, &batch->buffers[id]);
        free(batch->host_copies[id]);
    }
    free(batch);
}

static void copy_array(struct rank *rank, void *dst_ptr, const void *src_ptr,
                       const struct buffer *buffer) {
    if (buffer->data)
        rank->device->copy(dst_ptr, src_ptr, array_get_bytes(&buffer->array), rank->stream);
    rank->device->synchronize(rank->stream);
}

void router_batch_upload(struct router_batch *batch) {
    for (int id = 0; id < ROUTER_WORKSPACE; id++) {
        const struct buffer *buffer = &batch->buffers[id];
        if (id < ROUTER_INDICES)
            copy_array(batch->rank, buffer->data, batch->host_copies[id], buffer);
        else
            buffer_reset(batch->rank, buffer, nullptr);
    }
}

void router_batch_download(struct router_batch *batch) {
    for (int id = ROUTER_INDICES; id <= ROUTER_LOGITS; id++)
        copy_array(batch->rank, batch->host_copies[id], batch->buffers[id].data,
                   &batch->buffers[id]);
}

ferryResult_t router_batch_select(struct router_batch *batch) {
    return ferrySelectExperts(batch->rank->device->backend, &batch->router, batch->rank->stream);
}

static float *widen_array(const struct router_batch *batch, enum router_array id) {
    const struct array *array = &batch->buffers[id].array;
    size_t column_count = array->row_bytes / array->element_bytes;
    float *values = allocate_zeroed(MAX(array->row_count, 1) * column_count, sizeof *values);
    for (int64_t row = 0; row < array->row_count; row++)
        reference_widen(get_array_type(&batch->router, id),
                        (const char *)batch->host_copies[id] + row * array->row_bytes,
                        values + row * column_count, (int)column_count);
    return values;
}

static int64_t load_index(const struct router_batch *batch, enum router_array id, size_t entry) {
    return batch->router.indexType == ferryInt32 ? ((const int32_t *)batch->host_copies[id])[entry]
                                                 : ((const int64_t *)batch->host_copies[id])[entry];
}

struct router_check {
    struct router_batch *batch;
    float *inputs[ROUTER_VALID_TOKENS];
    int64_t mismatch_count;
};

static void record_mismatch(struct router_check *check, const char *name, size_t token, int column,
                            double actual, double expected) {
    if (!check->mismatch_count++)
        report_failure("the router's %s[%zu][%d] is %.9g; expected %.9g", name, token, column,
                       actual, expected);
}

static void check_logits(struct router_check *check, size_t token, const float *logits) {
    const ferryRouter_t *router = &check->batch->router;
    size_t hidden = router->hidden;
    for (int expert = 0; expert < router->experts; expert++) {
        double sum = hidden ? 0 : check->inputs[ROUTER_INPUT][token * router->experts + expert];
        double magnitude = 0;
        for (size_t i = 0; i < hidden; i++) {
            double product = (double)check->inputs[ROUTER_INPUT][token * hidden + i] *
                             check->inputs[ROUTER_WEIGHT][expert * hidden + i];
            sum += product, magnitude += fabs(product);
        }
        sum += check->inputs[ROUTER_BIAS][expert];
        bool is_close = fabs(logits[expert] - sum) <= 0x1p-16 * magnitude + 0x1p-23 * fabs(sum);
        if (!(isnan(sum) ? isnan(logits[expert]) : isinf(sum) ? logits[expert] == sum : is_close))
            record_mismatch(check, "logits", token, expert, logits[expert], sum);
    }
}

/* The reference starts from the router's logits, so only the scores' rounding remains. */
static void check_selection(struct router_check *check, size_t token, const float *logits) {
    struct router_batch *batch = check->batch;
    const ferryRouter_t *router = &batch->router;
    double scores[router->experts], weights[FERRY_MAX_TOPK];
    struct reference_selection expected = reference_select(
        router, logits, router->selectionBias ? check->inputs[ROUTER_SELECTION_BIAS] : nullptr,
        scores);
    bool is_ambiguous = !router->givenIndices && expected.min_margin < 1e-6;
    batch->ambiguous_token_count += is_ambiguous;
    for (int k = 0; k < router->topk && (is_ambiguous || router->givenIndices); k++)
        expected.indices[k] = load_index(
            batch, is_ambiguous ? ROUTER_INDICES : ROUTER_GIVEN_INDICES, token * router->topk + k);
    reference_compute_weights(router, scores, expected.indices, weights);
    const int32_t *valid_token_count = batch->host_copies[ROUTER_VALID_TOKENS];
    bool is_excluded = router->validTokens && (int64_t)token >= *valid_token_count;
    for (int expert = 0; expert < router->experts; expert++) is_excluded |= isnan(logits[expert]);
    for (int k = 0; k < router->topk; k++) is_excluded |= isnan(weights[k]);
    for (int k = 0; k < router->topk; k++) {
        size_t entry = token * router->topk + k;
        int64_t index = load_index(batch, ROUTER_INDICES, entry);
        int64_t expected_index = is_excluded ? -1 : expected.indices[k];
        double weight = ((const float *)batch->host_copies[ROUTER_WEIGHTS])[entry];
        double expected_weight = is_excluded ? 0 : weights[k];
        if (index != expected_index)
            record_mismatch(check, "indices", token, k, (double)index, (double)expected_index);
        else if (weight != expected_weight &&
                 !(fabs(weight - expected_weight) <= 4e-6 * fabs(expected_weight) + 1e-17))
            record_mismatch(check, "weights", token, k, weight, expected_weight);
    }
}

/* If the checked call returned no logits, another call writes them. */
static void download_with_logits(struct router_batch *batch) {
    router_batch_download(batch);
    if (batch->router.logits) return;
    const struct buffer *logits = &batch->buffers[ROUTER_LOGITS];
    batch->router.logits = logits->data;
    CHECK_SUCCESS(router_batch_select(batch));
    batch->router.logits = nullptr;
    copy_array(batch->rank, batch->host_copies[ROUTER_LOGITS], logits->data, logits);
}

int64_t router_batch_check(struct router_batch *batch) {
    const int64_t max_product_count = 1 << 27;
    const ferryRouter_t *router = &batch->router;
    download_with_logits(batch);
    struct router_check check = {.batch = batch};
    for (int id = 0; id < ARRAY_SIZE(check.inputs); id++) check.inputs[id] = widen_array(batch, id);
    int64_t product_count = (int64_t)router->tokens * router->experts * router->hidden;
    int64_t sample_stride = product_count / max_product_count | 1; /* odd, to cover a tile's rows */
    batch->ambiguous_token_count = 0;
    for (int64_t token = 0; token < router->tokens; token++) {
        const float *logits = (float *)batch->host_copies[ROUTER_LOGITS] + token * router->experts;
        if (token % sample_stride == 0) check_logits(&check, token, logits);
        check_selection(&check, token, logits);
    }
    for (int id = 0; id < ARRAY_SIZE(check.inputs); id++) free(check.inputs[id]);
    for (int id = ROUTER_INDICES; id < ROUTER_ARRAY_COUNT; id++)
        check.mismatch_count += buffer_check(batch->rank, &batch->buffers[id], nullptr);
    return check.mismatch_count;
}

void attach_router(struct batch *batch, const struct router_batch *router_batch, bool is_fused) {
    const ferryRouter_t *router = &router_batch->router;
    batch->dispatch.tokens = router->input;
    batch->dispatch.router = is_fused ? router : nullptr;
    batch->dispatch.indices = is_fused ? nullptr : router->indices;
    batch->dispatch.weights = is_fused ? nullptr : router->weights;
}

uint64_t hash_dispatch_outputs(const struct batch *batch) {
    uint64_t hash = 0;
    for (int id = RECV_ROWS; id < COMBINED; id++) {
        const struct buffer *buffer = &batch->buffers[id];
        size_t word_count = buffer->data ? howmany(array_get_bytes(&buffer->array), 8) : 0;
        uint64_t *words = allocate_zeroed(word_count, sizeof *words);
        copy_array(batch->rank, words, buffer->data, buffer);
        for (size_t i = 0; i < word_count; i++) hash = hash_combine(hash, words[i]);
        free(words);
    }
    return hash;
}
