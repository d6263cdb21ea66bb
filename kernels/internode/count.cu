/* The internode count kernel. */
#include "kernels/cuda/entry.cuh"

#include "count.h"

KERNEL ferry_count_internode(KERNEL_PARAMS) {
    run_kernel<run_count_internode, VARIANT_EXTENDED_VECTOR>(&params, params.shape.by_expert, true);
}

const kernel_set internode_count_kernels = SINGLE_KERNEL(ferry_count_internode);
