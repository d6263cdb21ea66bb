/* The host's internode reduction: for each column tile, sums within each node, then over nodes. */
#include "primitives.h"

void reduce_by_node(struct staging_buffer *staging, const struct operand *operands,
                    const char *bias, const char *second_bias, char *dst_ptr, uint32_t byte_count,
                    enum reduce_kind kind) {
    uint32_t nodes[OPERANDS_PER_LANE], match_masks[OPERANDS_PER_LANE], count = 0;
    FOR_EACH_OPERAND (k, OPERANDS_PER_LANE)
        nodes[k] = operands[k].ptr ? operands[k].dst_rank / MAX_LOCAL_RANKS : INVALID_RANK;
    FOR_EACH_OPERAND (k, OPERANDS_PER_LANE) count = operands[k].ptr ? k + 1 : count;
    match_operands(nodes, count, match_masks);
    enum { COLUMN_TILE_BYTES = 1024 };
    alignas(LINE_BYTES) char tiles[OPERANDS_PER_LANE][COLUMN_TILE_BYTES];
    struct staging_buffer cached_staging = {.data_type = staging->data_type};

    for (uint32_t offset = 0, tile_bytes; offset < byte_count; offset += tile_bytes) {
        tile_bytes = min_u32(byte_count - offset, COLUMN_TILE_BYTES);
        struct operand node_sums[OPERANDS_PER_LANE] = {};
        FOR_EACH_OPERAND (first, count) {
            if (!operands[first].ptr || find_lowest_bit(match_masks[first]) != first) continue;
            struct operand inputs[OPERANDS_PER_LANE] = {};
            FOR_EACH_BIT (k, match_masks[first]) inputs[k] = operands[k], inputs[k].ptr += offset;
            node_sums[first] = inputs[first];
            if (count_bits(match_masks[first]) == 1 && operands[first].weight == 1) continue;
            node_sums[first].ptr = tiles[first];
            reduce_operands(&cached_staging, inputs, nullptr, nullptr, node_sums[first].ptr,
                            tile_bytes, kind, USED_AGAIN);
            node_sums[first].weight = 1;
        }
        reduce_operands(staging, node_sums, bias ? bias + offset : nullptr,
                        second_bias ? second_bias + offset : nullptr, dst_ptr + offset, tile_bytes,
                        REDUCE_PLAIN, USED_ONCE);
    }
}
