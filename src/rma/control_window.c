/* The mesh's control traffic. Every rank has a control window with one row per rank, which only
 * that rank writes. Its size is fixed, since the handle describes it before the rank count is
 * known.
 *
 * Allgathers alternate between the two entries of a row. A rank that writes entry n + 2 has read
 * entry n + 1 of all ranks, which they wrote after reading entry n. */
#include "control_window.h"

#include <inttypes.h>
#include <stdlib.h>

struct allgather_entry {
    struct net_window window;
    ferryResult_t status;
};

struct control_row {
    struct allgather_entry entries[2];
    uint64_t allgather_count; /* a signal: the number of entries received */
    uint64_t disconnect_flag;
};

struct control_window {
    struct allgather_entry send_entries[2];
    struct control_row rows[MESH_RANKS_MAX];
};

static struct control_window *get_control_window(const struct mesh *mesh) {
    return mesh->control_region->memory.base;
}

ferryResult_t control_window_open(struct mesh *mesh) {
    return allocate_registered_pages(mesh->nic, sizeof(struct control_window), NET_SIGNAL_TARGET,
                                     &mesh->control_region);
}

const uint64_t *control_window_get_disconnect_flag(const struct mesh *mesh, int rank) {
    return &get_control_window(mesh)->rows[rank].disconnect_flag;
}

/* Increments `signal`, in this rank's row, to `value` on every rank, after writing `entry`
 * unless that is NULL. */
static void signal_all_ranks(struct mesh *mesh, const struct allgather_entry *entry,
                             const uint64_t *signal, uint64_t value) {
    const struct control_window *control = get_control_window(mesh);
    struct net_put put = {.source = entry,
                          .bytes = entry ? sizeof *entry : 0,
                          .region = mesh->control_region,
                          .signal = NET_SIGNAL_REPLACE,
                          .signal_offset = (const char *)signal - (const char *)control,
                          .signal_value = value,
                          .previous_value = value - 1};
    if (entry)
        put.offset =
            (const char *)&control->rows[mesh->rank].entries[entry - control->send_entries] -
            (const char *)control;
    for (int rank = 0; rank < mesh->rank_count; rank++) {
        put.window = put.signal_window = &mesh->peers[rank].control_window;
        mesh_put(mesh, rank, &put);
    }
    mesh_post_backlog(mesh);
}

/* A peer that has set its own disconnect flag may have exited, and then acknowledges nothing. */
void control_window_send_disconnect(struct mesh *mesh) {
    enum { DISCONNECTING_PEER_TIMEOUT_MS = 20 };
    mesh_poll(mesh);
    signal_all_ranks(mesh, nullptr, control_window_get_disconnect_flag(mesh, mesh->rank), 1);
    int64_t start_ms = get_time_ms();
    for (int rank = 0, poll_count = 0; rank < mesh->rank_count; rank++) {
        const struct mesh_peer *peer = &mesh->peers[rank];
        while (!peer->failure && peer->completed_sequence < peer->issued_sequence) {
            int timeout_ms = has_peer_disconnected(peer->connection) ? DISCONNECTING_PEER_TIMEOUT_MS
                                                                     : MESH_TEARDOWN_TIMEOUT_MS;
            if (!backoff_until(start_ms + timeout_ms, &poll_count)) break;
            mesh_poll(mesh);
        }
    }
}

/* Advances `*rank` past the ranks whose entry has arrived and to which this rank's entry has
 * been sent. */
static ferryResult_t poll_allgather(struct mesh *mesh, int *rank) {
    mesh_poll(mesh);
    for (; *rank < mesh->rank_count; ++*rank) {
        if (read_signal(&get_control_window(mesh)->rows[*rank].allgather_count) <
            mesh->allgather_count)
            return mesh_get_peer_error(mesh, *rank);
        if (!mesh_is_done(mesh, *rank, mesh->peers[*rank].allgather_sequence) &&
            !mesh->peers[*rank].failure)
            break;
    }
    return ferrySuccess;
}

static ferryResult_t exchange_entries(struct mesh *mesh, struct allgather_entry entry) {
    struct control_window *control = get_control_window(mesh);
    pthread_mutex_lock(&mesh->lock);
    struct allgather_entry *send_entry = &control->send_entries[++mesh->allgather_count % 2];
    *send_entry = entry;
    signal_all_ranks(mesh, send_entry, &control->rows[mesh->rank].allgather_count,
                     mesh->allgather_count);
    for (int rank = 0; rank < mesh->rank_count; rank++)
        mesh->peers[rank].allgather_sequence = mesh->peers[rank].issued_sequence;
    pthread_mutex_unlock(&mesh->lock);

    int64_t timeout_ms = mesh->nic->transport->timeout_ms, deadline_ms = get_time_ms() + timeout_ms;
    for (int rank = 0, poll_count = 0;;) {
        pthread_mutex_lock(&mesh->lock);
        ferryResult_t result = poll_allgather(mesh, &rank);
        bool is_done = result != ferrySuccess || rank == mesh->rank_count;
        if (!is_done && get_time_ms() > deadline_ms) {
            result = FAIL(ferryTimeout,
                          "rank %d has not joined rank %d in a collective call within %" PRId64
                          " ms (FERRY_TIMEOUT_MS)",
                          rank, mesh->rank, timeout_ms);
            /* Its late entry would be mistaken for that of the next allgather. */
            mesh_fail_peer(mesh, rank, result);
        }
        pthread_mutex_unlock(&mesh->lock);
        if (is_done || result != ferrySuccess) return result;
        backoff_until(deadline_ms, &poll_count);
    }
}

ferryResult_t mesh_allgather_windows(struct mesh *mesh, ferryResult_t status,
                                     struct net_window self_window, struct net_window *windows) {
    ferryResult_t result = exchange_entries(mesh, (struct allgather_entry){self_window, status});
    TRY(status);
    TRY(result);
    for (int rank = 0; rank < mesh->rank_count; rank++) {
        const struct allgather_entry *entry =
            &get_control_window(mesh)->rows[rank].entries[mesh->allgather_count % 2];
        if (entry->status)
            return FAIL(ferryRemoteError, "rank %d could not register its memory: %s", rank,
                        ferryGetErrorString(entry->status));
        windows[rank] = entry->window;
    }
    return ferrySuccess;
}

ferryResult_t mesh_buffer_open(struct mesh *mesh, ferryResult_t status, size_t bytes,
                               struct mesh_buffer *buffer) {
    *buffer = (struct mesh_buffer){.windows = calloc(mesh->rank_count, sizeof *buffer->windows)};
    if (status == ferrySuccess)
        status = buffer->windows ? allocate_registered_pages(mesh->nic, bytes, NET_SIGNAL_TARGET,
                                                             &buffer->region)
                                 : OUT_OF_MEMORY();
    struct net_window self_window = {};
    if (status == ferrySuccess) {
        buffer->base = buffer->region->memory.base;
        buffer->bytes = bytes;
        self_window = net_get_window(buffer->region);
    }
    return mesh_allgather_windows(mesh, status, self_window, buffer->windows);
}

void mesh_buffer_close(struct mesh_buffer *buffer) {
    free_registered_pages(buffer->region);
    free(buffer->windows);
}
