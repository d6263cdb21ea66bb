/* See supervisor.h. */
#include "supervisor.h"

#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "mask_change.h"
#include "util/system.h"

enum { POLL_INTERVAL_US = 5000 };

struct supervisor {
    struct group *group;
    pthread_t thread;
    atomic_bool is_stopping;
};

static void *run_supervisor_thread(void *argument) {
    struct supervisor *supervisor = argument;
    struct group *group = supervisor->group;
    prctl(PR_SET_NAME, "ferry-elastic");
    log_expect_failures(); /* the error that remains after all attempts is reported by a launch */
    for (; !supervisor->is_stopping; usleep(POLL_INTERVAL_US)) {
        lock_membership(group);
        if (group->elastic->is_connected) {
            bootstrap_set_stop_flag(group->bootstrap, &supervisor->is_stopping);
            handle_membership_events(group);
            bootstrap_set_stop_flag(group->bootstrap, nullptr);
        }
        unlock_membership(group);
    }
    return nullptr;
}

ferryResult_t start_supervisor(struct group *group) {
    struct supervisor *supervisor = calloc(1, sizeof *supervisor);
    if (!supervisor)
        return FAIL(ferryOutOfMemory, "cannot allocate %zu bytes of host memory for the supervisor",
                    sizeof *supervisor);
    supervisor->group = group;
    int error = thread_start(&supervisor->thread, nullptr, run_supervisor_thread, supervisor);
    if (!error) {
        group->elastic->supervisor = supervisor;
        return ferrySuccess;
    }
    free(supervisor);
    return FAIL(ferrySystemError, "cannot start the supervisor thread: %s", strerror(error));
}

void stop_supervisor(struct group *group) {
    struct supervisor *supervisor = group->elastic ? group->elastic->supervisor : nullptr;
    if (!supervisor) return;
    supervisor->is_stopping = true;
    pthread_join(supervisor->thread, nullptr);
    free(supervisor);
}
