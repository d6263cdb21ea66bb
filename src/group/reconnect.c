/* See reconnect.h. */
#include "reconnect.h"

#include "monitor.h"
#include "setup.h"

void disconnect_elastic_group(struct group *group) {
    close_gate(group->elastic);
    group->elastic->is_connected = false;
    end_view(group);
    net_context_close(group->net_context);
    group->net_context = nullptr;
    detach_counters(group);
    for (int local_rank = 0; local_rank < group->local_rank_count; local_rank++) {
        mapping_release(group->mappings[local_rank]);
        group->mappings[local_rank] = nullptr;
    }
    remove_monitored_ranks(group->monitor);
}

ferryResult_t connect_elastic_group(struct group *group, const char *action) {
    struct elastic *elastic = group->elastic;
    struct group_setup setup = make_group_setup(group, &elastic->membership.masked, action);
    elastic->membership.generation = bootstrap_get_generation(group->bootstrap);
    elastic->has_request = false;
    clear_fatal_failure(&group->errors);
    ferryResult_t result = connect_group(&setup, open_setup(&setup));
    close_setup(&setup);
    if (result == ferrySuccess)
        elastic->is_connected = true;
    else
        disconnect_elastic_group(group);
    return result;
}
