/* Stripes: additional sockets for large messages, and the I/O threads that serve them.
 *
 * One core cannot copy at the line rate of a modern NIC. All connections share two thread pools,
 * one for each direction. A thread starts when it is assigned its first socket, and sleeps after it
 * has been idle for FERRY_TCP_SPIN_US. */
#pragma once
#include "transport/ops.h"

enum { IO_THREADS_MAX = 16 };

struct io_thread;
struct stripe;

struct thread_pool {
    bool is_sender;
    int thread_count;
    uint64_t spin_ns;
    pthread_mutex_t lock;
    int next_index;
    struct io_thread *threads[IO_THREADS_MAX];
};

void thread_pool_init(struct thread_pool *pool, bool is_sender, int thread_count);
void thread_pool_destroy(struct thread_pool *pool); /* after closing its stripes */

/* Does not take ownership of `fd`. A socket error stores its errno value in `*error`. */
ferryResult_t stripe_open(struct thread_pool *pool, int fd, atomic_int *error, struct stripe **out);

/* After this returns, no thread accesses the stripe's socket or buffers. */
void stripe_close(struct stripe *stripe);

bool stripe_has_capacity(const struct stripe *stripe);
bool stripe_is_busy(const struct stripe *stripe);

/* Queues a transfer, which decrements `subrequest->pending_count` when it completes. */
void stripe_push_chunk(struct stripe *stripe, char *data, size_t bytes,
                       struct net_subrequest *subrequest);
