/* Ranks that mpirun or srun has started, in a build with MPI=1. */
#pragma once
#include "tests/support/job.h"

/* If this process is one of several, sets the IDs and allgather of `rank` and returns true. */
bool launcher_init(struct rank *rank);

void launcher_finalize(void);
