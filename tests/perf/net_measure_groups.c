/* Benchmarks of the GIN and CollNet plugins on host memory, with a thread per rank. */
#include <err.h>
#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "collnet/reduce.h"
#include "net_groups.h"
#include "net_measure.h"
#include "net_memory.h"

enum { PUTS_IN_FLIGHT = 64, PUT_BUFFER_COUNT = 8 };

struct benchmark_args {
    const struct benchmark_config *config;
    struct benchmark_case bench_case;
    struct group_member members[MAX_GROUP_RANKS];
    long iteration_count;

    struct gin_memory data[2], signals[2];
    uint64_t put_count;
    atomic_bool is_done;

    struct collnet_call calls[MAX_GROUP_RANKS];
};

static bool open_group(struct benchmark_args *args, struct group_plugin *plugin, const char *family,
                       int rank_count) {
    if (!args->config->library || !group_plugin_find(plugin, args->config->library, family, 0))
        return false;
    check_nccl(group_plugin_init(plugin, print_warning), "init");
    check_nccl(connect_group(args->members, rank_count, plugin, args->config->devices), "connect");
    return true;
}

static int close_member(int rank, void *argument) {
    return member_close(&((struct benchmark_args *)argument)->members[rank]);
}

/* Puts */

static void send_puts(struct benchmark_args *args) {
    const struct group_member *origin = args->members;
    long depth = args->bench_case.kind == CASE_PUT_STREAM ? PUTS_IN_FLIGHT : 1;
    struct gin_put put = {.rank = 1,
                          .bytes = args->bench_case.bytes,
                          .source = args->data->window,
                          .target = args->data->window,
                          .signals = args->signals->window,
                          .operation = NCCL_SIGNAL_INCREMENT};
    void *requests[PUTS_IN_FLIGHT];
    struct poll_state poll_state = {};
    for (long started_count = 0, completed_count = 0; completed_count < args->iteration_count;) {
        if (started_count < args->iteration_count && started_count < completed_count + depth) {
            put.source_offset = put.target_offset =
                args->put_count++ % PUT_BUFFER_COUNT * put.bytes;
            check_nccl(gin_put(origin, &put, &requests[started_count++ % depth]), "iputSignal");
        }
        check_nccl(gin_progress(origin, 2), "ginProgress");
        int done = 1;
        while (done && completed_count < started_count) {
            check_nccl(gin_test(origin, requests[completed_count % depth], &done), "test");
            completed_count += done;
            back_off_after_poll(&poll_state, done);
        }
    }
}

static int run_put_rank(int rank, void *argument) {
    struct benchmark_args *args = argument;
    if (rank == 0) {
        send_puts(args);
        args->is_done = true;
    }
    for (unsigned poll_count = 1; !args->is_done; poll_count++) {
        check_nccl(gin_progress(&args->members[rank], 2), "ginProgress");
        if (poll_count % POLLS_PER_YIELD == 0) sched_yield();
    }
    return NCCL_OK;
}

static void run_puts(void *argument, long count) {
    struct benchmark_args *args = argument;
    args->iteration_count = count;
    args->is_done = false;
    run_on_threads(2, run_put_rank, args);
}

static void register_pair(struct benchmark_args *args, struct gin_memory pair[2], size_t bytes,
                          uint64_t flags) {
    for (int rank = 0; rank < 2; rank++)
        pair[rank] = (struct gin_memory){.base = memory_allocate(bytes, NCCL_HOST_MEMORY),
                                         .bytes = bytes,
                                         .kind = NCCL_HOST_MEMORY,
                                         .flags = flags};
    check_nccl(gin_register_windows(args->members, 2, pair), "regMrSym");
}

static double measure_puts(struct benchmark_args *args) {
    struct group_plugin plugin;
    if (!open_group(args, &plugin, "Gin", 2)) return NAN;
    size_t bytes = PUT_BUFFER_COUNT * args->bench_case.bytes;
    register_pair(args, args->data, bytes, 0);
    register_pair(args, args->signals, sizeof(uint64_t), NCCL_WINDOW_IS_ORDERED);
    char *source = args->data[0].base;
    for (size_t i = 0; i < bytes; i++) source[i] = (char)(1 + i % 251);

    double seconds = measure_seconds_per_op(args->config, run_puts, args);

    if (*(uint64_t *)args->signals[1].base != args->put_count ||
        memcmp(source, args->data[1].base, bytes) != 0)
        errx(1, "data or signal mismatch after puts of %zu bytes", args->bench_case.bytes);
    for (int rank = 0; rank < 2; rank++) {
        void *group = args->members[rank].group;
        check_nccl(GET_GIN_OP(&plugin, deregister)(group, args->data[rank].window), "deregMrSym");
        check_nccl(GET_GIN_OP(&plugin, deregister)(group, args->signals[rank].window),
                   "deregMrSym");
        free(args->data[rank].base);
        free(args->signals[rank].base);
    }
    check_nccl(run_on_threads(2, close_member, args), "closeColl");
    return seconds;
}

/* Allreduce */

static int run_all_reduce_loop(int rank, void *argument) {
    const struct benchmark_args *args = argument;
    const struct group_member *member = &args->members[rank];
    struct poll_state poll_state = {};
    for (long i = 0; i < args->iteration_count; i++) {
        void *request = nullptr;
        while (!request)
            check_nccl(collnet_start(member, &args->calls[rank], &request), "iallreduce");
        for (int done = 0; !done; back_off_after_poll(&poll_state, done))
            check_nccl(member->plugin->collnet->test(request, &done, nullptr), "test");
    }
    return NCCL_OK;
}

static void run_reductions(void *argument, long count) {
    struct benchmark_args *args = argument;
    args->iteration_count = count;
    run_on_threads(args->config->rank_count, run_all_reduce_loop, args);
}

static double measure_reductions(struct benchmark_args *args) {
    struct group_plugin plugin;
    int rank_count = args->config->rank_count;
    if (!open_group(args, &plugin, "CollNet", rank_count)) return NAN;
    size_t count = get_float_count(args->bench_case), bytes = count * sizeof(float);
    for (int rank = 0; rank < rank_count; rank++) {
        char *memory = allocate_reduce_buffer(rank, count, NCCL_HOST_MEMORY);
        void *region;
        check_nccl(plugin.collnet->register_memory(args->members[rank].group, memory, 2 * bytes,
                                                   NCCL_HOST_MEMORY, &region),
                   "regMr");
        args->calls[rank] = (struct collnet_call){.type = ELEMENT_FLOAT32,
                                                  .operation = REDUCE_SUM,
                                                  .count = count,
                                                  .input = memory,
                                                  .output = memory + bytes,
                                                  .input_region = region,
                                                  .output_region = region};
    }
    double seconds = measure_seconds_per_op(args->config, run_reductions, args);
    for (int rank = 0; rank < rank_count; rank++) {
        const struct collnet_call *call = &args->calls[rank];
        check_nccl(plugin.collnet->deregister(args->members[rank].group, call->input_region),
                   "deregMr");
        check_and_free_sums(call->input, rank_count, count, NCCL_HOST_MEMORY);
    }
    check_nccl(run_on_threads(rank_count, close_member, args), "closeColl");
    return seconds;
}

double measure_group(const struct benchmark_config *config, struct benchmark_case bench_case) {
    struct benchmark_args args = {.config = config, .bench_case = bench_case};
    return bench_case.kind == CASE_COLLNET ? measure_reductions(&args) : measure_puts(&args);
}
