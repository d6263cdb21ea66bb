/* Divides a router's work into slices, tiles and blocks, and lays out its workspace. */
#pragma once
#include "backend/backend.h"

/* This depends only on the shape, and does not decrease with token_count. */
size_t compute_router_workspace_bytes(const struct router_params *params);

/* Completes a launch whose shape and arrays are set. The tiles are sized for sm_count SMs. */
ferryResult_t plan_router_launch(struct router_launch *launch, const struct device *device,
                                 uint32_t sm_count, char *workspace);
