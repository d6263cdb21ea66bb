/* The dispatch kernels of elastic groups. */
#include "entry.cuh"

template <bool by_expert> KERNEL ferry_dispatch_elastic(ELASTIC_KERNEL_PARAMS) {
    run_elastic_kernel<OP_DISPATCH, run_dispatch_internode>(&params, &recovery, by_expert);
}

const elastic_kernels elastic_dispatch_kernels = {ferry_dispatch_elastic<false>,
                                                  ferry_dispatch_elastic<true>};
