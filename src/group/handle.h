/* Public handles of groups. A handle is never reused, so that a destroyed group's stays invalid. */
#pragma once
#include "ferry.h"

struct group;

ferryResult_t register_group(struct group *group, ferryGroup_t *handle);

/* Fails for a handle that is null, unregistered or inherited through fork. Takes no lock. */
ferryResult_t get_group(ferryGroup_t handle, struct group **group);

/* Whether a parent process registered the handle. */
bool is_inherited_handle(ferryGroup_t handle);

/* Accepts nullptr. */
void unregister_group(ferryGroup_t handle);
