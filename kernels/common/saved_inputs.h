/* The inputs of a split dispatch in an automatic elastic group. The caller may reuse them after the
 * send launch, so that launch copies them, and the recovery parameters point at the copies. */
#pragma once
#include "params.h"

/* 0 for an array that is absent. Columns of scales are copied without gaps. */
struct dispatch_input_sizes {
    uint64_t token_bytes, scale_bytes, global_scale_bytes, index_bytes, weight_bytes,
        placement_bytes;
};

HOST_DEVICE_INLINE struct dispatch_input_sizes
get_dispatch_input_sizes(const struct kernel_params *params) {
    const struct dispatch_io *io = &params->dispatch;
    uint64_t token_count = params->shape.token_count,
             entry_count = token_count * params->shape.topk;
    uint64_t placement_word_count = params->placement.expert_count + 1 + params->shape.expert_count;
    struct dispatch_input_sizes sizes = {
        token_count * params->row_bytes << io->expansion_log2,
        io->scales ? token_count * params->header.scale_bytes : 0,
        io->global_scale ? sizeof(float) : 0,
        entry_count * get_index_bytes(params->header.index_type),
        params->weights ? entry_count * sizeof(float) : 0,
        params->placement.table ? placement_word_count * sizeof(uint32_t) : 0};
    return sizes;
}
