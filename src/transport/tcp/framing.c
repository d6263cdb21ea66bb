/* Batched writes and buffered reads of frames on a socket. */
#include "framing.h"

/* A small iovec entry costs the kernel more than copying its bytes does. */
enum { MAX_COPY_BYTES = 1024 + FRAME_HEADER_MAX, COPY_BUFFER_BYTES = 16 << 10 };

struct iov_builder {
    struct iovec iov[2 * FRAME_QUEUE_CAPACITY];
    int iov_count;
    size_t skip_bytes, total_bytes;
    size_t copied_bytes;
    char copy_buffer[COPY_BUFFER_BYTES];
};

static void append_iov(struct iov_builder *builder, const char *data, size_t bytes) {
    size_t skipped_bytes = MIN(builder->skip_bytes, bytes);
    builder->skip_bytes -= skipped_bytes;
    if (skipped_bytes == bytes) return;
    data += skipped_bytes;
    bytes -= skipped_bytes;
    builder->total_bytes += bytes;

    if (bytes <= MAX_COPY_BYTES && builder->copied_bytes + bytes <= COPY_BUFFER_BYTES) {
        data = memcpy(builder->copy_buffer + builder->copied_bytes, data, bytes);
        builder->copied_bytes += bytes;
    }
    struct iovec *last = builder->iov_count ? &builder->iov[builder->iov_count - 1] : nullptr;
    if (last && (char *)last->iov_base + last->iov_len == data)
        last->iov_len += bytes;
    else
        builder->iov[builder->iov_count++] = (struct iovec){(char *)data, bytes};
}

int frame_queue_flush(struct frame_queue *send_queue, int fd, size_t max_bytes) {
    struct iov_builder builder;
    builder.iov_count = 0;
    builder.total_bytes = builder.copied_bytes = 0;
    builder.skip_bytes = send_queue->offset;
    for (uint64_t i = send_queue->sent_count;
         i < send_queue->queued_count && builder.total_bytes < max_bytes; i++) {
        const struct frame *frame = &send_queue->frames[i % FRAME_QUEUE_CAPACITY];
        append_iov(&builder, frame->header, frame->header_bytes);
        append_iov(&builder, frame->payload,
                   MIN(frame->payload_bytes, builder.skip_bytes + max_bytes));
    }
    if (!builder.iov_count) return 0;

    size_t sent_bytes;
    int error = socket_send_iov(fd, builder.iov, builder.iov_count, &sent_bytes);
    for (send_queue->offset += sent_bytes; send_queue->sent_count < send_queue->queued_count;
         send_queue->sent_count++) {
        const struct frame *frame =
            &send_queue->frames[send_queue->sent_count % FRAME_QUEUE_CAPACITY];
        if (send_queue->offset < frame->header_bytes + frame->payload_bytes) break;
        send_queue->offset -= frame->header_bytes + frame->payload_bytes;
        if (frame->subrequest) frame->subrequest->pending_count--;
    }
    return error;
}

int read_frame_header(struct read_buffer *recv_buffer, int fd, void *header, size_t bytes,
                      bool *is_found) {
    int error = 0;
    if (recv_buffer->end - recv_buffer->start < bytes && !recv_buffer->is_drained) {
        recv_buffer->end -= recv_buffer->start;
        memmove(recv_buffer->data, recv_buffer->data + recv_buffer->start, recv_buffer->end);
        recv_buffer->start = 0;
        error = socket_receive(fd, recv_buffer->data, READ_BUFFER_BYTES, &recv_buffer->end);
        recv_buffer->is_drained = recv_buffer->end < READ_BUFFER_BYTES;
    }
    *is_found = recv_buffer->end - recv_buffer->start >= bytes;
    if (*is_found) {
        memcpy(header, recv_buffer->data + recv_buffer->start, bytes);
        recv_buffer->start += bytes;
    }
    return error;
}

int read_frame_payload(struct read_buffer *recv_buffer, int fd, char *payload, size_t bytes,
                       size_t *offset) {
    if (*offset == bytes) return 0;
    size_t buffered_bytes = MIN(recv_buffer->end - recv_buffer->start, bytes - *offset);
    copy_in_order(payload + *offset, recv_buffer->data + recv_buffer->start, buffered_bytes);
    recv_buffer->start += buffered_bytes;
    *offset += buffered_bytes;
    if (*offset == bytes || recv_buffer->is_drained) return 0;

    /* A large payload is likely to be followed by another, so read ahead only a header, to avoid
     * copying the next payload twice. */
    enum { MAX_IO_BYTES = 4 << 20, NEXT_HEADER_BYTES = 64 };
    size_t direct_bytes = MIN(bytes - *offset, MAX_IO_BYTES), received_bytes;
    size_t read_ahead_bytes = bytes < READ_BUFFER_BYTES ? READ_BUFFER_BYTES : NEXT_HEADER_BYTES;
    bool is_last = *offset + direct_bytes == bytes;
    struct iovec iov[] = {{payload + *offset, direct_bytes}, {recv_buffer->data, read_ahead_bytes}};
    int error = socket_receive_iov(fd, iov, 1 + is_last, &received_bytes);
    *offset += MIN(received_bytes, direct_bytes);
    recv_buffer->start = 0;
    recv_buffer->end = received_bytes - MIN(received_bytes, direct_bytes);
    recv_buffer->is_drained = received_bytes < direct_bytes + read_ahead_bytes;
    return error;
}
