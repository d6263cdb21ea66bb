/* See cluster_check.h. */
#include "cluster_check.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>

#include "link_rates.h"
#include "output.h"
#include "tests/support/report.h"
#include "timing.h"

enum { DEFAULT_MIN_RATE_PERCENT = 50, GPU_LINK_ROW_COUNT = 4096, HOST_LINK_ROW_COUNT = 128 };

/* Small batches are sent eagerly, and large ones wrap the rings. */
static const struct transfer_path {
    const char *name;
    int token_count;
    ferryLayout_t layout;
    enum memory_policy memory;
    bool is_split; /* and otherwise like DeepEP's low-latency calls */
} paths[] = {
    {"by rank, arena memory", 1, ferryByRank, MEMORY_ARENA, false},
    {"by rank, arena memory", 300, ferryByRank, MEMORY_ARENA, false},
    {"by rank, user memory", 24, ferryByRank, MEMORY_USER, false},
    {"by rank, user memory", 300, ferryByRank, MEMORY_USER, false},
    {"by expert, arena memory", 100, ferryByExpert, MEMORY_ARENA, false},
    {"by expert, mixed memory", 7, ferryByExpert, MEMORY_MIXED, false},
    {"split, quantized, strided", 1, ferryByExpert, MEMORY_USER, true},
    {"split, quantized, strided", 24, ferryByExpert, MEMORY_USER, true},
};

static const struct {
    ferrySlowPath_t path;
    const char *description;
} slow_paths[] = {
    {ferrySlowPathHostStaging, "rows are staged in host memory, without GPUDirect RDMA"},
    {ferrySlowPathTcp, "TCP is used although the host has an RDMA device"},
    {ferrySlowPathNetworkInHost, "the network is used between GPUs of one host"},
    {ferrySlowPathNetworkInClique, "the network is used between hosts that NVLink connects"},
};

/* Every rank has experts, so that rows cross every link. */
static struct workload get_path_workload(const struct rank *rank, const struct options *options,
                                         const struct transfer_path *path) {
    struct workload workload = {
        .seed = options->workload.seed,
        .token_count = path->token_count,
        .hidden = options->workload.hidden,
        .expert_count = MAX(options->workload.expert_count, rank->rank_count),
        .topk = options->workload.topk,
        .layout = path->layout,
        .outputs = OUTPUTS_TYPICAL,
        .memory = path->memory,
        .weighting = path->layout == ferryByExpert ? ferryRouteWeights : ferryUnweighted,
    };
    if (!path->is_split) return workload;
    workload.quantize = ferryQuantizeFp8;
    workload.strided = workload.column_major_scales = true;
    defer_weights_to_combine(&workload);
    return workload;
}

static void create_group(struct rank *rank, const struct options *options,
                         struct transfer_size link_size) {
    ferryConfig_t config = get_group_config(options);
    config.arenaBytes = get_link_arena_bytes(rank, link_size);
    for (int i = 0; i < ARRAY_SIZE(paths); i++) {
        struct workload workload = get_path_workload(rank, options, &paths[i]);
        size_t arena_bytes = batch_get_arena_bytes(rank, &workload);
        config.arenaBytes = MAX(config.arenaBytes, arena_bytes);
        if (paths[i].is_split) workload_configure_split(&workload, 1, &config);
    }
    CHECK_SUCCESS(rank_create_group(rank, config));
}

/* This and the next two return the number of problems, on rank 0. */
static int verify_paths(struct rank *rank, const struct options *options) {
    if (!rank->id) printf("#\n# %-26s %7s %8s\n", "transfer path", "tokens", "#wrong");
    int problem_count = 0;
    for (int i = 0; i < ARRAY_SIZE(paths); i++) {
        struct workload workload = get_path_workload(rank, options, &paths[i]);
        struct batch *batch = batch_create(rank, &workload);
        run_loop(&(struct timed_loop){rank, &batch, .batch_count = 1, .outputs = BOTH_OUTPUTS,
                                      .split_outputs = paths[i].is_split ? BOTH_OUTPUTS : 0,
                                      .iteration_count = 2});
        int64_t mismatch_count = rank_sum(rank, batch_check(batch, BOTH_OUTPUTS));
        batch_destroy(batch);
        problem_count += mismatch_count != 0;
        if (!rank->id)
            printf("  %-26s %7d %8" PRId64 "\n", paths[i].name, paths[i].token_count,
                   mismatch_count);
    }
    return problem_count;
}

static int report_slow_paths(struct rank *rank) {
    int local_paths, rank_paths[rank->rank_count], problem_count = 0;
    CHECK_SUCCESS(ferryGroupGetSlowPaths(rank->group, &local_paths));
    rank_allgather(rank, &local_paths, rank_paths, sizeof local_paths);
    for (int i = 0; !rank->id && i < ARRAY_SIZE(slow_paths); i++) {
        int affected_count = 0;
        for (int peer = 0; peer < rank->rank_count; peer++) {
            if (!(rank_paths[peer] & slow_paths[i].path)) continue;
            if (!affected_count++) printf("SLOW PATH: %s; ranks", slow_paths[i].description);
            printf(" %d", peer);
        }
        if (affected_count) putchar('\n');
        problem_count += affected_count != 0;
    }
    return problem_count;
}

static int report_link_kind(struct link_list list, ferryLink_t kind, int min_rate_percent) {
    double *rates = allocate_zeroed(list.count, sizeof *rates);
    int rate_count = 0, problem_count = 0;
    for (int i = 0; i < list.count; i++)
        if (list.links[i].kind == kind) rates[rate_count++] = list.links[i].gb_per_s;
    double median_rate = compute_median(rates, MAX(rate_count, 1));
    free(rates);
    for (const struct link_rate *link = list.links; link < list.links + list.count; link++) {
        if (link->kind != kind) continue;
        bool is_slow = 100 * link->gb_per_s < min_rate_percent * median_rate;
        printf("%6d %5d  %-14s %8.3f %8.0f%s\n", link->src_rank, link->dst_rank,
               ferryGetLinkString(kind), link->gb_per_s, 100 * link->gb_per_s / median_rate,
               is_slow ? "  SLOW LINK" : "");
        problem_count += is_slow;
    }
    return problem_count;
}

static int report_links(const struct rank *rank, const struct options *options,
                        struct link_list list) {
    bool has_own_gpus = rank->job->gpu_count && !has_shared_gpus(rank);
    int min_rate_percent = options->min_rate_percent, problem_count = 0;
    if (min_rate_percent < 0) min_rate_percent = has_own_gpus ? DEFAULT_MIN_RATE_PERCENT : 0;
    puts("#\n# Across nodes, a rank has a link only to its forwarders.");
    if (min_rate_percent)
        printf("# A link is slow below %d%% of the median of its kind.\n", min_rate_percent);
    else
        puts("# Rates are not compared: --min-rate is 0, its default unless each rank has a GPU.");
    printf("# %4s %5s  %-14s %8s %8s\n", "from", "to", "link", "GB/s", "% median");
    for (ferryLink_t kind = ferryLinkSameGpu; kind <= ferryLinkNetwork; kind++)
        problem_count += report_link_kind(list, kind, min_rate_percent);
    return problem_count;
}

void check_cluster(struct rank *rank, const struct options *options) {
    struct transfer_size link_size = {options->size_count    ? options->sizes[0]
                                      : rank->job->gpu_count ? GPU_LINK_ROW_COUNT
                                                             : HOST_LINK_ROW_COUNT,
                                      options->workload.hidden};
    set_report_context("ferry-perf: rank %d", rank->id);
    create_group(rank, options, link_size);
    print_ranks(rank);
    int problem_count = verify_paths(rank, options);
    struct link_list list = measure_links(rank, link_size);
    if (!rank->id) problem_count += report_links(rank, options, list);
    free(list.links);
    problem_count += report_slow_paths(rank);
    rank_destroy_group(rank);
    if (rank->id) return;
    if (problem_count)
        report_failure("the cluster check FAILED, with %d problem%s", problem_count,
                       problem_count > 1 ? "s" : "");
    else
        puts("The cluster check passed.");
}
