/* Validates a caller's placement, and stores it in a launch's parameters. */
#pragma once
#include "request.h"

/* For the request's last launch, whose shape is set. Does nothing for a placement of zeros. */
ferryResult_t parse_placement(struct request *request, const struct group *group,
                              const ferryPlacement_t *placement);
