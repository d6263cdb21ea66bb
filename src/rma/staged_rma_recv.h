/* The receive side of the staged path. The caller holds the mesh's lock. */
#pragma once
#include "staged_rma_state.h"

/* Whether records from `rank` have arrived that are not yet processed, but will be. */
bool staged_has_pending_records(const struct staged_rma *staged, int rank);

/* Steps 3 to 5 of the protocol in staged_rma.h. Starts a new batch only if `may_start_batch` is
 * set. */
void staged_progress_recv(struct staged_rma *staged, bool may_start_batch);

/* Discards the current batch's deferred actions and releases their signal locks. */
void staged_clear_actions(struct staged_rma *staged);
