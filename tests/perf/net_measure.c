/* Timing, polling and allreduce data shared by the network benchmarks. */
#include "net_measure.h"

#include <err.h>
#include <stdarg.h>
#include <stdlib.h>
#include <unistd.h>

#include "net_memory.h"
#include "util/clock.h"

void check_nccl(nccl_status status, const char *operation) {
    if (status) errx(1, "%s failed with NCCL error %d", operation, status);
}

void print_warning(int level, unsigned long, const char *, int, const char *format, ...) {
    if (level != NCCL_LEVEL_WARN) return;
    va_list args;
    va_start(args, format);
    vwarnx(format, args);
    va_end(args);
}

static double time_run(void (*run)(void *, long), void *argument, long count) {
    uint64_t start_ns = get_time_ns();
    run(argument, count);
    return (double)(get_time_ns() - start_ns) * 1e-9;
}

double measure_seconds_per_op(const struct benchmark_config *config,
                              void (*run)(void *argument, long count), void *argument) {
    enum { MIN_ITERATIONS = 8 };
    long count = MIN_ITERATIONS;
    double seconds;
    run(argument, 1);
    while ((seconds = time_run(run, argument, count)) < config->seconds / 8) count *= 2;
    count = (long)((double)count * config->seconds / seconds) + MIN_ITERATIONS;
    return time_run(run, argument, count) / (double)count;
}

void back_off_after_poll(struct poll_state *poll_state, bool has_progress) {
    enum { SPIN_TIMEOUT_MS = 5, SLEEP_US = 1000 };
    poll_state->empty_poll_count = has_progress ? 0 : poll_state->empty_poll_count + 1;
    if (has_progress || poll_state->empty_poll_count % POLLS_PER_YIELD) return;
    if (poll_state->empty_poll_count == POLLS_PER_YIELD) poll_state->wait_start_ms = get_time_ms();
    if (get_time_ms() - poll_state->wait_start_ms > SPIN_TIMEOUT_MS)
        usleep(SLEEP_US);
    else
        sched_yield();
}

/* Small integers, whose sums are exact in any order. */
static float get_input_value(int rank, size_t index) {
    return (float)(index % 251 * (rank + 1));
}

char *allocate_reduce_buffer(int rank, size_t count, int kind) {
    size_t bytes = count * sizeof(float);
    float *inputs = (float *)memory_allocate(bytes, NCCL_HOST_MEMORY);
    for (size_t i = 0; i < count; i++) inputs[i] = get_input_value(rank, i);
    char *memory = memory_allocate(2 * bytes, kind);
    memory_copy(memory, inputs, bytes, kind);
    free(inputs);
    return memory;
}

void check_and_free_sums(char *memory, int rank_count, size_t count, int kind) {
    size_t bytes = count * sizeof(float);
    float *sums = (float *)memory_allocate(bytes, NCCL_HOST_MEMORY);
    memory_copy(sums, memory + bytes, bytes, kind);
    for (size_t i = 0; i < count; i++)
        if (sums[i] != get_input_value(rank_count * (rank_count + 1) / 2 - 1, i))
            errx(1, "allreduce mismatch at index %zu of %zu floats", i, count);
    free(sums);
    memory_free(memory, kind);
}
