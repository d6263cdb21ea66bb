/* Submits a group's calls in order, and tracks split calls until their finish. */
#pragma once
#include "request.h"

/* Whether a split call fits the slots that the group has reserved. Sets its token limit. */
ferryResult_t check_split_fits(const struct group *group, struct kernel_params *params);

/* With `split`, the first launch is a send launch; its finish launch and any further one are kept
 * for ferryFinish. `capacity`, if not NULL, receives the result of ferryCount. */
ferryResult_t submit_request(struct request *request, struct group *group, ferryBatch_t *split,
                             int64_t *capacity);
