/* The data path of the mesh: backlogs, completions and peer failures. */
#include "mesh.h"

#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

bool backoff_until(int64_t deadline_ms, int *poll_count) {
    enum { MAX_YIELD_COUNT = 1000, SLEEP_US = 200 };
    if (++*poll_count < MAX_YIELD_COUNT)
        sched_yield();
    else
        usleep(SLEEP_US);
    return get_time_ms() <= deadline_ms;
}

void mesh_fail_peer(struct mesh *mesh, int rank, ferryResult_t error) {
    struct mesh_peer *peer = &mesh->peers[rank];
    if (peer->failure) return;
    peer->failure = error;
    if (!mesh->failure && !has_peer_disconnected(peer->connection)) mesh->failure = error;
    net_connection_close(peer->connection);
    peer->connection = nullptr;
    peer->backlog.head = peer->backlog.tail = 0;
}

ferryResult_t mesh_get_peer_error(struct mesh *mesh, int rank) {
    ferryResult_t failure = mesh->peers[rank].failure;
    if (failure && !mesh->failure)
        mesh->failure = FAIL(failure, "rank %d has closed its end, but rank %d still needs it",
                             rank, mesh->rank);
    return failure;
}

static ferryResult_t reserve_backlog_entry(struct backlog *backlog) {
    if (backlog->tail < backlog->capacity) return ferrySuccess;
    if (backlog->head > backlog->capacity / 2) {
        backlog->tail -= backlog->head;
        memcpy(backlog->puts, backlog->puts + backlog->head, backlog->tail * sizeof *backlog->puts);
        memcpy(backlog->is_get, backlog->is_get + backlog->head, backlog->tail * sizeof(bool));
        backlog->head = 0;
        return ferrySuccess;
    }
    int capacity = MAX(2 * backlog->capacity, 8);
    struct net_put *puts = reallocarray(backlog->puts, capacity, sizeof *puts);
    if (puts) backlog->puts = puts;
    bool *is_get = reallocarray(backlog->is_get, capacity, sizeof *is_get);
    if (is_get) backlog->is_get = is_get;
    if (!puts || !is_get) return OUT_OF_MEMORY();
    backlog->capacity = capacity;
    return ferrySuccess;
}

static uint64_t enqueue_transfer(struct mesh *mesh, int rank, const struct net_put *put,
                                 bool is_get) {
    struct mesh_peer *peer = &mesh->peers[rank];
    ferryResult_t result = peer->failure ? peer->failure : reserve_backlog_entry(&peer->backlog);
    if (result == ferrySuccess) {
        peer->backlog.is_get[peer->backlog.tail] = is_get;
        peer->backlog.puts[peer->backlog.tail++] = *put;
        if (!peer->is_backlogged) SLIST_INSERT_HEAD(&mesh->backlogged_peers, peer, backlog_entry);
        peer->is_backlogged = true;
    } else {
        mesh_fail_peer(mesh, rank, result);
    }
    return ++peer->issued_sequence;
}

uint64_t mesh_put(struct mesh *mesh, int rank, const struct net_put *put) {
    return enqueue_transfer(mesh, rank, put, false);
}

uint64_t mesh_get(struct mesh *mesh, int rank, const struct net_put *get) {
    return enqueue_transfer(mesh, rank, get, true);
}

static ferryResult_t post_peer_backlog(struct mesh_peer *peer) {
    enum { BATCH_SIZE = 64 };
    struct backlog *backlog = &peer->backlog;
    while (backlog->head < backlog->tail) {
        const bool *is_get = backlog->is_get + backlog->head;
        int max_batch_size = MIN(backlog->tail - backlog->head, BATCH_SIZE), batch_size = 1,
            posted_count;
        while (batch_size < max_batch_size && is_get[batch_size] == *is_get) batch_size++;
        TRY((*is_get ? net_post_gets : net_post_puts)(
            peer->connection, backlog->puts + backlog->head, batch_size, &posted_count));
        backlog->head += posted_count;
        if (posted_count < batch_size) return ferrySuccess;
    }
    backlog->head = backlog->tail = 0;
    return ferrySuccess;
}

void mesh_post_backlog(struct mesh *mesh) {
    for (struct mesh_peer **next_ptr = &SLIST_FIRST(&mesh->backlogged_peers), *peer;
         (peer = *next_ptr);) {
        ferryResult_t result = post_peer_backlog(peer);
        if (result != ferrySuccess) {
            peer->completed_sequence = peer->connection->completed_put_count;
            mesh_fail_peer(mesh, (int)(peer - mesh->peers), result);
        }
        peer->is_backlogged = peer->backlog.tail > 0;
        if (peer->is_backlogged)
            next_ptr = &SLIST_NEXT(peer, backlog_entry);
        else
            *next_ptr = SLIST_NEXT(peer, backlog_entry);
    }
}

void mesh_poll(struct mesh *mesh) {
    enum { BATCH_SIZE = 64 };
    struct net_completion completions[BATCH_SIZE];
    int completion_count;
    ferryResult_t result = net_poll(mesh->poller, completions, BATCH_SIZE, &completion_count);
    for (int rank = 0; result != ferrySuccess && rank < mesh->rank_count; rank++)
        mesh_fail_peer(mesh, rank, result);
    for (int i = 0; i < completion_count; i++) {
        int index = (int)net_connection_get_label(completions[i].connection);
        mesh->peers[index].completed_sequence = completions[i].put_count;
        if (completions[i].result) mesh_fail_peer(mesh, index, completions[i].result);
    }
    mesh_post_backlog(mesh);
}
