/* Plans a launch: everything in its kernel_params that follows from the arguments and the device.
 */
#pragma once
#include "low_latency.h"

/* What a group contributes to the plan of each launch. */
struct plan_inputs {
    const struct device *device;
    uint32_t default_sm_count, max_sm_count;
    struct link_model link;
};

/* `sm_count` is this call's. */
ferryResult_t plan_launch(struct launch *launch, const struct plan_inputs *inputs,
                          uint32_t sm_count);

/* Makes a planned dispatch with as many blocks the second argument of the launch's kernel. */
ferryResult_t attach_dispatch(struct launch *launch, const struct launch *dispatch,
                              const struct device *device);
