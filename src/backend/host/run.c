/* The protocol, compiled for the calling thread. */
#include "run.h"

#include "reduce_in_band.h"

#include "kernels/elastic/launch.h"
#include "kernels/internode/barrier.h"
#include "kernels/internode/combine.h"
#include "kernels/internode/count.h"
#include "kernels/internode/dispatch.h"
#include "kernels/intranode/apply_weights.h"
#include "kernels/intranode/barrier.h"
#include "kernels/intranode/combine.h"
#include "kernels/intranode/count.h"
#include "kernels/intranode/dispatch.h"
#include "kernels/low_latency/combine.h"
#include "kernels/low_latency/dispatch.h"

/* A batch of this size and its output rows exceed the cache. */
enum { NONTEMPORAL_MIN_BYTES = 2 << 20 };

struct device get_host_device(void) {
    return (struct device){.ordinal = -1,
                           .sm_count = MAX_BLOCKS,
                           .max_block_count = 1,
                           .max_warp_count = 1,
                           .max_smem_bytes = HOST_SMEM_BYTES};
}

static struct warp_context make_context(const struct kernel_params *params, char *smem_base) {
    struct warp_context ctx = {.shape = params->shape,
                               .options = params->options,
                               .eager_send = params->header.eager_send,
                               .is_internode = is_internode(params),
                               .is_elastic = params->elastic.state,
                               .staging.data_type = params->header.data_type};
    ctx.staging.use_nontemporal_stores =
        (uint64_t)ctx.shape.token_count * params->row_bytes >= NONTEMPORAL_MIN_BYTES;
    init_warp_context(&ctx, params, smem_base);
    return ctx;
}

static void end_call(struct warp_context *ctx) {
    exit_call(ctx);
    staging_flush(&ctx->staging);
}

static void run_elastic_launch(const struct launch *launch, char *smem_base) {
    static void (*const operations[])(struct warp_context *) = {
        [OP_COUNT] = run_count_internode,
        [OP_DISPATCH] = run_dispatch_internode,
        [OP_COMBINE] = run_combine_elastic,
        [OP_BARRIER] = run_barrier_internode,
    };
    for (bool has_next_pass = true; has_next_pass;) {
        struct kernel_params params;
        begin_pass(&params, &launch->params, &launch->recovery_params);
        struct warp_context ctx = make_context(&params, smem_base);
        if (!params.exit.known_failure) operations[params.header.op](&ctx);
        has_next_pass = end_pass(&ctx, &launch->params, &launch->recovery_params);
    }
}

static void run_call(void run_operation(struct warp_context *), const struct kernel_params *params,
                     char *smem_base) {
    struct warp_context ctx = make_context(params, smem_base);
    run_operation(&ctx);
    end_call(&ctx);
}

static void run_low_latency_combine(const struct launch *launch, char *smem_base) {
    bool replaces_weights = launch->params.low_latency.replaces_weights;
    struct warp_context ctx = make_context(&launch->params, smem_base);
    if (try_low_latency_combine(&ctx, replaces_weights)) {
        end_call(&ctx);
        return;
    }
    if (replaces_weights)
        run_call(run_attached_weights_dispatch, &launch->weights_params, smem_base);
    run_call(run_combine, &launch->params, smem_base);
}

void run_host_launch(const struct launch *launch, char *smem_base) {
    static void (*const operations[][2])(struct warp_context *) = {
        [OP_COUNT] = {run_count, run_count_internode},
        [OP_DISPATCH] = {run_dispatch, run_dispatch_internode},
        [OP_COMBINE] = {run_combine, run_combine_internode},
        [OP_BARRIER] = {run_barrier, run_barrier_internode},
        [OP_APPLY_WEIGHTS] = {run_apply_weights, run_apply_weights},
    };
    const struct kernel_params *params = &launch->params;
    if (params->elastic.is_gate)
        run_gate(params);
    else if (params->elastic.state)
        run_elastic_launch(launch, smem_base);
    else if (!params->low_latency.is_enabled)
        run_call(operations[params->header.op][is_internode(params)], params, smem_base);
    else if (params->header.op == OP_DISPATCH)
        run_call(run_low_latency_dispatch, params, smem_base);
    else
        run_low_latency_combine(launch, smem_base);
}
