/* One MoE layer on NCCL communicators, with a thread for each GPU: count, dispatch by expert,
 * combine. The experts here return their rows unchanged and each token's weights add up to one,
 * so every combined token must equal its input. */
#include <cuda_runtime_api.h>
#include <ferry.h>
#include <nccl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum { TOKEN_COUNT = 64, HIDDEN = 1024, EXPERT_COUNT = 16, TOPK = 2 };

#define CHECK(call, message)                             \
    do {                                                 \
        int error = (call);                              \
        if (error) {                                     \
            fprintf(stderr, "%s: %s\n", #call, message); \
            exit(EXIT_FAILURE);                          \
        }                                                \
    } while (0)
#define CUDA(call) CHECK(call, cudaGetErrorString(error))
#define NCCL(call) CHECK(call, ncclGetErrorString(error))
#define FERRY(call) CHECK(call, ferryGetLastError())

struct layer {
    float tokens[TOKEN_COUNT][HIDDEN], combined[TOKEN_COUNT][HIDDEN];
    int64_t indices[TOKEN_COUNT][TOPK];
    float weights[TOKEN_COUNT][TOPK];
};

static void generate_inputs(struct layer *layer, int rank) {
    for (int token = 0; token < TOKEN_COUNT; token++) {
        for (int i = 0; i < HIDDEN; i++)
            layer->tokens[token][i] = (rank * TOKEN_COUNT + token) * 7 + i;
        for (int k = 0; k < TOPK; k++) {
            layer->indices[token][k] = (rank + token + 5 * k) % EXPERT_COUNT;
            layer->weights[token][k] = 1.0f / TOPK;
        }
    }
}

/* `layer` is in device memory. */
static void run_layer(ferryGroup_t group, struct layer *layer, cudaStream_t stream) {
    ferryRoute_t route = {.size = sizeof route,
                          .tokens = TOKEN_COUNT,
                          .topk = TOPK,
                          .experts = EXPERT_COUNT,
                          .layout = ferryByExpert};

    /* Counting first sizes the output exactly. A fixed capacity would avoid this synchronization.
     */
    ferryCountArgs_t count = {
        .size = sizeof count, .indices = layer->indices, .hostCapacity = &route.capacity};
    FERRY(ferryCount(group, &route, &count, stream));

    void *rows;
    FERRY(ferryRouteGetBytes(group, &route, &route.tableBytes));
    FERRY(ferryMemAlloc(group, route.tableBytes, &route.table));
    FERRY(ferryMemAlloc(group, route.capacity * HIDDEN * sizeof(float), &rows));

    ferryDispatchArgs_t dispatch = {.size = sizeof dispatch,
                                    .hidden = HIDDEN,
                                    .dataType = ferryFloat32,
                                    .tokens = layer->tokens,
                                    .indices = layer->indices,
                                    .weights = *layer->weights,
                                    .recvRows = rows};
    FERRY(ferryDispatch(group, &route, &dispatch, stream));

    /* A grouped GEMM over `rows` would go here. */

    ferryCombineArgs_t combine = {.size = sizeof combine,
                                  .hidden = HIDDEN,
                                  .dataType = ferryFloat32,
                                  .rows = rows,
                                  .tokens = layer->combined,
                                  .weighting = ferryRouteWeights};
    FERRY(ferryCombine(group, &route, &combine, stream));

    CUDA(cudaStreamSynchronize(stream));
    FERRY(ferryGroupGetAsyncError(group));
    FERRY(ferryMemFree(group, rows));
    FERRY(ferryMemFree(group, route.table));
}

static void *run_rank(void *comm) {
    int rank;
    NCCL(ncclCommUserRank(comm, &rank));
    CUDA(cudaSetDevice(rank));

    struct layer *host_layer, *device_layer;
    cudaStream_t stream;
    CUDA(cudaMallocHost((void **)&host_layer, sizeof *host_layer));
    CUDA(cudaMalloc((void **)&device_layer, sizeof *device_layer));
    CUDA(cudaStreamCreate(&stream));
    generate_inputs(host_layer, rank);
    CUDA(cudaMemcpyAsync(device_layer, host_layer, sizeof *host_layer, cudaMemcpyHostToDevice,
                         stream));

    ferryConfig_t config = {.size = sizeof config, .arenaBytes = (size_t)16 << 20};
    ferryGroup_t group;
    FERRY(ferryGroupCreate(comm, &config, &group));
    run_layer(group, device_layer, stream);
    FERRY(ferryGroupDestroy(group));

    CUDA(cudaMemcpy(host_layer, device_layer, sizeof *host_layer, cudaMemcpyDeviceToHost));
    for (int token = 0; token < TOKEN_COUNT; token++)
        for (int i = 0; i < HIDDEN; i++)
            CHECK(host_layer->combined[token][i] != host_layer->tokens[token][i],
                  "a combined token differs from its input");
    printf("rank %d: all %d combined tokens equal their inputs\n", rank, TOKEN_COUNT);

    CUDA(cudaStreamDestroy(stream));
    CUDA(cudaFree(device_layer));
    CUDA(cudaFreeHost(host_layer));
    return NULL;
}

int main(void) {
    int gpu_count;
    CUDA(cudaGetDeviceCount(&gpu_count));
    ncclComm_t comms[gpu_count];
    pthread_t threads[gpu_count];
    NCCL(ncclCommInitAll(comms, gpu_count, NULL));
    for (int i = 0; i < gpu_count; i++)
        CHECK(pthread_create(&threads[i], NULL, run_rank, comms[i]), "cannot create a thread");
    for (int i = 0; i < gpu_count; i++) pthread_join(threads[i], NULL);
    for (int i = 0; i < gpu_count; i++) NCCL(ncclCommDestroy(comms[i]));
    return EXIT_SUCCESS;
}
