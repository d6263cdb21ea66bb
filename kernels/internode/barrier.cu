/* The internode barrier kernel. */
#include "kernels/cuda/entry.cuh"

#include "barrier.h"

KERNEL ferry_barrier_internode(KERNEL_PARAMS) {
    run_kernel<run_barrier_internode, VARIANT_VECTOR>(&params, false, true);
}

const kernel_set internode_barrier_kernels = SINGLE_KERNEL(ferry_barrier_internode);
