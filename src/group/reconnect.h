/* Replaces the banks and the network buffers of an elastic group. Unlike a change of the mask, that
 * makes CUDA calls, so it runs in the calling thread, with the device idle and both locks held. */
#pragma once
#include "mask_change.h"

/* Closes the gate, and frees them. */
void disconnect_elastic_group(struct group *group);

/* Collective among the members, in the bootstrap's current generation. A failure leaves the group
 * disconnected. `action` is as in struct group_setup. */
ferryResult_t connect_elastic_group(struct group *group, const char *action);
