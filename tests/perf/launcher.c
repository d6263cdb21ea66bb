/* Initializes a rank from MPI_COMM_WORLD. Without MPI, every process is standalone. */
#include "launcher.h"

#if FERRY_MPI
#include <mpi.h>

static int mpi_allgather(void *, const void *local_data, void *gathered, size_t bytes) {
    return MPI_Allgather(local_data, bytes, MPI_BYTE, gathered, bytes, MPI_BYTE, MPI_COMM_WORLD);
}

bool launcher_init(struct rank *rank) {
    MPI_Comm host;
    MPI_Init(nullptr, nullptr);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank->id);
    MPI_Comm_size(MPI_COMM_WORLD, &rank->rank_count);
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Comm_rank(host, &rank->local_id);
    MPI_Comm_size(host, &rank->local_rank_count);
    MPI_Comm_free(&host);
    rank->allgather = mpi_allgather;
    if (rank->rank_count == 1) launcher_finalize();
    return rank->rank_count > 1;
}

void launcher_finalize(void) {
    MPI_Finalize();
}

#else

bool launcher_init(struct rank *) {
    return false;
}

void launcher_finalize(void) {}

#endif
