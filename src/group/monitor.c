/* A group's monitor thread; see monitor.h. */
#include "monitor.h"

#include <fcntl.h>
#include <semaphore.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "util/clock.h"
#include "util/system.h"

enum { TICK_MS = 10, TICKS_PER_LIVENESS_CHECK = 5 };

struct monitor {
    struct error_state *errors;
    int timeout_ms;
    int liveness_descriptor;
    pthread_mutex_t lock; /* guards the next two */
    struct monitored_rank {
        int rank, liveness_descriptor;
    } ranks[FERRY_MAX_NODE_RANKS];
    int rank_count;
    bool is_started;
    pthread_t thread;
    sem_t stop_request;
};

static void detect_exited_ranks(struct monitor *monitor) {
    pthread_mutex_lock(&monitor->lock);
    for (int i = 0; i < monitor->rank_count; i++) {
        struct monitored_rank peer = monitor->ranks[i];
        struct flock lock = {.l_type = F_WRLCK};
        if (!fcntl(peer.liveness_descriptor, F_GETLK, &lock) && lock.l_type == F_UNLCK)
            set_rank_bit(monitor->errors->host_status->exited, peer.rank);
    }
    pthread_mutex_unlock(&monitor->lock);
}

static bool wait_for_stop_request(struct monitor *monitor, int64_t deadline_ms) {
    struct timespec deadline = {deadline_ms / 1000, deadline_ms % 1000 * 1000000};
    return !sem_clockwait(&monitor->stop_request, CLOCK_MONOTONIC, &deadline);
}

static void *run_monitor_thread(void *argument) {
    struct monitor *monitor = argument;
    prctl(PR_SET_NAME, "ferry-monitor");
    /* A longer tick means that the process was suspended, which does not count toward timeouts. */
    int64_t max_tick_ms = TICK_MS + monitor->timeout_ms / 8, previous_ms = get_time_ms();
    for (uint64_t tick = 0; !wait_for_stop_request(monitor, previous_ms + TICK_MS); tick++) {
        int64_t now_ms = get_time_ms();
        __atomic_fetch_add(&monitor->errors->host_status->running_ms,
                           MIN(now_ms - previous_ms, max_tick_ms), __ATOMIC_RELAXED);
        previous_ms = now_ms;
        if (tick % TICKS_PER_LIVENESS_CHECK == 0) detect_exited_ranks(monitor);
        log_reported_errors(monitor->errors);
    }
    return nullptr;
}

ferryResult_t create_monitor(struct error_state *errors, int timeout_ms, struct monitor **monitor) {
    if (!(*monitor = malloc(sizeof **monitor)))
        return FAIL(ferryOutOfMemory, "cannot allocate %zu bytes of host memory for the monitor",
                    sizeof **monitor);
    int descriptor = memfd_create("ferry-liveness", MFD_CLOEXEC);
    **monitor = (struct monitor){.errors = errors,
                                 .timeout_ms = timeout_ms,
                                 .liveness_descriptor = descriptor,
                                 .lock = PTHREAD_MUTEX_INITIALIZER};
    sem_init(&(*monitor)->stop_request, false, 0);
    if (descriptor >= 0 && !fcntl(descriptor, F_SETLK, &(struct flock){.l_type = F_WRLCK}))
        return ferrySuccess;
    return FAIL(ferrySystemError, "cannot create and lock the liveness file: %m");
}

int get_liveness_descriptor(const struct monitor *monitor) {
    return monitor->liveness_descriptor;
}

void add_monitored_rank(struct monitor *monitor, int rank, int liveness_descriptor) {
    pthread_mutex_lock(&monitor->lock);
    int index = 0;
    while (index < monitor->rank_count && monitor->ranks[index].rank != rank) index++;
    if (index < monitor->rank_count)
        close(monitor->ranks[index].liveness_descriptor);
    else
        monitor->rank_count++;
    monitor->ranks[index] = (struct monitored_rank){rank, liveness_descriptor};
    pthread_mutex_unlock(&monitor->lock);
}

void remove_monitored_ranks(struct monitor *monitor) {
    pthread_mutex_lock(&monitor->lock);
    while (monitor->rank_count) close(monitor->ranks[--monitor->rank_count].liveness_descriptor);
    clear_rank_bits(monitor->errors->host_status->exited);
    pthread_mutex_unlock(&monitor->lock);
}

ferryResult_t start_monitor(struct monitor *monitor) {
    if (monitor->is_started) return ferrySuccess;
    monitor->errors->host_status->running_ms = 1; /* in a wait, a start time of 0 means unset */
    int error = thread_start(&monitor->thread, nullptr, run_monitor_thread, monitor);
    monitor->is_started = !error;
    return error ? FAIL(ferrySystemError, "cannot start the monitor thread: %s", strerror(error))
                 : ferrySuccess;
}

void destroy_monitor(struct monitor *monitor) {
    if (!monitor) return;
    sem_post(&monitor->stop_request);
    if (monitor->is_started) pthread_join(monitor->thread, nullptr);
    remove_monitored_ranks(monitor);
    if (monitor->liveness_descriptor >= 0) close(monitor->liveness_descriptor);
    sem_destroy(&monitor->stop_request);
    free(monitor);
}
