/* The kernels of elastic groups that move no rows. */
#include "entry.cuh"

#include "kernels/internode/barrier.h"
#include "kernels/internode/count.h"

KERNEL ferry_gate(KERNEL_PARAMS) {
    run_gate(&params);
}

KERNEL ferry_count_elastic(KERNEL_PARAMS) {
    run_elastic_kernel<OP_COUNT, run_count_internode>(&params, &params, params.shape.by_expert);
}

KERNEL ferry_barrier_elastic(KERNEL_PARAMS) {
    run_elastic_kernel<OP_BARRIER, run_barrier_internode>(&params, &params, false);
}

const layout_kernels gate_kernels = ANY_LAYOUT(ferry_gate),
                     elastic_count_kernels = ANY_LAYOUT(ferry_count_elastic),
                     elastic_barrier_kernels = ANY_LAYOUT(ferry_barrier_elastic);
