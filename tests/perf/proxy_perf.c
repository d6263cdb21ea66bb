/* ferry-proxy-perf: measures the throughput of one proxy thread, in rows per second.
 *
 * The main thread simulates the kernels. For each row it pushes one op for a chunk and one for a
 * credit, like a rank that sends and receives at the same rate, and out of order, like warps. As
 * with LINK_MEMORY_SHARED, only the signals are written, so the result excludes the cost per put
 * of a NIC driver. */
#include <stdio.h>
#include <stdlib.h>

#include "proxy/proxy.h"
#include "util/clock.h"
#include "util/log.h"

enum { ROW_BYTES = 7552, SLOTS_LOG2 = 9, SHUFFLE_SIZE = 16, ROW_COUNT = 1 << 23, EPOCH = 1 };

struct benchmark {
    struct net_layout layout;
    struct net_buffers buffers;
    uint64_t *signals;
    uint32_t fifo_tail;
};

static void push_proxy_op(struct benchmark *benchmark, uint32_t peer_index, enum channel channel,
                          uint32_t chunk) {
    uint32_t bytes = channel == CHANNEL_ROWS ? ROW_BYTES : 0;
    struct proxy_fifo_entry *entry =
        &benchmark->buffers
             .fifo[benchmark->fifo_tail++ & (benchmark->layout.proxy_fifo_slot_count - 1)];
    __atomic_store_n(&entry->value, make_flag(EPOCH, chunk), __ATOMIC_RELAXED);
    __atomic_store_n(
        &entry->op,
        pack_proxy_op((struct proxy_op){peer_index, 0, channel, bytes, bytes, SLOTS_LOG2, 0}),
        __ATOMIC_RELEASE);
}

static void wait_for_chunks(const struct benchmark *benchmark, uint32_t peer_index,
                            uint32_t chunk_count) {
    static const enum channel channels[] = {CHANNEL_ROWS, CHANNEL_CREDITS};
    for (int i = 0; i < 2; i++) {
        uint32_t index =
            get_signal_index(peer_index, benchmark->layout.buffer_set_count, 0, channels[i]);
        while ((uint32_t)__atomic_load_n(&benchmark->signals[index], __ATOMIC_ACQUIRE) <
               chunk_count)
            continue;
    }
}

static double measure_rows_per_us(struct benchmark *benchmark, uint32_t peer_count) {
    uint32_t chunk_count = ROW_COUNT / peer_count / SHUFFLE_SIZE * SHUFFLE_SIZE;
    uint64_t start_ns = get_time_ns();
    for (uint32_t first_chunk = 0; first_chunk < chunk_count; first_chunk += SHUFFLE_SIZE) {
        for (uint32_t peer_index = 0; peer_index < peer_count; peer_index++)
            wait_for_chunks(benchmark, peer_index,
                            clip_length(1 << SLOTS_LOG2, UINT32_MAX, first_chunk + SHUFFLE_SIZE));
        for (uint32_t i = 0; i < SHUFFLE_SIZE; i++)
            for (uint32_t peer_index = 0; peer_index < peer_count; peer_index++) {
                push_proxy_op(benchmark, peer_index, CHANNEL_ROWS,
                              first_chunk + (i * 7 + 3) % SHUFFLE_SIZE);
                push_proxy_op(benchmark, peer_index, CHANNEL_CREDITS,
                              first_chunk + (i * 5 + 1) % SHUFFLE_SIZE);
            }
    }
    for (uint32_t peer_index = 0; peer_index < peer_count; peer_index++)
        wait_for_chunks(benchmark, peer_index, chunk_count);
    return 1e3 * chunk_count * peer_count / (get_time_ns() - start_ns);
}

static ferryResult_t run_benchmark(uint32_t peer_count) {
    struct topology topology;
    struct region_layout layout;
    build_uniform_topology(&topology, 1 + peer_count, 1);
    TRY(compute_region_layout(&(ferryConfig_t){.mailboxBytes = 4 << 20}, &topology, 0, &layout));
    struct benchmark benchmark = {layout.net, .signals = calloc(1, layout.net.signal_bytes)};
    struct host_status host_status = {};
    struct proxy_peer peers[peer_count];
    uint64_t sent_bytes = 0;
    uint64_t abort_flag = 0;
    benchmark.buffers = (struct net_buffers){
        .abort_flag = &abort_flag,
        .fifo = calloc(layout.net.proxy_fifo_slot_count, sizeof(struct proxy_fifo_entry))};
    for (uint32_t peer_index = 0; peer_index < peer_count; peer_index++)
        peers[peer_index] = (struct proxy_peer){.remote_index = peer_index,
                                                .sent_bytes = &sent_bytes,
                                                .windows[WINDOW_SIGNALS].address =
                                                    (uintptr_t)benchmark.signals - SIGNALS_OFFSET};
    const struct proxy_params params = {&benchmark.layout, &benchmark.buffers, .peers = peers,
                                        peer_count,        &host_status,       .timeout_ms = 1000};
    struct proxy *proxy;
    ferryResult_t result =
        benchmark.signals && benchmark.buffers.fifo
            ? proxy_start(&params, &(cpu_set_t){0}, &proxy)
            : FAIL(ferryOutOfMemory, "cannot allocate the signals and the FIFO for %u peers",
                   peer_count);
    if (result == ferrySuccess) {
        double rows_per_us = measure_rows_per_us(&benchmark, peer_count), put_count = 0;
        proxy_stop(proxy);
        for (uint32_t peer_index = 0; peer_index < peer_count; peer_index++)
            put_count += peers[peer_index].posted_count;
        printf("%7u %12.1f %12.3f\n", peer_count, rows_per_us, put_count / ROW_COUNT);
    }
    free(benchmark.signals);
    free(benchmark.buffers.fifo);
    return result;
}

int main(void) {
    puts("# links   M rows / s   puts / row");
    for (uint32_t node_count = 2; node_count <= 32; node_count *= 2)
        if (run_benchmark(node_count - 1) != ferrySuccess) return EXIT_FAILURE;
    return EXIT_SUCCESS;
}
