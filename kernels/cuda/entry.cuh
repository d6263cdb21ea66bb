/* The entry code and declaration macros of all kernels. */
#pragma once
#include "quantize.cuh"
#include "reduce.cuh"
#include "reduce_quantized.cuh"

#include "kernels/steps/exit.h"

#define KERNEL static __global__ __launch_bounds__(KERNEL_MAX_WARPS *KERNEL_WARP_SIZE, 1) void
#define KERNEL_PARAMS const __grid_constant__ struct kernel_params params

/* Initialisers of a kernel_set. */
// clang-format off
#define ANY_LAYOUT(kernel) {kernel, kernel}
#define TWO_KERNELS(vector_kernel, bulk_kernel) {                                   \
    ANY_LAYOUT(vector_kernel), ANY_LAYOUT(vector_kernel), ANY_LAYOUT(bulk_kernel),  \
    ANY_LAYOUT(bulk_kernel), ANY_LAYOUT(bulk_kernel), ANY_LAYOUT(bulk_kernel)}
#define SINGLE_KERNEL(kernel) TWO_KERNELS(kernel, kernel)
#define BOTH_LAYOUTS(kernel, variant) {kernel<variant, false>, kernel<variant, true>}
#define KERNELS_WITH_EAGER_VARIANT(kernel, eager_variant) {                              \
    BOTH_LAYOUTS(kernel, VARIANT_VECTOR), BOTH_LAYOUTS(kernel, VARIANT_EXTENDED_VECTOR), \
    BOTH_LAYOUTS(kernel, VARIANT_BULK), BOTH_LAYOUTS(kernel, VARIANT_EXTENDED_BULK),     \
    BOTH_LAYOUTS(kernel, VARIANT_FAST), BOTH_LAYOUTS(kernel, eager_variant)}
#define ALL_KERNELS(kernel) KERNELS_WITH_EAGER_VARIANT(kernel, VARIANT_FAST_EAGER)
/* Internode, only the launches of a split call are eager from the start. */
#define ALL_INTERNODE_KERNELS(kernel) KERNELS_WITH_EAGER_VARIANT(kernel, VARIANT_BULK)
// clang-format on

/* Constant arguments remove their branches from the kernel. */
DEVICE_INLINE struct warp_context init_kernel_context(const struct kernel_params *params,
                                                      enum kernel_variant variant, bool by_expert,
                                                      bool is_internode) {
    bool is_fast_path = variant >= VARIANT_FAST;
    struct warp_context ctx;
    ctx.shape = params->shape;
    ctx.shape.by_expert = by_expert;
    ctx.options = is_fast_path ? kernel_options{} : params->options;
    if (variant != VARIANT_EXTENDED_VECTOR && variant != VARIANT_EXTENDED_BULK)
        ctx.options.extended = {};
    ctx.eager_send = is_fast_path ? variant == VARIANT_FAST_EAGER : params->header.eager_send;
    ctx.is_internode = is_internode;
    ctx.has_further_call = ctx.is_elastic = false;
    ctx.staging.use_bfloat16_adds = is_internode;
    ctx.staging.use_bulk_copies = variant >= VARIANT_BULK;
    ctx.staging.use_evict_first = params->chunking.use_evict_first;
    ctx.staging.data_type =
        ctx.options.combine.non_bf16 ? params->header.data_type : (uint32_t)ferryBfloat16;
    /* The shuffle pins the address in a register; otherwise it is recomputed at every use. */
    init_warp_context(&ctx, params,
                      (char *)to_generic_pointer(
                          __shfl_sync(FULL_WARP_MASK, to_shared_address(get_dynamic_smem()), 0)));
    return ctx;
}

/* The body of a kernel. Only the vector variants are launched below SM90, so the others get no
 * body there. */
template <void run_operation(struct warp_context *), enum kernel_variant variant>
DEVICE_INLINE void run_kernel([[maybe_unused]] const struct kernel_params *params,
                              [[maybe_unused]] bool by_expert, [[maybe_unused]] bool is_internode) {
    if constexpr (HAS_BULK_COPIES || variant < VARIANT_BULK) {
        struct warp_context ctx = init_kernel_context(params, variant, by_expert, is_internode);
        run_operation(&ctx);
        exit_call(&ctx);
    } else {
        trap_launch();
    }
}
