/* ferryBarrier, and the streams that it orders. */
#include "submit.h"

ferryResult_t ferryBarrier(ferryGroup_t handle, int acrossRanks, const ferryEvents_t *events,
                           ferryStream_t stream) {
    struct group *group;
    TRY(get_group(handle, &group));
    struct request request;
    init_request(&request, stream);
    request.joins_streams = true;
    TRY(parse_events(&request, events));
    if (acrossRanks) TRY(add_barrier_launch(&request, group));
    return submit_request(&request, group, nullptr, nullptr);
}

ferryResult_t ferryGroupAddStream(ferryGroup_t handle, ferryStream_t stream) {
    struct group *group;
    TRY(get_group(handle, &group));
    TRY(lock_group(group));
    ferryResult_t result = group->backend->add_stream(group->backend_state, stream);
    pthread_mutex_unlock(&group->lock);
    return result;
}

ferryResult_t ferryGroupForgetStream(ferryGroup_t handle, ferryStream_t stream) {
    struct group *group;
    TRY(get_group(handle, &group));
    TRY(lock_group(group));
    group->backend->remove_stream(group->backend_state, stream);
    pthread_mutex_unlock(&group->lock);
    return ferrySuccess;
}
