/* The intranode barrier kernel. */
#include "kernels/cuda/entry.cuh"

#include "barrier.h"

KERNEL ferry_barrier(KERNEL_PARAMS) {
    run_kernel<run_barrier, VARIANT_VECTOR>(&params, false, false);
}

const kernel_set intranode_barrier_kernels = SINGLE_KERNEL(ferry_barrier);
