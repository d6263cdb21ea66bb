/* ferry-perf --check-cluster: the acceptance test of a cluster. */
#pragma once
#include "options.h"
#include "tests/support/job.h"

/* Collective. Verifies results on every transfer path and measures every link. Rank 0 prints the
 * report, and counts a failure after a mismatch, a slow path or a link far below its peers. */
void check_cluster(struct rank *rank, const struct options *options);
