/* The fake NCCL. A communicator is a struct rank, and a rank's kernel runs from its call of
 * ncclAllGather until every rank has made that call. */
#include <unistd.h>

#include "fake_cluster.h"
#include "tests/support/job.h"
#include "tests/support/report.h"

enum { SLOW_RANK_DELAY_US = 20000 };

thread_local bool is_slow_rank;
static thread_local int launch_count;
static atomic_int max_launch_count; /* of this process's ranks */

void check_implicit_synchronization(const char *function_name) {
    if (is_slow_rank) usleep(SLOW_RANK_DELAY_US);
    if (max_launch_count > launch_count)
        report_failure("%s would deadlock: allgather %d of another rank is waiting for this one",
                       function_name, launch_count);
}

int ncclAllGather(const void *send_data, void *recv_data, size_t bytes, int, struct rank *rank,
                  ferryStream_t) {
    max_launch_count = ++launch_count;
    rank_allgather(rank, send_data, recv_data, bytes);
    return 0;
}

int ncclCommCount(const struct rank *rank, int *rank_count) {
    *rank_count = rank->rank_count;
    return 0;
}

int ncclCommUserRank(const struct rank *rank, int *id) {
    *id = rank->id;
    return 0;
}

int ncclCommCuDevice(const struct rank *rank, int *ordinal) {
    return ncclCommUserRank(rank, ordinal);
}

int ncclCommGetAsyncError(const struct rank *, int *status) {
    *status = 0;
    return 0;
}

const char *ncclGetErrorString(int) {
    return "an error of the fake NCCL";
}
