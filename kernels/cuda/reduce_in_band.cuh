/* The reduce primitive for inputs that arrive in-band. It sums them in registers, as they were
 * polled, and gives the same bits as reduce_operands. */
#pragma once
#include "reduce.cuh"

#include "kernels/steps/in_band.h"

/* The staging buffer holds one for each input, in the order of the sum. */
struct alignas(16) in_band_input {
    uint32_t offset, dst_rank;
    float weight;
    uint16_t ends_previous_sum, is_skipped;
};

DEVICE_INLINE uint4 to_uint4(struct vector vector) {
    return make_uint4(vector.words[0], vector.words[1], vector.words[2], vector.mark);
}

/* Calls `function` with data_type as a constant. */
template <class Function> DEVICE_INLINE void call_typed(uint32_t data_type, Function function) {
    if (data_type == ferryBfloat16)
        function(ferryBfloat16);
    else if (data_type == ferryFloat16)
        function(ferryFloat16);
    else
        function(ferryFloat32);
}

/* Sums one vector of every input. `sums` accumulates inputs; with has_partial_sums, `totals`
 * accumulates those sums. */
DEVICE_INLINE bool reduce_in_band_vector(const struct warp_context *ctx, char *buffer,
                                         uint32_t input_count, const char *const *biases,
                                         char *dst_ptr, uint32_t offset, bool has_partial_sums) {
    const struct in_band_input *inputs = (struct in_band_input *)ctx->staging.data;
    struct values sums = {}, totals = {};
    UNROLLED_FOR (int i = 0; i < 2; i++)
        if (biases[i])
            call_typed(ctx->staging.data_type, [&](uint32_t data_type) {
                add_vector(&sums, *(const uint4 *)(biases[i] + offset), 1, data_type);
            });
    if (has_partial_sums) totals = sums, sums = {};
    ROLLED_FOR (uint32_t first = 0; first < input_count; first += IN_BAND_BATCH_SIZE) {
        struct vector vectors[IN_BAND_BATCH_SIZE];
        uint32_t offsets[IN_BAND_BATCH_SIZE];
        UNROLLED_FOR (uint32_t i = 0; i < IN_BAND_BATCH_SIZE; i++)
            offsets[i] = inputs[first + i].offset;
        if (!receive_vectors(ctx->params, buffer, offset, offsets, input_count - first,
                             &inputs[first].dst_rank, sizeof *inputs / sizeof inputs->dst_rank,
                             vectors))
            return false;
        call_typed(ctx->staging.data_type, [&](uint32_t data_type) {
            FOR_EACH_BATCH_VECTOR (i, input_count - first) {
                struct in_band_input input = inputs[first + i];
                if (has_partial_sums && input.ends_previous_sum)
                    add_rounded(&totals, sums, data_type), sums = {};
                if (!input.is_skipped)
                    add_vector(&sums, to_uint4(vectors[i]), input.weight, data_type);
            }
        });
    }
    call_typed(ctx->staging.data_type, [&](uint32_t data_type) {
        if (has_partial_sums) add_rounded(&totals, sums, data_type), sums = totals;
        *(uint4 *)(dst_ptr + offset) = encode_vector(sums, data_type);
    });
    return true;
}

/* As reduce_operands, for operands in this rank's in-band buffer. Those in skipped_mask are
 * received but not added; a lane passes its own bit. Returns false if the group has failed. */
DEVICE_INLINE bool reduce_in_band(struct warp_context *ctx, const struct operand *operands,
                                  uint32_t skipped_mask, const char *bias, const char *second_bias,
                                  char *dst_ptr, uint32_t byte_count, enum reduce_kind kind) {
    char *buffer = get_in_band_buffer(ctx, ctx->params->group.local_rank);
    struct in_band_input *inputs = (struct in_band_input *)ctx->staging.data;
    uint32_t active_mask = get_active_operand_mask(operands);
    uint32_t input_index = kind == REDUCE_PARTIAL ? __popc(active_mask & get_lower_lane_mask())
                                                  : get_input_index(operands, active_mask);
    if (operands->ptr)
        inputs[input_index] = {(uint32_t)(operands->ptr - buffer), operands->dst_rank,
                               operands->weight, input_index && operands->starts_partial_sum,
                               skipped_mask != 0};
    sync_warp();
    const char *const biases[] = {bias, second_bias};
    bool ok = true;
    FOR_EACH_VECTOR (offset, ok ? byte_count : 0)
        ok = reduce_in_band_vector(ctx, buffer, __popc(active_mask), biases, dst_ptr, offset,
                                   kind == REDUCE_WEIGHTED);
    return warp_vote_all(ok);
}
