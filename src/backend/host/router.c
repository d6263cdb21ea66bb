/* The router on the calling thread: the host's matrix product, and the shared selection. */
#include "run.h"

#include "kernels/common/row_conversion.h"
#include "warp.h"

#include "kernels/router/selection.h"

/* A tile's rows are decoded to FP32 in batches of columns that fit the L1 cache. */
enum { TILE_ROWS = 16, BATCH_COLUMNS = 256, VECTOR_LENGTH = 8, BATCH_VECTORS = 32 };
enum { KERNEL_TOKENS = 2, KERNEL_EXPERTS = 4 }; /* whose sums fill half of the registers */

typedef float f32x8 __attribute__((vector_size(VECTOR_LENGTH * sizeof(float)), may_alias));

struct tile_rows {
    const char *first_row;
    uint32_t row_count;
    f32x8 values[TILE_ROWS][BATCH_VECTORS];
};

static void decode_batch(const struct router_params *params, struct tile_rows *rows,
                         size_t first_column, size_t column_count) {
    for (size_t row = 0; row < rows->row_count; row++) {
        const char *src_ptr = rows->first_row + 2 * (row * params->hidden + first_column);
        if (params->data_type == ferryBfloat16)
            decode_values((float *)rows->values[row], src_ptr, column_count, ferryBfloat16);
        else
            decode_values((float *)rows->values[row], src_ptr, column_count, ferryFloat16);
    }
}

/* The product of two 16-bit values is exact in FP32, so a fused operation would gain no accuracy.
 */
static void add_products(f32x8 sums[][TILE_ROWS], const f32x8 tokens[][BATCH_VECTORS],
                         const f32x8 experts[][BATCH_VECTORS], size_t first_expert,
                         size_t vector_count) {
    f32x8 batch_sums[KERNEL_TOKENS][KERNEL_EXPERTS] = {};
    for (size_t v = 0; v < vector_count; v++)
        for (size_t i = 0; i < KERNEL_TOKENS; i++)
            for (size_t j = 0; j < KERNEL_EXPERTS; j++)
                batch_sums[i][j] += tokens[i][v] * experts[first_expert + j][v];
    for (size_t i = 0; i < KERNEL_TOKENS; i++)
        for (size_t j = 0; j < KERNEL_EXPERTS; j++) sums[i][first_expert + j] += batch_sums[i][j];
}

/* Rows past a tile's row_count hold earlier values, and their sums are not stored. */
MULTIVERSIONED static void multiply_tile(const struct router_params *params,
                                         struct tile_rows *tokens, struct tile_rows *experts,
                                         float *logits) {
    f32x8 sums[TILE_ROWS][TILE_ROWS] = {};
    for (uint32_t column = 0; column < params->hidden; column += BATCH_COLUMNS) {
        uint32_t column_count = min_u32(BATCH_COLUMNS, params->hidden - column);
        decode_batch(params, tokens, column, column_count);
        decode_batch(params, experts, column, column_count);
        for (uint32_t i = 0; i < tokens->row_count; i += KERNEL_TOKENS)
            for (uint32_t j = 0; j < experts->row_count; j += KERNEL_EXPERTS)
                add_products(sums + i, tokens->values + i, experts->values, j,
                             column_count / VECTOR_LENGTH);
    }
    for (size_t i = 0; i < tokens->row_count; i++)
        for (size_t j = 0; j < experts->row_count; j++) {
            float logit = 0;
            for (int lane = 0; lane < VECTOR_LENGTH; lane++) logit += sums[i][j][lane];
            logits[i * params->partial_pitch + j] = logit;
        }
}

static void compute_logits(const struct router_params *params) {
    struct tile_rows tokens = {}, experts = {};
    for (size_t token = 0; token < params->token_count; token += TILE_ROWS) {
        tokens.first_row = params->input + 2 * token * params->hidden;
        tokens.row_count = min_u32(TILE_ROWS, params->token_count - token);
        for (size_t expert = 0; expert < params->expert_count; expert += TILE_ROWS) {
            experts.first_row = params->weight + 2 * expert * params->hidden;
            experts.row_count = min_u32(TILE_ROWS, params->expert_count - expert);
            multiply_tile(params, &tokens, &experts,
                          (float *)params->partial_logits.data + token * params->partial_pitch +
                              expert);
        }
    }
}

void run_host_router(const struct router_launch *launch, char *smem_base) {
    struct router_params params = launch->params;
    params.slice_count = 1; /* one thread gains nothing from slices */
    if (params.weight) compute_logits(&params);
    for (uint32_t index = 0; index < launch->block_count - params.producer_count; index++) {
        struct selector selector = make_selector(&params, index, smem_base);
        load_selector_constants(&selector);
        select_experts(&selector);
    }
}
