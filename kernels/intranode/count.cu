/* The intranode count kernel. */
#include "kernels/cuda/entry.cuh"

#include "count.h"

KERNEL ferry_count(KERNEL_PARAMS) {
    run_kernel<run_count, VARIANT_EXTENDED_VECTOR>(&params, params.shape.by_expert, false);
}

const kernel_set intranode_count_kernels = SINGLE_KERNEL(ferry_count);
