/* Setup that the CollNet and GIN interfaces share: it connects their ranks in a mesh. */
#pragma once
#include "abi_collective.h"
#include "devices.h"
#include "pending.h"
#include "rma/mesh.h"

nccl_status mesh_setup_init(void **context, uint64_t communicator, nccl_logger *logger);
nccl_status mesh_setup_finalize(void *context);

/* `get_capabilities` may be NULL. */
nccl_status mesh_setup_listen(void *context, int device,
                              ferryResult_t (*get_capabilities)(const struct net_nic *, uint32_t *),
                              void *handle, void **listener);

/* Waits for all ranks. On failure it closes the listener, which NCCL would otherwise leak. */
ferryResult_t mesh_setup_connect(void *listener, void *handles[], int rank_count, int rank,
                                 const volatile uint32_t *abort_flag, struct mesh **mesh);
