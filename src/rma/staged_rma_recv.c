/* The receive side of the staged path: steps 3 to 5 of the protocol in staged_rma.h. */
#include "staged_rma_recv.h"

#include <inttypes.h>
#include <stdlib.h>

#include "staged_rma_send.h"

enum { RECV_BATCH_BYTES = 1 << 20, RECV_BATCH_RECORD_COUNT = 256, SIGNAL_LOCK_COUNT = 1021 };

/* Striped locks on GPU signals; each holds its owner. Signals that share a lock are only
 * serialised. */
static const struct staged_rma *_Atomic signal_locks[SIGNAL_LOCK_COUNT];

static const struct staged_rma *_Atomic *get_signal_lock(const uint64_t *signal) {
    return &signal_locks[(uintptr_t)signal / sizeof *signal % SIGNAL_LOCK_COUNT];
}

static bool try_lock_signal(const struct staged_rma *staged, const uint64_t *signal) {
    const struct staged_rma *holder = nullptr;
    return atomic_compare_exchange_strong(get_signal_lock(signal), &holder, staged) ||
           holder == staged;
}

void staged_clear_actions(struct staged_rma *staged) {
    for (struct deferred_action *action = staged->actions;
         action < staged->actions + staged->action_count; action++) {
        const struct staged_rma *holder = staged;
        if (action->on_gpu)
            atomic_compare_exchange_strong(get_signal_lock(action->signal), &holder, nullptr);
        free(action->response);
    }
    staged->action_count = 0;
    staged->stage = AWAITING_RECORDS;
}

/* The origin has checked the range too, but the window may have been deregistered since. */
static ferryResult_t find_window(const struct staged_rma *staged, int rank,
                                 struct record_address address, uint64_t bytes,
                                 const struct rma_window **window_out) {
    const struct rma_window *window = LIST_FIRST(staged->windows);
    while (window && window->key != address.key) window = LIST_NEXT(window, entry);
    if (!window || !is_range_inside(address.offset, bytes, 0, window->memory.bytes))
        return FAIL(ferryRemoteError,
                    "rank %d requested %" PRIu64 " bytes at offset %" PRIu64
                    ", outside every registered window of rank %d",
                    rank, bytes, address.offset, staged->mesh->rank);
    *window_out = window;
    return ferrySuccess;
}

static ferryResult_t report_protocol_error(int rank) {
    return FAIL(
        ferryRemoteError,
        "protocol error: rank %d sent a record with an invalid kind, size or signal alignment",
        rank);
}

static ferryResult_t handle_get(struct staged_rma *staged, int rank,
                                const struct staged_record *record) {
    const struct rma_window *window;
    TRY(find_window(staged, rank, record->target, record->bytes, &window));
    struct staged_request *response = malloc(sizeof *response);
    if (!response) return OUT_OF_MEMORY();
    *response = (struct staged_request){.record = {.kind = RECORD_LAST_RESPONSE,
                                                   .bytes = record->bytes,
                                                   .target = record->response},
                                        .source = window,
                                        .source_offset = record->target.offset,
                                        .is_response = true};
    staged->actions[staged->action_count++] =
        (struct deferred_action){.rank = rank, .response = response};
    return ferrySuccess;
}

static void defer_signal(struct staged_rma *staged, struct deferred_action action) {
    struct deferred_action *last =
        staged->action_count ? &staged->actions[staged->action_count - 1] : nullptr;
    if (last && last->signal == action.signal)
        last->addend += action.addend;
    else
        staged->actions[staged->action_count++] = action;
}

/* `is_accepted` is true on entry, and is cleared if another staged_rma holds the signal's lock. */
static ferryResult_t handle_put(struct staged_rma *staged, int rank,
                                const struct staged_record *record, const char *payload,
                                bool *is_accepted) {
    const struct rma_window *target = nullptr, *signal_window;
    if (record->bytes) TRY(find_window(staged, rank, record->target, record->bytes, &target));
    if (record->kind == RECORD_LAST_RESPONSE) {
        staged->actions[staged->action_count++] = (struct deferred_action){.rank = rank};
    } else if (record->signal.key) {
        TRY(find_window(staged, rank, record->signal, sizeof(uint64_t), &signal_window));
        char *signal_address = (char *)signal_window->memory.base + record->signal.offset;
        if ((uintptr_t)signal_address % sizeof(uint64_t)) return report_protocol_error(rank);
        struct deferred_action action = {rank, (uint64_t *)signal_address,
                                         signal_window->memory.is_on_gpu, record->addend, nullptr};
        *is_accepted = !action.on_gpu || try_lock_signal(staged, action.signal);
        if (!*is_accepted) return ferrySuccess;
        defer_signal(staged, action);
    }
    if (target)
        copy_from_staging(&staged->copier.streams[INBOUND],
                          (char *)target->memory.base + record->target.offset, payload,
                          record->bytes, target->memory.is_on_gpu);
    return ferrySuccess;
}

/* Each record uses at least 1 / RECV_BATCH_RECORD_COUNT of a batch's `budget_bytes`. */
static ferryResult_t parse_records(struct staged_rma *staged, int rank, int64_t *budget_bytes) {
    struct staged_ring *ring = &staged->rings[rank];
    uint64_t produced = read_signal(&get_control_block(staged)->ranks[rank].produced);
    while (*budget_bytes > 0 && ring->parsed < produced &&
           staged->action_count < MAX_DEFERRED_ACTIONS) {
        const char *address = get_ring_address(staged, INBOUND, rank, ring->parsed);
        struct staged_record record;
        memcpy(&record, address, sizeof record);
        uint64_t bytes = record.kind == RECORD_GET ? 0 : record.bytes;
        if (record.kind > RECORD_LAST_RESPONSE ||
            bytes > get_bytes_before_wrap(staged, ring->parsed) - RECORD_BYTES)
            return report_protocol_error(rank);
        bool is_accepted = true;
        TRY(record.kind == RECORD_GET
                ? handle_get(staged, rank, &record)
                : handle_put(staged, rank, &record, address + RECORD_BYTES, &is_accepted));
        if (!is_accepted) break;
        ring->parsed += get_record_stride(bytes);
        *budget_bytes -= MAX(bytes, RECV_BATCH_BYTES / RECV_BATCH_RECORD_COUNT);
        staged->stage = COPYING_PAYLOADS;
    }
    return ferrySuccess;
}

/* The last action before `index` with the same signal, or -1. */
static int find_previous_signal(const struct staged_rma *staged, int index) {
    int previous = index - 1;
    while (previous >= 0 && staged->actions[previous].signal != staged->actions[index].signal)
        previous--;
    return previous;
}

/* Step 3. Records that a peer sent before it failed are still processed, up to an invalid one. */
static void start_batch(struct staged_rma *staged) {
    int64_t budget_bytes = RECV_BATCH_BYTES;
    for (int i = 0; i < staged->mesh->rank_count && budget_bytes > 0; i++) {
        if (staged->action_count == MAX_DEFERRED_ACTIONS) break;
        int rank = staged->last_recv_rank = (staged->last_recv_rank + 1) % staged->mesh->rank_count;
        if (staged->rings[rank].has_protocol_error) continue;
        ferryResult_t result = parse_records(staged, rank, &budget_bytes);
        if (result == ferrySuccess) continue;
        staged->rings[rank].has_protocol_error = true;
        mesh_fail_peer(staged->mesh, rank, result);
    }
    for (int i = 0; i < staged->action_count; i++)
        if (staged->actions[i].on_gpu && find_previous_signal(staged, i) < 0)
            copy_to_staging(&staged->copier.streams[INBOUND],
                            &get_control_block(staged)->signals[i], staged->actions[i].signal,
                            sizeof(uint64_t), true);
}

/* Step 4. */
static void write_signals(struct staged_rma *staged) {
    uint64_t *values = get_control_block(staged)->signals;
    for (int i = 0; i < staged->action_count; i++) {
        const struct deferred_action *action = &staged->actions[i];
        if (action->on_gpu) {
            int previous = find_previous_signal(staged, i);
            values[i] = values[previous < 0 ? i : previous] + action->addend;
            write_gpu_u64(&staged->copier.streams[INBOUND], action->signal, values[i]);
        } else if (action->signal) {
            __atomic_fetch_add(action->signal, action->addend, __ATOMIC_RELEASE);
        }
    }
    staged->stage = WRITING_SIGNALS;
}

/* Step 5. */
static void finish_batch(struct staged_rma *staged) {
    for (struct deferred_action *action = staged->actions;
         action < staged->actions + staged->action_count; action++) {
        if (action->response)
            staged_enqueue_request(staged, action->rank, action->response);
        else if (!action->signal)
            staged->rings[action->rank].response_count++;
        action->response = nullptr;
    }
    staged_clear_actions(staged);

    struct mesh *mesh = staged->mesh;
    uint64_t *consumed = &get_control_block(staged)->ranks[mesh->rank].consumed;
    for (int rank = 0; rank < mesh->rank_count; rank++) {
        struct staged_ring *ring = &staged->rings[rank];
        if (ring->consumed == ring->parsed) continue;
        struct net_put put =
            make_signal_put(&staged->buffer, rank, consumed, ring->consumed, ring->parsed);
        ring->consumed = ring->parsed;
        if (rank == mesh->rank)
            *consumed = ring->consumed;
        else
            mesh_put(mesh, rank, &put);
    }
}

bool staged_has_pending_records(const struct staged_rma *staged, int rank) {
    const struct staged_ring *ring = &staged->rings[rank];
    return !ring->has_protocol_error && !staged->copier.failure &&
           ring->consumed < read_signal(&get_control_block(staged)->ranks[rank].produced);
}

static void advance_batch(struct staged_rma *staged) {
    struct copy_stream *stream = &staged->copier.streams[INBOUND];
    if (staged->stage == COPYING_PAYLOADS && are_copies_done(stream)) write_signals(staged);
    if (staged->stage == WRITING_SIGNALS && are_copies_done(stream)) finish_batch(staged);
}

void staged_progress_recv(struct staged_rma *staged, bool may_start_batch) {
    advance_batch(staged);
    if (staged->stage != AWAITING_RECORDS || !may_start_batch || staged->copier.failure) return;
    start_batch(staged);
    advance_batch(staged);
}
