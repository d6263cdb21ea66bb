/* Validation of a router's arguments, for ferrySelectExperts and for dispatch. */
#pragma once
#include "request.h"

/* Validates `router`, and adds its launch to `request`. `group` may be nullptr. */
ferryResult_t add_router_launch(struct request *request, const struct group *group,
                                const struct device *device, const ferryRouter_t *router);
