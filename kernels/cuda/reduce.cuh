/* The reduce primitive: stages one column tile of every input, then adds the inputs in order. */
#pragma once
#include "staging.cuh"
#include "vector.cuh"

constexpr int VECTORS_PER_LANE = 2; /* summed at once, to hide the latency of shared memory */

/* The staged inputs: the biases, then the operands by input index. */
struct reduce_inputs {
    uint32_t bias_count, operand_count;
    float weight; /* of the operand whose input index is this lane's index */
    /* Bit i is set if input i ends a partial sum; is a whole partial sum; and also has weight 1. */
    uint32_t partial_end_mask, single_input_mask, unweighted_mask;
    enum cache_hint reuse; /* of the output */
    bool by_node;
    uint32_t node_end_mask,
        /* Bit i is set if input i ends a node's sum; is a node's whole sum and needs no weight. */
        single_input_node_mask;
};

DEVICE_INLINE void fold_partial_sums(struct values *outer, struct values *inner,
                                     uint32_t data_type) {
    UNROLLED_FOR (int c = 0; c < VECTORS_PER_LANE; c++) {
        add_rounded(&outer[c], inner[c], data_type);
        inner[c] = {};
    }
}

DEVICE_INLINE void accumulate_input(struct values *sums, struct values *partial_sums,
                                    const uint4 *vectors, struct reduce_inputs inputs,
                                    uint32_t input_index, enum reduce_kind kind,
                                    uint32_t data_type) {
    float weight =
        kind == REDUCE_PLAIN ? 1 : __shfl_sync(FULL_WARP_MASK, inputs.weight, input_index);
    if (kind != REDUCE_WEIGHTED || inputs.unweighted_mask >> input_index & 1) {
        UNROLLED_FOR (int c = 0; c < VECTORS_PER_LANE; c++)
            add_vector(&sums[c], vectors[c], kind == REDUCE_PARTIAL ? weight : 1, data_type);
    } else if (inputs.single_input_mask >> input_index & 1) {
        UNROLLED_FOR (int c = 0; c < VECTORS_PER_LANE; c++)
            add_product(&sums[c], vectors[c], weight, data_type);
    } else {
        UNROLLED_FOR (int c = 0; c < VECTORS_PER_LANE; c++)
            add_vector(&partial_sums[c], vectors[c], weight, data_type);
        if (inputs.partial_end_mask >> input_index & 1)
            fold_partial_sums(sums, partial_sums, data_type);
    }
}

DEVICE_INLINE void reduce_staged_typed(const struct staging_buffer *staging,
                                       struct reduce_inputs inputs, char *dst_ptr,
                                       uint32_t byte_count, enum reduce_kind kind,
                                       uint32_t data_type) {
    uint64_t policy = get_cache_policy(staging, inputs.reuse);
    ROLLED_FOR (uint32_t first = 0; first < byte_count;
                first += VECTORS_PER_LANE * WARP_VECTOR_BYTES) {
        struct values sums[VECTORS_PER_LANE] = {}, node_sums[VECTORS_PER_LANE] = {},
                      partial_sums[VECTORS_PER_LANE] = {};
        uint32_t offsets[VECTORS_PER_LANE]; /* lanes past the end repeat the last vector */
        UNROLLED_FOR (int c = 0; c < VECTORS_PER_LANE; c++)
            offsets[c] = min_u32(first + c * WARP_VECTOR_BYTES + get_lane_index() * VECTOR_BYTES,
                                 byte_count - VECTOR_BYTES);
        const char *src_ptr = staging->data;
        ROLLED_FOR (uint32_t bias = 0; bias < inputs.bias_count; bias++, src_ptr += byte_count)
            UNROLLED_FOR (int c = 0; c < VECTORS_PER_LANE; c++)
                add_vector(&sums[c], *(const uint4 *)(src_ptr + offsets[c]), 1, data_type);
#pragma unroll 2
        for (uint32_t input_index = 0; input_index < inputs.operand_count;
             input_index++, src_ptr += byte_count) {
            uint4 vectors[VECTORS_PER_LANE];
            UNROLLED_FOR (int c = 0; c < VECTORS_PER_LANE; c++)
                vectors[c] = *(const uint4 *)(src_ptr + offsets[c]);
            if (inputs.by_node && inputs.single_input_node_mask >> input_index & 1) {
                UNROLLED_FOR (int c = 0; c < VECTORS_PER_LANE; c++)
                    add_vector(&sums[c], vectors[c], 1, data_type);
                continue;
            }
            accumulate_input(inputs.by_node ? node_sums : sums, partial_sums, vectors, inputs,
                             input_index, kind, data_type);
            if (inputs.by_node && inputs.node_end_mask >> input_index & 1)
                fold_partial_sums(sums, node_sums, data_type);
        }
        UNROLLED_FOR (int c = 0; c < VECTORS_PER_LANE; c++)
            if (first + c * WARP_VECTOR_BYTES + get_lane_index() * VECTOR_BYTES < byte_count)
                store_vector(dst_ptr + offsets[c], encode_vector(sums[c], data_type), policy);
    }
}

DEVICE_INLINE uint4 add_bfloat16_vectors(uint4 first, uint4 second) {
    __nv_bfloat162 sums[4], others[4];
    memcpy((void *)sums, &first, sizeof first);
    memcpy((void *)others, &second, sizeof second);
    UNROLLED_FOR (int i = 0; i < 4; i++) sums[i] = __hadd2(sums[i], others[i]);
    memcpy(&first, sums, sizeof first);
    return first;
}

/* A BF16 addition gives the same bits as one through FP32, in a tenth of the instructions. This
 * adds the first first_count (1 or 2) inputs, then the rest likewise, and then the two sums. */
DEVICE_INLINE void reduce_bfloat16_pairs(const struct staging_buffer *staging,
                                         struct reduce_inputs inputs, uint32_t first_count,
                                         char *dst_ptr, uint32_t byte_count) {
    uint64_t policy = get_cache_policy(staging, inputs.reuse);
    const uint4 zero = {};
#pragma unroll 2
    for (uint32_t offset = get_lane_index() * VECTOR_BYTES; offset < byte_count;
         offset += WARP_VECTOR_BYTES) {
        auto load_input = [&](uint32_t input_index, uint32_t end) {
            return input_index < end
                       ? *(const uint4 *)(staging->data + input_index * byte_count + offset)
                       : zero;
        };
        uint4 second_sum = add_bfloat16_vectors(
            add_bfloat16_vectors(load_input(first_count, inputs.operand_count),
                                 load_input(first_count + 1, inputs.operand_count)),
            zero);
        store_vector(dst_ptr + offset,
                     add_bfloat16_vectors(add_bfloat16_vectors(load_input(0, first_count),
                                                               load_input(1, first_count)),
                                          second_sum),
                     policy);
    }
}

DEVICE_INLINE void reduce_staged(const struct staging_buffer *staging, struct reduce_inputs inputs,
                                 char *dst_ptr, uint32_t byte_count, enum reduce_kind kind) {
    uint32_t first_count = inputs.by_node && inputs.operand_count
                               ? find_lowest_bit(inputs.node_end_mask) + 1
                               : inputs.operand_count;
    if (staging->use_bfloat16_adds && kind == REDUCE_PLAIN && staging->data_type == ferryBfloat16 &&
        !inputs.bias_count && first_count <= 2 && inputs.operand_count - first_count <= 2 &&
        __popc(inputs.node_end_mask) <= 2)
        reduce_bfloat16_pairs(staging, inputs, first_count, dst_ptr, byte_count);
    else if (staging->data_type == ferryBfloat16)
        reduce_staged_typed(staging, inputs, dst_ptr, byte_count, kind, ferryBfloat16);
    else if (staging->data_type == ferryFloat16)
        reduce_staged_typed(staging, inputs, dst_ptr, byte_count, kind, ferryFloat16);
    else
        reduce_staged_typed(staging, inputs, dst_ptr, byte_count, kind, ferryFloat32);
}

/* Returns the rank of this lane's operand among the active ones, by dst_rank and then by lane,
 * computed as in a radix sort. */
DEVICE_INLINE uint32_t get_input_index(const struct operand *operands, uint32_t active_mask) {
    uint32_t lower_mask = 0, equal_mask = active_mask;
    static_assert(MAX_LOCAL_RANKS <= 128, "the loop must cover every bit of a local rank");
    UNROLLED_FOR (uint32_t bit = 64; bit; bit /= 2) {
        bool is_set = operands[0].dst_rank & bit;
        uint32_t bit_mask = __ballot_sync(FULL_WARP_MASK, is_set);
        lower_mask |= is_set ? equal_mask & ~bit_mask : 0;
        equal_mask &= is_set ? bit_mask : ~bit_mask;
    }
    return __popc(lower_mask | (equal_mask & get_lower_lane_mask()));
}

/* The same for dst_rank values of any size, by comparison with each operand. */
DEVICE_INLINE uint32_t get_input_index_by_node(const struct operand *operands,
                                               uint32_t active_mask) {
    uint32_t key = operands[0].dst_rank * LANES + get_lane_index(), input_index = 0;
    FOR_EACH_BIT (k, active_mask) input_index += __shfl_sync(FULL_WARP_MASK, key, k) < key;
    return input_index;
}

/* The inverse: returns the operand whose input index is this lane's index. */
DEVICE_INLINE uint32_t find_operand_for_lane(uint32_t input_index, uint32_t active_mask) {
    UNROLLED_FOR (uint32_t bit = 1; bit < LANES; bit *= 2) {
        uint32_t bit_mask = __ballot_sync(FULL_WARP_MASK, input_index & bit);
        active_mask &= get_lane_index() & bit ? bit_mask : ~bit_mask;
    }
    return active_mask ? find_lowest_bit(active_mask) : 0;
}

DEVICE_INLINE void reduce_operands(struct staging_buffer *staging, const struct operand *operands,
                                   const char *bias, const char *second_bias, char *dst_ptr,
                                   uint32_t byte_count, enum reduce_kind kind,
                                   enum cache_hint reuse, bool by_node = false) {
    uint32_t active_mask = get_active_operand_mask(operands);
    uint32_t input_index = kind == REDUCE_PARTIAL ? __popc(active_mask & get_lower_lane_mask())
                           : by_node              ? get_input_index_by_node(operands, active_mask)
                                                  : get_input_index(operands, active_mask);
    struct reduce_inputs inputs = {(uint32_t)!!bias + !!second_bias,
                                   (uint32_t)__popc(active_mask),
                                   1,
                                   0,
                                   0,
                                   0,
                                   reuse,
                                   by_node,
                                   0,
                                   0};
    if (kind != REDUCE_PLAIN)
        inputs.weight = __shfl_sync(FULL_WARP_MASK, operands[0].weight,
                                    find_operand_for_lane(input_index, active_mask));
    if (kind == REDUCE_WEIGHTED && active_mask) {
        uint32_t start_mask =
            warp_reduce_or(operands[0].starts_partial_sum ? 1u << input_index : 0);
        inputs.partial_end_mask = start_mask >> 1 | 1u << (inputs.operand_count - 1);
        inputs.single_input_mask = start_mask & inputs.partial_end_mask;
        inputs.unweighted_mask =
            inputs.single_input_mask & __ballot_sync(FULL_WARP_MASK, inputs.weight == 1);
    }
    if (inputs.by_node && active_mask) {
        uint32_t node = __shfl_sync(FULL_WARP_MASK, operands[0].dst_rank / MAX_LOCAL_RANKS,
                                    find_operand_for_lane(input_index, active_mask));
        uint32_t start_mask =
            __ballot_sync(FULL_WARP_MASK, __shfl_up_sync(FULL_WARP_MASK, node, 1) != node) | 1;
        inputs.node_end_mask = (start_mask >> 1 | 1u << (inputs.operand_count - 1)) &
                               FULL_WARP_MASK >> (LANES - inputs.operand_count);
        inputs.single_input_node_mask =
            start_mask & inputs.node_end_mask &
            (kind == REDUCE_PLAIN ? FULL_WARP_MASK : inputs.unweighted_mask);
    }

    uint32_t max_tile_bytes = byte_count, input_count = inputs.bias_count + inputs.operand_count;
    if ((uint64_t)input_count * byte_count > staging->capacity) {
        max_tile_bytes = staging->capacity / input_count;
        max_tile_bytes &= max_tile_bytes >= VECTORS_PER_LANE * WARP_VECTOR_BYTES
                              ? -(VECTORS_PER_LANE * WARP_VECTOR_BYTES)
                              : -VECTOR_BYTES;
    }
    ROLLED_FOR (uint32_t offset = 0, tile_bytes; offset < byte_count; offset += tile_bytes) {
        tile_bytes = min_u32(byte_count - offset, max_tile_bytes);
        staging_reclaim(staging);
        staging_load_operands(staging, (inputs.bias_count + input_index) * tile_bytes, operands,
                              active_mask, offset, tile_bytes, USED_ONCE);
        if (bias) staging_load(staging, 0, bias + offset, tile_bytes, USED_ONCE);
        if (second_bias)
            staging_load(staging, (inputs.bias_count - 1) * tile_bytes, second_bias + offset,
                         tile_bytes, USED_ONCE);
        staging_wait_for_loads(staging);
        reduce_staged(staging, inputs, dst_ptr + offset, tile_bytes, kind);
    }
}

DEVICE_INLINE void reduce_by_node(struct staging_buffer *staging, const struct operand *operands,
                                  const char *bias, const char *second_bias, char *dst_ptr,
                                  uint32_t byte_count, enum reduce_kind kind) {
    reduce_operands(staging, operands, bias, second_bias, dst_ptr, byte_count, kind, USED_ONCE,
                    true);
}
