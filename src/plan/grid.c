/* See grid.h. Each part comes from a pure function, and plan_launch is the one place that orders
 * them. */
#include "grid.h"

#include "chunking.h"
#include "kernels/common/operand.h"
#include "smem_plan.h"
#include "util/check.h"
#include "warp_roles.h"

static ferryResult_t plan_chunks(struct kernel_params *params, const struct device *device,
                                 uint32_t default_sm_count) {
    enum { MAX_SLICES = 1 << 30 };
    uint32_t policy = compute_chunk_policy(&params->shape, default_sm_count, is_internode(params));
    params->header.chunk_policy = policy;
    params->header.eager_send = is_eager_send(params, policy);
    params->chunking = compute_chunking(params, policy, device, default_sm_count);
    REQUIRE((uint64_t)params->shape.token_count
                    << params->chunking.layouts_by_policy[0].slice_count_log2 <=
                MAX_SLICES,
            "route.tokens is %u with rows of %u bytes; a rank's batch is limited to about 1 TiB",
            params->shape.token_count, params->row_bytes);
    return ferrySuccess;
}

/* A combine has no count record, and a barrier's says only that the source has arrived. */
static uint32_t compute_record_word_count(const struct kernel_params *params) {
    if (params->header.op == OP_COMBINE) return 0;
    if (params->header.op == OP_BARRIER) return 1;
    bool counts_experts = params->shape.by_expert || params->header.op == OP_COUNT;
    return counts_experts ? RECORD_ENTRIES + params->internode.max_local_experts
                          : RECORD_MULTI_ENTRY_TOKENS;
}

static void plan_messages(struct kernel_params *params) {
    struct internode_params *internode = &params->internode;
    internode->record_word_count = compute_record_word_count(params);
    internode->record_words_reciprocal = compute_reciprocal(internode->record_word_count);
    internode->metadata_per_chunk_log2 =
        ceil_log2(METADATA_CHUNK_BYTES / get_metadata_bytes(params->shape.topk) / 2 + 1);
    /* A difference in any one word gives another digest. */
    for (uint32_t word = 0; word < HEADER_ROUTE_WORD; word++)
        internode->digest =
            (internode->digest ^ get_header_word(&params->header, word)) * 0x9E3779B1u;
}

/* The bytes of each warp's staging buffer that the launch cannot do without. */
static uint32_t compute_min_staging_bytes(const struct kernel_params *params) {
    if (params->header.op != OP_DISPATCH) return MIN_STAGING_BYTES;
    uint32_t recv_bytes =
        params->row_bytes ? MIN_STAGING_BYTES : LINE_BYTES; /* for any source's chunk */
    return max_u32(recv_bytes,
                   align_u32(compute_staged_bytes(params, &params->chunking.layout), LINE_BYTES));
}

/* A block has as many warps as have a staging buffer in the shared memory that its arrays leave,
 * and at least min_warp_count. */
static ferryResult_t plan_block(struct launch *launch, struct block_limits limits,
                                uint32_t min_warp_count) {
    struct kernel_params *params = &launch->params;
    uint32_t min_staging_bytes = compute_min_staging_bytes(params),
             required_bytes = min_warp_count * min_staging_bytes;
    uint32_t free_bytes = clip_length(params->smem.staging_buffers, UINT32_MAX, limits.smem_bytes);
    if (free_bytes < required_bytes)
        return FAIL(ferryUnsupported,
                    "route.experts=%u on %u ranks needs %u bytes of shared memory; this GPU has %u",
                    params->shape.expert_count, params->shape.rank_count,
                    params->smem.staging_buffers + required_bytes, limits.smem_bytes);
    uint32_t warp_count = max_u32(min_u32(free_bytes / min_staging_bytes, limits.warp_count), 1);
    params->smem.staging_bytes = free_bytes / warp_count / LINE_BYTES * LINE_BYTES;
    launch->smem_bytes = params->smem.staging_buffers + warp_count * params->smem.staging_bytes;

    params->roles = compute_warp_roles(params, warp_count);
    params->options.schedule = compute_schedule(params, &params->roles, &params->histogram);
    return ferrySuccess;
}

ferryResult_t plan_launch(struct launch *launch, const struct plan_inputs *inputs,
                          uint32_t sm_count) {
    struct kernel_params *params = &launch->params;
    const struct device *device = inputs->device;
    uint32_t op = params->header.op;
    launch->block_count = params->header.block_count = min_u32(sm_count, device->max_block_count);
    if (op == OP_DISPATCH || op == OP_COMBINE) {
        TRY(plan_chunks(params, device, inputs->default_sm_count));
        select_protocol(params, inputs->link);
    }
    if (is_internode(params)) plan_messages(params);
    params->histogram = compute_histogram_plan(params);
    params->smem = compute_smem_layout(params, &params->histogram);
    if (!params->low_latency.is_enabled)
        return plan_block(launch,
                          (struct block_limits){device->max_warp_count, device->max_smem_bytes}, 1);
    TRY(plan_block(launch, compute_low_latency_limits(params, device, inputs->max_sm_count), 1));
    if (op == OP_COMBINE) plan_low_latency_combine(params);
    return ferrySuccess;
}

ferryResult_t attach_dispatch(struct launch *launch, const struct launch *dispatch,
                              const struct device *device) {
    uint32_t warp_count = launch->params.roles.warp_count;
    uint32_t smem_bytes = dispatch->params.smem.staging_buffers +
                          warp_count * compute_min_staging_bytes(&dispatch->params);
    struct launch attached = {.params = dispatch->params};
    TRY(plan_block(&attached,
                   (struct block_limits){warp_count, min_u32(smem_bytes, device->max_smem_bytes)},
                   warp_count));
    launch->weights_params = attached.params;
    launch->smem_bytes = max_u32(launch->smem_bytes, attached.smem_bytes);
    return ferrySuccess;
}
