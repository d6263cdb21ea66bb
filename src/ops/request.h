/* Validation of the arguments that every operation has: arrays and events. */
#pragma once
#include "group/launch.h"
#include "util/check.h"

/* `events` may be NULL. */
ferryResult_t parse_events(struct request *request, const ferryEvents_t *events);

/* One of the caller's arrays. */
struct array_argument {
    const char *name;
    const void *pointer;
    size_t bytes, alignment;
    bool required;
};

/* Validates a list that ends with an unnamed array, and records those that the backend must check.
 * `group` may be nullptr. */
ferryResult_t parse_arrays(struct request *request, const struct group *group,
                           const struct array_argument *arrays);

/* Whether the whole array is in the arena, and if so its offset as a call header has it. An array
 * that is empty or absent counts as being there, at offset 0. */
bool find_region_offset(const struct group *group, struct array_argument array,
                        uint32_t *region_offset);
