/* How a block's warps divide a call's work. Both functions read the header and the chunking. */
#pragma once
#include "kernels/common/params.h"

struct warp_roles compute_warp_roles(const struct kernel_params *params, uint32_t warp_count);

struct schedule compute_schedule(const struct kernel_params *params, const struct warp_roles *roles,
                                 const struct histogram_plan *histogram);
