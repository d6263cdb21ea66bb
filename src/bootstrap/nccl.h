/* An allgather of host memory over an NCCL communicator. Built only with CUDA. */
#pragma once
#include <cuda_runtime_api.h>
#include <sys/queue.h>

#include "util/log.h"

struct nccl_functions {
    int (*ncclCommCount)(struct ncclComm *, int *);
    int (*ncclCommUserRank)(struct ncclComm *, int *);
    int (*ncclCommCuDevice)(struct ncclComm *, int *);
    int (*ncclCommGetAsyncError)(struct ncclComm *, int *);
    int (*ncclAllGather)(const void *, void *, size_t, int, struct ncclComm *, cudaStream_t);
    const char *(*ncclGetErrorString)(int);
};

struct nccl_bootstrap {
    struct ncclComm *comm;
    struct nccl_functions functions;
    int rank, rank_count, ordinal;
    int64_t timeout_ms; /* of each wait */
    cudaStream_t stream;
    char *device_buffer;

    /* The barrier among the ranks of this process; see nccl.c. */
    uint64_t barrier_id;    /* the same on all ranks */
    int process_rank_count; /* 0 until this is in the process's list */
    int arrival_count;
    LIST_ENTRY(nccl_bootstrap) list_entry;

    ferryResult_t result; /* of the last allgather, with its message */
    char message[LOG_MESSAGE_BYTES];
};

/* Waits until `comm` is ready, and queries its rank, rank count and device. Allocates nothing. */
ferryResult_t nccl_bootstrap_attach(struct nccl_bootstrap *nccl, struct ncclComm *comm,
                                    int64_t timeout_ms);

/* The remaining functions require that device nccl->ordinal is current. nccl_bootstrap_open is
 * collective; call nccl_bootstrap_close even if it fails. */
ferryResult_t nccl_bootstrap_open(struct nccl_bootstrap *nccl);
void nccl_bootstrap_close(struct nccl_bootstrap *nccl);

/* A ferryAllgather_t whose context is a struct nccl_bootstrap. */
int nccl_bootstrap_allgather(void *context, const void *send_data, void *recv_data, size_t bytes);
