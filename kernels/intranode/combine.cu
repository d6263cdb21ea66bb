/* The intranode combine kernels. */
#include "kernels/cuda/entry.cuh"

#include "combine.h"

template <enum kernel_variant variant, bool by_expert> KERNEL ferry_combine(KERNEL_PARAMS) {
    run_kernel<run_combine, variant>(&params, by_expert, false);
}

const kernel_set intranode_combine_kernels = ALL_KERNELS(ferry_combine);
