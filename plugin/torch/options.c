/* Options of a group that only the Python package sets. */
#include "ferry_torch.h"
#include "group/group.h"

void ferryTorchDisablePointerChecks(ferryGroup_t handle) {
    struct group *group;
    if (!get_group(handle, &group)) group->skips_pointer_checks = true;
}

int ferryTorchWasCaptured(ferryGroup_t handle) {
    struct group *group;
    return !get_group(handle, &group) && group->was_captured;
}

void ferryTorchSetInterruptCheck(ferryGroup_t handle, int (*is_interrupted)(void)) {
    struct group *group;
    if (!get_group(handle, &group)) group->host_status->is_interrupted = is_interrupted;
}
