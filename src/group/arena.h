/* A first-fit allocator of offsets. Its block list is in host memory, since the arena may be in GPU
 * memory. */
#pragma once
#include <pthread.h>

#include "ferry.h"

struct arena_block {
    size_t offset, bytes;
};

struct arena {
    pthread_mutex_t lock;
    size_t bytes, used_bytes;
    struct arena_block *blocks; /* allocated blocks, sorted by offset */
    size_t block_count, block_capacity;
};

void arena_init(struct arena *arena, size_t bytes);
void arena_destroy(struct arena *arena);
size_t arena_get_free_bytes(struct arena *arena);

/* Thread-safe. `bytes` is nonzero, and is rounded up to ARENA_ALIGNMENT. */
ferryResult_t arena_allocate_block(struct arena *arena, size_t bytes, size_t *offset);

/* Thread-safe. Returns false if no allocated block starts at `offset`. */
bool arena_free_block(struct arena *arena, size_t offset);
