/* The lock-free table that maps handles to groups. */
#include "handle.h"

#include <stdatomic.h>
#include <unistd.h>

#include "util/check.h"

enum { MAX_GROUP_COUNT = 16384 };

/* A handle is serial number * MAX_GROUP_COUNT + the index of its entry. */
static struct entry {
    _Atomic(ferryGroup_t) handle; /* nullptr if the entry is free */
    struct group *group;
    pid_t process_id;
} entries[MAX_GROUP_COUNT];

static atomic_uintptr_t last_serial_number;

static struct entry *get_entry(ferryGroup_t handle) {
    return &entries[(uintptr_t)handle % MAX_GROUP_COUNT];
}

ferryResult_t register_group(struct group *group, ferryGroup_t *handle) {
    uintptr_t first_handle = ++last_serial_number * MAX_GROUP_COUNT;
    for (uintptr_t index = 0; index < MAX_GROUP_COUNT; index++) {
        struct entry *entry = &entries[index];
        ferryGroup_t expected = nullptr, candidate = (ferryGroup_t)(first_handle + index);
        if (!atomic_compare_exchange_strong(&entry->handle, &expected, candidate)) continue;
        entry->group = group;
        entry->process_id = getpid();
        *handle = candidate;
        return ferrySuccess;
    }
    return FAIL(ferryOutOfMemory, "this process has %d groups, which is the maximum",
                MAX_GROUP_COUNT);
}

bool is_inherited_handle(ferryGroup_t handle) {
    return get_entry(handle)->handle == handle && get_entry(handle)->process_id != getpid();
}

ferryResult_t get_group(ferryGroup_t handle, struct group **group) {
    TRY(check_not_null("group", handle));
    const struct entry *entry = get_entry(handle);
    REQUIRE(entry->handle == handle, "group (%p) has been destroyed, or is not a group handle",
            (void *)handle);
    if (is_inherited_handle(handle))
        return FAIL(ferryInvalidUsage,
                    "group belongs to process %d, and cannot be used in its forked child %d",
                    entry->process_id, getpid());
    *group = entry->group;
    return ferrySuccess;
}

void unregister_group(ferryGroup_t handle) {
    if (handle) get_entry(handle)->handle = nullptr;
}
