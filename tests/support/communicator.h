/* NCCL communicators. NCCL is loaded on first use, so that programs start without it. */
#pragma once
#include "job.h"

/* Whether this build has nccl.h and libnccl.so.2 can be loaded. */
bool is_nccl_available(void);

/* One for each of the first `count` GPUs. */
void communicators_create(struct ncclComm **comms, int count);

/* Collective, for ranks that are processes. */
struct ncclComm *communicator_join(struct rank *rank);

void communicator_destroy(struct ncclComm *comm);
