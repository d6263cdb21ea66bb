/* Three processes share a layer on the CPU backend. One exits, and the others recover without it.
 * Each has one expert, which returns rows unchanged, and sends one token to all three. */
#include <ferry.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { RANK_COUNT = 3, HIDDEN = 4, EXITING_RANK = 1 };

#define FERRY(call)                                                  \
    do {                                                             \
        if ((call) != ferrySuccess) {                                \
            fprintf(stderr, "%s: %s\n", #call, ferryGetLastError()); \
            exit(EXIT_FAILURE);                                      \
        }                                                            \
    } while (0)

/* Shared memory for an allgather callback. An application would use MPI_Allgather or similar. */
static struct allgather_state {
    pthread_barrier_t barrier;
    char buffer[RANK_COUNT * 4096];
} *allgather_state;

static int allgather(void *rank, const void *send_buffer, void *recv_buffer, size_t bytes) {
    memcpy(allgather_state->buffer + *(int *)rank * bytes, send_buffer, bytes);
    pthread_barrier_wait(&allgather_state->barrier);
    memcpy(recv_buffer, allgather_state->buffer, RANK_COUNT * bytes);
    pthread_barrier_wait(&allgather_state->barrier);
    return 0;
}

/* Every value of the token is 1, so its combined value is the number of experts that processed it.
 */
static ferryResult_t run_layer(ferryGroup_t group, float *expert_count) {
    _Alignas(16) float token[HIDDEN] = {1, 1, 1, 1}, rows[RANK_COUNT][HIDDEN], sum[HIDDEN] = {0};
    int64_t indices[RANK_COUNT] = {0, 1, 2};
    ferryRoute_t route = {.size = sizeof route,
                          .tokens = 1,
                          .topk = RANK_COUNT,
                          .experts = RANK_COUNT,
                          .capacity = RANK_COUNT};
    size_t table_bytes;
    FERRY(ferryRouteGetBytes(group, &route, &table_bytes));
    route.table = malloc(route.tableBytes = table_bytes);
    ferryDispatchArgs_t dispatch = {.size = sizeof dispatch,
                                    .hidden = HIDDEN,
                                    .dataType = ferryFloat32,
                                    .tokens = token,
                                    .indices = indices,
                                    .recvRows = rows};
    ferryCombineArgs_t combine = {.size = sizeof combine,
                                  .hidden = HIDDEN,
                                  .dataType = ferryFloat32,
                                  .rows = rows,
                                  .tokens = sum};
    ferryResult_t result = ferryDispatch(group, &route, &dispatch, NULL);
    if (result == ferrySuccess) result = ferryCombine(group, &route, &combine, NULL);
    free(route.table);
    *expert_count = sum[0];
    return result;
}

static int run_rank(int rank) {
    ferryConfig_t config = {.size = sizeof config, .backend = ferryBackendHost, .timeoutMs = 1000};
    ferryGroup_t group;
    FERRY(ferryGroupCreateWithAllgather(rank, RANK_COUNT, allgather, &rank, &config, &group));
    if (rank == EXITING_RANK) return EXIT_SUCCESS;

    float expert_count;
    if (run_layer(group, &expert_count) != ferrySuccess) {
        uint8_t failed[RANK_COUNT];
        ferryGroup_t new_group;
        FERRY(ferryGroupFindFailed(group, failed));
        FERRY(ferryGroupReset(group, failed, NULL, &new_group));
        FERRY(ferryGroupDestroy(group));
        group = new_group;
        FERRY(run_layer(group, &expert_count));
    }
    printf("rank %d: %g experts processed the token\n", rank, expert_count);
    FERRY(ferryGroupDestroy(group));
    return expert_count == RANK_COUNT - 1 ? EXIT_SUCCESS : EXIT_FAILURE;
}

int main(void) {
    allgather_state = mmap(NULL, sizeof *allgather_state, PROT_READ | PROT_WRITE,
                           MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_barrierattr_t attributes;
    pthread_barrierattr_init(&attributes);
    pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&allgather_state->barrier, &attributes, RANK_COUNT);
    for (int rank = 0; rank < RANK_COUNT; rank++)
        if (!fork()) exit(run_rank(rank));
    int failed = 0;
    for (int status; wait(&status) > 0;) failed |= status;
    return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
