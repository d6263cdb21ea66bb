/* ferryMemAlloc and ferryMemFree: convert between pointers and offsets in a group's arena. */
#include "group.h"
#include "util/check.h"

static char *get_arena_base(const struct group *group) {
    return group->region + group->layout.arena;
}

ferryResult_t ferryMemAlloc(ferryGroup_t handle, size_t bytes, void **pointer) {
    struct group *group;
    TRY(get_group(handle, &group));
    TRY(check_not_null("pointer", pointer));
    TRY(check_not_suspended(group));
    /* After a fatal error, a delayed peer may still write to blocks that have been freed. */
    TRY(check_failure(&group->errors));
    if (!bytes) {
        *pointer = nullptr;
        return ferrySuccess;
    }
    size_t offset;
    TRY(arena_allocate_block(&group->arena, bytes, &offset));
    *pointer = get_arena_base(group) + offset;
    return ferrySuccess;
}

ferryResult_t ferryMemFree(ferryGroup_t handle, void *pointer) {
    struct group *group;
    TRY(get_group(handle, &group));
    if (!pointer) return ferrySuccess;
    size_t offset = (uintptr_t)pointer - (uintptr_t)get_arena_base(group);
    REQUIRE(arena_free_block(&group->arena, offset),
            "pointer %p is not from ferryMemAlloc on this group, or is already free", pointer);
    return ferrySuccess;
}
