/* ferry-perf: times dispatch and combine at each size, and checks what they produced. */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "cluster_check.h"
#include "launcher.h"
#include "output.h"
#include "router_benchmark.h"
#include "tests/support/communicator.h"
#include "tests/support/placement.h"
#include "tests/support/report.h"
#include "timing.h"
#include "traffic.h"
#include "util/clock.h"

/* Small batches rotate through several buffer sets, or they would stay in the cache. */
enum { BUFFER_SET_COUNT = 8, SMALL_BATCH_BYTES = 8 << 20 };

static bool is_small_batch(const struct workload *workload) {
    return workload->token_count * workload_get_combine_bytes(workload) <= SMALL_BATCH_BYTES;
}

static int get_default_iterations(const struct rank *rank, const struct workload *workload) {
    const struct job *job = rank->job;
    if (!job->gpu_count) return is_small_batch(workload) ? BUFFER_SET_COUNT : 1;
    if (job->use_processes && has_shared_gpus(rank)) return 2;
    return is_small_batch(workload) ? 16 * BUFFER_SET_COUNT : 8;
}

static struct workload get_set_workload(struct workload workload, int set) {
    workload.seed = hash_combine(workload.seed, set);
    return workload;
}

/* Returns the creation time in milliseconds. */
static int64_t create_group(struct rank *rank, const struct options *options,
                            const struct workload *workload, int set_count) {
    ferryConfig_t config = get_group_config(options);
    for (int set = 0; set < set_count; set++) {
        struct workload set_workload = get_set_workload(*workload, set);
        config.arenaBytes += batch_get_arena_bytes(rank, &set_workload);
    }
    if (options->split_calls) workload_configure_split(workload, 1, &config);
    rank_barrier(rank);
    int64_t start_ms = get_time_ms();
    CHECK_SUCCESS(rank_create_group(rank, config));
    return get_time_ms() - start_ms;
}

/* Collective. Sums what all proxies have sent. A proxy may lag behind its rank's calls until every
 * rank's calls have ended. */
static ferryCounters_t sum_network_counters(struct rank *rank) {
    ferryCounters_t total = {};
    synchronize_ranks(rank);
    for (int peer = 0; peer < rank->rank_count; peer++) {
        if (rank->rank_nodes[peer] == rank->rank_nodes[rank->id]) continue;
        ferryCounters_t counters = rank_get_counters(rank, peer);
        total.networkBytes += counters.networkBytes;
        total.networkRows += counters.networkRows;
    }
    total.networkBytes = rank_sum(rank, total.networkBytes);
    total.networkRows = rank_sum(rank, total.networkRows);
    return total;
}

/* Checks the outputs of the timed calls, and then those of further runs. */
static int64_t check_loop(const struct timed_loop *loop, int check_count) {
    int64_t mismatch_count = 0;
    for (int run = 0; run < check_count; run++) {
        if (run) run_loop(loop);
        for (int set = 0; set < loop->batch_count; set++)
            mismatch_count += batch_check(loop->batches[set], loop->outputs);
    }
    return mismatch_count;
}

/* Network traffic comes from the library's counters. */
static void time_operation(const struct timed_loop *loop, struct operation_result *result) {
    ferryCounters_t before = sum_network_counters(loop->rank);
    result->time_us = time_loop(loop);
    ferryCounters_t after = sum_network_counters(loop->rank);
    double operation_count =
        (double)loop->iteration_count * (loop->warmup_replay_count + loop->replay_count);
    result->net_bytes = (after.networkBytes - before.networkBytes) / operation_count;
    result->net_rows = (after.networkRows - before.networkRows) / operation_count;
}

static struct timed_loop make_workload_loop(struct rank *rank, const struct options *options,
                                            const struct workload *workload) {
    int iteration_count =
        options->iterations ? options->iterations : get_default_iterations(rank, workload);
    struct timed_loop loop = make_timed_loop(rank, options, iteration_count);
    loop.batch_count = is_small_batch(workload) ? MIN(BUFFER_SET_COUNT, iteration_count) : 1;
    loop.split_outputs = (options->split_calls & SPLIT_DISPATCH ? DISPATCH_OUTPUTS : 0) |
                         (options->split_calls & SPLIT_COMBINE ? COMBINE_OUTPUTS : 0);
    return loop;
}

/* A forward pass writes the route that later dispatches reuse. */
static void cache_routes(const struct timed_loop *loop) {
    rank_barrier(loop->rank);
    for (int set = 0; set < loop->batch_count; set++) {
        struct batch *batch = loop->batches[set];
        CHECK_SUCCESS(batch_dispatch(batch));
        batch->dispatch.keptRoute = 1;
        batch->dispatch.indices = nullptr;
        batch->dispatch.placement = (ferryPlacement_t){};
    }
}

static struct result measure_workload(struct timed_loop loop, const struct workload *workload,
                                      const struct options *options) {
    struct batch *batches[BUFFER_SET_COUNT] = {};
    loop.batches = batches;
    for (int set = 0; set < loop.batch_count; set++) {
        struct workload set_workload = get_set_workload(*workload, set);
        batches[set] = batch_create(loop.rank, &set_workload);
    }
    struct result result = {.token_count = workload->token_count,
                            .iterations = loop.iteration_count};
    count_traffic(&loop, &result);
    struct eviction_buffer eviction = {};
    if (options->cold) eviction = eviction_buffer_create(loop.rank), loop.eviction = &eviction;
    if (options->backward) cache_routes(&loop);

    for (int operation = 0; operation < OPERATION_COUNT; operation++) {
        loop.outputs = operation == DISPATCH ? DISPATCH_OUTPUTS : COMBINE_OUTPUTS;
        time_operation(&loop, &result.operations[operation]);
        result.mismatch_count += check_loop(&loop, options->check_count);
    }
    if (options->round_trip) {
        loop.outputs = BOTH_OUTPUTS;
        result.round_trip_us = time_loop(&loop);
        result.mismatch_count += check_loop(&loop, options->check_count);
    }
    loop.outputs = 0;
    result.barrier_us = time_loop(&loop);

    eviction_buffer_destroy(&eviction);
    for (int set = 0; set < loop.batch_count; set++) batch_destroy(batches[set]);
    result.mismatch_count = rank_sum(loop.rank, result.mismatch_count);
    return result;
}

static void run_benchmark(struct rank *rank, const struct options *options) {
    double copy_rate = measure_copy_rate(rank);
    struct workload placed_workload = options->workload;
    struct placement placement;
    if (options->spare_slot_count >= 0)
        apply_planned_placement(&placed_workload, rank->rank_count, options->spare_slot_count,
                                &placement);
    for (int i = 0; i < options->size_count; i++) {
        struct workload workload = placed_workload;
        workload.token_count = options->sizes[i];
        set_report_context("ferry-perf: rank %d, %d tokens", rank->id, workload.token_count);
        struct timed_loop loop = make_workload_loop(rank, options, &workload);
        int64_t creation_ms = create_group(rank, options, &workload, loop.batch_count);
        if (!i) print_header(rank, options, copy_rate);
        struct result result = measure_workload(loop, &workload, options);
        result.copy_rate = copy_rate;
        result.creation_ms = creation_ms;
        print_result(rank, options, &result);
        rank_destroy_group(rank);
    }
}

static void run_rank(struct rank *rank) {
    const struct options *options = rank->job->argument;
    if (options->checks_cluster)
        check_cluster(rank, options);
    else if (options->router_model)
        run_router_benchmark(rank, options);
    else
        run_benchmark(rank, options);
}

static struct job configure_job(const struct options *options, bool has_launcher) {
    struct job job = {.use_processes = options->use_processes || has_launcher, .body = run_rank};
    if (options->backend != ferryBackendHost)
        job.gpu_count = count_gpus(job.use_processes && !has_launcher);
    if (options->backend == ferryBackendCuda && !job.gpu_count)
        exit_with_error("the cuda backend needs %s",
                        cuda_device ? "a GPU and its driver, and none was found"
                                    : "a build with the CUDA toolkit");
    job.device = job.gpu_count ? cuda_device : &host_device;
    job.rank_count = job.gpu_count > 1 ? job.gpu_count : job.gpu_count ? 8 : 4;
    if (options->router_model) job.rank_count = MAX(job.gpu_count, 1);
    if (options->node_count) job.rank_count = roundup(job.rank_count, options->node_count);
    if (options->rank_count) job.rank_count = options->rank_count;
    job.gpu_count = MIN(job.gpu_count, job.rank_count);
    bool supports_nccl = job.use_processes ? job.gpu_count > 0
                                           : job.gpu_count > 1 && job.rank_count == job.gpu_count;
    if (supports_nccl && is_nccl_available()) job.bootstrap = BOOTSTRAP_NCCL;
    return job;
}

static void simulate_nodes(const struct options *options, struct job *job, uint16_t *rank_nodes) {
    if (options->node_count > job->rank_count)
        exit_with_error("--nodes is %d, but there are only %d ranks", options->node_count,
                        job->rank_count);
    for (int node = 0, rank = 0; node < options->node_count; node++) {
        int size = options->node_sizes[node];
        if (!size) size = (job->rank_count - rank) / (options->node_count - node);
        if (size > FERRY_MAX_NODE_RANKS)
            exit_with_error("--nodes gives a node %d ranks; the limit is %d", size,
                            FERRY_MAX_NODE_RANKS);
        while (size--) rank_nodes[rank++] = node;
    }
    if (options->node_count) job->rank_nodes = rank_nodes;
}

static void set_default_sizes(struct options *options, const struct job *job) {
    static const int sizes[] = {1, 16, 128, 1024, 4096};
    memcpy(options->sizes, sizes, sizeof sizes);
    options->size_count = job->gpu_count ? ARRAY_SIZE(sizes) : 3;
}

static void set_rank_count(struct options *options, int rank_count) {
    if (options->rank_count && options->rank_count != rank_count)
        exit_with_error("-g times -t is %d, but --ranks or --nodes gives %d ranks", rank_count,
                        options->rank_count);
    options->rank_count = rank_count;
}

int main(int argc, char **argv) {
    set_report_context("ferry-perf");
    struct options options = parse_options(argc, argv);
    struct rank rank = {};
    bool has_launcher = launcher_init(&rank);
    if (has_launcher && options.rank_count && options.rank_count != rank.rank_count)
        exit_with_error("--ranks is %d, but the launcher started %d", options.rank_count,
                        rank.rank_count);
    if (rank.rank_count > FERRY_MAX_RANKS)
        exit_with_error("the launcher started %d ranks, but the limit is %d", rank.rank_count,
                        FERRY_MAX_RANKS);
    if (has_launcher && options.ranks_per_process > 1)
        exit_with_error("-g times -t is %d, but under a launcher a process has 1 rank",
                        options.ranks_per_process);
    if (has_launcher)
        options.rank_count = rank.rank_count;
    else if (options.ranks_per_process && !options.use_processes)
        set_rank_count(&options, options.ranks_per_process);

    struct job job = configure_job(&options, has_launcher);
    job.argument = &options;
    uint16_t rank_nodes[FERRY_MAX_RANKS] = {};
    simulate_nodes(&options, &job, rank_nodes);
    if (!has_launcher) setenv("NCCL_SOCKET_IFNAME", "lo", 0);
    if (!options.size_count && !options.checks_cluster) set_default_sizes(&options, &job);
    if (!job.gpu_count) options.eager = true;
    if (!has_launcher) return job_run(&job) ? EXIT_SUCCESS : EXIT_FAILURE;

    rank.job = &job;
    rank_run(&rank);
    launcher_finalize();
    return get_failure_count() ? EXIT_FAILURE : EXIT_SUCCESS;
}
