/* Evicts the caches before a call, as attention and the expert GEMMs do in a model. */
#pragma once
#include "tests/support/job.h"

/* This rank's part of the memory that the ranks of one GPU or CPU read together. */
struct eviction_buffer {
    struct rank *rank;
    uint64_t *words;
    size_t bytes;
    int sm_count;
};

/* Collective; requires rank->group, and every rank to be idle. */
struct eviction_buffer eviction_buffer_create(struct rank *rank);
void eviction_buffer_destroy(struct eviction_buffer *buffer);

/* Reads the whole buffer on the rank's stream. */
void evict_caches(const struct eviction_buffer *buffer);
