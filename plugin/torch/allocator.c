/* The callbacks of a CUDAPluggableAllocator, through which PyTorch's caching allocator obtains
 * whole segments of the arena. They get no context argument, so the thread selects the group first.
 */
#include <stdlib.h>
#include <sys/queue.h>

#include "backend/cuda/gpu.h"
#include "backend/ipc.h"
#include "ferry_torch.h"
#include "ops/request.h"

/* Tensors may outlive their group, so each segment keeps the arena's memory mapped. */
struct segment {
    void *pointer;
    size_t bytes;
    struct shared_mapping *mapping;
    LIST_ENTRY(segment) entry;
};

/* Pages of a destroyed group's arena that have memory of their own; see ferryTorchTrimArena. */
struct trimmed_range {
    struct address_range range;
    LIST_ENTRY(trimmed_range) entry;
};

static pthread_mutex_t segments_lock = PTHREAD_MUTEX_INITIALIZER; /* guards both lists */
static LIST_HEAD(, segment) segments;
static LIST_HEAD(, trimmed_range) trimmed_ranges;
static thread_local ferryGroup_t allocator_group;

uint64_t ferryTorchSetAllocatorGroup(ferryGroup_t handle, ferryStream_t stream) {
    allocator_group = handle;
    struct group *group;
    uint64_t capture_id = 0;
    if (!get_group(handle, &group))
        group->backend->get_capture_id(group->backend_state, stream, &capture_id);
    return capture_id;
}

static void *allocate_from_arena(size_t bytes) {
    struct group *group;
    if (!allocator_group || get_group(allocator_group, &group) || group->is_suspended ||
        group->elastic || arena_get_free_bytes(&group->arena) < bytes)
        return nullptr;
    /* ferryMemAlloc would return a fatal error here, where no caller sees it. */
    if (__atomic_load_n(&group->host_status->failure, __ATOMIC_RELAXED)) return nullptr;
    struct segment *segment = malloc(sizeof *segment);
    if (!segment || ferryMemAlloc(allocator_group, bytes, &segment->pointer) != ferrySuccess) {
        free(segment);
        return nullptr;
    }
    segment->bytes = bytes;
    segment->mapping = mapping_retain(group->mappings[group->local_rank]->key);
    pthread_mutex_lock(&segments_lock);
    LIST_INSERT_HEAD(&segments, segment, entry);
    pthread_mutex_unlock(&segments_lock);
    return segment->pointer;
}

/* PyTorch would treat a null result as the whole GPU being out of memory. */
void *ferryTorchAlloc(size_t bytes, int device, ferryStream_t) {
    void *pointer = allocate_from_arena(bytes);
    if (pointer) return pointer;
    ON_DEVICE(device);
    return cudaMalloc(&pointer, bytes) == cudaSuccess ? pointer : nullptr;
}

/* Returns a segment that overlaps `range`, or nullptr. The caller holds segments_lock. */
static struct segment *find_segment(struct address_range range) {
    struct segment *segment = LIST_FIRST(&segments);
    while (segment && ((char *)segment->pointer >= range.base + range.bytes ||
                       (char *)segment->pointer + segment->bytes <= range.base))
        segment = LIST_NEXT(segment, entry);
    return segment;
}

static void free_unused_ranges(void) {
    pthread_mutex_lock(&segments_lock);
    for (struct trimmed_range *trimmed = LIST_FIRST(&trimmed_ranges), *next; trimmed;
         trimmed = next) {
        next = LIST_NEXT(trimmed, entry);
        if (find_segment(trimmed->range)) continue;
        driver.cuMemUnmap((CUdeviceptr)trimmed->range.base, trimmed->range.bytes);
        LIST_REMOVE(trimmed, entry);
        free(trimmed);
    }
    pthread_mutex_unlock(&segments_lock);
}

/* Whether only segments refer to the mapping, so that no rank of this process uses it. */
static bool is_orphaned(const struct shared_mapping *mapping) {
    int segment_count = 0;
    for (struct segment *segment = LIST_FIRST(&segments); segment;
         segment = LIST_NEXT(segment, entry))
        segment_count += segment->mapping == mapping;
    return mapping_get_reference_count(mapping) == segment_count;
}

static ferryResult_t trim_arena(int device, struct address_range *ranges, size_t range_count) {
    struct shared_mapping *shared = nullptr;
    size_t arena_range_count = 0;
    for (size_t i = 0; i < range_count; i++) {
        const struct segment *segment = find_segment(ranges[i]);
        if (!segment) continue;
        shared = segment->mapping;
        ranges[arena_range_count++] = ranges[i];
    }
    if (!shared || !is_orphaned(shared) || shared->mapping.is_released) return ferrySuccess;
    range_count = round_ranges_to_pages(ranges, arena_range_count);
    TRY(gpu_trim_mapping(device, &shared->mapping, ranges, range_count));
    for (size_t i = 0; i < range_count; i++) {
        struct trimmed_range *trimmed = malloc(sizeof *trimmed);
        if (!trimmed) return FAIL(ferryOutOfMemory, "cannot allocate host memory for a range");
        trimmed->range = ranges[i];
        LIST_INSERT_HEAD(&trimmed_ranges, trimmed, entry);
    }
    return ferrySuccess;
}

ferryResult_t ferryTorchTrimArena(int device, ferryTorchRange_t *liveRanges, size_t rangeCount) {
    static_assert(sizeof *liveRanges == sizeof(struct address_range));
    pthread_mutex_lock(&segments_lock);
    ferryResult_t result = trim_arena(device, (struct address_range *)liveRanges, rangeCount);
    pthread_mutex_unlock(&segments_lock);
    return result;
}

static struct segment *remove_segment(const void *pointer) {
    pthread_mutex_lock(&segments_lock);
    struct segment *segment = LIST_FIRST(&segments);
    while (segment && segment->pointer != pointer) segment = LIST_NEXT(segment, entry);
    if (segment) LIST_REMOVE(segment, entry);
    pthread_mutex_unlock(&segments_lock);
    return segment;
}

/* Pools live as long as their group, so the arena no longer exists when a segment is freed. */
void ferryTorchFree(void *pointer, size_t, int device, ferryStream_t) {
    ON_DEVICE(device);
    struct segment *segment = remove_segment(pointer);
    if (!segment) {
        cudaFree(pointer);
        return;
    }
    cudaDeviceSynchronize(); /* PyTorch relies on the synchronisation in cudaFree */
    free_unused_ranges();
    mapping_release(segment->mapping);
    free(segment);
}

int ferryTorchIsInArena(ferryGroup_t handle, const void *pointer, size_t bytes) {
    struct group *group;
    uint32_t region_offset;
    return bytes && !get_group(handle, &group) &&
           find_region_offset(group, (struct array_argument){.pointer = pointer, .bytes = bytes},
                              &region_offset);
}
