/* softroce-dispatch TOKEN_COUNT CALL_COUNT
 *
 * Run inside softroce-vm. Rank 1, on rxe1, dispatches all of its tokens to rank 0, on rxe0, which
 * has none. Prints the payload in MB/s and the time of one call in us, and checks the results. */
#include <stdio.h>
#include <stdlib.h>

#include "tests/support/batch.h"
#include "tests/support/report.h"
#include "util/clock.h"

struct benchmark_args {
    int token_count, call_count;
};

static void measure_dispatch(struct rank *rank) {
    const struct benchmark_args *args = rank->job->argument;
    const struct workload workload = {.tokens_per_rank = (int[]){0, args->token_count},
                                      .hidden = 7168,
                                      .expert_count = 2,
                                      .topk = 1,
                                      .routing = ROUTING_ONE_RANK,
                                      .outputs = OUTPUTS_TYPICAL};
    setenv("NCCL_IB_HCA", rank->id ? "=rxe1" : "=rxe0", 1);
    CHECK_SUCCESS(rank_create_group(
        rank, (ferryConfig_t){.arenaBytes = batch_get_arena_bytes(rank, &workload)}));
    struct batch *batch = batch_create(rank, &workload);
    for (int buffer_set = 0; buffer_set < 2; buffer_set++) CHECK_SUCCESS(batch_dispatch(batch));
    synchronize_ranks(rank);
    uint64_t start_ns = get_time_ns();
    for (int call = 0; call < args->call_count; call++) CHECK_SUCCESS(batch_dispatch(batch));
    synchronize_ranks(rank);
    double call_us = 1e-3 * (double)(get_time_ns() - start_ns) / args->call_count;
    double row_count =
        (double)rank_get_counters(rank, !rank->id).networkRows / (2 + args->call_count);
    if (rank->id)
        printf("%.2f %.0f\n", row_count * (double)workload_get_payload_bytes(&workload) / call_us,
               call_us);
    fflush(stdout);
    batch_check(batch, DISPATCH_OUTPUTS);
    batch_destroy(batch);
    rank_destroy_group(rank);
}

int main(int argc, char **argv) {
    struct benchmark_args args = {};
    if (argc == 3)
        args = (struct benchmark_args){(int)strtol(argv[1], nullptr, 10),
                                       (int)strtol(argv[2], nullptr, 10)};
    if (args.token_count < 1 || args.call_count < 1)
        exit_with_error("usage: softroce-dispatch TOKEN_COUNT CALL_COUNT; both must be positive");
    setenv("FERRY_TRANSPORT", "verbs", 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    return !job_run(&(struct job){.device = &host_device,
                                  .rank_count = 2,
                                  .use_processes = true,
                                  .rank_nodes = (uint16_t[]){0, 1},
                                  .body = measure_dispatch,
                                  .argument = &args});
}
