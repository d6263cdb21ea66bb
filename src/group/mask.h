/* The checks that the API calls of elastic groups share. */
#pragma once
#include "elastic.h"

/* Like get_group, and fails for a group without config.elasticity. */
ferryResult_t get_elastic_group(ferryGroup_t handle, struct group **group);

/* Waits for the device, and calls `function` with both of the group's locks held. Split calls that
 * a fatal error has interrupted are dropped, and any others are an error. */
ferryResult_t run_mask_call(struct group *group,
                            ferryResult_t function(struct group *, const uint8_t *),
                            const uint8_t *flags);
