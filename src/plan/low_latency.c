/* See low_latency.h. */
#include "low_latency.h"

#include "chunking.h"
#include "defaults.h"
#include "kernels/common/operand.h"

enum {
    KIB = 1024,
    MAX_CHUNK_BYTES = 1 << IN_BAND_CHUNK_BYTES_LOG2,
    /* The latency of one transfer between two GPUs; published figures are 1 to 2 us. */
    ONE_WAY_NS = 1500,
};

/* The Simple protocol follows its rows with a fence, which takes a round trip, and then with a
 * flag. Given weights first take a call of their own. */
static uint32_t get_saved_ns(const struct kernel_params *params) {
    return (params->options.combine.given_weights ? 5 : 2) * ONE_WAY_NS;
}

/* Where the Simple protocol returns one partial sum per rank, this one returns a row per entry. */
static float compute_extra_link_bytes_per_token(const struct kernel_params *params) {
    const struct shape *shape = &params->shape;
    if (!shape->by_expert || params->options.combine.unreduced) return 0;
    float remote_fraction = 1 - 1 / (float)shape->rank_count;
    return ((float)shape->topk - compute_mean_dst_rank_count(shape)) * remote_fraction *
           (float)params->row_bytes;
}

int compute_max_low_latency_tokens(const struct kernel_params *params, struct link_model link) {
    const struct shape *shape = &params->shape;
    if (!link.gb_per_s || params->header.sum_weights || !params->row_bytes ||
        must_send_rows(params->options.extended))
        return -1;
    uint32_t src_bytes = params->buffer_sets.in_band_src_bytes;
    uint32_t max_tokens =
        (shape->by_expert ? src_bytes * shape->rank_count / shape->topk : src_bytes) /
        params->row_bytes;
    max_tokens = min_u32(max_tokens, MAX_LOW_LATENCY_TOKENS);
    float saved_bytes = (float)(get_saved_ns(params) * link.gb_per_s),
          extra_bytes = compute_extra_link_bytes_per_token(params);
    return (float)max_tokens * extra_bytes > saved_bytes ? (int)(saved_bytes / extra_bytes)
                                                         : (int)max_tokens;
}

/* A dispatch sends the same bytes with either protocol, so every small batch that fits uses this
 * one. Its slices are at least as fine as the batch's policy, and preferably of one batch each. */
static bool select_in_band_chunks(struct kernel_params *params) {
    const struct dispatch_features *options = &params->options.dispatch;
    if (params->shape.token_count > MAX_LOW_LATENCY_TOKENS || options->cached_route ||
        options->applies_weights)
        return false;
    const struct chunk_layout *layouts = params->chunking.layouts_by_policy;
    uint32_t policy = params->header.chunk_policy & CHUNK_POLICY_SLICE_MASK;
    while (policy < MAX_POLICY_SLICE_LOG2 &&
           compute_staged_bytes(params, &layouts[policy]) > MAX_CHUNK_BYTES)
        policy++;
    struct chunk_layout layout = layouts[policy];
    if (layout.chunk_bytes > MAX_CHUNK_BYTES ||
        (uint64_t)params->shape.token_count * layout.chunk_bytes << layout.slice_count_log2 >
            params->buffer_sets.in_band_src_bytes)
        return false;
    params->chunking.layout = layout;
    params->header.in_band_policy = CHUNK_POLICY_PUSHED | policy;
    params->header.eager_send = true;
    return true;
}

void select_protocol(struct kernel_params *params, struct link_model link) {
    struct low_latency_plan *plan = &params->low_latency;
    if (params->header.op == OP_DISPATCH) {
        plan->is_enabled = link.gb_per_s && select_in_band_chunks(params);
        return;
    }
    int max_tokens = compute_max_low_latency_tokens(params, link);
    plan->is_enabled = (int)params->shape.token_count <= max_tokens;
    plan->max_tokens = max_tokens;
}

/* The next kernel should become resident while this one runs. If the rank has too few SMs for both,
 * a block takes half of one. A quarter of the SM's memory stays L1 cache, for the loads in flight.
 */
struct block_limits compute_low_latency_limits(const struct kernel_params *params,
                                               const struct device *device, uint32_t max_sm_count) {
    enum { SM_SMEM_BYTES = 192 * KIB, MIN_WARP_COUNT = 4 };
    uint32_t blocks_per_sm = 2 * params->header.block_count > max_sm_count ? 2 : 1;
    uint32_t smem_bytes =
        max_u32(SM_SMEM_BYTES / blocks_per_sm,
                params->smem.staging_buffers + MIN_WARP_COUNT * MIN_STAGING_BYTES);
    return (struct block_limits){(device->max_warp_count + blocks_per_sm - 1) / blocks_per_sm,
                                 min_u32(smem_bytes, device->max_smem_bytes)};
}

void plan_low_latency_combine(struct kernel_params *params) {
    enum { MAX_PREFETCH_BYTES = 8 * KIB };
    struct low_latency_plan *plan = &params->low_latency;
    const struct shape *shape = &params->shape;
    /* As many slices as leave every warp at most one. */
    uint32_t warps_per_token =
        params->header.block_count * params->roles.warp_count / max_u32(shape->token_count, 1);
    plan->slice_count_log2 = min_u32(
        ceil_log2(warps_per_token / 2 + 1),
        ceil_log2((params->row_bytes + MIN_IN_BAND_SLICE_BYTES - 1) / MIN_IN_BAND_SLICE_BYTES));
    uint64_t record_bytes =
        get_row_count(shape, params->group.rank) * (1 + shape->topk) * sizeof(struct recv_entry);
    plan->prefetch_bytes = record_bytes < MAX_PREFETCH_BYTES ? record_bytes : MAX_PREFETCH_BYTES;
}
