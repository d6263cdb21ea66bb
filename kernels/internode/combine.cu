/* The internode combine kernels. */
#include "kernels/cuda/entry.cuh"

#include "combine.h"

template <enum kernel_variant variant, bool by_expert>
KERNEL ferry_combine_internode(KERNEL_PARAMS) {
    run_kernel<run_combine_internode, variant>(&params, by_expert, true);
}

const kernel_set internode_combine_kernels = ALL_INTERNODE_KERNELS(ferry_combine_internode);
