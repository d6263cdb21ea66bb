/* Computes from the routing how many bytes a timed loop's operations must move. */
#pragma once
#include "output.h"
#include "timing.h"

/* Collective. Averages over the loop's batches. */
void count_traffic(const struct timed_loop *loop, struct result *result);
