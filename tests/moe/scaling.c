/* The library allocates no more memory for ten times the tokens, not even temporarily. */
#include "cases.h"
#include "resource_snapshot.h"

enum { BASE_TOKEN_COUNT = 200 };

static const char *const allocators[] = {"malloc", "calloc", "aligned_alloc", "reallocarray",
                                         "mmap"};

static struct allocation_counts get_counts_between_calls(struct rank *rank) {
    rank_barrier(rank);
    struct allocation_counts counts = get_allocation_counts();
    rank_barrier(rank);
    return counts;
}

/* Injects a failure into each allocator, in a new group that cannot have grown already. */
static void test_memory_is_independent_of_token_count(struct rank *rank) {
    begin_resource_tracking(rank);
    for (int i = 0; i < ARRAY_SIZE(allocators); i++) {
        struct workload workload = apply_layout(get_default_workload(), i);
        workload.memory = MEMORY_USER;
        workload.calls_count = true;
        workload.token_count = BASE_TOKEN_COUNT;
        create_test_group(rank, (ferryConfig_t){});
        run_round_trip(rank, workload);
        size_t bytes = get_group_info(rank).memoryBytes,
               free_bytes = get_group_info(rank).arenaFreeBytes;
        struct allocation_counts before = get_counts_between_calls(rank);

        workload.token_count = 10 * BASE_TOKEN_COUNT;
        arm_fault((struct fault){.call = allocators[i]});
        run_round_trip(rank, workload);
        EXPECT(!disarm_fault());
        struct allocation_counts after = get_counts_between_calls(rank);
        EXPECT(after.heap_blocks == before.heap_blocks);
        EXPECT(after.mapped_bytes == before.mapped_bytes && before.mapped_bytes > 0);
        EXPECT(get_group_info(rank).memoryBytes == bytes);
        EXPECT(get_group_info(rank).arenaFreeBytes == free_bytes);
        rank_destroy_group(rank);
    }
}

static const struct test_case scaling[] = {TEST_CASE(test_memory_is_independent_of_token_count, 3)};

RUN_ON(host, scaling)
RUN_INTERNODE(host, scaling)
