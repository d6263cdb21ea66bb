/* Initializes and checks guarded buffers in chunks, through pinned staging memory. */
#include "buffer.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "report.h"

enum { GUARD_BYTES = 256, CHUNK_BYTES = 1 << 20 };

size_t array_get_bytes(const struct array *array) {
    return array->row_count * array->row_bytes;
}

static size_t get_allocation_bytes(const struct buffer *buffer) {
    return buffer->prefix_bytes + array_get_bytes(&buffer->array) + GUARD_BYTES;
}

static char *get_allocation_base(const struct buffer *buffer) {
    return (char *)buffer->data - buffer->prefix_bytes;
}

size_t buffer_get_footprint(const struct array *array) {
    return array_get_bytes(array) + (size_t)4 * GUARD_BYTES;
}

struct buffer buffer_create(struct rank *rank, struct array array, enum memory_kind memory_kind,
                            bool use_min_alignment) {
    struct buffer buffer = {array, memory_kind,
                            GUARD_BYTES + (use_min_alignment ? array.alignment : 0), nullptr};
    if (!array_get_bytes(&array)) return buffer;
    void *block;
    if (memory_kind == MEMORY_KIND_ARENA)
        CHECK_SUCCESS(ferryMemAlloc(rank->group, get_allocation_bytes(&buffer), &block));
    else
        block = rank->device->allocate(get_allocation_bytes(&buffer),
                                       memory_kind == MEMORY_KIND_PINNED);
    buffer.data = (char *)block + buffer.prefix_bytes;
    return buffer;
}

void buffer_destroy(struct rank *rank, struct buffer *buffer) {
    if (!buffer->data) return;
    if (buffer->memory_kind == MEMORY_KIND_ARENA)
        CHECK_SUCCESS(ferryMemFree(rank->group, get_allocation_base(buffer)));
    else
        rank->device->release(get_allocation_base(buffer), get_allocation_bytes(buffer),
                              buffer->memory_kind == MEMORY_KIND_PINNED);
    buffer->data = nullptr;
}

/* Whole rows that are copied to or from the host together. The first and last chunks include the
 * guards. */
struct row_chunk {
    int64_t first_row, row_count;
    size_t prefix_bytes, bytes;
    char *address;
};

static struct row_chunk get_chunk(const struct buffer *buffer, int64_t first_row) {
    const struct array *array = &buffer->array;
    int64_t max_row_count = MAX(CHUNK_BYTES / array->row_bytes, 1);
    struct row_chunk chunk = {first_row, MIN(array->row_count - first_row, max_row_count),
                              .prefix_bytes = first_row ? 0 : buffer->prefix_bytes};
    bool is_last = first_row + chunk.row_count == array->row_count;
    chunk.bytes =
        chunk.prefix_bytes + chunk.row_count * array->row_bytes + (is_last ? GUARD_BYTES : 0);
    chunk.address = (char *)buffer->data + first_row * array->row_bytes - chunk.prefix_bytes;
    return chunk;
}

static size_t get_max_chunk_bytes(const struct buffer *buffer) {
    return get_chunk(buffer, 0).bytes + GUARD_BYTES;
}

static void generate_chunk(const struct buffer *buffer, struct row_chunk chunk, row_writer *writer,
                           struct reference *reference, char *out) {
    memset(out, POISON, chunk.bytes);
    for (int64_t i = 0; writer && i < chunk.row_count; i++)
        writer(reference, chunk.first_row + i,
               out + chunk.prefix_bytes + i * buffer->array.row_bytes);
}

void buffer_reset(struct rank *rank, const struct buffer *buffer, struct reference *reference) {
    if (!buffer->data) return;
    if (!buffer->array.write_initial) {
        rank->device->fill(get_allocation_base(buffer), POISON, get_allocation_bytes(buffer),
                           rank->stream);
        rank->device->synchronize(rank->stream);
        return;
    }
    char *staging = rank->device->allocate(get_max_chunk_bytes(buffer), true);
    for (int64_t first_row = 0; first_row < buffer->array.row_count;) {
        struct row_chunk chunk = get_chunk(buffer, first_row);
        generate_chunk(buffer, chunk, buffer->array.write_initial, reference, staging);
        rank->device->copy(chunk.address, staging, chunk.bytes, rank->stream);
        rank->device->synchronize(rank->stream);
        first_row += chunk.row_count;
    }
    rank->device->release(staging, get_max_chunk_bytes(buffer), true);
}

static uint64_t load_element(const struct array *array, const char *address) {
    uint64_t bits = 0;
    memcpy(&bits, address, array->element_bytes);
    return bits;
}

static bool is_nan_at(const char *address) {
    float value;
    memcpy(&value, address, sizeof value);
    return isnan(value);
}

static void report_mismatch(const struct buffer *buffer, int64_t offset, uint64_t actual,
                            uint64_t expected) {
    const struct array *array = &buffer->array;
    if (offset < 0 || (size_t)offset >= array_get_bytes(array)) {
        report_failure("%s has %zu bytes, and the guard at byte %" PRId64 " was overwritten",
                       array->name, array_get_bytes(array), offset);
        return;
    }
    uint64_t poison = 0;
    memset(&poison, POISON, array->element_bytes);
    report_failure("%s[%zu][%zu] is 0x%" PRIx64 "%s; expected 0x%" PRIx64 " (of %" PRId64
                   " rows, %s the arena)",
                   array->name, offset / array->row_bytes,
                   offset % array->row_bytes / array->element_bytes, actual,
                   actual == poison ? " (poison)" : "", expected, array->row_count,
                   buffer->memory_kind == MEMORY_KIND_ARENA ? "in" : "outside");
}

static void count_mismatches(const struct buffer *buffer, struct row_chunk chunk,
                             const char *actual, const char *expected, int64_t *mismatch_count) {
    const struct array *array = &buffer->array;
    if (!memcmp(actual, expected, chunk.bytes)) return;
    for (size_t offset = 0; offset < chunk.bytes; offset += array->element_bytes) {
        if (load_element(array, actual + offset) == load_element(array, expected + offset))
            continue;
        if (array->accepts_any_nan && is_nan_at(actual + offset) && is_nan_at(expected + offset))
            continue;
        if (!(*mismatch_count)++)
            report_mismatch(buffer, chunk.address + offset - (char *)buffer->data,
                            load_element(array, actual + offset),
                            load_element(array, expected + offset));
    }
}

int64_t buffer_check(struct rank *rank, const struct buffer *buffer, struct reference *reference) {
    if (!buffer->data) return 0;
    const struct array *array = &buffer->array;
    char *actual = rank->device->allocate(get_max_chunk_bytes(buffer), true);
    char *expected = allocate_zeroed(get_max_chunk_bytes(buffer), 1);
    int64_t mismatch_count = 0;
    for (int64_t first_row = 0; first_row < array->row_count;) {
        struct row_chunk chunk = get_chunk(buffer, first_row);
        rank->device->copy(actual, chunk.address, chunk.bytes, rank->stream);
        generate_chunk(buffer, chunk, array->write_expected, reference, expected);
        rank->device->synchronize(rank->stream);
        if (!array->write_expected)
            memset(actual + chunk.prefix_bytes, POISON, chunk.row_count * array->row_bytes);
        count_mismatches(buffer, chunk, actual, expected, &mismatch_count);
        first_row += chunk.row_count;
    }
    free(expected);
    rank->device->release(actual, get_max_chunk_bytes(buffer), true);
    return mismatch_count;
}
