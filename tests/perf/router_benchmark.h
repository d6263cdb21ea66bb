/* ferry-perf --router. */
#pragma once
#include "options.h"
#include "tests/support/job.h"

void run_router_benchmark(struct rank *rank, const struct options *options);
