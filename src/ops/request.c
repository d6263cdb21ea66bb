/* See request.h. */
#include "request.h"

ferryResult_t parse_events(struct request *request, const ferryEvents_t *events) {
    if (!events) return ferrySuccess;
    TRY(check_range("events.waitCount", events->waitCount, 0, INT32_MAX));
    if (events->waitCount) TRY(check_not_null("events.wait", events->wait));
    for (int i = 0; i < events->waitCount; i++)
        REQUIRE(events->wait[i], "events.wait[%d] is NULL", i);
    request->events = *events;
    return ferrySuccess;
}

bool find_region_offset(const struct group *group, struct array_argument array,
                        uint32_t *region_offset) {
    *region_offset = 0;
    if (!array.pointer || !array.bytes) return true;
    if (group->elastic) return false; /* no peer maps its arena */
    size_t offset = (uintptr_t)array.pointer - (uintptr_t)group->region;
    if (offset < group->layout.arena || offset >= group->layout.bytes ||
        array.bytes > group->layout.bytes - offset || offset % REGION_OFFSET_UNIT)
        return false;
    *region_offset = offset / REGION_OFFSET_UNIT;
    return true;
}

ferryResult_t parse_arrays(struct request *request, const struct group *group,
                           const struct array_argument *arrays) {
    for (const struct array_argument *array = arrays; array->name; array++) {
        if (array->required && array->bytes) TRY(check_not_null(array->name, array->pointer));
        REQUIRE((uintptr_t)array->pointer % array->alignment == 0,
                "%s (%p) is not aligned to %zu bytes", array->name, array->pointer,
                array->alignment);
        size_t offset = group ? (uintptr_t)array->pointer - (uintptr_t)group->region : 0;
        if (group && offset < group->layout.bytes) {
            REQUIRE(array->bytes <= group->layout.bytes - offset,
                    "%s needs %zu bytes, but starts %zu bytes before the arena's end", array->name,
                    array->bytes, group->layout.bytes - offset);
        } else if (array->pointer && array->bytes && !(group && group->skips_pointer_checks)) {
            REQUIRE(request->array_count < MAX_REQUEST_ARRAYS,
                    "%s exceeds the limit of %d arrays in a call", array->name, MAX_REQUEST_ARRAYS);
            request->arrays[request->array_count++] =
                (struct named_array){array->name, array->pointer};
        }
    }
    return ferrySuccess;
}
