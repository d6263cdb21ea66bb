/* The staged RMA path: transfers travel as records, in a host-memory ring for each pair of ranks.
 *
 * 1. The origin writes records into its local copy of the ring. The copier fetches their payloads.
 * 2. The origin puts the records into the target's copy, and signals the ring's `produced`
 *    position.
 * 3. The target parses a batch of records. The copier writes their payloads, and then reads the
 *    signals in GPU memory: a kernel may have reset them, and a copy engine cannot add.
 * 4. When those copies complete, the target adds to the signals and writes them back, in order.
 *    Meanwhile no other staged_rma of the process accesses those signals.
 * 5. The target signals the ring's `consumed` position, which frees the space and completes the
 *    puts.
 *
 * A get is also a record. After step 5 the target enqueues its response, a put in the opposite
 * direction. Parsing records never waits for send space, so full rings cannot deadlock.
 *
 * The caller holds the mesh's lock. */
#pragma once
#include "staged_rma_state.h"

/* Collective. `staged` must be zero-initialised. Close it after the mesh, even if opening
 * failed. */
ferryResult_t staged_open(struct staged_rma *staged, struct mesh *mesh,
                          const struct rma_windows *windows);
void staged_close(struct staged_rma *staged);

ferryResult_t staged_attach_memory(struct staged_rma *staged, const struct net_memory *memory);

/* Returns whether any work is in flight. */
bool staged_progress(struct staged_rma *staged);

/* Completes the copies in flight and the batch that they belong to. */
void staged_wait_for_copies(struct staged_rma *staged);

/* Waits for copies, and disconnects any peer whose get response still has to read `window`. */
void staged_detach_window(struct staged_rma *staged, const struct rma_window *window);
