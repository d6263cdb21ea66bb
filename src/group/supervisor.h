/* An elastic group's thread, which changes the mask when a launch has failed, when another rank
 * asks for a recovery, or when a launch has reached the gate after ferryGroupSetMask. */
#pragma once
#include "group.h"

ferryResult_t start_supervisor(struct group *group);

/* Accepts any group. */
void stop_supervisor(struct group *group);
