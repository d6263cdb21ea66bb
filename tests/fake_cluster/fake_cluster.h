/* A cluster of GPU hosts, simulated on one CPU. The library's CUDA host code runs on fakes of the
 * CUDA driver and runtime, of NVML and of NCCL. GPU memory is shared memory, and the CPU backend's
 * protocol runs in place of each kernel. */
#pragma once
#include <stdatomic.h>

/* The host of this process. */
extern struct fake_host {
    int index;
    int cluster_id, clique_id;  /* a cluster_id of 0 is no clique */
    bool has_network_bootstrap; /* its latest group's socket bootstrap is reachable from other hosts
                                 */
    bool has_imex_channel;      /* otherwise cuMemCreate refuses fabric handles */
    int imex_domain;            /* a fabric handle can be imported only within its domain */
} fake_host;

/* Allocation handles, address ranges and mappings that this process has not released. */
extern atomic_int fake_resource_count;
extern atomic_int fake_allocation_count; /* the handles alone */

/* Whether the latest launch of this thread was in the remote memory synchronization domain. */
extern thread_local bool was_launched_in_remote_domain;

/* Called by every fake CUDA function that, on real GPUs, can wait for the running kernels of all
 * the process's GPUs. Reports a failure if another rank's NCCL kernel is waiting for this thread.
 */
void check_implicit_synchronization(const char *function_name);

/* Delays each such call of this thread, so that other ranks get ahead. */
extern thread_local bool is_slow_rank;
