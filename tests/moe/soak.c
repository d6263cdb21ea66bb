/* Soak tests, which `make soak` runs longer and with injected delays (tests/delay_injection/). */
#include <inttypes.h>
#include <stdio.h>
#include <sys/param.h>

#include "rounds.h"

enum { WORKLOADS_PER_GROUP = 25, ROUNDS_PER_GROUP = 100000 };

/* Workloads are small, so that a round is mostly handshakes. They lie on both sides of the
 * low-latency protocol's limit, a few wrap the rings several times, and one is long enough for
 * warps to specialize. */
static struct workload generate_random_workload(uint64_t *state, int index) {
    static const int token_counts[] = {1, 2, 3, 9, 17, 32, 33, 49, 52};
    struct workload workload = get_default_workload();
    workload.token_count =
        index == 1 ? 260 : token_counts[random_below(state, ARRAY_SIZE(token_counts))];
    workload.hidden = workload.token_count < 9 ? 2048 : 256 << random_below(state, 2);
    workload.has_uneven_tokens = !random_below(state, 3);
    workload.routing = random_below(state, 4);
    workload.has_duplicates = !random_below(state, 4);
    workload.special_values = !random_below(state, 3);
    workload.calls_count = !random_below(state, 8);
    workload.sum_weights = !random_below(state, 4);
    workload.quantize = random_below(state, 4) ? ferryQuantizeNone : ferryQuantizeFp8;
    workload.weighting = random_below(state, 3) ? ferryUnweighted : ferryGivenWeights;
    /* Copies from pinned memory complete long after the warps begin to wait for them. */
    workload.memory = index ? random_below(state, MEMORY_PINNED) : MEMORY_PINNED;
    return apply_layout(workload, random_below(state, LAYOUT_COUNT));
}

static void test_changing_routing(struct rank *rank) {
    int64_t round_count = get_env_count("FERRY_TEST_ROUNDS", is_on_gpu(rank) ? 10000 : 500),
            finished_count = 0;
    for (uint64_t state = get_test_seed(); finished_count < round_count;) {
        struct workload_list workloads = {};
        ferryConfig_t config = {.mailboxBytes = (size_t)16 * KIB,
                                .sms = 2 + hash_combine(state, rank->id) % 3};
        while (workloads.count < WORKLOADS_PER_GROUP) {
            struct workload workload = generate_random_workload(&state, workloads.count);
            workload.seed = state;
            workload_configure_split(&workload, 1, &config);
            workloads.items[workloads.count++] = workload;
        }
        create_test_group(rank, config);
        finished_count +=
            run_rounds(rank, &workloads, true, MIN(round_count - finished_count, ROUNDS_PER_GROUP));
        rank_destroy_group(rank);
    }
    if (!rank->id)
        fprintf(stderr, "checked %" PRId64 " rounds on %d ranks\n", finished_count,
                rank->rank_count);
}

static const struct test_case soak[] = {TEST_CASE(test_changing_routing, 4)};

RUN_ON(host, soak)
RUN_ON(cuda, soak)
RUN_ON(vector, soak)
RUN_SIMPLE(host, soak)
RUN_INTERNODE(host, soak)
RUN_INTERNODE(cuda, soak)

static void repeat_in_both_memory_kinds(struct rank *rank, struct workload workload,
                                        int round_count) {
    struct workload_list workloads = {};
    add_workload(&workloads, workload);
    workload.memory = workload.memory == MEMORY_ARENA ? MEMORY_USER : workload.memory;
    add_workload(&workloads, workload);
    create_test_group(
        rank,
        (ferryConfig_t){.arenaBytes = batch_get_arena_bytes(rank, &workloads.items[0]) + MIB});
    run_rounds(rank, &workloads, false, round_count);
    rank_destroy_group(rank);
}

/* One rank's warps sum two rows of every token, and reuse each staging buffer many times. */
static void test_staging_buffer_reuse(struct rank *rank) {
    struct workload workload = apply_layout(get_default_workload(), 1);
    workload.token_count = 1024;
    workload.tokens_per_rank = (const int[]){1024, 0, 0, 0};
    workload.hidden = 7168;
    workload.expert_count = 2 * rank->rank_count;
    workload.topk = 2;
    workload.routing = ROUTING_ONE_RANK;
    workload.weights = WEIGHTS_ALL_ONE;
    repeat_in_both_memory_kinds(rank, workload, is_on_gpu(rank) ? 1000 : 2);
}

static void test_slow_copies_under_store_stress(struct rank *rank) {
    struct workload workload = apply_layout(get_default_workload(), 1);
    workload.hidden = 2048;
    workload.token_count = 24;
    workload.memory = MEMORY_PINNED;
    repeat_in_both_memory_kinds(rank, workload, 1000);
}

static const struct test_case pipelines[] = {
    TEST_CASE(test_staging_buffer_reuse, 4),
    TEST_CASE(test_slow_copies_under_store_stress, 4, .backend_mask = GPU_BACKENDS),
};

RUN_ON(host, pipelines)
RUN_ON(cuda, pipelines)
