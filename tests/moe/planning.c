/* Unit tests of the pure functions that plan a launch (src/plan). */
#include <criterion/criterion.h>

#include "kernels/common/operand.h"
#include "plan/chunking.h"
#include "plan/defaults.h"
#include "plan/low_latency.h"
#include "plan/shape.h"
#include "plan/smem_plan.h"
#include "plan/warp_roles.h"

enum { RANK_COUNT = 8, SM_COUNT = 16, WARP_COUNT = 16, RING_BYTES_LOG2 = 19 };

static const struct device gpu = {.max_warp_count = WARP_COUNT};

/* Top-8 of 256 experts on one node, through the mailboxes, up to and including its chunking. */
static struct kernel_params make_params(enum operation op, ferryLayout_t layout, int token_count,
                                        uint32_t row_bytes) {
    ferryRoute_t route = {.tokens = token_count, .topk = 8, .experts = 256, .layout = layout};
    struct kernel_params params = {
        .header = {.op = op, .block_count = SM_COUNT},
        .shape = compute_shape(&route, RANK_COUNT),
        .row_bytes = row_bytes,
        .buffer_sets = {.ring_bytes = 1 << RING_BYTES_LOG2,
                        .ring_slot_count = 1024,
                        .ring_bytes_log2 = RING_BYTES_LOG2},
        .group.local_rank_count = RANK_COUNT,
    };
    params.bin_count = compute_bin_count(&params.shape, params.shape.by_expert, 0);
    uint32_t policy = compute_chunk_policy(&params.shape, SM_COUNT, false);
    params.header.eager_send = is_eager_send(&params, policy);
    params.chunking = compute_chunking(&params, policy, &gpu, SM_COUNT);
    return params;
}

Test(plain, shape_maps_every_expert_to_its_rank) {
    for (uint32_t rank_count = 1; rank_count <= MAX_RANKS; rank_count += 31)
        for (int expert_count = 1; expert_count <= FERRY_MAX_EXPERTS; expert_count += 195) {
            struct shape shape =
                compute_shape(&(ferryRoute_t){.topk = 1, .experts = expert_count}, rank_count);
            uint32_t expert = 0, mismatch_count = 0;
            for (uint32_t rank = 0; rank < rank_count; rank++)
                for (uint32_t i = 0; i < get_local_expert_count(&shape, rank); i++)
                    mismatch_count += get_dst_rank(&shape, expert++) != rank;
            cr_assert(!mismatch_count && expert == (uint32_t)expert_count, "%d experts on %u ranks",
                      expert_count, rank_count);
        }
}

Test(plain, route_table_depends_on_the_shape) {
    struct kernel_params params = make_params(OP_DISPATCH, ferryByExpert, 4, 1024);
    uint32_t fingerprint = compute_route_fingerprint(&params.shape, 7);
    size_t bytes = compute_route_table_layout(&params, nullptr).bytes;
    cr_assert_neq(compute_route_fingerprint(&params.shape, 8), fingerprint);
    params.shape.capacity = 10;
    cr_assert_neq(compute_route_fingerprint(&params.shape, 7), fingerprint);
    cr_assert_eq(compute_route_table_layout(&params, nullptr).bytes - bytes,
                 10 * (1 + 8) * sizeof(struct recv_entry));
}

Test(plain, chunks_cover_rows_and_fit_their_buffers) {
    for (uint32_t row_bytes = 16; row_bytes <= FERRY_MAX_ROW_BYTES; row_bytes = row_bytes * 3 + 16)
        for (enum operation op = OP_DISPATCH; op <= OP_COMBINE; op++) {
            struct kernel_params params = make_params(op, ferryByRank, 1, row_bytes);
            for (int policy = 0; policy <= MAX_POLICY_SLICE_LOG2; policy++) {
                struct chunk_layout layout = params.chunking.layouts_by_policy[policy];
                cr_assert_geq((uint64_t)layout.slice_bytes << layout.slice_count_log2, row_bytes);
                cr_assert_leq(layout.chunk_bytes, MIN_STAGING_BYTES);
                cr_assert_leq((layout.slot_mask + 1) * layout.chunk_bytes, 1 << RING_BYTES_LOG2);
            }
        }
}

Test(plain, only_small_batches_are_sent_eagerly) {
    cr_assert(make_params(OP_DISPATCH, ferryByRank, 48, 7168).header.eager_send);
    cr_assert_not(make_params(OP_DISPATCH, ferryByRank, 49, 7168).header.eager_send);
    cr_assert(make_params(OP_COMBINE, ferryByExpert, 16, 14336).header.eager_send);
    cr_assert_not(make_params(OP_COMBINE, ferryByRank, 3, 14336).header.eager_send);
}

Test(plain, long_calls_specialise_their_warps) {
    struct kernel_params params = make_params(OP_DISPATCH, ferryByRank, 4096, 7168);
    struct warp_roles roles = compute_warp_roles(&params, WARP_COUNT);
    cr_assert(roles.token_warp_count == 6 && roles.ring_warp_count == 10 &&
              roles.warps_per_ring == 20);
    params.shape.topk = 1;
    cr_assert_eq(compute_send_warp_count(&params.shape, WARP_COUNT), 12);

    params = make_params(OP_COMBINE, ferryByExpert, 4096, 14336);
    roles = compute_warp_roles(&params, WARP_COUNT);
    cr_assert(roles.token_warp_count == 4 && roles.ring_warp_count == 12);
    cr_assert(compute_schedule(&params, &roles, &(struct histogram_plan){}).work_stealing);
}

Test(plain, histogram_tiles_cover_the_batch_and_fit_shared_memory) {
    for (int token_count = 1; token_count <= FERRY_MAX_TOKENS; token_count = token_count * 5 + 1) {
        struct kernel_params params = make_params(OP_DISPATCH, ferryByExpert, token_count, 16);
        struct histogram_plan histogram = compute_histogram_plan(&params);
        cr_assert_eq(histogram.tile_count > 0, token_count > 256);
        cr_assert_geq(max_u32(histogram.tile_count, 1) * histogram.tokens_per_tile,
                      (uint32_t)token_count);
        struct smem_layout smem = compute_smem_layout(&params, &histogram);
        cr_assert_geq(smem.zeroed_bytes,
                      (2 + histogram.bitmap_word_count) * params.bin_count * sizeof(uint32_t));
        cr_assert_leq(smem.histogram + smem.zeroed_bytes, smem.staging_buffers);
        cr_assert_leq(smem.staging_buffers, 64 * 1024);
    }
}

static const struct link_model nvlink = {450}, pcie = {48}, simple_only = {};

static struct kernel_params make_in_band_params(enum operation op, ferryLayout_t layout,
                                                int token_count, uint32_t row_bytes) {
    struct kernel_params params = make_params(op, layout, token_count, row_bytes);
    params.buffer_sets.in_band_src_bytes = compute_in_band_src_bytes(RANK_COUNT);
    return params;
}

static bool uses_low_latency(struct kernel_params params, struct link_model link) {
    select_protocol(&params, link);
    return params.low_latency.is_enabled;
}

Test(plain, decode_batches_use_the_low_latency_protocol) {
    for (enum operation op = OP_DISPATCH; op <= OP_COMBINE; op++)
        for (ferryLayout_t layout = ferryByRank; layout <= ferryByDistinctExpert; layout++)
            for (int token_count = 0; token_count <= MAX_LOW_LATENCY_TOKENS + 1; token_count++) {
                struct kernel_params params = make_in_band_params(op, layout, token_count, 14336);
                cr_expect_eq(uses_low_latency(params, nvlink),
                             token_count <= MAX_LOW_LATENCY_TOKENS,
                             "operation %d, layout %d, %d tokens", op, layout, token_count);
                cr_expect(!uses_low_latency(params, simple_only));
            }
}

/* A token has 2.4 more rows on the links than it has partial sums, which is 34 KB. */
Test(plain, slow_links_limit_the_rows_per_entry) {
    struct kernel_params params = make_in_band_params(OP_COMBINE, ferryByExpert, 1, 14336);
    cr_expect_eq(compute_max_low_latency_tokens(&params, pcie), 4);
    params.options.combine.given_weights = true;
    cr_expect_eq(compute_max_low_latency_tokens(&params, pcie), 10);
    params.options.combine.unreduced = true;
    cr_expect_eq(compute_max_low_latency_tokens(&params, pcie), MAX_LOW_LATENCY_TOKENS);
}

Test(plain, in_band_batches_fit_their_buffer) {
    uint32_t src_bytes = compute_in_band_src_bytes(RANK_COUNT), enabled_count = 0;
    for (uint32_t row_bytes = 16; row_bytes < 4 * src_bytes;
         row_bytes += row_bytes / 128 * 16 + 16) {
        struct kernel_params dispatch =
                                 make_in_band_params(OP_DISPATCH, ferryByRank, 20, row_bytes),
                             combine = make_in_band_params(OP_COMBINE, ferryByRank, 20, row_bytes);
        cr_expect_leq(compute_max_low_latency_tokens(&combine, nvlink) * row_bytes, src_bytes);
        select_protocol(&dispatch, nvlink);
        if (!dispatch.low_latency.is_enabled) continue;
        const struct chunk_layout *layout = &dispatch.chunking.layout;
        cr_expect_leq(20 * layout->chunk_bytes << layout->slice_count_log2, src_bytes);
        enabled_count++;
    }
    cr_expect_gt(enabled_count, 0);
}
