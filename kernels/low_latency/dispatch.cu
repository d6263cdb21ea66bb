/* The low-latency dispatch kernels. */
#include "kernels/cuda/entry.cuh"

#include "dispatch.h"

template <enum kernel_variant variant, bool by_expert>
KERNEL ferry_low_latency_dispatch(KERNEL_PARAMS) {
    run_kernel<run_low_latency_dispatch, variant>(&params, by_expert, false);
}

const layout_kernels low_latency_dispatch_kernels =
    BOTH_LAYOUTS(ferry_low_latency_dispatch, VARIANT_VECTOR);
const layout_kernels low_latency_placed_dispatch_kernels =
    BOTH_LAYOUTS(ferry_low_latency_dispatch, VARIANT_EXTENDED_VECTOR);
