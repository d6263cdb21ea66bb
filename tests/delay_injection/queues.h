/* Delay injection for the proxy: its send queues accept at most two puts at a time, and
 * occasionally one connection accepts none for 50 ms while the others continue. */
#pragma once
#include <stdlib.h>

#include "transport/transport.h"
#include "util/clock.h"

static inline int limit_put_count(const struct net_connection *connection, int count) {
    enum { STALL_MS = 50, POSTS_BETWEEN_STALLS = 4096 };
    static thread_local unsigned state = DELAY_SEED;
    static thread_local const struct net_connection *stalled_connection;
    static thread_local int64_t until_ms;
    if (connection == stalled_connection && get_time_ms() < until_ms) return 0;
    if (rand_r(&state) % POSTS_BETWEEN_STALLS == 0)
        stalled_connection = connection, until_ms = get_time_ms() + STALL_MS;
    int capacity = rand_r(&state) % 3;
    return count < capacity ? count : capacity;
}

#define net_post_puts(connection, puts, count, started) \
    net_post_puts(connection, puts, limit_put_count(connection, count), started)
