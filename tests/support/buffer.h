/* An array in the backend's memory, between guard bytes. These calls are synchronous, and require
 * every rank to be idle (device.h). */
#pragma once
#include "job.h"
#include "reference.h"

/* A large value in every number format, distinct from any padding, so that any use is detected. */
enum { POISON = 0x7B };

enum memory_kind { MEMORY_KIND_USER, MEMORY_KIND_ARENA, MEMORY_KIND_PINNED };

struct buffer {
    struct array array;
    enum memory_kind memory_kind;
    size_t prefix_bytes; /* guard bytes before the data */
    void *data;          /* null if the array is empty */
};

/* With `use_min_alignment`, the data has only the alignment that the array requires. */
struct buffer buffer_create(struct rank *rank, struct array array, enum memory_kind memory_kind,
                            bool use_min_alignment);
void buffer_destroy(struct rank *rank, struct buffer *buffer);

size_t array_get_bytes(const struct array *array);

/* The maximum number of arena bytes that a buffer for this array occupies. */
size_t buffer_get_footprint(const struct array *array);

/* Writes the guards and the array's initial contents. */
void buffer_reset(struct rank *rank, const struct buffer *buffer, struct reference *reference);

/* Counts the elements and guards that differ from their expected values, and reports the first. */
int64_t buffer_check(struct rank *rank, const struct buffer *buffer, struct reference *reference);
