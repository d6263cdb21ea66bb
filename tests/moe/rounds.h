/* Runs many verified rounds. The reference checks each batch's first round; in later rounds the
 * backend compares every output with that result, and poisons it for the next round. */
#pragma once
#include "cases.h"

/* Collective. Cycles through the workloads for at least `round_count` rounds, and returns the
 * number run. With `may_split`, every third workload makes split calls. */
int64_t run_rounds(struct rank *rank, const struct workload_list *workloads, bool may_split,
                   int64_t round_count);
