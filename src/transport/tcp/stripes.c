/* The I/O threads, and the chunk queue of each stripe. */
#include "stripes.h"

#include <sched.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum { RING_CAPACITY = NET_SENDS_MAX, MAX_IO_BYTES = 256 << 10 };

/* A socket, with a ring of chunks from the connection's thread to an I/O thread. */
struct stripe {
    struct io_thread *thread;
    int fd;
    atomic_int *error;
    LIST_ENTRY(stripe) list_entry;
    atomic_uint queued_count;
    struct chunk {
        char *data;
        size_t bytes;
        struct net_subrequest *subrequest;
    } chunks[RING_CAPACITY];
    atomic_uint completed_count;
    size_t offset; /* into the oldest chunk */
    bool is_in_epoll;
};

struct io_thread {
    const struct thread_pool *pool;
    pthread_t handle;
    int wakeup_fd, epoll_fd;
    atomic_bool is_sleeping, is_stopping;
    /* Other threads that wait for `lock`; the I/O thread would otherwise starve them. */
    atomic_int lock_waiter_count;
    pthread_mutex_t lock;
    LIST_HEAD(, stripe) stripes;
};

bool stripe_has_capacity(const struct stripe *stripe) {
    return stripe->queued_count - stripe->completed_count < RING_CAPACITY;
}

bool stripe_is_busy(const struct stripe *stripe) {
    return stripe->queued_count != stripe->completed_count;
}

static bool has_work(const struct stripe *stripe) {
    return stripe_is_busy(stripe) && stripe->fd >= 0;
}

static bool progress_stripe(struct stripe *stripe, bool is_sender) {
    const struct chunk *chunk = &stripe->chunks[stripe->completed_count % RING_CAPACITY];
    size_t start = stripe->offset, end = MIN(chunk->bytes, start + MAX_IO_BYTES);
    int error = is_sender ? socket_send(stripe->fd, chunk->data, end, &stripe->offset)
                          : socket_receive(stripe->fd, chunk->data, end, &stripe->offset);
    if (error) {
        *stripe->error = error;
        stripe->fd = -1;
    }
    if (stripe->offset < chunk->bytes) return stripe->offset > start;
    stripe->offset = 0;
    chunk->subrequest->pending_count--;
    stripe->completed_count++;
    return true;
}

/* Requests one epoll event for when the socket is ready. */
static void arm_epoll(struct stripe *stripe) {
    struct epoll_event event = {
        (stripe->thread->pool->is_sender ? EPOLLOUT : EPOLLIN) | EPOLLONESHOT, {}};
    if (epoll_ctl(stripe->thread->epoll_fd, stripe->is_in_epoll ? EPOLL_CTL_MOD : EPOLL_CTL_ADD,
                  stripe->fd, &event))
        *stripe->error = errno;
    stripe->is_in_epoll = true;
}

static bool progress_stripes(struct io_thread *thread, bool before_sleep) {
    bool has_progress = false;
    while (thread->lock_waiter_count) sched_yield();
    pthread_mutex_lock(&thread->lock);
    for (struct stripe *stripe = LIST_FIRST(&thread->stripes); stripe;
         stripe = LIST_NEXT(stripe, list_entry)) {
        if (has_work(stripe)) has_progress |= progress_stripe(stripe, thread->pool->is_sender);
        if (before_sleep && has_work(stripe)) arm_epoll(stripe);
    }
    pthread_mutex_unlock(&thread->lock);
    return has_progress;
}

/* Either stripe_push_chunk sees `is_sleeping`, or progress_stripes here sees its chunk. */
static void wait_for_work(struct io_thread *thread) {
    thread->is_sleeping = true;
    struct epoll_event events[16];
    eventfd_t wakeup_count;
    if (!progress_stripes(thread, true)) epoll_wait(thread->epoll_fd, events, 16, -1);
    thread->is_sleeping = false;
    eventfd_read(thread->wakeup_fd, &wakeup_count);
}

static void *run_io_thread(void *argument) {
    struct io_thread *thread = argument;
    pthread_setname_np(pthread_self(), thread->pool->is_sender ? "ferry-send" : "ferry-receive");
    for (uint64_t last_progress_ns = 0; !thread->is_stopping;) {
        if (progress_stripes(thread, false))
            last_progress_ns = get_time_ns();
        else if (get_time_ns() - last_progress_ns < thread->pool->spin_ns)
            sched_yield();
        else
            wait_for_work(thread);
    }
    return nullptr;
}

void stripe_push_chunk(struct stripe *stripe, char *data, size_t bytes,
                       struct net_subrequest *subrequest) {
    struct io_thread *thread = stripe->thread;
    stripe->chunks[stripe->queued_count % RING_CAPACITY] = (struct chunk){data, bytes, subrequest};
    stripe->queued_count++;
    if (thread->is_sleeping && atomic_exchange(&thread->is_sleeping, false))
        eventfd_write(thread->wakeup_fd, 1);
}

static void free_io_thread(struct io_thread *thread) {
    if (thread->wakeup_fd >= 0) close(thread->wakeup_fd);
    if (thread->epoll_fd >= 0) close(thread->epoll_fd);
    pthread_mutex_destroy(&thread->lock);
    free(thread);
}

static ferryResult_t create_io_thread(const struct thread_pool *pool, struct io_thread **out) {
    struct io_thread *thread = calloc(1, sizeof *thread);
    if (!thread) return OUT_OF_MEMORY();
    thread->pool = pool;
    thread->wakeup_fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    thread->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    pthread_mutex_init(&thread->lock, nullptr);
    if (thread->wakeup_fd < 0 || thread->epoll_fd < 0 ||
        epoll_ctl(thread->epoll_fd, EPOLL_CTL_ADD, thread->wakeup_fd,
                  &(struct epoll_event){.events = EPOLLIN}) ||
        (errno = thread_start(&thread->handle, nullptr, run_io_thread, thread))) {
        ferryResult_t result = SYSTEM_FAILURE("starting a TCP thread");
        free_io_thread(thread);
        return result;
    }
    *out = thread;
    return ferrySuccess;
}

void thread_pool_init(struct thread_pool *pool, bool is_sender, int thread_count) {
    *pool = (struct thread_pool){is_sender, thread_count,
                                 setting_get_or_default(SETTING_TCP_SPIN_US) * 1000,
                                 .lock = PTHREAD_MUTEX_INITIALIZER};
}

void thread_pool_destroy(struct thread_pool *pool) {
    for (int i = 0; i < pool->thread_count; i++) {
        struct io_thread *thread = pool->threads[i];
        if (!thread) continue;
        thread->is_stopping = true;
        eventfd_write(thread->wakeup_fd, 1);
        pthread_join(thread->handle, nullptr);
        free_io_thread(thread);
    }
}

static ferryResult_t get_next_thread(struct thread_pool *pool, struct io_thread **out) {
    pthread_mutex_lock(&pool->lock);
    struct io_thread **thread = &pool->threads[pool->next_index];
    pool->next_index = (pool->next_index + 1) % pool->thread_count;
    ferryResult_t result = *thread ? ferrySuccess : create_io_thread(pool, thread);
    *out = *thread;
    pthread_mutex_unlock(&pool->lock);
    return result;
}

static void lock_io_thread(struct io_thread *thread) {
    thread->lock_waiter_count++;
    pthread_mutex_lock(&thread->lock);
    thread->lock_waiter_count--;
}

ferryResult_t stripe_open(struct thread_pool *pool, int fd, atomic_int *error,
                          struct stripe **out) {
    struct io_thread *thread;
    TRY(get_next_thread(pool, &thread));
    struct stripe *stripe = calloc(1, sizeof *stripe);
    if (!stripe) return OUT_OF_MEMORY();
    stripe->thread = thread;
    stripe->fd = fd;
    stripe->error = error;
    lock_io_thread(thread);
    LIST_INSERT_HEAD(&thread->stripes, stripe, list_entry);
    pthread_mutex_unlock(&thread->lock);
    *out = stripe;
    return ferrySuccess;
}

/* An epoll event that is still armed holds no pointer, and is removed when the socket closes. */
void stripe_close(struct stripe *stripe) {
    lock_io_thread(stripe->thread);
    LIST_REMOVE(stripe, list_entry);
    pthread_mutex_unlock(&stripe->thread->lock);
    free(stripe);
}
