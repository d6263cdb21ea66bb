/* The NCCL bootstrap: an allgather over a communicator.
 *
 * A communicator is valid only in the copy of NCCL that created it, so this file binds to the copy
 * that the process has loaded and never loads another.
 *
 * Allocating or freeing memory can wait for the kernels of every GPU that the process has given
 * peer access, and an allgather's kernel runs until every rank has launched its own. So no rank
 * launches one until all ranks of its process have finished their step. The first allgather
 * identifies those ranks, and so its buffer is allocated in stream order, which waits for no
 * kernel. */
#include "nccl.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "backend/cuda/gpu.h"
#include "peer_info.h"
#include "util/check.h"
#include "util/clock.h"
#include "util/dynamic_library.h"
#include "util/system.h"

enum { NCCL_IN_PROGRESS = 7, NCCL_INT8 = 0, MAX_PAYLOAD_BYTES = 512, POLL_DELAY_US = 100 };

static pthread_mutex_t bootstraps_lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, nccl_bootstrap) bootstraps = LIST_HEAD_INITIALIZER(bootstraps);

static ferryResult_t bind_nccl(struct nccl_functions *functions) {
    const struct symbol_binding bindings[] = {
        BIND_MEMBER(*functions, ncclCommCount),
        BIND_MEMBER(*functions, ncclCommUserRank),
        BIND_MEMBER(*functions, ncclCommCuDevice),
        BIND_MEMBER(*functions, ncclCommGetAsyncError),
        BIND_MEMBER(*functions, ncclAllGather),
        BIND_MEMBER(*functions, ncclGetErrorString),
        {},
    };
    void *library = dlopen("libnccl.so.2", RTLD_NOW | RTLD_NOLOAD);
    /* The program may have linked NCCL statically. */
    const char *missing_name = bind_symbols(dlsym, library ? library : RTLD_DEFAULT, bindings);
    if (library) dlclose(library);
    if (!missing_name) return ferrySuccess;
    return FAIL(ferryNcclError,
                "comm cannot be used: this process has not loaded NCCL (symbol %s not found)",
                missing_name);
}

static ferryResult_t check_nccl(const struct nccl_bootstrap *nccl, int status) {
    if (!status) return ferrySuccess;
    return FAIL(ferryNcclError, "NCCL failed on comm: %s",
                nccl->functions.ncclGetErrorString(status));
}

/* Waits until a non-blocking communicator is ready, and then for `stream` unless it is NULL. */
static ferryResult_t wait_for_comm(const struct nccl_bootstrap *nccl, cudaStream_t stream) {
    for (int64_t deadline_ms = get_time_ms() + nccl->timeout_ms; get_time_ms() < deadline_ms;
         usleep(POLL_DELAY_US)) {
        int status;
        TRY(check_nccl(nccl, nccl->functions.ncclCommGetAsyncError(nccl->comm, &status)));
        if (status == NCCL_IN_PROGRESS) continue;
        TRY(check_nccl(nccl, status));
        cudaError_t error = stream ? cudaStreamQuery(stream) : cudaSuccess;
        if (error != cudaErrorNotReady) return check_runtime_result(error, "cudaStreamQuery");
    }
    return FAIL(ferryTimeout,
                "not every rank of comm called ferryGroupCreate within %" PRId64 " ms",
                nccl->timeout_ms);
}

ferryResult_t nccl_bootstrap_attach(struct nccl_bootstrap *nccl, struct ncclComm *comm,
                                    int64_t timeout_ms) {
    *nccl = (struct nccl_bootstrap){.comm = comm, .timeout_ms = timeout_ms};
    TRY(bind_nccl(&nccl->functions));
    TRY(wait_for_comm(nccl, nullptr));
    TRY(check_nccl(nccl, nccl->functions.ncclCommCount(comm, &nccl->rank_count)));
    TRY(check_nccl(nccl, nccl->functions.ncclCommUserRank(comm, &nccl->rank)));
    return check_nccl(nccl, nccl->functions.ncclCommCuDevice(comm, &nccl->ordinal));
}

/* The copy of the result is enqueued only once the stream is idle, since a copy to pageable memory
 * blocks with no timeout. */
static ferryResult_t run_allgather(struct nccl_bootstrap *nccl, const void *send_data,
                                   void *recv_data, size_t bytes) {
    if (bytes > MAX_PAYLOAD_BYTES)
        return FAIL(ferryUnsupported, "the allgather payload has %zu bytes; the maximum is %d",
                    bytes, MAX_PAYLOAD_BYTES);
    char *self_slot = nccl->device_buffer + nccl->rank * bytes;
    TRY(CUDA(cudaMemcpyAsync, self_slot, send_data, bytes, cudaMemcpyDefault, nccl->stream));
    int status = nccl->functions.ncclAllGather(self_slot, nccl->device_buffer, bytes, NCCL_INT8,
                                               nccl->comm, nccl->stream);
    if (status != NCCL_IN_PROGRESS) TRY(check_nccl(nccl, status));
    TRY(wait_for_comm(nccl, nccl->stream));
    TRY(CUDA(cudaMemcpyAsync, recv_data, nccl->device_buffer, nccl->rank_count * bytes,
             cudaMemcpyDefault, nccl->stream));
    return CUDA(cudaStreamSynchronize, nccl->stream);
}

static int count_arrived_ranks(const struct nccl_bootstrap *nccl) {
    int count = 0;
    pthread_mutex_lock(&bootstraps_lock);
    for (const struct nccl_bootstrap *other = LIST_FIRST(&bootstraps); other;
         other = LIST_NEXT(other, list_entry))
        count +=
            other->barrier_id == nccl->barrier_id && other->arrival_count >= nccl->arrival_count;
    pthread_mutex_unlock(&bootstraps_lock);
    return count;
}

static ferryResult_t wait_for_process_ranks(struct nccl_bootstrap *nccl) {
    pthread_mutex_lock(&bootstraps_lock);
    nccl->arrival_count++;
    pthread_mutex_unlock(&bootstraps_lock);
    for (int64_t deadline_ms = get_time_ms() + nccl->timeout_ms; get_time_ms() < deadline_ms;
         usleep(POLL_DELAY_US))
        if (count_arrived_ranks(nccl) == nccl->process_rank_count) return ferrySuccess;
    return FAIL(
        ferryTimeout,
        "not all %d ranks of this process completed a step of ferryGroupCreate within %" PRId64
        " ms",
        nccl->process_rank_count, nccl->timeout_ms);
}

static ferryResult_t record_result(struct nccl_bootstrap *nccl, ferryResult_t result) {
    nccl->result = result;
    if (result) snprintf(nccl->message, sizeof nccl->message, "%s", ferryGetLastError());
    return result;
}

ferryResult_t nccl_bootstrap_open(struct nccl_bootstrap *nccl) {
    TRY(check_range("the rank count of comm", nccl->rank_count, 1, MAX_RANKS));
    struct {
        uint64_t process_key, nonce;
    } self = {.process_key = get_process_key()}, identities[MAX_RANKS];
    TRY(fill_random_bytes(&self.nonce, sizeof self.nonce));
    TRY(CUDA(cudaStreamCreateWithFlags, &nccl->stream, cudaStreamNonBlocking));
    TRY(CUDA(cudaMallocAsync, (void **)&nccl->device_buffer,
             (size_t)nccl->rank_count * MAX_PAYLOAD_BYTES, nccl->stream));
    TRY(record_result(nccl, run_allgather(nccl, &self, identities, sizeof self)));
    nccl->barrier_id = identities[0].nonce;
    nccl->process_rank_count = 1;
    for (int rank = 0; rank < nccl->rank_count; rank++)
        nccl->process_rank_count +=
            rank != nccl->rank && identities[rank].process_key == self.process_key;
    pthread_mutex_lock(&bootstraps_lock);
    LIST_INSERT_HEAD(&bootstraps, nccl, list_entry);
    pthread_mutex_unlock(&bootstraps_lock);
    return ferrySuccess;
}

void nccl_bootstrap_close(struct nccl_bootstrap *nccl) {
    pthread_mutex_lock(&bootstraps_lock);
    if (nccl->process_rank_count) LIST_REMOVE(nccl, list_entry);
    pthread_mutex_unlock(&bootstraps_lock);
    /* A failed allgather may still be running, or not yet be enqueued. */
    if (nccl->device_buffer && !nccl->result) {
        cudaFreeAsync(nccl->device_buffer, nccl->stream);
        cudaStreamSynchronize(nccl->stream); /* lets the pool release its memory */
    }
    if (nccl->stream) cudaStreamDestroy(nccl->stream);
}

int nccl_bootstrap_allgather(void *context, const void *send_data, void *recv_data, size_t bytes) {
    struct nccl_bootstrap *nccl = context;
    ferryResult_t result = wait_for_process_ranks(nccl);
    return record_result(nccl, result ? result : run_allgather(nccl, send_data, recv_data, bytes));
}
