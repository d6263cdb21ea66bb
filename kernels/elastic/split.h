/* What the send launches of an automatic group add, so that a split call can be run again although
 * the caller may reuse its inputs after that launch. */
#pragma once
#include "kernels/common/saved_inputs.h"
#include "kernels/internode/combine.h"

DEVICE_INLINE void copy_bytes_with_grid(const void *dst_ptr, const void *src_ptr,
                                        uint64_t byte_count) {
    uint64_t vector_count = ((uintptr_t)dst_ptr | (uintptr_t)src_ptr) % 16 ? 0 : byte_count / 16;
    ROLLED_FOR (uint64_t i = get_grid_thread_index(); i < vector_count;
                i += get_grid_thread_count())
        copy_vector((char *)dst_ptr + 16 * i, (const char *)src_ptr + 16 * i);
    ROLLED_FOR (uint64_t i = 16 * vector_count + get_grid_thread_index(); i < byte_count;
                i += get_grid_thread_count())
        ((char *)dst_ptr)[i] = ((const char *)src_ptr)[i];
}

/* Called by every thread of a dispatch's send launch, even a discarded one. */
DEVICE_NOINLINE void save_dispatch_inputs(const struct kernel_params *send,
                                          const struct kernel_params *recovery) {
    struct dispatch_input_sizes sizes = get_dispatch_input_sizes(send);
    const struct dispatch_io *src_io = &send->dispatch, *dst_io = &recovery->dispatch;
    copy_bytes_with_grid(dst_io->tokens, src_io->tokens, sizes.token_bytes);
    copy_bytes_with_grid(dst_io->global_scale, src_io->global_scale, sizes.global_scale_bytes);
    copy_bytes_with_grid(recovery->indices, send->indices, sizes.index_bytes);
    copy_bytes_with_grid(recovery->weights, send->weights, sizes.weight_bytes);
    copy_bytes_with_grid(recovery->placement.table, send->placement.table, sizes.placement_bytes);
    uint64_t src_stride = src_io->scale_column_stride, dst_stride = dst_io->scale_column_stride;
    copy_bytes_with_grid(dst_io->scales, src_io->scales, src_stride ? 0 : sizes.scale_bytes);
    ROLLED_FOR (uint64_t i = get_grid_thread_index(); src_stride && i < sizes.scale_bytes / 4;
                i += get_grid_thread_count())
        ((uint32_t *)dst_io->scales)[i] =
            ((const uint32_t *)src_io->scales)[i / dst_stride * src_stride + i % dst_stride];
}

/* A combine's rows are too many to save. Its send launch therefore ends only when every rank has
 * begun it, so that a rank that is missing makes that launch fail, and not the finish launch. */
DEVICE_INLINE void run_combine_elastic(struct warp_context *ctx) {
    const struct kernel_params *params = ctx->params;
    run_combine_internode(ctx);
    if (params->launch_kind == LAUNCH_SEND && params->elastic.is_automatic)
        receive_notifies(ctx, params->table.header->id);
}
