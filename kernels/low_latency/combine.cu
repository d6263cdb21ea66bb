/* The low-latency combine kernels. The Simple protocol starts from a new context, so that it takes
 * no registers from the low-latency path. */
#include "kernels/cuda/entry.cuh"
#include "kernels/cuda/reduce_in_band.cuh"

#include "combine.h"

constexpr enum kernel_variant SIMPLE_VARIANT = HAS_BULK_COPIES ? VARIANT_BULK : VARIANT_VECTOR;

DEVICE_INLINE bool try_low_latency_kernel(const struct kernel_params *params, bool by_expert,
                                          bool replaces_weights) {
    struct warp_context ctx = init_kernel_context(params, VARIANT_VECTOR, by_expert, false);
    if (!try_low_latency_combine(&ctx, replaces_weights)) return false;
    exit_call(&ctx);
    return true;
}

template <bool by_expert> KERNEL ferry_low_latency_combine(KERNEL_PARAMS) {
    if (try_low_latency_kernel(&params, by_expert, false)) return;
    run_kernel<run_combine, SIMPLE_VARIANT>(&params, by_expert, false);
}

KERNEL ferry_low_latency_combine_with_weights(
    KERNEL_PARAMS, const __grid_constant__ struct kernel_params weights_params) {
    if (try_low_latency_kernel(&params, true, true)) return;
    run_kernel<run_attached_weights_dispatch, VARIANT_VECTOR>(&weights_params, true, false);
    run_kernel<run_combine, SIMPLE_VARIANT>(&params, true, false);
}

const layout_kernels low_latency_combine_kernels = {ferry_low_latency_combine<false>,
                                                    ferry_low_latency_combine<true>};
const two_call_kernel low_latency_combine_with_weights_kernel =
    ferry_low_latency_combine_with_weights;
