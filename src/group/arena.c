/* The arena's first-fit allocator, over an array of blocks sorted by offset. */
#include "arena.h"

#include <stdlib.h>
#include <string.h>

#include "kernels/common/portable.h"
#include "plan/region_layout.h"
#include "util/log.h"

void arena_init(struct arena *arena, size_t bytes) {
    *arena = (struct arena){.lock = PTHREAD_MUTEX_INITIALIZER,
                            .bytes = align_u64(bytes, ARENA_ALIGNMENT)};
}

void arena_destroy(struct arena *arena) {
    free(arena->blocks);
}

size_t arena_get_free_bytes(struct arena *arena) {
    pthread_mutex_lock(&arena->lock);
    size_t bytes = arena->bytes - arena->used_bytes;
    pthread_mutex_unlock(&arena->lock);
    return bytes;
}

static ferryResult_t grow_block_list(struct arena *arena) {
    if (arena->block_count < arena->block_capacity) return ferrySuccess;
    size_t capacity = 2 * arena->block_capacity + 16;
    struct arena_block *blocks = reallocarray(arena->blocks, capacity, sizeof *blocks);
    if (!blocks)
        return FAIL(
            ferryOutOfMemory,
            "ferryMemAlloc: cannot allocate %zu bytes of host memory for the arena block list",
            capacity * sizeof *blocks);
    arena->blocks = blocks;
    arena->block_capacity = capacity;
    return ferrySuccess;
}

static ferryResult_t insert_block(struct arena *arena, size_t bytes, size_t *offset) {
    TRY(grow_block_list(arena));
    for (size_t index = 0, gap_offset = 0; index <= arena->block_count; index++) {
        struct arena_block *block = &arena->blocks[index];
        if ((index < arena->block_count ? block->offset : arena->bytes) - gap_offset >= bytes) {
            memmove(block + 1, block, (arena->block_count++ - index) * sizeof *block);
            *block = (struct arena_block){gap_offset, align_u64(bytes, ARENA_ALIGNMENT)};
            arena->used_bytes += block->bytes;
            *offset = gap_offset;
            return ferrySuccess;
        }
        if (index < arena->block_count) gap_offset = block->offset + block->bytes;
    }
    return FAIL(
        ferryOutOfMemory,
        "the arena has no free range of %zu bytes: %zu of config.arenaBytes = %zu are in use",
        bytes, arena->used_bytes, arena->bytes);
}

static int compare_offsets(const void *offset, const void *block) {
    size_t a = *(const size_t *)offset, b = ((const struct arena_block *)block)->offset;
    return (a > b) - (a < b);
}

static bool remove_block(struct arena *arena, size_t offset) {
    if (!arena->block_count) return false;
    struct arena_block *block =
        bsearch(&offset, arena->blocks, arena->block_count, sizeof *block, compare_offsets);
    if (!block) return false;
    arena->used_bytes -= block->bytes;
    memmove(block, block + 1, (--arena->block_count - (block - arena->blocks)) * sizeof *block);
    return true;
}

ferryResult_t arena_allocate_block(struct arena *arena, size_t bytes, size_t *offset) {
    pthread_mutex_lock(&arena->lock);
    ferryResult_t result = insert_block(arena, bytes, offset);
    pthread_mutex_unlock(&arena->lock);
    return result;
}

bool arena_free_block(struct arena *arena, size_t offset) {
    pthread_mutex_lock(&arena->lock);
    bool is_allocated = remove_block(arena, offset);
    pthread_mutex_unlock(&arena->lock);
    return is_allocated;
}
