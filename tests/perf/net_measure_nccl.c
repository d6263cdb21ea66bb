/* Benchmark of ncclAllReduce between simulated nodes. */
#include "collnet/reduce.h"
#include "net_measure.h"
#include "net_memory.h"
#include "net_nodes.h"

struct benchmark_args {
    int rank_count;
    size_t float_count;
    long iteration_count;
    char *buffers[MAX_GROUP_RANKS];
};

static int run_all_reduce_loop(int rank, void *argument) {
    const struct benchmark_args *args = argument;
    nccl_status (*all_reduce)(const void *, void *, size_t, int, int, void *, void *) =
        get_nccl_function(rank, "ncclAllReduce");
    char *inputs = args->buffers[rank], *sums = inputs + args->float_count * sizeof(float);
    for (long i = 0; i < args->iteration_count; i++)
        check_nccl(all_reduce(inputs, sums, args->float_count, ELEMENT_FLOAT32, REDUCE_SUM,
                              nodes[rank].communicator, nodes[rank].stream),
                   "ncclAllReduce");
    GPU_CALL(cuStreamSynchronize, nodes[rank].stream);
    return NCCL_OK;
}

/* Launches in batches, since a launch that blocks on a full stream also blocks the other ranks. */
static void run_all_reduces(void *argument, long count) {
    enum { LAUNCH_BATCH_SIZE = 200 };
    struct benchmark_args *args = argument;
    for (; count; count -= args->iteration_count) {
        args->iteration_count = count < LAUNCH_BATCH_SIZE ? count : LAUNCH_BATCH_SIZE;
        run_on_threads(args->rank_count, run_all_reduce_loop, args);
    }
}

double measure_nccl(const struct benchmark_config *config, struct benchmark_case bench_case) {
    struct benchmark_args args = {.rank_count = config->rank_count,
                                  .float_count = get_float_count(bench_case)};
    if (!nodes->library) open_nodes(config->nccl_path, args.rank_count);
    for (int rank = 0; rank < args.rank_count; rank++)
        args.buffers[rank] = allocate_reduce_buffer(rank, args.float_count, NCCL_GPU_MEMORY);
    double seconds = measure_seconds_per_op(config, run_all_reduces, &args);
    for (int rank = 0; rank < args.rank_count; rank++)
        check_and_free_sums(args.buffers[rank], args.rank_count, args.float_count, NCCL_GPU_MEMORY);
    return seconds;
}
