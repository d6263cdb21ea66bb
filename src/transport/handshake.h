/* Connection setup, which runs over TCP for both backends.
 *
 * 1. The connector opens all sockets of the connection and sends a connect request on each, with
 *    the token from the handle. The listener closes a socket that starts with any other bytes, and
 *    reads no further from it.
 * 2. On socket 0 the connector sends its connect info (for verbs: queue pairs and addresses).
 * 3. Once it has accepted every socket, the listener applies that info and replies with its own.
 * 4. The connector applies the reply and sends a one-byte acknowledgement. Without it the listener
 *    could write to a queue pair that is not ready, and the retransmission would take seconds.
 *
 * Integers are sent in host byte order; `protocol` detects a peer with a different order. */
#pragma once
#include "ops.h"

struct connect_request {
    uint8_t token[sizeof((struct net_handle *)0)->token];
    uint64_t connection_id; /* random; equal on all sockets of a connection */
    uint32_t label;
    int32_t traffic_class;
    uint16_t protocol;
    uint16_t lane_count;
    uint16_t socket_index;
    uint16_t is_rma;
};

/* The values differ because a socket that connects to a closed local port can connect to itself. */
#define CONNECTOR_MAGIC UINT64_C(0x3f7972726566)
#define LISTENER_MAGIC UINT64_C(0x217972726566)

/* The backend's payload, preceded by a magic number so that the message is never empty. */
struct connect_info {
    uint64_t magic;
    char payload[];
};

/* State of steps 2 to 4, on either side. */
struct handshake {
    struct net_connection *connection;
    int64_t deadline_ms;
    struct connect_info *self_info, *peer_info;
    size_t info_bytes, sent_bytes, received_bytes, ack_bytes;
    int64_t retry_count, retry_at_ms; /* of apply_connect_info */
    bool is_connected;
};

ferryResult_t handshake_open(struct handshake *handshake, const struct net_nic *nic,
                             const struct net_connect_options *options, int lane_count,
                             bool is_connector);

/* `is_ready` means that step 1 is complete on all sockets. Once the connection is established,
 * transfers its ownership to `*conn`. */
ferryResult_t handshake_poll(struct handshake *handshake, bool is_ready,
                             struct net_connection **conn);

void handshake_close(struct handshake *handshake);
