/* Times and checks a model's router: alone, before a dispatch, and as part of one. */
#include "router_benchmark.h"

#include <inttypes.h>
#include <stdio.h>
#include <sys/param.h>

#include "output.h"
#include "tests/support/report.h"
#include "tests/support/router_batch.h"
#include "timing.h"

/* Each layer has its own copy of the weights, so that they come from memory and not a cache. */
enum { GPU_LAYER_COUNT = 48, HOST_LAYER_COUNT = 8 };

enum routed_calls { ROUTER_ALONE, TWO_CALLS, ONE_CALL, ROUTED_CALLS_COUNT };

struct router_loop {
    struct router_batch *router_batch;
    struct batch *batch;
    char *layer_weights;
    size_t weight_bytes;
    int layer_count;
    enum routed_calls calls;
};

static void enqueue_layer(void *context, int iteration) {
    const struct router_loop *loop = context;
    loop->router_batch->router.weight =
        loop->layer_weights + iteration % loop->layer_count * loop->weight_bytes;
    attach_router(loop->batch, loop->router_batch, loop->calls == ONE_CALL);
    if (loop->calls != ONE_CALL) CHECK_SUCCESS(router_batch_select(loop->router_batch));
    if (loop->calls != ROUTER_ALONE) CHECK_SUCCESS(batch_dispatch(loop->batch));
}

static void print_router_header(struct rank *rank, const struct options *options, int layer_count) {
    const struct workload *workload = &options->workload;
    print_ranks(rank);
    if (rank->id) return;
    printf("# The router of %s: hidden %d, top-%d of %d experts, %d copies of the weights\n"
           "# Times are medians of %d loops. Dispatch is by %s, with quantisation %s.\n"
           "#\n"
           "#  tokens      router  router, then    dispatch with   #wrong\n"
           "#  a rank        (us)  dispatch (us)   a router (us)\n",
           options->router_model->name, workload->hidden, workload->topk, workload->expert_count,
           layer_count, options->replay_count, layout_names[workload->layout],
           quantize_names[workload->quantize]);
}

static void print_router_result(const struct rank *rank, const struct options *options,
                                int token_count, const double *times_us, int64_t mismatch_count) {
    char mismatches[24];
    snprintf(mismatches, sizeof mismatches, "%" PRId64, mismatch_count);
    if (options->json) {
        printf("{\"tokens\": %d, \"router_us\": %.2f, \"two_calls_us\": %.2f, \"one_call_us\": %.2f"
               ", \"wrong\": %s, \"router\": \"%s\"",
               token_count, times_us[ROUTER_ALONE], times_us[TWO_CALLS], times_us[ONE_CALL],
               options->check_count ? mismatches : "null", options->router_model->name);
        print_setup_fields(rank, options);
        puts("}");
    } else {
        printf("%9d %11.2f %14.2f %15.2f %8s\n", token_count, times_us[ROUTER_ALONE],
               times_us[TWO_CALLS], times_us[ONE_CALL], options->check_count ? mismatches : "N/A");
    }
    fflush(stdout);
}

/* The router is checked against the reference, and one call's outputs against those of two. */
static void measure_routed_calls(struct router_loop *loop, const struct options *options) {
    struct rank *rank = loop->batch->rank;
    struct timed_loop timed_loop = make_timed_loop(
        rank, options, options->iterations ? options->iterations : loop->layer_count);
    timed_loop.enqueue_iteration = enqueue_layer;
    timed_loop.context = loop;
    double times_us[ROUTED_CALLS_COUNT];
    uint64_t hashes[ROUTED_CALLS_COUNT] = {};
    int64_t mismatch_count = 0;
    for (loop->calls = 0; loop->calls < ROUTED_CALLS_COUNT; loop->calls++) {
        router_batch_upload(loop->router_batch);
        batch_reset(loop->batch, DISPATCH_OUTPUTS);
        times_us[loop->calls] = time_loop(&timed_loop);
        if (!options->check_count) continue;
        mismatch_count += router_batch_check(loop->router_batch);
        if (loop->calls != ROUTER_ALONE) hashes[loop->calls] = hash_dispatch_outputs(loop->batch);
    }
    if (hashes[ONE_CALL] != hashes[TWO_CALLS]) {
        report_failure("the outputs of a dispatch with a router differ from those of two calls");
        mismatch_count++;
    }
    mismatch_count = rank_sum(rank, mismatch_count);
    if (!rank->id)
        print_router_result(rank, options, loop->batch->route.tokens, times_us, mismatch_count);
}

/* Any routing fits. */
static int64_t compute_max_capacity(const struct rank *rank, const struct workload *workload) {
    int64_t token_count = workload->token_count;
    if (workload->layout == ferryByRank && workload->strided) return token_count;
    if (workload->strided) return token_count * rank->rank_count;
    int64_t local_expert_count = howmany(workload->expert_count, rank->rank_count);
    bool by_rank = workload->layout == ferryByRank;
    return token_count * rank->rank_count *
               (by_rank ? 1 : MIN(workload->topk, local_expert_count)) +
           (by_rank ? rank->rank_count : local_expert_count) * workload->alignment;
}

void run_router_benchmark(struct rank *rank, const struct options *options) {
    const struct device *device = rank->device;
    struct workload workload = options->workload;
    struct router_loop loop = {
        .weight_bytes = (size_t)2 * workload.expert_count * workload.hidden,
        .layer_count = rank->job->gpu_count ? GPU_LAYER_COUNT : HOST_LAYER_COUNT,
    };
    struct router_model model = *options->router_model;
    model.router.hidden = workload.hidden;
    model.router.experts = workload.expert_count;
    model.router.topk = workload.topk;
    loop.layer_weights = device->allocate(loop.layer_count * loop.weight_bytes, false);
    for (int i = 0; i < options->size_count; i++) {
        workload.token_count = options->sizes[i];
        workload.capacity = compute_max_capacity(rank, &workload);
        set_report_context("ferry-perf: rank %d, %d tokens", rank->id, workload.token_count);
        ferryConfig_t config = get_group_config(options);
        config.arenaBytes = batch_get_arena_bytes(rank, &workload);
        CHECK_SUCCESS(rank_create_group(rank, config));
        if (!i && !options->json) print_router_header(rank, options, loop.layer_count);
        loop.batch = batch_create(rank, &workload);
        loop.router_batch = router_batch_create(rank, &model, workload.token_count, workload.seed,
                                                MEMORY_KIND_USER);
        loop.router_batch->router.logits = nullptr;
        for (int layer = 0; layer < loop.layer_count; layer++)
            device->copy(loop.layer_weights + layer * loop.weight_bytes,
                         loop.router_batch->router.weight, loop.weight_bytes, rank->stream);
        measure_routed_calls(&loop, options);
        router_batch_destroy(loop.router_batch);
        batch_destroy(loop.batch);
        rank_destroy_group(rank);
    }
    device->release(loop.layer_weights, loop.layer_count * loop.weight_bytes, false);
}
