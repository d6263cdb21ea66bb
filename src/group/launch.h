/* Launches on a group: the group's part of their parameters, and their submission. */
#pragma once
#include "group.h"

void init_request(struct request *request, ferryStream_t stream);

/* The parameters of a launch, with only the group's part filled in. */
void init_kernel_params(struct kernel_params *params, const struct group *group, enum operation op,
                        enum launch_kind kind);

/* Sets the parameters that depend on the kind. */
void set_launch_kind(struct kernel_params *params, const struct group *group,
                     enum launch_kind kind);

/* Sets the size of each mailbox ring, which must fit the launch's buffer sets. */
void set_ring_bytes(struct kernel_params *params, size_t ring_bytes);

/* Appends a launch with those parameters, and returns them. */
struct kernel_params *add_launch(struct request *request, const struct group *group,
                                 enum operation op, enum launch_kind kind);

/* Plans the request's last launch. `sm_count` is the caller's args.sms, or 0. A low-latency combine
 * absorbs the dispatch of weights before it, so the request then has one launch. */
ferryResult_t plan_last_launch(struct request *request, const struct group *group, int sm_count);

/* Makes the planned dispatch in `recovery` the recovery parameters of the request's last launch. */
ferryResult_t attach_recovery(struct request *request, const struct request *recovery,
                              const struct group *group);

/* Adds and plans the launch that waits for every rank. */
ferryResult_t add_barrier_launch(struct request *request, const struct group *group);

/* Hands the request to the backend. `capture` is the ID of its stream's graph capture, or 0. The
 * caller holds group->lock, or has not yet published the group. */
ferryResult_t enqueue_request(struct request *request, struct group *group, uint64_t capture);

/* The same, and returns the errors that the call is to return. */
ferryResult_t run_request(struct request *request, struct group *group, uint64_t capture);
