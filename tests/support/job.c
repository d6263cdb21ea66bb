/* Starts a job's ranks, and implements their barrier and allgather in shared memory. */
#include "job.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "communicator.h"
#include "report.h"
#include "routing_plan.h"
#include "threads.h"

enum { SLOT_BYTES = 4096, EXIT_CHECK_FAILED = 3 };

/* Shared by all ranks. Its waits need no timeout, since a rank that crashes ends the whole job. */
struct rendezvous {
    pthread_barrier_t barriers[FERRY_MAX_RANKS]; /* indexed by the number of masked ranks */
    char slots[][SLOT_BYTES];
};

static size_t get_rendezvous_bytes(int rank_count) {
    return sizeof(struct rendezvous) + (size_t)rank_count * SLOT_BYTES;
}

static struct rendezvous *rendezvous_create(int rank_count) {
    struct rendezvous *rendezvous = mmap(nullptr, get_rendezvous_bytes(rank_count),
                                         PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (rendezvous == MAP_FAILED) exit_with_error("could not map the ranks' shared memory: %m");
    pthread_barrierattr_t attributes;
    pthread_barrierattr_init(&attributes);
    pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    for (int masked_count = 0; masked_count < rank_count; masked_count++)
        pthread_barrier_init(&rendezvous->barriers[masked_count], &attributes,
                             rank_count - masked_count);
    pthread_barrierattr_destroy(&attributes);
    return rendezvous;
}

static int rendezvous_allgather(void *context, const void *local_data, void *gathered,
                                size_t bytes) {
    const struct rank *rank = context;
    struct rendezvous *rendezvous = rank->rendezvous;
    for (size_t offset = 0; offset < bytes; offset += SLOT_BYTES) {
        size_t chunk_bytes = MIN(bytes - offset, SLOT_BYTES);
        memcpy(rendezvous->slots[rank->id], (const char *)local_data + offset, chunk_bytes);
        pthread_barrier_wait(&rendezvous->barriers[rank->masked_count]);
        for (int peer = 0; peer < rank->rank_count; peer++)
            memcpy((char *)gathered + peer * bytes + offset, rendezvous->slots[peer], chunk_bytes);
        pthread_barrier_wait(&rendezvous->barriers[rank->masked_count]);
    }
    return 0;
}

void rank_allgather(struct rank *rank, const void *local_data, void *gathered, size_t bytes) {
    if (rank->allgather(rank, local_data, gathered, bytes))
        exit_with_error("the ranks' allgather failed");
}

int64_t rank_sum(struct rank *rank, int64_t value) {
    int64_t gathered[rank->rank_count], sum = 0;
    rank_allgather(rank, &value, gathered, sizeof value);
    for (int peer = 0; peer < rank->rank_count; peer++) sum += gathered[peer];
    return sum;
}

void rank_barrier(struct rank *rank) {
    if (rank->rendezvous) {
        pthread_barrier_wait(&rank->rendezvous->barriers[rank->masked_count]);
        return;
    }
    char local_data = 0, gathered[rank->rank_count];
    rank_allgather(rank, &local_data, gathered, 1);
}

void synchronize_ranks(struct rank *rank) {
    rank_barrier(rank); /* with more ranks than hardware queues, all must launch first */
    rank->device->synchronize(rank->stream);
    rank_barrier(rank);
}

ferryResult_t rank_create_group(struct rank *rank, ferryConfig_t config) {
    char node_id[16];
    snprintf(node_id, sizeof node_id, "%d", rank->rank_nodes[rank->id]);
    config.size = sizeof config;
    config.backend = rank->device->backend;
    if (rank->job->rank_nodes) config.nodeId = node_id;
    ferryResult_t result =
        rank->comm ? ferryGroupCreate(rank->comm, &config, &rank->group)
                   : ferryGroupCreateWithAllgather(rank->id, rank->rank_count, rank->allgather,
                                                   rank, &config, &rank->group);
    if (!result && !rank->job->rank_nodes) rank_query_nodes(rank);
    return result;
}

void rank_query_nodes(struct rank *rank) {
    rank->masked_count = 0;
    for (int peer = 0, node; peer < rank->rank_count; peer++) {
        CHECK_SUCCESS(ferryGroupGetNode(rank->group, peer, &node));
        rank->rank_nodes[peer] = node < 0 ? MASKED : node;
        rank->masked_count += node < 0;
    }
}

ferryGroupInfo_t rank_get_group_info(const struct rank *rank) {
    ferryGroupInfo_t info = {.size = sizeof info};
    CHECK_SUCCESS(ferryGroupGetInfo(rank->group, &info));
    return info;
}

ferryCounters_t rank_get_counters(const struct rank *rank, int peer) {
    ferryCounters_t counters = {.size = sizeof counters};
    CHECK_SUCCESS(ferryGroupGetCounters(rank->group, peer, &counters));
    return counters;
}

void rank_destroy_group(struct rank *rank) {
    synchronize_ranks(rank);
    CHECK_SUCCESS(ferryGroupDestroy(rank->group));
    rank->group = nullptr;
    rank_barrier(rank);
}

/* Compares UUIDs, since a launcher may show each rank only its own GPU, with ordinal 0. */
static void identify_gpus(struct rank *rank) {
    char uuid[16], uuids[FERRY_MAX_RANKS][sizeof uuid];
    rank->device->get_uuid(rank->gpu, uuid);
    rank_allgather(rank, uuid, uuids, sizeof uuid);
    for (int peer = 0; peer < rank->rank_count; peer++) {
        int first_rank = 0;
        while (first_rank < peer && memcmp(uuids[first_rank], uuids[peer], sizeof uuid) != 0)
            first_rank++;
        rank->distinct_gpu_count += first_rank == peer;
        if (peer == rank->id) rank->is_first_on_gpu = first_rank == peer;
    }
}

bool has_shared_gpus(const struct rank *rank) {
    return rank->job->gpu_count && rank->distinct_gpu_count < rank->rank_count;
}

void rank_run(struct rank *rank) {
    const struct job *job = rank->job;
    set_report_context("rank %d", rank->id);
    rank->device = job->device;
    if (job->rank_nodes)
        memcpy(rank->rank_nodes, job->rank_nodes, rank->rank_count * sizeof *rank->rank_nodes);
    rank->gpu = job->gpu_count ? rank->local_id % job->gpu_count : -1;
    rank->device->select(rank->gpu);
    if (job->gpu_count) identify_gpus(rank);
    rank->stream = rank->device->stream_create();
    if (job->bootstrap != BOOTSTRAP_ALLGATHER && !rank->comm) rank->comm = communicator_join(rank);
    job->body(rank);
    if (rank->comm) communicator_destroy(rank->comm);
    rank->device->stream_destroy(rank->stream);
}

static int run_thread(int index, void *ranks) {
    rank_run((struct rank *)ranks + index);
    return 0;
}

static bool run_threads(const struct job *job, struct rank *ranks) {
    int initial_failure_count = get_failure_count();
    if (job->bootstrap != BOOTSTRAP_ALLGATHER) {
        struct ncclComm **comms = allocate_zeroed(job->rank_count, sizeof(struct ncclComm *));
        communicators_create(comms, job->rank_count);
        for (int i = 0; i < job->rank_count; i++) ranks[i].comm = comms[i];
        free(comms);
    }
    run_on_threads(job->rank_count, run_thread, ranks);
    return get_failure_count() == initial_failure_count;
}

static pid_t start_process(struct rank *rank) {
    pid_t child = fork();
    if (child < 0) exit_with_error("could not start a process for rank %d: %m", rank->id);
    if (child) return child;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    int initial_failure_count = get_failure_count();
    rank_run(rank);
    fflush(nullptr);
    _exit(get_failure_count() == initial_failure_count ? EXIT_SUCCESS : EXIT_CHECK_FAILED);
}

static bool run_processes(const struct job *job, struct rank *ranks) {
    fflush(nullptr);
    for (int i = 0; i < job->rank_count; i++) start_process(&ranks[i]);
    bool passed = true;
    for (int status; wait(&status) > 0;) {
        if (job->allows_sigkill && WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL) continue;
        /* The other ranks would wait for this one indefinitely; they die with their parent. */
        if (WIFSIGNALED(status))
            exit_with_error("a rank was terminated by a signal: %s", strsignal(WTERMSIG(status)));
        if (status && WEXITSTATUS(status) != EXIT_CHECK_FAILED)
            exit_with_error("a rank exited with status %d", WEXITSTATUS(status));
        passed &= !status;
    }
    return passed;
}

bool job_run(const struct job *job) {
    struct rendezvous *rendezvous = rendezvous_create(job->rank_count);
    struct rank *ranks = allocate_zeroed(job->rank_count, sizeof *ranks);
    for (int i = 0; i < job->rank_count; i++)
        ranks[i] = (struct rank){.job = job,
                                 .id = i,
                                 .rank_count = job->rank_count,
                                 .local_id = i,
                                 .local_rank_count = job->rank_count,
                                 .allgather = rendezvous_allgather,
                                 .rendezvous = rendezvous};
    bool passed = job->use_processes ? run_processes(job, ranks) : run_threads(job, ranks);
    free(ranks);
    munmap(rendezvous, get_rendezvous_bytes(job->rank_count));
    return passed;
}
