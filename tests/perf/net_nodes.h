/* An NCCL communicator on one GPU whose ranks are simulated nodes. Failures terminate the
 * process.
 *
 * Separate processes would be time-sliced on the GPU for milliseconds each, and NCCL assigns one
 * host ID per process. Each rank is therefore a thread with a private copy of the library. */
#pragma once
#include "net_groups.h"

struct node {
    void *library, *communicator, *stream;
};

extern struct node nodes[MAX_GROUP_RANKS];

/* Sets defaults for unset environment variables. Must precede CUDA initialization. */
void set_node_environment(void);

/* Call once per process. `path` is the path of libnccl.so.2. */
void open_nodes(const char *path, int rank_count);

/* Returns the function `name` of that rank's copy of NCCL, and makes the GPU context current. */
void *get_nccl_function(int rank, const char *name);
