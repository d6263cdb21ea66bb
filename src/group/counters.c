/* A group's traffic counters. Launches keep them in device memory, so they are saved on the host
 * whenever that memory is released. */
#include "group.h"
#include "util/check.h"

static ferryResult_t add_device_counters(const struct group *group, int first_peer, int peer_count,
                                         struct peer_counters *totals) {
    struct peer_counters counters[peer_count];
    for (int bank = 0; bank < (group->elastic ? BANK_COUNT : 1); bank++) {
        const struct control_block *control =
            (struct control_block *)(group->regions[group->local_rank] +
                                     bank * group->layout.bank_bytes);
        TRY(group->backend->copy(group->backend_state, counters, &control->counters[first_peer],
                                 sizeof counters));
        for (int i = 0; i < peer_count; i++) {
            totals[i].sent_bytes += counters[i].sent_bytes;
            totals[i].received_bytes += counters[i].received_bytes;
            totals[i].network_rows += counters[i].network_rows;
            totals[i].waited_ns += counters[i].waited_ns;
        }
    }
    return ferrySuccess;
}

void attach_counters(struct group *group) {
    pthread_mutex_lock(&group->counters_lock);
    group->has_device_counters = true;
    pthread_mutex_unlock(&group->counters_lock);
}

void detach_counters(struct group *group) {
    pthread_mutex_lock(&group->counters_lock);
    if (group->has_device_counters)
        add_device_counters(group, 0, group->rank_count, group->saved_counters);
    group->has_device_counters = false;
    pthread_mutex_unlock(&group->counters_lock);
}

ferryResult_t ferryGroupGetCounters(ferryGroup_t handle, int peer, ferryCounters_t *counters) {
    struct group *group;
    TRY(get_group(handle, &group));
    TRY(check_range("peer", peer, 0, group->rank_count - 1));
    TRY(CHECK_STRUCT("counters", counters));
    pthread_mutex_lock(&group->counters_lock);
    struct peer_counters traffic = group->saved_counters[peer];
    ferryResult_t result =
        group->has_device_counters ? add_device_counters(group, peer, 1, &traffic) : ferrySuccess;
    pthread_mutex_unlock(&group->counters_lock);
    TRY(result);
    *counters = (ferryCounters_t){
        .size = counters->size,
        .sentBytes = traffic.sent_bytes,
        .receivedBytes = traffic.received_bytes,
        .networkBytes = __atomic_load_n(&group->network_bytes[peer], __ATOMIC_RELAXED),
        .networkRows = traffic.network_rows,
        .waitedNs = traffic.waited_ns,
    };
    return ferrySuccess;
}
