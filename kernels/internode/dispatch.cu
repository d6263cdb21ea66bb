/* The internode dispatch kernels. */
#include "kernels/cuda/entry.cuh"

#include "dispatch.h"

template <enum kernel_variant variant, bool by_expert>
KERNEL ferry_dispatch_internode(KERNEL_PARAMS) {
    run_kernel<run_dispatch_internode, variant>(&params, by_expert, true);
}

const kernel_set internode_dispatch_kernels = ALL_INTERNODE_KERNELS(ferry_dispatch_internode);
