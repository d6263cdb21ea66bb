/* Frame I/O on a socket, with a minimum of system calls. Functions return 0 or an errno value. */
#pragma once
#include "transport/ops.h"

enum { FRAME_QUEUE_CAPACITY = 256, FRAME_HEADER_MAX = 40, READ_BUFFER_BYTES = 32 << 10 };

/* A header, which is copied, and a payload, which is not. */
struct frame {
    char header[FRAME_HEADER_MAX];
    size_t header_bytes;
    const char *payload;
    size_t payload_bytes;
    /* If not null, its pending_count is decremented once the frame is sent. */
    struct net_subrequest *subrequest;
};

struct frame_queue {
    uint64_t queued_count, sent_count; /* cumulative */
    size_t offset;                     /* into the oldest unsent frame */
    struct frame frames[FRAME_QUEUE_CAPACITY];
};

static inline int frame_queue_get_free_count(const struct frame_queue *send_queue) {
    return FRAME_QUEUE_CAPACITY - (int)(send_queue->queued_count - send_queue->sent_count);
}

static inline void frame_queue_push(struct frame_queue *send_queue, const void *header,
                                    size_t header_bytes, const void *payload, size_t payload_bytes,
                                    struct net_subrequest *subrequest) {
    struct frame frame = {.header_bytes = header_bytes,
                          .payload = payload,
                          .payload_bytes = payload_bytes,
                          .subrequest = subrequest};
    memcpy(frame.header, header, header_bytes);
    send_queue->frames[send_queue->queued_count++ % FRAME_QUEUE_CAPACITY] = frame;
}

/* Sends queued frames, up to about `max_bytes`, with one system call. */
int frame_queue_flush(struct frame_queue *send_queue, int fd, size_t max_bytes);

/* Read-ahead buffer, so that one system call reads a header with its payload, or many small
 * frames. */
struct read_buffer {
    size_t start, end;
    bool is_drained; /* the last read emptied the socket, or reached the limit for one poll */
    char data[READ_BUFFER_BYTES];
};

/* Consumes a whole header or nothing. Neither function reads the socket if `is_drained` is set. */
int read_frame_header(struct read_buffer *recv_buffer, int fd, void *header, size_t bytes,
                      bool *is_found);

/* Resumes at byte `*offset` of a payload, and advances it. */
int read_frame_payload(struct read_buffer *recv_buffer, int fd, char *payload, size_t bytes,
                       size_t *offset);
