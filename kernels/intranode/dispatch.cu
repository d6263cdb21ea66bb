/* The intranode dispatch kernels. */
#include "kernels/cuda/entry.cuh"

#include "dispatch.h"

template <enum kernel_variant variant, bool by_expert> KERNEL ferry_dispatch(KERNEL_PARAMS) {
    run_kernel<run_dispatch, variant>(&params, by_expert, false);
}

const kernel_set intranode_dispatch_kernels = ALL_KERNELS(ferry_dispatch);
