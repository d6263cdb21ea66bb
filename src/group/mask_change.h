/* Changes an elastic group's mask in place, with no CUDA call.
 *
 *  1. A rank closes its gate, and waits until no launch runs. A recovery ends the running one.
 *  2. The ranks agree on the mask (bootstrap/agreement.h). A vote has the rank's position in the
 *     sequence of launches. After a timeout, ranks that never began the failed launch are masked.
 *  3. Each rank selects a bank to which no masked rank can still write, and replaces its network
 *     connections, which revokes the access of masked ranks to the network buffers.
 *  4. It publishes the view. After a recovery, the first valid launch is the first that no rank has
 *     completed or abandoned, so one that has failed on all ranks runs again. Routes stay valid
 * unless a rank must discard a launch. After ferryGroupSetMask, the first valid launch is each
 * rank's next, and no route is valid. tests/model/launch_retry.pml is the model of this.
 *
 * If a rank fails meanwhile, the others restart at step 2. One may have completed step 4 by then;
 * it begins a recovery when its next launch fails. All functions need the membership lock. */
#pragma once
#include "elastic.h"

/* Makes any change that a failure, a peer or a request calls for. */
void handle_membership_events(struct group *group);

/* Takes part in a recovery that a member has begun. */
void join_recovery(struct group *group);

/* For a rank that has been masked, and whose launches have stopped. */
void leave_group(struct group *group);

/* Publishes a fatal failure whose cause is this thread's last error. */
void fail_mask_change(struct group *group, ferryResult_t result);

/* Closes the network connections, and clears the failure of the previous view. */
void end_view(struct group *group);
