/* The sizes of a call's histogram and of its other arrays in shared memory. */
#pragma once
#include "kernels/common/params.h"

/* All zero for a call that reads no indices. */
struct histogram_plan compute_histogram_plan(const struct kernel_params *params);

/* Everything up to the staging buffers, which take the rest; staging_bytes is left 0. */
struct smem_layout compute_smem_layout(const struct kernel_params *params,
                                       const struct histogram_plan *histogram);
