/* The combine kernels of elastic groups. */
#include "entry.cuh"

template <bool by_expert> KERNEL ferry_combine_elastic(ELASTIC_KERNEL_PARAMS) {
    run_elastic_kernel<OP_COMBINE, run_combine_elastic>(&params, &recovery, by_expert);
}

const elastic_kernels elastic_combine_kernels = {ferry_combine_elastic<false>,
                                                 ferry_combine_elastic<true>};
