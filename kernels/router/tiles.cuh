/* Partial logits on tensor cores: a block multiplies one tile of tokens and experts over one slice.
 * kernels/common/router.h defines the order of the sums, which every tile here keeps. */
#pragma once
#include "kernels/common/router.h"
#include "kernels/cuda/staging.cuh"

enum { MMA_TOKENS = 16, MMA_EXPERTS = 8, STEP_BYTES = 2 * ROUTER_COLUMN_STEP };

struct tile {
    uint32_t producer; /* among those of its tokens */
    uint32_t first_token, first_expert, slice;
    uint32_t slice_offset, slice_bytes; /* within a row */
};

DEVICE_INLINE struct tile locate_tile(const struct router_params *params, uint32_t tile_experts) {
    uint32_t producer = get_block_index() % params->producers_per_tile;
    uint32_t slice = producer % params->slice_count;
    uint32_t max_slice_bytes = 2 * ROUTER_WARP_COUNT * params->segment_columns;
    return {producer,
            get_block_index() / params->producers_per_tile * params->tile_tokens,
            producer / params->slice_count * tile_experts,
            slice,
            slice * max_slice_bytes,
            clip_length(slice * max_slice_bytes, max_slice_bytes, 2 * params->hidden)};
}

/* In the next two, rows past the end repeat the last one. Their results are not stored. */
DEVICE_INLINE const char *get_token_slice(const struct router_params *params,
                                          const struct tile *tile, uint32_t row) {
    size_t token = min_u32(tile->first_token + row, params->token_count - 1);
    return params->input + token * (2 * params->hidden) + tile->slice_offset;
}

DEVICE_INLINE const char *get_expert_slice(const struct router_params *params,
                                           const struct tile *tile, uint32_t row) {
    size_t expert = min_u32(tile->first_expert + row, params->expert_count - 1);
    return params->weight + expert * (2 * params->hidden) + tile->slice_offset;
}

/* Stores the partial logits of a tile's token `row` for the experts `column` and `column + 1`. */
DEVICE_INLINE void store_partial_pair(const struct router_params *params, const struct tile *tile,
                                      uint32_t row, uint32_t column, float low, float high) {
    size_t token = tile->first_token + row, expert = tile->first_expert + column;
    if (token >= params->token_count || expert >= params->expert_count) return;
    size_t element = (token * params->slice_count + tile->slice) * params->partial_pitch + expert;
    *(float2 *)((float *)params->partial_logits.data + element) = make_float2(low, high);
}

/* Lane 4 r + c has the sums of the tokens r and r + 8, for the experts 2 c and 2 c + 1. */
DEVICE_INLINE void store_sums(const struct router_params *params, const struct tile *tile,
                              uint32_t first_row, uint32_t first_column, const float sums[4]) {
    uint32_t row = first_row + get_lane_index() / 4;
    uint32_t column = first_column + get_lane_index() % 4 * 2;
    store_partial_pair(params, tile, row, column, sums[0], sums[1]);
    store_partial_pair(params, tile, row + 8, column, sums[2], sums[3]);
}

/* The fragments of one step: two halves of its columns for tokens, and all of them for experts. */
struct token_fragment {
    uint4 halves[2];
};

/* In the next two, get_vector(row, offset) is the address of 16 bytes of the step. */
template <class Address> DEVICE_INLINE token_fragment load_token_fragment(Address get_vector) {
    uint32_t row = get_lane_index() % MMA_TOKENS;
    uint32_t offset = get_lane_index() / MMA_TOKENS * VECTOR_BYTES;
    return {{load_matrices(get_vector(row, offset)),
             load_matrices(get_vector(row, offset + STEP_BYTES / 2))}};
}

template <class Address> DEVICE_INLINE uint4 load_expert_fragment(Address get_vector) {
    return load_matrices(
        get_vector(get_lane_index() % MMA_EXPERTS, get_lane_index() / MMA_EXPERTS * VECTOR_BYTES));
}

template <ferryDataType_t data_type>
DEVICE_INLINE void multiply_step(float sums[4], token_fragment tokens, uint4 experts) {
    multiply_accumulate<data_type>(sums, tokens.halves[0], {experts.x, experts.y});
    multiply_accumulate<data_type>(sums, tokens.halves[1], {experts.z, experts.w});
}

/* Few tokens are bound by latency, so all rows are loaded at once, and each warp takes a segment.
 */
template <ferryDataType_t data_type>
DEVICE_INLINE void multiply_resident_tile(const struct router_params *params,
                                          const struct tile *tile, char *smem_base) {
    static_assert((int)RESIDENT_TILE_TOKENS == MMA_TOKENS &&
                  (int)RESIDENT_TILE_EXPERTS == MMA_EXPERTS);
    uint32_t warp_index = get_warp_index(), pitch = get_resident_row_pitch(params);
    struct staging_buffer staging = {};
    staging.use_bulk_copies = HAS_BULK_COPIES && params->use_bulk_copies;
    staging_init(&staging, warp_index, smem_base, 0);
    ROLLED_FOR (uint32_t row = warp_index; row < MMA_EXPERTS + params->token_count;
                row += ROUTER_WARP_COUNT)
        staging_load(&staging, row * pitch,
                     row < MMA_EXPERTS ? get_expert_slice(params, tile, row)
                                       : get_token_slice(params, tile, row - MMA_EXPERTS),
                     tile->slice_bytes, USED_AGAIN);
    char *zero_vector = smem_base + pitch - RESIDENT_ROW_PADDING_BYTES;
    if (get_thread_index() == 0) clear_vector(zero_vector);
    staging_wait_for_loads(&staging);
    sync_block();

    uint32_t segment_offset = warp_index * 2 * params->segment_columns;
    uint32_t segment_bytes =
        clip_length(segment_offset, 2 * params->segment_columns, tile->slice_bytes);
    float sums[4] = {};
    UNROLLED_FOR (uint32_t step_offset = 0; step_offset < 2 * MAX_SEGMENT_COLUMNS;
                  step_offset += STEP_BYTES) {
        auto get_vector = [&](uint32_t row, uint32_t offset) {
            return step_offset + offset < segment_bytes
                       ? smem_base + row * pitch + segment_offset + step_offset + offset
                       : zero_vector;
        };
        token_fragment tokens = load_token_fragment([&](uint32_t row, uint32_t offset) {
            return get_vector(MMA_EXPERTS + min_u32(row, params->token_count - 1), offset);
        });
        uint4 experts = load_expert_fragment(get_vector);
        if (step_offset < segment_bytes) multiply_step<data_type>(sums, tokens, experts);
    }

    sync_block(); /* the segments' sums replace the rows */
    float4 *segment_sums = (float4 *)smem_base;
    segment_sums[get_thread_index()] = make_float4(sums[0], sums[1], sums[2], sums[3]);
    sync_block();
    if (warp_index) return;
    float totals[4] = {};
    UNROLLED_FOR (uint32_t segment = 0; segment < ROUTER_WARP_COUNT; segment++) {
        float4 term = segment_sums[segment * LANES + get_lane_index()];
        totals[0] += term.x, totals[1] += term.y, totals[2] += term.z, totals[3] += term.w;
    }
    store_sums(params, tile, 0, 0, totals);
}

/* A stage holds row_bytes of the tile's tokens, and then of its experts. The warps form a 2 x 4
 * grid, and each computes size x size fragments. */
template <uint32_t size> struct pipelined_tile {
    static constexpr uint32_t row_count = size * MIN_PIPELINED_TILE_ROWS;
    static constexpr uint32_t row_bytes = PIPELINE_STAGE_BYTES / (2 * row_count);
};

/* Each row permutes its vectors, so that the same column of eight rows is in different banks. */
template <uint32_t size>
DEVICE_INLINE uint4 *get_stage_vector(char *smem_base, uint32_t stage, uint32_t row,
                                      uint32_t offset) {
    return (uint4 *)(smem_base + stage % PIPELINE_STAGE_COUNT * PIPELINE_STAGE_BYTES +
                     row * pipelined_tile<size>::row_bytes + (offset ^ row % 8 * VECTOR_BYTES));
}

/* Bulk copies would be too short here. Columns past the slice are zero. */
template <uint32_t size>
DEVICE_INLINE void load_stage(const struct router_params *params, const struct tile *tile,
                              char *smem_base, uint32_t stage) {
    using shape = pipelined_tile<size>;
    constexpr uint32_t vectors_per_row = shape::row_bytes / VECTOR_BYTES;
    constexpr uint32_t rows_per_pass = ROUTER_THREAD_COUNT / vectors_per_row;
    uint32_t offset = get_thread_index() % vectors_per_row * VECTOR_BYTES;
    uint32_t src_offset = stage * shape::row_bytes + offset;
    UNROLLED_FOR (uint32_t first_row = 0; first_row < 2 * shape::row_count;
                  first_row += rows_per_pass) {
        uint32_t row = first_row + get_thread_index() / vectors_per_row;
        const char *src_ptr = first_row < shape::row_count
                                  ? get_token_slice(params, tile, row)
                                  : get_expert_slice(params, tile, row - shape::row_count);
        uint4 *dst_ptr = get_stage_vector<size>(smem_base, stage, row, offset);
        if (src_offset < tile->slice_bytes)
            load_vector_async(to_shared_address(dst_ptr), src_ptr + src_offset);
        else
            *dst_ptr = {};
    }
    commit_vector_loads();
}

#define FOR_EACH_FRAGMENT(m, n)                  \
    UNROLLED_FOR (uint32_t m = 0; m < size; m++) \
        UNROLLED_FOR (uint32_t n = 0; n < size; n++)

template <uint32_t size>
DEVICE_INLINE void end_segment(float (&totals)[size][size][4], float (&sums)[size][size][4]) {
    FOR_EACH_FRAGMENT (m, n)
        UNROLLED_FOR (int i = 0; i < 4; i++) totals[m][n][i] += sums[m][n][i], sums[m][n][i] = 0;
}

template <ferryDataType_t data_type, uint32_t size>
DEVICE_INLINE void multiply_pipelined_tile(const struct router_params *params,
                                           const struct tile *tile, char *smem_base) {
    using shape = pipelined_tile<size>;
    uint32_t warp_index = get_warp_index();
    uint32_t first_token = warp_index / 4 * size * MMA_TOKENS;
    uint32_t first_expert = warp_index % 4 * size * MMA_EXPERTS;
    uint32_t segment_end = 2 * params->segment_columns;
    float totals[size][size][4] = {}, sums[size][size][4] = {};
    ROLLED_FOR (uint32_t stage = 0; stage < PIPELINE_STAGE_COUNT - 1; stage++)
        load_stage<size>(params, tile, smem_base, stage);

    ROLLED_FOR (uint32_t stage = 0; stage * shape::row_bytes < tile->slice_bytes; stage++) {
        /* After the barrier, every thread's loads of this stage are complete, and no warp still
         * reads the previous one, whose buffer is loaded next. */
        wait_for_vector_load_groups<PIPELINE_STAGE_COUNT - 2>();
        sync_block();
        load_stage<size>(params, tile, smem_base, stage + PIPELINE_STAGE_COUNT - 1);
        UNROLLED_FOR (uint32_t step_offset = 0; step_offset < shape::row_bytes;
                      step_offset += STEP_BYTES) {
            uint32_t slice_offset = stage * shape::row_bytes + step_offset;
            if (slice_offset >= tile->slice_bytes) break;
            if (slice_offset == segment_end)
                end_segment(totals, sums), segment_end += 2 * params->segment_columns;
            auto get_vectors_from = [&](uint32_t first_row) {
                return [=](uint32_t row, uint32_t offset) {
                    return get_stage_vector<size>(smem_base, stage, first_row + row,
                                                  step_offset + offset);
                };
            };
            token_fragment tokens[size];
            uint4 experts[size];
            UNROLLED_FOR (uint32_t i = 0; i < size; i++) {
                tokens[i] = load_token_fragment(get_vectors_from(first_token + i * MMA_TOKENS));
                experts[i] = load_expert_fragment(
                    get_vectors_from(shape::row_count + first_expert + i * MMA_EXPERTS));
            }
            FOR_EACH_FRAGMENT (m, n) multiply_step<data_type>(sums[m][n], tokens[m], experts[n]);
        }
    }

    end_segment(totals, sums);
    FOR_EACH_FRAGMENT (m, n)
        store_sums(params, tile, first_token + m * MMA_TOKENS, first_expert + n * MMA_EXPERTS,
                   totals[m][n]);
}
