/* Reorders proxy ops and merges them into puts (see send_queues.h). */
#include "send_queues.h"

#include <stdlib.h>

#include "util/log.h"

enum {
    FIFO_BATCH_SIZE = 256,
    PUT_BATCH_SIZE = 32,
    /* Lets the receiver start on a long sequence of chunks before all of it has arrived. */
    BYTES_PER_SIGNAL = NET_STRIPE_BYTES,
};

struct chunk_state {
    uint32_t ready_part_count, bytes;
    uint32_t packed_index; /* of its first row in the peer's packed buffer */
};

/* A queue's next put starts here. */
struct queue_position {
    uint32_t chunk;
    uint32_t row_count, chunk_row_count; /* packed rows before it: in all, and in that chunk */
};

/* The first row_count packed rows of a queue are sent once put_count puts have completed. */
struct completion_mark {
    uint64_t put_count;
    uint32_t row_count;
};

/* One channel of one buffer set of one peer. A message is a queue of one chunk. */
struct send_queue {
    struct proxy_peer *peer;
    struct chunk_state *chunks;
    uint32_t capacity;
    uint32_t epoch;
    struct queue_position next;
    struct completion_mark awaited_mark, latest_mark;
    struct proxy_op op; /* the most recent */
    uint64_t message_value;
    uint64_t offset; /* in the peer's send and receive buffers */
    bool is_pending, must_clear_signal;
};

struct send_queues {
    const struct net_layout *layout;
    const struct net_buffers *buffers;
    uint32_t peer_count, fifo_head;
    struct send_queue *array; /* [peer, buffer set, channel] */
    struct chunk_state *chunks;
    struct send_queue **pending;
    size_t pending_count;
};

int post_to_peer(struct proxy_peer *peer, const struct net_put *puts, int put_count) {
    int posted_count = put_count;
    uint64_t bytes = 0;
    if (!peer->connection) {
        for (const struct net_put *put = puts; put < puts + put_count; put++)
            if (put->signal)
                __atomic_store_n((uint64_t *)(put->signal_window->address + put->signal_offset),
                                 put->signal_value, __ATOMIC_RELEASE);
        peer->completed_count += put_count;
    } else if (peer->is_disconnected ||
               net_post_puts(peer->connection, puts, put_count, &posted_count) != ferrySuccess) {
        return put_count; /* net_poll reports the failure */
    }
    /* NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): posted_count <= put_count */
    for (int i = 0; i < posted_count; i++) bytes += puts[i].bytes;
    peer->posted_count += posted_count;
    __atomic_store_n(peer->sent_bytes, *peer->sent_bytes + bytes, __ATOMIC_RELAXED);
    return posted_count;
}

static const struct net_buffer_sets *find_buffer_sets(const struct net_layout *layout,
                                                      uint32_t buffer_set) {
    return buffer_set < layout->split.first_index ? &layout->unsplit : &layout->split;
}

static uint32_t get_queue_capacity(const struct net_buffer_sets *buffer_sets,
                                   enum channel channel) {
    if (channel == CHANNEL_METADATA) return 1u << buffer_sets->metadata_slot_count_log2;
    bool has_ring =
        channel == CHANNEL_ROWS || (channel == CHANNEL_CREDITS && buffer_sets->ring_bytes_log2);
    return has_ring ? buffer_sets->ring_slot_count : 1;
}

/* Returns the total capacity of the queues, in chunks. */
static size_t init_queues(struct send_queues *queues, struct proxy_peer *peers) {
    size_t chunk_count = 0;
    struct send_queue *queue = queues->array;
    for (uint32_t peer_index = 0; peer_index < queues->peer_count; peer_index++)
        for (uint32_t buffer_set = 0; buffer_set < queues->layout->buffer_set_count; buffer_set++)
            for (uint32_t channel = 0; channel < CHANNEL_COUNT; channel++, queue++) {
                const struct net_buffer_sets *buffer_sets =
                    find_buffer_sets(queues->layout, buffer_set);
                queue->peer = &peers[peer_index];
                queue->op = (struct proxy_op){
                    .net_peer = peer_index, .buffer_set = buffer_set, .channel = channel};
                queue->offset = buffer_sets->offset +
                                (buffer_set - buffer_sets->first_index) * buffer_sets->stride +
                                buffer_sets->channels[channel];
                chunk_count += queue->capacity = get_queue_capacity(buffer_sets, channel);
            }
    return chunk_count;
}

struct send_queues *send_queues_create(const struct net_layout *layout,
                                       const struct net_buffers *buffers, struct proxy_peer *peers,
                                       int peer_count) {
    struct send_queues *queues = calloc(1, sizeof *queues);
    if (!queues) return nullptr;
    size_t queue_count = (size_t)peer_count * layout->buffer_set_count * CHANNEL_COUNT;
    *queues = (struct send_queues){layout, buffers, peer_count,
                                   .array = calloc(queue_count, sizeof *queues->array),
                                   .pending = calloc(queue_count, sizeof(struct send_queue *))};
    if (queues->array && queues->pending)
        queues->chunks = calloc(init_queues(queues, peers) + 1, sizeof *queues->chunks);
    if (!queues->chunks) {
        send_queues_destroy(queues);
        return nullptr;
    }
    for (size_t i = 0, chunk_offset = 0; i < queue_count;
         chunk_offset += queues->array[i++].capacity)
        queues->array[i].chunks = queues->chunks + chunk_offset;
    return queues;
}

void send_queues_destroy(struct send_queues *queues) {
    if (!queues) return;
    free(queues->array);
    free(queues->chunks);
    free(queues->pending);
    free(queues);
}

static void mark_pending(struct send_queues *queues, struct send_queue *queue) {
    if (!queue->is_pending) queues->pending[queues->pending_count++] = queue;
    queue->is_pending = true;
}

/* In this rank's own memory. Only a queue of packed rows may write it. */
static uint64_t *get_credit_signal(const struct send_queues *queues,
                                   const struct send_queue *queue) {
    return queues->buffers->signals + get_signal_index(queue->op.net_peer,
                                                       queues->layout->buffer_set_count,
                                                       queue->op.buffer_set, CHANNEL_CREDITS);
}

/* Every call sends a notify message, but the other signals could stay unchanged until their
 * epoch wraps around. */
static void clear_stale_signals(struct send_queues *queues, struct send_queue *set_queues,
                                uint32_t epoch) {
    if (find_buffer_sets(queues->layout, set_queues->op.buffer_set)->packed_bytes) {
        uint64_t *credit_signal = get_credit_signal(queues, set_queues);
        if (is_stale_flag(*credit_signal, epoch))
            __atomic_store_n(credit_signal, 0, __ATOMIC_RELAXED);
    }
    for (struct send_queue *queue = set_queues; queue < set_queues + CHANNEL_COUNT; queue++) {
        if (!is_stale_flag(make_flag(queue->epoch, 0), epoch)) continue;
        queue->epoch = 0;
        queue->must_clear_signal = true;
        mark_pending(queues, queue);
    }
}

static uint32_t get_queue_slot(const struct send_queue *queue, uint32_t chunk) {
    return chunk & ((1u << queue->op.slot_count_log2) - 1);
}

static void handle_proxy_op(struct send_queues *queues, struct proxy_op op, uint64_t value) {
    uint32_t set_count = queues->layout->buffer_set_count, epoch = value >> 32;
    if (op.net_peer >= queues->peer_count || op.buffer_set >= set_count ||
        op.channel > CHANNEL_PACKED_ROWS)
        return;
    struct send_queue *set_queues =
        &queues->array[(size_t)(op.net_peer * set_count + op.buffer_set) * CHANNEL_COUNT];
    struct send_queue *queue =
        set_queues + (op.channel == CHANNEL_PACKED_ROWS ? CHANNEL_ROWS : op.channel);
    if (queue->epoch != epoch) {
        queue->epoch = epoch;
        queue->next = (struct queue_position){};
        queue->awaited_mark = queue->latest_mark = (struct completion_mark){};
        queue->must_clear_signal = false;
    }
    if (op.channel == CHANNEL_NOTIFY) clear_stale_signals(queues, set_queues, epoch);
    queue->op = op;
    queue->message_value = value;
    uint32_t slot = get_queue_slot(queue, (uint32_t)value);
    if (slot >= queue->capacity) return;
    queue->chunks[slot].ready_part_count++;
    queue->chunks[slot].bytes = op.bytes;
    queue->chunks[slot].packed_index = (uint32_t)value >> op.slot_count_log2;
    mark_pending(queues, queue);
}

static bool pop_fifo_entries(struct send_queues *queues) {
    int popped_count = 0;
    for (; popped_count < FIFO_BATCH_SIZE; popped_count++, queues->fifo_head++) {
        struct proxy_fifo_entry *entry =
            &queues->buffers->fifo[queues->fifo_head & (queues->layout->proxy_fifo_slot_count - 1)];
        uint64_t packed_op = __atomic_load_n(&entry->op, __ATOMIC_ACQUIRE);
        uint64_t value = __atomic_load_n(&entry->value, __ATOMIC_ACQUIRE);
        if (!packed_op || !value) break;
        __atomic_store_n(&entry->op, 0, __ATOMIC_RELAXED);
        __atomic_store_n(&entry->value, 0, __ATOMIC_RELAXED);
        handle_proxy_op(queues, unpack_proxy_op(packed_op), value);
    }
    return popped_count;
}

static bool is_chunk_ready(const struct send_queue *queue, uint32_t chunk) {
    uint32_t slot = get_queue_slot(queue, chunk);
    return !((chunk - queue->next.chunk) >> queue->op.slot_count_log2) && slot < queue->capacity &&
           queue->chunks[slot].ready_part_count >> queue->op.part_count_log2;
}

static struct net_put prepare_put(const struct send_queues *queues, const struct send_queue *queue,
                                  uint64_t offset) {
    const struct proxy_peer *peer = queue->peer;
    const struct proxy_op *op = &queue->op;
    size_t buffer_bytes = queues->layout->buffer_bytes;
    return (struct net_put){
        .source = queues->buffers->send_buffers + op->net_peer * buffer_bytes + offset,
        .region = queues->buffers->send_region,
        .window = &peer->windows[WINDOW_RECV_BUFFERS],
        .offset = queues->layout->packed_buffers_bytes + peer->remote_index * buffer_bytes + offset,
        .signal_window = &peer->windows[WINDOW_SIGNALS],
        .signal_offset =
            SIGNALS_OFFSET +
            sizeof(uint64_t) * get_signal_index(peer->remote_index,
                                                queues->layout->buffer_set_count, op->buffer_set,
                                                (queue - queues->array) % CHANNEL_COUNT),
    };
}

/* The next two return the put that starts at *position, and advance that past it. */
static struct net_put prepare_chunks_put(const struct send_queues *queues,
                                         const struct send_queue *queue,
                                         struct queue_position *position) {
    uint64_t start_offset = (uint64_t)get_queue_slot(queue, position->chunk) * queue->op.stride;
    struct net_put put = prepare_put(queues, queue, queue->offset + start_offset);
    do put.bytes += queue->chunks[get_queue_slot(queue, position->chunk++)].bytes;
    while (put.bytes < BYTES_PER_SIGNAL && is_chunk_ready(queue, position->chunk) &&
           (uint64_t)get_queue_slot(queue, position->chunk) * queue->op.stride ==
               start_offset + put.bytes);
    return put;
}

/* A chunk that wraps around the end of the ring takes two puts. */
static struct net_put prepare_packed_put(const struct send_queues *queues,
                                         const struct send_queue *queue,
                                         struct queue_position *position) {
    const struct net_buffer_sets *sets = &queues->layout->split;
    const struct chunk_state *chunk = &queue->chunks[get_queue_slot(queue, position->chunk)];
    uint64_t stride = queue->op.stride;
    uint32_t slot_count = sets->ring_bytes / stride, slot = position->row_count % slot_count;
    uint32_t remaining_count = chunk->bytes / stride - position->chunk_row_count,
             row_count = min_u32(remaining_count, slot_count - slot);
    struct net_put put = prepare_put(queues, queue, queue->offset + slot * stride);
    put.offset = (queue->op.buffer_set - sets->first_index) * sets->packed_bytes +
                 (chunk->packed_index + position->chunk_row_count) * stride;
    put.bytes = row_count * stride;
    position->row_count += row_count;
    position->chunk_row_count = row_count < remaining_count ? row_count : 0;
    position->chunk += row_count == remaining_count;
    return put;
}

/* Returns whether ready chunks remain. */
static bool post_ready_chunks(const struct send_queues *queues, struct send_queue *queue) {
    struct net_put puts[PUT_BATCH_SIZE];
    struct queue_position ends[PUT_BATCH_SIZE], position = queue->next;
    bool is_packed = queue->op.channel == CHANNEL_PACKED_ROWS;
    int put_count = 0;
    for (size_t unsignaled_bytes = 0;
         put_count < PUT_BATCH_SIZE && is_chunk_ready(queue, position.chunk); put_count++) {
        struct net_put *put = &puts[put_count];
        *put = (is_packed ? prepare_packed_put : prepare_chunks_put)(queues, queue, &position);
        ends[put_count] = position;
        put->signal_value = is_packed || queue->op.channel < STREAM_CHANNEL_COUNT
                                ? make_flag(queue->epoch, position.chunk)
                                : queue->message_value;
        unsignaled_bytes += put->bytes;
        if (unsignaled_bytes < BYTES_PER_SIGNAL && is_chunk_ready(queue, position.chunk)) continue;
        put->signal = NET_SIGNAL_STORE;
        unsignaled_bytes = 0;
    }
    int posted_count = put_count ? post_to_peer(queue->peer, puts, put_count) : 0;
    for (int i = 0; i < posted_count && i < put_count; i++) {
        while (queue->next.chunk != ends[i].chunk)
            queue->chunks[get_queue_slot(queue, queue->next.chunk++)].ready_part_count = 0;
        queue->next = ends[i];
    }
    if (posted_count)
        queue->latest_mark =
            (struct completion_mark){queue->peer->posted_count, queue->next.row_count};
    return is_chunk_ready(queue, queue->next.chunk);
}

/* Tells the warps how many packed rows have been sent. Returns whether others are in flight. */
static bool publish_sent_rows(const struct send_queues *queues, struct send_queue *queue) {
    if (queue->op.channel != CHANNEL_PACKED_ROWS || queue->peer->is_disconnected) return false;
    while (queue->peer->completed_count >= queue->awaited_mark.put_count) {
        __atomic_store_n(get_credit_signal(queues, queue),
                         make_flag(queue->epoch, queue->awaited_mark.row_count), __ATOMIC_RELEASE);
        if (queue->awaited_mark.row_count == queue->latest_mark.row_count) return false;
        queue->awaited_mark = queue->latest_mark;
    }
    return true;
}

static bool post_signal_clear(const struct send_queues *queues, struct send_queue *queue) {
    struct net_put put = prepare_put(queues, queue, 0);
    put.signal = NET_SIGNAL_STORE;
    queue->must_clear_signal = !post_to_peer(queue->peer, &put, 1);
    return queue->must_clear_signal;
}

bool send_queues_progress(struct send_queues *queues) {
    bool has_new_ops = pop_fifo_entries(queues);
    size_t pending_count = 0;
    for (size_t i = 0; i < queues->pending_count; i++) {
        struct send_queue *queue = queues->pending[i];
        queue->is_pending = queue->must_clear_signal ? post_signal_clear(queues, queue)
                                                     : post_ready_chunks(queues, queue);
        queue->is_pending |= publish_sent_rows(queues, queue);
        if (queue->is_pending) queues->pending[pending_count++] = queue;
    }
    queues->pending_count = pending_count;
    return has_new_ops || pending_count;
}
