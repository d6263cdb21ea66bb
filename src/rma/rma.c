/* RMA requests and windows, argument checks, the direct path, and the progress thread. */
#include "rma.h"

#include <inttypes.h>
#include <poll.h>
#include <stdlib.h>

#include "staged_rma.h"
#include "staged_rma_recv.h"
#include "staged_rma_send.h"
#include "util/check.h"

enum { PATH_AUTO, PATH_DIRECT, PATH_STAGED }; /* FERRY_GIN_PATH */

struct rma_request {
    struct rma_transfer transfer;
    uint64_t sequence_number;          /* on the direct path */
    struct staged_request staged;      /* on the staged path */
    uint64_t last_test_progress_count; /* `progress_count` at the last test */
    LIST_ENTRY(rma_request) entry;
};

struct rma {
    struct mesh *mesh;
    bool is_direct;
    struct staged_rma staged;
    struct rma_windows windows;
    uint32_t last_window_key;
    struct rma_window *flush_window; /* the destination of flush reads */
    LIST_HEAD(, rma_request) active_requests, free_requests;
    uint64_t progress_count; /* progress passes so far */
    bool has_progress_thread;
    atomic_bool should_stop_thread;
    pthread_t progress_thread;
};

/* Returns nullptr if the direct path works. A dma-buf needs support from the NIC and the GPU. */
static const char *get_staging_reason(const struct net_nic *nic) {
    if (!nic->has_atomics) return "the NIC has no RDMA atomics";
    if (nic->has_peer_memory) return nullptr;
    if (!nic->has_dma_buf)
        return "the NIC has neither dma-buf nor nvidia_peermem; run 'modprobe nvidia_peermem'";
    return current_gpu_has_dma_buf() ? nullptr
                                     : "the GPU does not support dma-buf; use NVIDIA's open kernel "
                                       "modules, or run 'modprobe nvidia_peermem'";
}

ferryResult_t rma_get_capabilities(const struct net_nic *nic, uint32_t *capabilities) {
    int64_t path = setting_get_or_default(SETTING_GIN_PATH);
    if (path == PATH_DIRECT && !nic->has_atomics)
        return FAIL(ferryUnsupported, "FERRY_GIN_PATH is direct, but %s has no RDMA with atomics",
                    nic->name);
    const char *reason = path == PATH_AUTO ? get_staging_reason(nic) : nullptr;
    if (reason && transport_is_rdma(nic->transport))
        LOG_WARN_ONCE("GIN on %s is staged in host memory, which is slower: %s", nic->name, reason);
    *capabilities = path == PATH_STAGED || reason ? 0 : RMA_CAPABILITY_DIRECT;
    return ferrySuccess;
}

static struct rma_window *allocate_window(const struct rma *rma) {
    return calloc(1, sizeof(struct rma_window) + rma->mesh->rank_count * sizeof(struct net_window));
}

static ferryResult_t open_flush_window(struct rma *rma) {
    struct rma_window *window = rma->flush_window = allocate_window(rma);
    if (!window) return OUT_OF_MEMORY();
    TRY(allocate_registered_pages(rma->mesh->nic, 1, NET_TARGET, &window->region));
    window->memory = window->region->memory;
    window->peers[rma->mesh->rank] = net_get_window(window->region);
    return ferrySuccess;
}

static ferryResult_t open_path(struct rma *rma) {
    if (rma->is_direct) return open_flush_window(rma);
    if (setting_get_or_default(SETTING_GIN_PATH) == PATH_DIRECT)
        return FAIL(ferryUnsupported,
                    "FERRY_GIN_PATH is direct, but another rank needs the staged path");
    return staged_open(&rma->staged, rma->mesh, &rma->windows);
}

ferryResult_t rma_open(struct mesh *mesh, struct rma **rma_out) {
    struct rma *rma = calloc(1, sizeof *rma);
    if (!rma) {
        mesh_close(mesh);
        return OUT_OF_MEMORY();
    }
    rma->mesh = mesh;
    rma->is_direct = mesh->capabilities & RMA_CAPABILITY_DIRECT;
    ferryResult_t result = open_path(rma);
    if (result != ferrySuccess) {
        rma_close(rma);
        return result;
    }
    log_info("GIN: rank %d of %d on %s, %s", mesh->rank, mesh->rank_count, mesh->nic->name,
             rma->is_direct ? "direct" : "staged through host memory");
    *rma_out = rma;
    return ferrySuccess;
}

/* Progress */

/* Runs one progress pass. Returns whether this rank has work in flight. */
static bool make_progress(struct rma *rma) {
    rma->progress_count++;
    if (!rma->is_direct) return staged_progress(&rma->staged);
    mesh_poll(rma->mesh);
    return false;
}

static bool lock_and_make_progress(struct rma *rma) {
    pthread_mutex_lock(&rma->mesh->lock);
    bool is_busy = make_progress(rma);
    pthread_mutex_unlock(&rma->mesh->lock);
    return is_busy;
}

void rma_progress(struct rma *rma) {
    atomic_store_explicit(&rma->should_stop_thread, true, memory_order_relaxed);
    lock_and_make_progress(rma);
}

void rma_quiesce(struct rma *rma) {
    pthread_mutex_lock(&rma->mesh->lock);
    if (!rma->is_direct) staged_wait_for_copies(&rma->staged);
    pthread_mutex_unlock(&rma->mesh->lock);
}

/* The verbs poller has no descriptor to wait on, so it uses a shorter sleep. */
static void *run_progress_thread(void *argument) {
    struct rma *rma = argument;
    struct pollfd poll_fd = {net_poller_get_fd(rma->mesh->poller), POLLIN, 0};
    const struct timespec sleep_time = {.tv_nsec = poll_fd.fd < 0 ? 50000 : 1000000};
    while (!rma->should_stop_thread)
        if (lock_and_make_progress(rma))
            sched_yield();
        else
            ppoll(&poll_fd, 1, &sleep_time, nullptr);
    return nullptr;
}

ferryResult_t rma_start_progress_thread(struct rma *rma) {
    if (rma->is_direct || rma->has_progress_thread) return ferrySuccess;
    int error = thread_start(&rma->progress_thread, nullptr, run_progress_thread, rma);
    if (error)
        return FAIL(ferrySystemError, "cannot start the GIN progress thread: %s", strerror(error));
    rma->has_progress_thread = true;
    return ferrySuccess;
}

ferryResult_t rma_get_error(const struct rma *rma) {
    return rma->mesh->failure;
}

/* Transfers */

static ferryResult_t check_address(const char *name, struct rma_address address, uint64_t bytes,
                                   uint32_t rank) {
    REQUIRE(address.window, "the %s window is NULL", name);
    uint64_t window_bytes = address.window->peers[rank].bytes;
    REQUIRE(is_range_inside(address.offset, bytes, 0, window_bytes),
            "%" PRIu64 " bytes at offset %" PRIu64 " lie outside the %s window, which has %" PRIu64
            " on rank %u",
            bytes, address.offset, name, window_bytes, rank);
    return ferrySuccess;
}

static ferryResult_t check_transfer(const struct mesh *mesh, const struct rma_transfer *transfer) {
    uint32_t rank = transfer->rank;
    TRY(check_range("the peer's rank", rank, 0, mesh->rank_count - 1));
    if (transfer->bytes) {
        TRY(check_address("local", transfer->local, transfer->bytes, mesh->rank));
        TRY(check_address("remote", transfer->remote, transfer->bytes, rank));
    }
    if (!transfer->has_signal) return ferrySuccess;
    TRY(check_address("signal", transfer->signal, sizeof(uint64_t), rank));
    const struct net_window *window = &transfer->signal.window->peers[rank];
    REQUIRE(window->access == NET_SIGNAL_TARGET,
            "a signal's window must be registered with NCCL_WIN_STRICT_ORDERING");
    REQUIRE((window->address + transfer->signal.offset) % sizeof(uint64_t) == 0,
            "the signal at offset %" PRIu64 " is not aligned to 8 bytes", transfer->signal.offset);
    return ferrySuccess;
}

static uint64_t start_direct_transfer(struct mesh *mesh, const struct rma_transfer *transfer) {
    enum { MAX_FRAGMENT_BYTES = 1 << 30 };
    int rank = (int)transfer->rank;
    uint64_t sequence_number, posted_bytes = 0;
    do {
        struct net_put put = {.bytes = MIN(transfer->bytes - posted_bytes, MAX_FRAGMENT_BYTES)};
        if (put.bytes) {
            put.source =
                (char *)transfer->local.window->memory.base + transfer->local.offset + posted_bytes;
            put.region = transfer->local.window->region;
            put.window = &transfer->remote.window->peers[rank];
            put.offset = transfer->remote.offset + posted_bytes;
        }
        posted_bytes += put.bytes;
        if (transfer->has_signal && posted_bytes == transfer->bytes) {
            put.signal = NET_SIGNAL_ADD;
            put.signal_window = &transfer->signal.window->peers[rank];
            put.signal_offset = transfer->signal.offset;
            put.signal_value = transfer->addend;
        }
        sequence_number = (transfer->is_get && put.bytes ? mesh_get : mesh_put)(mesh, rank, &put);
    } while (posted_bytes < transfer->bytes);
    mesh_post_backlog(mesh);
    return sequence_number;
}

static struct record_address to_record_address(struct rma_address address, uint32_t rank) {
    return (struct record_address){address.offset, address.window->peers[rank].key};
}

static struct staged_request build_staged_request(const struct mesh *mesh,
                                                  const struct rma_transfer *transfer) {
    struct staged_request request = {
        .record = {.bytes = transfer->bytes, .addend = transfer->addend}};
    if (transfer->has_signal)
        request.record.signal = to_record_address(transfer->signal, transfer->rank);
    if (!transfer->bytes) return request;
    request.record.target = to_record_address(transfer->remote, transfer->rank);
    if (transfer->is_get) {
        request.record.kind = RECORD_GET;
        request.record.response = to_record_address(transfer->local, mesh->rank);
    } else {
        request.source = transfer->local.window;
        request.source_offset = transfer->local.offset;
    }
    return request;
}

static ferryResult_t start_transfer_locked(struct rma *rma, const struct rma_transfer *transfer,
                                           struct rma_request **request_out) {
    TRY(check_transfer(rma->mesh, transfer));
    TRY(mesh_get_peer_error(rma->mesh, (int)transfer->rank));
    struct rma_request *request = LIST_FIRST(&rma->free_requests);
    if (request)
        LIST_REMOVE(request, entry);
    else if (!(request = malloc(sizeof *request)))
        return OUT_OF_MEMORY();
    LIST_INSERT_HEAD(&rma->active_requests, request, entry);
    request->transfer = *transfer;
    request->last_test_progress_count = rma->progress_count - 1;
    if (rma->is_direct) {
        request->sequence_number = start_direct_transfer(rma->mesh, transfer);
    } else {
        request->staged = build_staged_request(rma->mesh, transfer);
        staged_enqueue_request(&rma->staged, (int)transfer->rank, &request->staged);
    }
    *request_out = request;
    return ferrySuccess;
}

ferryResult_t rma_start_transfer(struct rma *rma, const struct rma_transfer *transfer,
                                 struct rma_request **request) {
    *request = nullptr;
    pthread_mutex_lock(&rma->mesh->lock);
    ferryResult_t result = start_transfer_locked(rma, transfer, request);
    pthread_mutex_unlock(&rma->mesh->lock);
    return result;
}

static bool is_flushable(const struct rma_window *window) {
    return window && window->memory.is_on_gpu && window->memory.bytes;
}

/* A PCIe read cannot pass earlier writes. On the staged path, the copier's writes are complete when
 * a get completes. */
ferryResult_t rma_flush(struct rma *rma, struct rma_window *window, struct rma_request **request) {
    *request = nullptr;
    struct mesh *mesh = rma->mesh;
    if (!rma->is_direct || mesh->nic->transport->nccl_values[GDR_FLUSH_DISABLE])
        return ferrySuccess;
    pthread_mutex_lock(&mesh->lock);
    if (!is_flushable(window)) window = LIST_FIRST(&rma->windows);
    while (window && !is_flushable(window)) window = LIST_NEXT(window, entry);
    struct rma_transfer read = {.rank = mesh->rank,
                                .is_get = true,
                                .bytes = 1,
                                .local = {rma->flush_window, 0},
                                .remote = {window, 0}};
    ferryResult_t result = window ? start_transfer_locked(rma, &read, request) : ferrySuccess;
    pthread_mutex_unlock(&mesh->lock);
    return result;
}

static bool has_succeeded(const struct rma *rma, const struct rma_request *request) {
    int rank = (int)request->transfer.rank;
    return rma->is_direct ? mesh_is_done(rma->mesh, rank, request->sequence_number)
                          : staged_is_request_done(&rma->staged, rank, &request->staged);
}

/* A get response that arrived before its sender disconnected may not have reached the window
 * yet. */
static bool is_complete(const struct rma *rma, const struct rma_request *request) {
    int rank = (int)request->transfer.rank;
    return has_succeeded(rma, request) ||
           (rma->mesh->peers[rank].failure &&
            (rma->is_direct || !staged_has_pending_records(&rma->staged, rank)));
}

/* Callers test hundreds of requests between progress passes, so a test runs a pass only if there
 * has been none since the request was last tested. */
ferryResult_t rma_test_request(struct rma *rma, struct rma_request *request, bool *done) {
    pthread_mutex_lock(&rma->mesh->lock);
    if (request->last_test_progress_count == rma->progress_count && !is_complete(rma, request))
        make_progress(rma);
    request->last_test_progress_count = rma->progress_count;
    *done = is_complete(rma, request);
    ferryResult_t result = ferrySuccess;
    if (*done && !has_succeeded(rma, request)) {
        result = mesh_get_peer_error(rma->mesh, (int)request->transfer.rank);
        if (!rma->is_direct) staged_discard_requests(&rma->staged, (int)request->transfer.rank);
    }
    if (*done) {
        LIST_REMOVE(request, entry);
        LIST_INSERT_HEAD(&rma->free_requests, request, entry);
    }
    pthread_mutex_unlock(&rma->mesh->lock);
    return result;
}

/* Windows */

static ferryResult_t open_window(struct rma *rma, struct rma_window *window,
                                 struct net_window *self_window) {
    struct net_memory *memory = &window->memory;
    if (rma->is_direct) {
        memory->is_readable = true;
        TRY(net_register_memory(rma->mesh->nic, memory, &window->region));
        *self_window = net_get_window(window->region);
        return ferrySuccess;
    }
    TRY(check_memory_range(memory));
    TRY(staged_attach_memory(&rma->staged, memory));
    window->key = ++rma->last_window_key;
    *self_window =
        (struct net_window){(uintptr_t)memory->base, memory->bytes, window->key, memory->access};
    return ferrySuccess;
}

/* The window is listed before the allgather: a peer may use it while this rank still waits for a
 * third rank. */
ferryResult_t rma_register_window(struct rma *rma, const struct net_memory *memory,
                                  struct rma_window **window_out) {
    struct net_window self_window = {};
    struct rma_window *window = allocate_window(rma);
    if (!window) return mesh_allgather_windows(rma->mesh, OUT_OF_MEMORY(), self_window, nullptr);
    window->memory = *memory;
    pthread_mutex_lock(&rma->mesh->lock);
    ferryResult_t result = open_window(rma, window, &self_window);
    if (result != ferrySuccess) window->memory.bytes = 0;
    LIST_INSERT_HEAD(&rma->windows, window, entry);
    pthread_mutex_unlock(&rma->mesh->lock);
    result = mesh_allgather_windows(rma->mesh, result, self_window, window->peers);
    if (result == ferrySuccess)
        *window_out = window;
    else
        rma_deregister_window(rma, window);
    return result;
}

static bool uses_window(const struct rma_transfer *transfer, const struct rma_window *window) {
    return (transfer->has_signal && transfer->signal.window == window) ||
           (transfer->bytes &&
            (transfer->local.window == window || transfer->remote.window == window));
}

/* NCCL tears down without waiting for a kernel's last signals. A NULL `window` matches all
 * windows. */
static void wait_for_transfers(struct rma *rma, const struct rma_window *window) {
    int64_t deadline_ms = get_time_ms() + MESH_TEARDOWN_TIMEOUT_MS;
    int poll_count = 0;
    for (struct rma_request *request = LIST_FIRST(&rma->active_requests); request;
         request = LIST_NEXT(request, entry)) {
        if (window && !uses_window(&request->transfer, window)) continue;
        while (!is_complete(rma, request) && backoff_until(deadline_ms, &poll_count))
            make_progress(rma);
        if (is_complete(rma, request)) continue;
        log_info("GIN: disconnecting rank %u: a window in use was deregistered",
                 request->transfer.rank);
        mesh_fail_peer(rma->mesh, (int)request->transfer.rank, ferryInvalidUsage);
    }
}

void rma_deregister_window(struct rma *rma, struct rma_window *window) {
    pthread_mutex_lock(&rma->mesh->lock);
    wait_for_transfers(rma, window);
    if (!rma->is_direct) staged_detach_window(&rma->staged, window);
    LIST_REMOVE(window, entry);
    pthread_mutex_unlock(&rma->mesh->lock);
    net_deregister_memory(window->region);
    free(window);
}

static void free_request_list(struct rma_request *request) {
    for (struct rma_request *next; request; request = next) {
        next = LIST_NEXT(request, entry);
        free(request);
    }
}

void rma_close(struct rma *rma) {
    rma->should_stop_thread = true;
    if (rma->has_progress_thread) pthread_join(rma->progress_thread, nullptr);
    wait_for_transfers(rma, nullptr);
    for (struct rma_window *window = LIST_FIRST(&rma->windows), *next; window; window = next) {
        next = LIST_NEXT(window, entry);
        rma_deregister_window(rma, window);
    }
    mesh_close(rma->mesh);
    staged_close(&rma->staged);
    if (rma->flush_window) free_registered_pages(rma->flush_window->region);
    free(rma->flush_window);
    free_request_list(LIST_FIRST(&rma->active_requests));
    free_request_list(LIST_FIRST(&rma->free_requests));
    free(rma);
}
