/* The entry code of an elastic group's kernels. They have one variant, with every feature. */
#pragma once
#include "kernels/cuda/entry.cuh"

#include "kernels/internode/dispatch.h"
#include "launch.h"

#define ELASTIC_KERNEL_PARAMS KERNEL_PARAMS, const __grid_constant__ struct kernel_params recovery

template <void run_operation(struct warp_context *), bool moves_rows>
DEVICE_INLINE bool run_pass(const struct kernel_params *params, const struct kernel_params *frozen,
                            const struct kernel_params *recovery, bool by_expert) {
    struct warp_context ctx = init_kernel_context(
        params, moves_rows && HAS_BULK_COPIES ? VARIANT_EXTENDED_BULK : VARIANT_EXTENDED_VECTOR,
        by_expert, true);
    ctx.is_elastic = true;
    if (!params->exit.known_failure) run_operation(&ctx);
    bool has_next_pass = end_pass(&ctx, frozen, recovery);
    if (has_next_pass) staging_destroy(&ctx.staging);
    return has_next_pass;
}

/* Out of line, so that it takes no registers from the combine. */
DEVICE_NOINLINE bool run_repair_pass(const struct kernel_params *params,
                                     const struct kernel_params *frozen,
                                     const struct kernel_params *recovery) {
    return run_pass<run_dispatch_internode, false>(params, frozen, recovery,
                                                   params->shape.by_expert);
}

template <enum operation op, void run_operation(struct warp_context *)>
DEVICE_INLINE void run_elastic_kernel(const struct kernel_params *frozen,
                                      const struct kernel_params *recovery, bool by_expert) {
    constexpr bool moves_rows = op == OP_DISPATCH || op == OP_COMBINE;
    __shared__ struct kernel_params params;
    for (bool has_next_pass = true; has_next_pass;) {
        bool is_repair = begin_pass(&params, frozen, recovery) == PASS_REPAIR;
        has_next_pass =
            op == OP_COMBINE && is_repair
                ? run_repair_pass(&params, frozen, recovery)
                : run_pass<run_operation, moves_rows>(&params, frozen, recovery, by_expert);
    }
}
