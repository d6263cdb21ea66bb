/* Runs one function on every rank of a job, as threads or as processes. */
#pragma once
#include "device.h"

enum bootstrap { BOOTSTRAP_ALLGATHER, BOOTSTRAP_NCCL, BOOTSTRAP_NCCL_NONBLOCKING };

struct rank;

struct job {
    const struct device *device;
    int rank_count;
    int gpu_count; /* assigned round-robin to a host's ranks; 0 on the host backend */
    bool use_processes;
    bool allows_sigkill;        /* whether a process may die of SIGKILL */
    const uint16_t *rank_nodes; /* simulated nodes, numbered by lowest rank; or null */
    enum bootstrap bootstrap;   /* with threads, NCCL needs a GPU for each rank */
    void (*body)(struct rank *rank);
    const void *argument;
};

struct rank {
    const struct job *job;
    const struct device *device;
    int id, rank_count;
    int local_id, local_rank_count; /* on this host */
    int gpu;
    int distinct_gpu_count; /* of all ranks; below rank_count if they share GPUs */
    bool is_first_on_gpu;
    ferryAllgather_t allgather; /* its context is this rank */
    struct rendezvous *rendezvous;
    struct ncclComm *comm;
    ferryStream_t stream;
    ferryGroup_t group;
    int masked_count;
    uint16_t rank_nodes[FERRY_MAX_RANKS]; /* from the job, or else from the latest group */
};

/* Returns whether every rank ended without a failure. Processes are forked, so the caller must not
 * have initialized CUDA. */
bool job_run(const struct job *job);

/* Runs a rank for which an external launcher has set the IDs and the allgather. */
void rank_run(struct rank *rank);

/* Whether any two ranks of the job are on one GPU. */
bool has_shared_gpus(const struct rank *rank);

void rank_allgather(struct rank *rank, const void *local_data, void *gathered, size_t bytes);
int64_t rank_sum(struct rank *rank, int64_t value);
void rank_barrier(struct rank *rank);

/* Returns when every rank's stream is idle. */
void synchronize_ranks(struct rank *rank);

/* Collective: creates rank->group on the job's backend. */
ferryResult_t rank_create_group(struct rank *rank, ferryConfig_t config);

/* Reads nodes and masks from rank->group. Later barriers include only the unmasked ranks. */
void rank_query_nodes(struct rank *rank);

ferryGroupInfo_t rank_get_group_info(const struct rank *rank);
ferryCounters_t rank_get_counters(const struct rank *rank, int peer);

/* Collective. An async error that has not been retrieved is fatal. */
void rank_destroy_group(struct rank *rank);
