/* The planner of expert placements, behind ferryPlacementPlan. */
#pragma once
#include "ferry.h"

/* `args` must be valid. Fails only if the host is out of memory. */
ferryResult_t plan_placement(const ferryPlacementPlanArgs_t *args);
