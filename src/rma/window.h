/* A memory window that all ranks of a mesh have registered, for either RMA path. */
#pragma once
#include "transport/ops.h"

struct rma_window {
    struct net_memory memory;
    struct memory_region *region; /* on the direct path */
    uint32_t key;                 /* on the staged path */
    LIST_ENTRY(rma_window) entry;
    struct net_window peers[]; /* by rank */
};

LIST_HEAD(rma_windows, rma_window);
