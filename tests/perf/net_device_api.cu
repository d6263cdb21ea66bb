/* ferry-gin-perf LIBNCCL: times kernels that use NCCL's device API between two simulated nodes on
 * one GPU, and verifies the data. LIBNCCL must match the headers that this file was built with. */
#include <err.h>
#include <nccl.h>
#include <nccl_device.h>
#include <stdio.h>
#include <unistd.h>

extern "C" {
#include "net_measure.h"
#include "net_memory.h"
#include "net_nodes.h"
}

#define HAS_GET (NCCL_VERSION_CODE >= NCCL_VERSION(2, 30, 3))
#define NCCL_CALL(rank, name, ...) \
    check_nccl((nccl_status)((decltype(name) *)get_nccl_function(rank, #name))(__VA_ARGS__), #name)

enum transfer_mode { PING_PONG, STREAM, GET, HOST_PING_PONG };

/* The first half of a window is the send buffer, and the second half is the receive buffer. */
constexpr size_t HALF_WINDOW_BYTES = 4 << 20;

static struct endpoint {
    ncclDevComm device;
    ncclWindow_t window;
    uint64_t *words;
} endpoints[2];

struct benchmark_args {
    enum transfer_mode mode;
    size_t bytes;
    long iteration_count;
    uint64_t stamp; /* of the run's first iteration */
};

__device__ unsigned device_mismatch_count;

/* An iteration's stamp is written to the first and the last word of the message. */
__device__ void write_stamp(volatile uint64_t *words, size_t bytes, uint64_t stamp) {
    words[0] = stamp;
    words[bytes / 8 - 1] = stamp;
    __threadfence_system();
}

__device__ void check_stamp(const volatile uint64_t *words, size_t bytes, uint64_t stamp) {
    if (words[HALF_WINDOW_BYTES / 8] != stamp ||
        words[(HALF_WINDOW_BYTES + bytes) / 8 - 1] != stamp)
        atomicAdd(&device_mismatch_count, 1);
}

__device__ void wait_and_reset_signal(const ncclGin &gin, uint64_t count) {
    gin.waitSignal(ncclCoopThread(), 0, count);
    gin.resetSignal(0);
    __threadfence_system();
}

__global__ void transfer_kernel(struct endpoint endpoint, struct benchmark_args args) {
    ncclGin gin(endpoint.device, 0);
    ncclTeam world = ncclTeamWorld(endpoint.device);
    int peer = !world.rank;
    auto put = [&] {
        gin.put(world, peer, endpoint.window, HALF_WINDOW_BYTES, endpoint.window, 0, args.bytes,
                ncclGin_SignalInc{0});
    };
    auto signal = [&] { gin.signal(world, peer, ncclGin_SignalInc{0}); };
    for (long i = 0; args.mode == PING_PONG && i < 2 * args.iteration_count; i++) {
        if (i % 2 == world.rank) {
            write_stamp(endpoint.words, args.bytes, args.stamp + i);
            put();
        } else {
            wait_and_reset_signal(gin, 1);
            check_stamp(endpoint.words, args.bytes, args.stamp + i);
        }
    }
    if (args.mode != PING_PONG && world.rank == 0) {
        write_stamp(endpoint.words, args.bytes, args.stamp);
        if (args.mode == GET) signal();
        for (long i = 0; args.mode == STREAM && i < args.iteration_count; i++) put();
        wait_and_reset_signal(gin, 1);
    } else if (args.mode != PING_PONG) {
        wait_and_reset_signal(gin, args.mode == STREAM ? args.iteration_count : 1);
#if HAS_GET
        for (long i = 0; args.mode == GET && i < args.iteration_count; i++) {
            gin.get(world, peer, endpoint.window, 0, endpoint.window, HALF_WINDOW_BYTES,
                    args.bytes);
            gin.flush(ncclCoopThread());
        }
#endif
        check_stamp(endpoint.words, args.bytes, args.stamp);
        signal();
    }
    gin.flush(ncclCoopThread());
}

#if HAS_GET
/* Exercises the RMA plugin. Rank 1 echoes the data that it received. */
static int ping_pong_from_host(int rank, void *argument) {
    const struct benchmark_args *args = (const struct benchmark_args *)argument;
    ncclComm_t communicator = (ncclComm_t)nodes[rank].communicator;
    cudaStream_t stream = (cudaStream_t)nodes[rank].stream;
    ncclWaitSignalDesc_t signal_wait = {.opCnt = 1, .peer = !rank};
    for (long i = 0; i < 2 * args->iteration_count; i++) {
        if (i % 2 == rank)
            NCCL_CALL(rank, ncclPutSignal, endpoints[rank].words + rank * HALF_WINDOW_BYTES / 8,
                      args->bytes, ncclChar, !rank, endpoints[rank].window, HALF_WINDOW_BYTES, 0, 0,
                      0, communicator, stream);
        else
            NCCL_CALL(rank, ncclWaitSignal, 1, &signal_wait, communicator, stream);
        if (i % 2) check_cuda(cudaStreamSynchronize(stream), "ncclPutSignal");
    }
    return NCCL_OK;
}

static bool run_from_host(struct benchmark_args *args) {
    uint64_t *last_word = endpoints->words + args->bytes / 8 - 1, echoed_stamp;
    memory_copy(last_word, &args->stamp, sizeof echoed_stamp, NCCL_GPU_MEMORY);
    run_on_threads(2, ping_pong_from_host, args);
    memory_copy(&echoed_stamp, last_word + HALF_WINDOW_BYTES / 8, sizeof echoed_stamp,
                NCCL_GPU_MEMORY);
    return echoed_stamp == args->stamp;
}
#else
static bool run_from_host(struct benchmark_args *) {
    return false;
}
#endif

/* Waits for the kernels in cudaFree, which blocks all other work in the application's context. */
static bool run_kernels(const struct benchmark_args *args) {
    char *scratch = memory_allocate(4 << 20, NCCL_GPU_MEMORY);
    for (int rank = 0; rank < 2; rank++)
        transfer_kernel<<<1, 1, 0, (cudaStream_t)nodes[rank].stream>>>(endpoints[rank], *args);
    check_cuda(cudaFree(scratch), "cudaFree");
    check_cuda(cudaDeviceSynchronize(), "transfer_kernel");
    unsigned mismatch_count;
    check_cuda(cudaMemcpyFromSymbol(&mismatch_count, device_mismatch_count, sizeof mismatch_count),
               "cudaMemcpyFromSymbol");
    return !mismatch_count;
}

static void run_iterations(void *argument, long count) {
    struct benchmark_args *args = (struct benchmark_args *)argument;
    args->iteration_count = count;
    if (!(args->mode == HOST_PING_PONG ? run_from_host(args) : run_kernels(args)))
        errx(1, "data mismatch in transfers of %zu bytes", args->bytes);
    args->stamp += 2 * count;
}

static int open_endpoint(int rank, void *) {
    struct endpoint *endpoint = &endpoints[rank];
    ncclComm_t communicator = (ncclComm_t)nodes[rank].communicator;
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 29, 7)
    ncclDevCommRequirements requirements = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
    requirements.ginConnectionType = NCCL_GIN_CONNECTION_FULL;
#elif NCCL_VERSION_CODE >= NCCL_VERSION(2, 29, 0)
    ncclDevCommRequirements requirements = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
#else
    ncclDevCommRequirements requirements = {};
#endif
    requirements.ginSignalCount = 1;
    NCCL_CALL(rank, ncclMemAlloc, (void **)&endpoint->words, 2 * HALF_WINDOW_BYTES);
    NCCL_CALL(rank, ncclCommWindowRegister, communicator, endpoint->words, 2 * HALF_WINDOW_BYTES,
              &endpoint->window,
              HAS_GET ? NCCL_WIN_COLL_SYMMETRIC : 0); /* required by ncclPutSignal */
    NCCL_CALL(rank, ncclDevCommCreate, communicator, &requirements, &endpoint->device);
    return NCCL_OK;
}

static void measure_and_print(enum transfer_mode mode, const char *name, size_t bytes) {
    static struct benchmark_args args = {.stamp = 1};
    args.mode = mode;
    args.bytes = bytes;
    struct benchmark_config config = {};
    config.seconds = 0.2;
    double seconds = measure_seconds_per_op(&config, run_iterations, &args);
    if (mode == STREAM)
        printf("%-24s %8zu %9.3g GB/s\n", name, bytes, bytes / seconds * 1e-9);
    else
        printf("%-24s %8zu %9.1f us\n", name, bytes, seconds * (mode == GET ? 1e6 : 1e6 / 2));
    fflush(stdout);
}

int main(int argc, char **argv) {
    if (argc != 2) errx(2, "usage: NCCL_NET_PLUGIN=ferry ferry-gin-perf LIBNCCL");
    set_node_environment();
    if (!gpu_init()) errx(1, "no CUDA device is available");
    gpu_select();
    /* Preload the kernel: lazy loading would wait for the other rank's running kernel. */
    cudaFuncAttributes attributes;
    check_cuda(cudaFuncGetAttributes(&attributes, transfer_kernel), "cudaFuncGetAttributes");
    open_nodes(argv[1], 2);
    run_on_threads(2, open_endpoint, nullptr);
    for (size_t bytes : {8, 8 << 10, 128 << 10})
        measure_and_print(PING_PONG, "put and signal, one way", bytes);
    for (size_t bytes : {8 << 10, 128 << 10, 4 << 20})
        measure_and_print(STREAM, "stream of the same", bytes);
    if (HAS_GET) measure_and_print(GET, "get and flush", 8 << 10);
    if (HAS_GET) measure_and_print(HOST_PING_PONG, "ncclPutSignal, one way", 8 << 10);
    _exit(0); /* NCCL's threads are still running */
}
