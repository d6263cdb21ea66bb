/* State that all plugin interfaces share: one transport and NCCL's logger. */
#pragma once
#include "abi.h"
#include "transport/transport.h"

nccl_status to_nccl_status(ferryResult_t result);

/* NCCL can use a communicator's context after finalizing it (a communicator split with shared
 * resources outlives its parent), so a context is an integer cast to a pointer and is never
 * dereferenced. */
int get_context_traffic_class(const void *context);

/* For interfaces with contexts. The transport is open from the first init to the last finalize. */
ferryResult_t plugin_init(nccl_logger *logger, const struct nccl_config *config, void **context);
void plugin_finalize(void *context);

/* For interfaces before v11, where init means that NCCL has loaded the plugin again. */
ferryResult_t plugin_restart(nccl_logger *logger);

/* For the CollNet and GIN interfaces, whose init and finalize calls NCCL does not balance. They use
 * the net interface's transport; if there is none, they open one that stays open. */
ferryResult_t plugin_attach(nccl_logger *logger, void **context);

/* Retains the transport, which the caller must release. */
ferryResult_t plugin_acquire_transport(struct transport **transport);
