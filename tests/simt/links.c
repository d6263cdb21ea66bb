/* A token is transferred to a rank once and back once, as measured in the data primitives. By
 * expert, the low-latency protocol returns a row per top-k entry instead. */
#include <stdlib.h>
#include <string.h>

#include "kernels/common/low_latency.h"
#include "meter.h"
#include "tests/moe/cases.h"

static uint64_t read_and_reset_peer_bytes(struct rank *rank) {
    rank_barrier(rank);
    uint64_t byte_count = rank->id ? 0 : ferrySimtResetPeerBytes(get_group_info(rank).memoryBytes);
    rank_barrier(rank);
    return byte_count;
}

static uint64_t count_remote_rank_tokens(struct batch *batch) {
    struct rank *rank = batch->rank;
    uint64_t self_count = 0;
    for (int peer = 0; peer < rank->rank_count; peer++)
        if (peer != rank->id) self_count += batch->reference.plan.sent_per_rank[peer];
    return rank_sum(rank, self_count);
}

static uint64_t count_remote_entries(struct batch *batch) {
    struct rank *rank = batch->rank;
    const struct plan *plan = &batch->reference.plan;
    uint64_t self_count = 0;
    for (int expert = 0; expert < plan->workload.expert_count; expert++)
        if (get_expert_rank(plan->workload.expert_count, rank->rank_count, expert) != rank->id)
            self_count += plan->sent_per_expert[expert];
    return rank_sum(rank, self_count);
}

static void check_round_trip_bytes(struct rank *rank, struct workload workload) {
    enum { CHUNK_HEADER_BYTES = 256 }; /* a token's index and entries, in whole lines */
    struct batch *batch = begin_batch(rank, workload);
    uint64_t rank_token_count = count_remote_rank_tokens(batch),
             payload_bytes = rank_token_count * workload_get_payload_bytes(&workload);
    const char *movers = getenv("FERRY_MOVERS");
    bool is_in_band = workload.token_count <= MAX_LOW_LATENCY_TOKENS &&
                      !(movers && !strcmp(movers, "vector")),
         returns_entries = is_in_band && workload.layout == ferryByExpert;
    /* With its header, a row of 4 KB exceeds one in-band chunk. */
    uint64_t chunk_count = rank_token_count * (is_in_band ? 2 : 1);
    uint64_t returned_bytes =
        returns_entries ? count_remote_entries(batch) * workload_get_payload_bytes(&workload)
                        : payload_bytes;
    read_and_reset_peer_bytes(rank);
    CHECK_SUCCESS(batch_dispatch(batch));
    uint64_t dispatch_bytes = read_and_reset_peer_bytes(rank);
    CHECK_SUCCESS(batch_combine(batch));
    uint64_t combine_bytes = read_and_reset_peer_bytes(rank);
    if (!rank->id) {
        EXPECT(rank_token_count > 0);
        EXPECT(dispatch_bytes >= payload_bytes &&
               dispatch_bytes <= payload_bytes + chunk_count * CHUNK_HEADER_BYTES);
        EXPECT(combine_bytes == returned_bytes);
    }
    end_batch(batch, ALL_ARRAYS);
}

static void test_token_is_transferred_once_per_rank(struct rank *rank) {
    create_test_group(rank, (ferryConfig_t){});
    for (int i = 0; i < 8; i++) {
        struct workload workload = apply_layout(get_default_workload(), i % 2);
        workload.hidden = 2048;
        workload.topk = 8; /* so that most rank tokens have several entries */
        workload.memory = i / 2 % 2 ? MEMORY_USER : MEMORY_ARENA;
        workload.token_count = i / 4 ? 50 : 12;
        check_round_trip_bytes(rank, workload);
    }
    rank_destroy_group(rank);
}

static void test_quantized_combine_halves_link_bytes(struct rank *rank) {
    create_test_group(rank, (ferryConfig_t){});
    for (int i = 0; i < 2; i++) {
        struct workload workload = apply_layout(get_default_workload(), i);
        workload.hidden = 2880;
        workload.token_count = 6;
        workload.combine_quantize = i ? ferryQuantizeFp8 : ferryQuantizeMxfp8;
        struct batch *batch = begin_batch(rank, workload);
        uint64_t rank_token_count = count_remote_rank_tokens(batch);
        CHECK_SUCCESS(batch_dispatch(batch));
        read_and_reset_peer_bytes(rank);
        CHECK_SUCCESS(batch_combine(batch));
        uint64_t combine_bytes = read_and_reset_peer_bytes(rank);
        EXPECT(rank->id ||
               combine_bytes == rank_token_count * workload_get_returned_bytes(&workload));
        EXPECT(100 * combine_bytes <=
               53 * rank_token_count * workload_get_combine_bytes(&workload));
        end_batch(batch, ALL_ARRAYS);
    }
    rank_destroy_group(rank);
}

static const struct test_case links[] = {
    TEST_CASE(test_token_is_transferred_once_per_rank, 3),
    TEST_CASE(test_quantized_combine_halves_link_bytes, 3),
};

RUN_ON(host, links)
