/* The send side of the staged path. The caller holds the mesh's lock. */
#pragma once
#include "staged_rma_state.h"

/* `request` must stay valid until it is done or the peer has failed. */
void staged_enqueue_request(struct staged_rma *staged, int rank, struct staged_request *request);
bool staged_is_request_done(const struct staged_rma *staged, int rank,
                            const struct staged_request *request);

/* Discards the queued requests of a peer that has failed. */
void staged_discard_requests(struct staged_rma *staged, int rank);

/* Steps 1 and 2 of the protocol in staged_rma.h. */
void staged_progress_send(struct staged_rma *staged);
