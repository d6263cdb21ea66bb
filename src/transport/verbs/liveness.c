/* Detects a dead connection, from asynchronous device events, its socket, or a completion
 * timeout. */
#include <inttypes.h>

#include "verbs.h"

/* A queue pair cannot be destroyed while one of its events is unacknowledged, so its connection is
 * valid. A port that goes down may recover before the retry count is exhausted, so port events are
 * not errors. */
static void handle_async_events(struct verbs_device *device) {
    struct ibv_async_event event;
    while (!verbs.ibv_get_async_event(device->context, &event)) {
        const char *name = device->context->device->name;
        const char *description = verbs.ibv_event_type_str(event.event_type);
        switch (event.event_type) {
        case IBV_EVENT_QP_FATAL:
        case IBV_EVENT_QP_REQ_ERR:
        case IBV_EVENT_QP_ACCESS_ERR:
            ((struct verbs_connection *)event.element.qp->qp_context)->fatal_event =
                1 + event.event_type;
            log_warn("%s: %s", name, description);
            break;
        case IBV_EVENT_DEVICE_FATAL:
        case IBV_EVENT_CQ_ERR:
            device->has_fatal_error = true;
            log_warn("%s: %s", name, description);
            break;
        case IBV_EVENT_PORT_ERR:
        case IBV_EVENT_PORT_ACTIVE:
        case IBV_EVENT_LID_CHANGE:
        case IBV_EVENT_PKEY_CHANGE:
            log_warn("%s:%d: %s", name, event.element.port_num, description);
            break;
        default: log_info("%s: %s", name, description);
        }
        verbs.ibv_ack_async_event(&event);
    }
}

static ferryResult_t check_async_events(struct verbs_connection *conn) {
    const struct net_nic *nic = conn->base.nic;
    bool has_fatal_error = false;
    for (int i = 0; i < nic->member_count; i++) {
        handle_async_events(get_member_port(nic, i)->device);
        has_fatal_error |= get_member_port(nic, i)->device->has_fatal_error;
    }
    if (!nic->transport->nccl_values[IB_RETURN_ASYNC_EVENTS]) return ferrySuccess;
    if (has_fatal_error) return FAIL(ferrySystemError, "%s has had a fatal error", nic->name);
    if (!conn->fatal_event) return ferrySuccess;
    return FAIL(ferryRemoteError, "the connection to the peer at %s on %s failed: %s",
                conn->base.peer_name, nic->name, verbs.ibv_event_type_str(conn->fatal_event - 1));
}

/* The handshake socket stays open until the peer's process exits. The last completions may arrive
 * after it closes, so a socket error is reported only at the next check. */
ferryResult_t check_connection_alive(struct verbs_connection *conn) {
    enum { CHECK_INTERVAL_MS = 200 };
    int64_t now_ms = get_time_ms(), timeout_ms = conn->base.nic->transport->timeout_ms;
    if (now_ms < conn->next_check_ms) return ferrySuccess;
    conn->next_check_ms = now_ms + CHECK_INTERVAL_MS;
    TRY(check_async_events(conn));
    if (conn->socket_error) return report_connection_lost(&conn->base, conn->socket_error);
    conn->socket_error = socket_receive(conn->base.sockets[0], &(char){0}, 1, &(size_t){0});

    if (conn->has_progress || !conn->pending_cqe_count) conn->last_progress_ms = now_ms;
    conn->has_progress = false;
    if (now_ms - conn->last_progress_ms <= timeout_ms) return ferrySuccess;
    return FAIL(ferryTimeout,
                "the peer at %s has acknowledged nothing on %s for %" PRId64
                " ms (FERRY_TIMEOUT_MS); check the network and the GIDs of both ports",
                conn->base.peer_name, conn->base.nic->name, timeout_ms);
}
