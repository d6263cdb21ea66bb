/* The host's reduce, quantize and weight primitives, built on values.h or values_avx2.h. */
#pragma once
#include "primitives.h"

enum {
    COLUMN_TILE_BYTES = 128,                                  /* of a row, processed in registers */
    MAX_TILE_VECTORS = COLUMN_TILE_BYTES / 2 / VECTOR_LENGTH, /* of values, in a tile */
    PREFETCH_BYTES = 256, /* more is slower with many short rows */
};

#define RUN_TYPED(process_tile, args, byte_count, data_type)                                     \
    do {                                                                                         \
        size_t offset = 0;                                                                       \
        for (; offset + COLUMN_TILE_BYTES <= (byte_count); offset += COLUMN_TILE_BYTES)          \
            process_tile(args, offset, COLUMN_TILE_BYTES, data_type);                            \
        if (offset < (byte_count)) process_tile(args, offset, (byte_count) - offset, data_type); \
    } while (0)

/* With a constant type and length, process_tile has no branches and no remainder loops. */
#define RUN_COLUMN_TILES(process_tile, args, byte_count, data_type)   \
    do {                                                              \
        if ((data_type) == ferryBfloat16)                             \
            RUN_TYPED(process_tile, args, byte_count, ferryBfloat16); \
        else if ((data_type) == ferryFloat16)                         \
            RUN_TYPED(process_tile, args, byte_count, ferryFloat16);  \
        else                                                          \
            RUN_TYPED(process_tile, args, byte_count, ferryFloat32);  \
    } while (0)

#define FOR_EACH_VECTOR(v, data_type) \
    for (size_t v = 0; v < COLUMN_TILE_BYTES / get_vector_bytes(data_type); v++)

ALWAYS_INLINE size_t get_vector_bytes(uint32_t data_type) {
    return VECTOR_LENGTH * get_element_bytes(data_type);
}

/* A row's last tile may be short, and is then copied to padded_tile and padded. */
ALWAYS_INLINE const char *get_padded_tile(char *padded_tile, const char *src_ptr, size_t byte_count,
                                          int padding) {
    for (size_t offset = 0; offset < COLUMN_TILE_BYTES; offset += CACHE_LINE_BYTES)
        __builtin_prefetch(src_ptr + offset + PREFETCH_BYTES);
    return byte_count == COLUMN_TILE_BYTES
               ? src_ptr
               : memcpy(memset(padded_tile, padding, COLUMN_TILE_BYTES), src_ptr, byte_count);
}

ALWAYS_INLINE void store_tile(char *dst_ptr, const struct values *values, size_t byte_count,
                              bool use_nontemporal_stores, uint32_t data_type) {
    alignas(CACHE_LINE_BYTES) char padded_tile[COLUMN_TILE_BYTES];
    FOR_EACH_VECTOR (v, data_type)
        store_values(padded_tile + v * get_vector_bytes(data_type), values[v], data_type);
    if (use_nontemporal_stores)
        copy_nontemporal(dst_ptr, padded_tile, byte_count);
    else
        memcpy(dst_ptr, padded_tile, byte_count);
}

ALWAYS_INLINE void add_row(struct values *sums, const char *row, float weight, size_t byte_count,
                           uint32_t data_type) {
    alignas(CACHE_LINE_BYTES) char padded_tile[COLUMN_TILE_BYTES];
    row = get_padded_tile(padded_tile, row, byte_count, 0);
    FOR_EACH_VECTOR (v, data_type)
        sums[v] = add_weighted(sums[v], weight,
                               load_values(row + v * get_vector_bytes(data_type), data_type));
}

/* Copies the active operands to `sorted` in the order of the sum, and returns their count. */
ALWAYS_INLINE uint32_t sort_operands(const struct operand *operands, enum reduce_kind kind,
                                     struct operand *sorted) {
    uint32_t count = 0;
    FOR_EACH_OPERAND (k, OPERANDS_PER_LANE) {
        if (!operands[k].ptr) continue;
        uint32_t index = count++;
        for (; kind != REDUCE_PARTIAL && index && sorted[index - 1].dst_rank > operands[k].dst_rank;
             index--)
            sorted[index] = sorted[index - 1];
        sorted[index] = operands[k];
        sorted[index].starts_partial_sum |=
            !index || sorted[index - 1].dst_rank != operands[k].dst_rank;
    }
    return count;
}

struct reduce_args {
    const struct operand *inputs, *end; /* biases first; `end` starts a partial sum */
    char *dst_ptr;
    bool use_nontemporal_stores;
};

ALWAYS_INLINE void reduce_tile_weighted(const struct reduce_args *args, size_t offset,
                                        size_t byte_count, uint32_t data_type) {
    struct values sums[MAX_TILE_VECTORS], partial_sums[MAX_TILE_VECTORS];
    FOR_EACH_VECTOR (v, data_type) sums[v] = broadcast_value(0);
    for (const struct operand *input = args->inputs; input < args->end;) {
        /* A partial sum of one row with weight 1 needs no rounding. */
        if (input->weight == 1 && input[1].starts_partial_sum) {
            add_row(sums, input++->ptr + offset, 1, byte_count, data_type);
            continue;
        }
        FOR_EACH_VECTOR (v, data_type) partial_sums[v] = broadcast_value(0);
        do add_row(partial_sums, input->ptr + offset, input->weight, byte_count, data_type);
        while (!(++input)->starts_partial_sum);
        FOR_EACH_VECTOR (v, data_type)
            sums[v] = add_weighted(sums[v], 1, round_values(partial_sums[v], data_type));
    }
    store_tile(args->dst_ptr + offset, sums, byte_count, args->use_nontemporal_stores, data_type);
}

ALWAYS_INLINE void reduce_tile(const struct reduce_args *args, size_t offset, size_t byte_count,
                               uint32_t data_type) {
    struct values sums[MAX_TILE_VECTORS];
    FOR_EACH_VECTOR (v, data_type) sums[v] = broadcast_value(0);
    for (const struct operand *input = args->inputs; input < args->end; input++)
        add_row(sums, input->ptr + offset, input->weight, byte_count, data_type);
    store_tile(args->dst_ptr + offset, sums, byte_count, args->use_nontemporal_stores, data_type);
}

static void reduce_rows(struct staging_buffer *staging, const struct operand *operands,
                        const char *bias, const char *second_bias, char *dst_ptr,
                        uint32_t byte_count, enum reduce_kind kind, enum cache_hint) {
    struct operand inputs[2 + OPERANDS_PER_LANE + 1], *first = inputs;
    if (bias) *first++ = make_reduce_operand(bias, 0, true, 1);
    if (second_bias) *first++ = make_reduce_operand(second_bias, 0, true, 1);
    struct operand *end = first + sort_operands(operands, kind, first);
    end->starts_partial_sum = true;
    struct reduce_args args = {inputs, end, dst_ptr, staging->use_nontemporal_stores};
    if (kind == REDUCE_WEIGHTED)
        RUN_COLUMN_TILES(reduce_tile_weighted, &args, byte_count, staging->data_type);
    else
        RUN_COLUMN_TILES(reduce_tile, &args, byte_count, staging->data_type);
}

ALWAYS_INLINE uint16_t get_max_finite_code(uint32_t data_type) {
    return data_type == ferryBfloat16 ? 0x7F7F : 0x7BFF;
}

/* Magnitudes are ordered like their codes. x86 has a horizontal minimum, so this uses the distance
 * below the largest finite code; non-finite codes wrap around to large values. */
ALWAYS_INLINE uint16_t get_min_headroom(const uint16_t *codes, size_t count, uint32_t data_type) {
    uint16_t min_headroom = UINT16_MAX;
#pragma GCC unroll 1 /* or it would not be vectorised */
    for (size_t i = 0; i < count; i++) {
        uint16_t headroom = get_max_finite_code(data_type) - (codes[i] & 0x7FFF);
        min_headroom = headroom < min_headroom ? headroom : min_headroom;
    }
    return min_headroom;
}

/* Processes BATCH_SIZE blocks in each step, so that the scale computation is vectorised too. It
 * also prefetches the same number of bytes from prefetch_ptr. */
ALWAYS_INLINE void quantize_row(const char *prefetch_ptr, char *payload, size_t value_count,
                                char *scales, uint32_t quantize, float global_scale,
                                uint32_t data_type) {
    enum { BATCH_SIZE = 32 };
    size_t block_length = get_quantize_block_size(quantize),
           scale_size = get_quantize_scale_bytes(quantize);
    size_t block_count = (value_count + block_length - 1) / block_length;
    uint16_t *codes = (uint16_t *)payload, headrooms[BATCH_SIZE] = {};
    memset(codes + value_count, 0,
           2 * (block_count * block_length - value_count)); /* the buffer holds whole blocks */
    for (size_t first = 0; first < block_count; first += BATCH_SIZE) {
        size_t batch_size = min_u32(BATCH_SIZE, block_count - first);
        for (size_t b = 0; b < batch_size; b++)
            headrooms[b] =
                get_min_headroom(codes + (first + b) * block_length, block_length, data_type);
        uint32_t stored[BATCH_SIZE];
        float factors[BATCH_SIZE];
        for (size_t b = 0; b < BATCH_SIZE; b++) {
            uint32_t code = get_max_finite_code(data_type) -
                            min_u32(headrooms[b], get_max_finite_code(data_type));
            float amax = data_type == ferryBfloat16 ? from_bfloat16(code) : from_float16(code);
            struct block_scale scale = compute_block_scale(amax, quantize, global_scale);
            stored[b] = scale.stored, factors[b] = scale.factor;
        }
        for (size_t b = 0; b < batch_size; b++)
            memcpy(scales + (first + b) * scale_size, &stored[b], scale_size);
        /* Scaling one iteration ahead shortens the dependency chain. */
        struct values next =
            scale_values(load_values(payload + 2 * first * block_length, data_type), factors[0]);
        for (size_t i = 0; i < batch_size * block_length; i += VECTOR_LENGTH) {
            size_t offset = first * block_length + i,
                   next_index =
                       min_u32(i + VECTOR_LENGTH, batch_size * block_length - VECTOR_LENGTH);
            struct values values = next;
            next = scale_values(
                load_values(payload + 2 * (first * block_length + next_index), data_type),
                factors[next_index / block_length]);
            __builtin_prefetch(prefetch_ptr + 2 * offset);
            if (quantize == ferryQuantizeNvfp4)
                store_e2m1(payload + offset / 2, values, data_type);
            else
                store_e4m3(payload + offset, values, data_type);
        }
    }
    memset(scales + block_count * scale_size, 0, -(block_count * scale_size) % 4);
}

/* Makes the format a constant. */
ALWAYS_INLINE void quantize_typed(const char *prefetch_ptr, char *payload, size_t count,
                                  char *scales, uint32_t quantize, float global_scale,
                                  uint32_t data_type) {
    if (quantize == ferryQuantizeNvfp4)
        quantize_row(prefetch_ptr, payload, count, scales, ferryQuantizeNvfp4, global_scale,
                     data_type);
    else if (quantize == ferryQuantizeMxfp8)
        quantize_row(prefetch_ptr, payload, count, scales, ferryQuantizeMxfp8, global_scale,
                     data_type);
    else if (quantize == ferryQuantizeFp8)
        quantize_row(prefetch_ptr, payload, count, scales, ferryQuantizeFp8, global_scale,
                     data_type);
    else if (quantize == ferryQuantizeFp8Pow2)
        quantize_row(prefetch_ptr, payload, count, scales, ferryQuantizeFp8Pow2, global_scale,
                     data_type);
    else
        quantize_row(prefetch_ptr, payload, count, scales, ferryQuantizeFp8Ue8m0, global_scale,
                     data_type);
}

static void quantize_payload(struct staging_buffer *staging, uint32_t offset, uint32_t byte_count,
                             char *scales, uint32_t data_type, uint32_t quantize,
                             const float *global_scale) {
    char *payload = staging->data + offset;
    float global = global_scale ? *global_scale : 1;
    if (data_type == ferryBfloat16)
        quantize_typed(staging->prefetch_ptr, payload, byte_count / 2, scales, quantize, global,
                       ferryBfloat16);
    else
        quantize_typed(staging->prefetch_ptr, payload, byte_count / 2, scales, quantize, global,
                       ferryFloat16);
    staging->prefetch_byte_count = 0;
}

enum { DOT_LANE_COUNT = 32 }; /* accumulators, as on a GPU, so that the bits match */

struct apply_weight_args {
    char *dst_ptr;
    const char *row, *forward_row;
    float weight, *sums;
    bool use_nontemporal_stores;
};

ALWAYS_INLINE void apply_weight_to_tile(const struct apply_weight_args *args, size_t offset,
                                        size_t byte_count, uint32_t data_type) {
    alignas(CACHE_LINE_BYTES) char padded_tiles[2][COLUMN_TILE_BYTES];
    const char *row = get_padded_tile(padded_tiles[0], args->row + offset, byte_count, 0);
    /* The product of the paddings is -0, which changes no sum. */
    if (args->forward_row)
        add_products(args->sums + offset / 16 % DOT_LANE_COUNT, row,
                     get_padded_tile(padded_tiles[1], args->forward_row + offset, byte_count, 0x80),
                     data_type);
    struct values values[MAX_TILE_VECTORS];
    FOR_EACH_VECTOR (v, data_type)
        values[v] = scale_values(load_values(row + v * get_vector_bytes(data_type), data_type),
                                 args->weight);
    store_tile(args->dst_ptr + offset, values, byte_count, args->use_nontemporal_stores, data_type);
}

static float apply_weight(const struct staging_buffer *staging, char *dst_ptr, const char *row,
                          const char *forward_row, uint32_t byte_count, float weight,
                          uint32_t data_type) {
    float sums[DOT_LANE_COUNT] = {};
    struct apply_weight_args args = {dst_ptr, row,  forward_row,
                                     weight,  sums, staging->use_nontemporal_stores};
    RUN_COLUMN_TILES(apply_weight_to_tile, &args, byte_count, data_type);
    for (int stride = DOT_LANE_COUNT / 2; stride; stride /= 2)
        for (int i = 0; i < stride; i++) sums[i] += sums[i + stride];
    return bits_to_float(to_float32(sums[0]));
}
