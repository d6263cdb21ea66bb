/* Puts, signals and gets between windows that all ranks of a mesh register collectively.
 *
 * There are two paths, and all ranks use the same one. Direct: the NICs access the windows. Staged:
 * the data passes through host memory (staged_rma.h), and the target must keep making progress.
 *
 * Between two ranks, a signal becomes visible after the data of its put and of all earlier puts. A
 * put completes when the target has its data. The functions are thread-safe. */
#pragma once
#include "mesh.h"

enum { RMA_CAPABILITY_DIRECT = 1 }; /* a capability bit of the mesh */

struct rma;
struct rma_window;
struct rma_request;

/* The capabilities that FERRY_GIN_PATH, the NIC and the calling thread's GPU allow. */
ferryResult_t rma_get_capabilities(const struct net_nic *nic, uint32_t *capabilities);

/* Collective. Takes ownership of a connected mesh, even on failure. */
ferryResult_t rma_open(struct mesh *mesh, struct rma **rma_out);
void rma_close(struct rma *rma);

/* Collective. Sizes may differ between ranks. Only NET_SIGNAL_TARGET memory accepts signals. */
ferryResult_t rma_register_window(struct rma *rma, const struct net_memory *memory,
                                  struct rma_window **window_out);

/* Not collective. Disconnects a peer whose transfers still use the window after
 * MESH_TEARDOWN_TIMEOUT_MS. */
void rma_deregister_window(struct rma *rma, struct rma_window *window);

struct rma_address {
    struct rma_window *window;
    uint64_t offset;
};

/* If `bytes` is 0, `local` and `remote` are ignored. A get has no signal. */
struct rma_transfer {
    uint32_t rank;
    bool is_get, has_signal;
    uint64_t bytes;
    struct rma_address local, remote, signal;
    uint64_t addend;
};

/* The number of outstanding requests is unlimited. Invalid arguments fail only this call. */
ferryResult_t rma_start_transfer(struct rma *rma, const struct rma_transfer *transfer,
                                 struct rma_request **request);

/* Makes the data of completed gets visible to the GPU, by reading a local window: `window`, unless
 * that is NULL. Sets `request` to NULL if no flush is needed. */
ferryResult_t rma_flush(struct rma *rma, struct rma_window *window, struct rma_request **request);

/* Also sets `done` for a failed request. The request is invalid once `done` is set. */
ferryResult_t rma_test_request(struct rma *rma, struct rma_request *request, bool *done);

void rma_progress(struct rma *rma);

/* Call before progress stops: completes the work that other groups could be waiting for. */
void rma_quiesce(struct rma *rma);

/* Starts a thread that progresses the staged path until the first call to rma_progress. */
ferryResult_t rma_start_progress_thread(struct rma *rma);

/* The first error with any peer, excluding orderly disconnects. */
ferryResult_t rma_get_error(const struct rma *rma);
