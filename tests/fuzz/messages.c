/* Fuzzes a TCP receiver with message frames. The n-th message with a tag must arrive intact in the
 * n-th buffer with that tag, for any interleaving of bytes and receives; no other receive may
 * complete. */
#include <sched.h>

#include "fuzz.h"

enum { TAG_COUNT = 3, MAX_STRIPES = 2, MAX_MESSAGES = STREAM_CAPACITY / 16, MAX_RECEIVES = 12 };

struct message {
    struct message_header header;
    size_t offsets[MAX_STRIPES]; /* of its payload or fragments, in their streams */
    bool is_matched;
};

struct posted_recv {
    struct net_request *request;
    int buffer_count;
    struct net_buffer buffers[NET_RECV_BUFFERS_MAX];
    struct memory_region *regions[NET_RECV_BUFFERS_MAX];
    const struct message *messages[NET_RECV_BUFFERS_MAX]; /* null if no message matches and fits */
};

static struct byte_stream stream, stripe_stream; /* every stripe sends the same bytes */
static struct message messages[MAX_MESSAGES];
static int message_count, stripe_count;
static bool is_input_valid; /* every message is in range, complete, and fits its buffer */

static size_t consume_size(struct fuzz_input *input) {
    uint8_t size = consume_byte(input);
    return size < 224 ? size * 2 : (size - 223) * 1100;
}

static void add_message(struct fuzz_input *input) {
    uint8_t choice = consume_byte(input);
    struct message_header header;
    header.bytes = consume_value_near(input, consume_size(input));
    header.tag = consume_value_near(input, choice % TAG_COUNT);
    header.fragment_count = consume_value_near(input, choice / TAG_COUNT % (stripe_count + 1));
    stream_append(&stream, &header, sizeof header);
    stream_append_filler(&stream,
                         consume_value_near(input, header.fragment_count ? 0 : header.bytes));
}

static size_t get_fragment_bytes(struct message_header header, int fragment) {
    return get_fragment_offset(header.bytes, header.fragment_count, fragment + 1) -
           get_fragment_offset(header.bytes, header.fragment_count, fragment);
}

/* Parses the messages before the first invalid one. Returns whether all are valid. */
static bool reference_parse(size_t stripe_ends[MAX_STRIPES]) {
    size_t offset = 0;
    message_count = 0;
    for (int stripe = 0; offset + sizeof(struct message_header) <= stream.length; message_count++) {
        struct message *message = &messages[message_count];
        *message = (struct message){};
        memcpy(&message->header, stream.data + offset, sizeof message->header);
        struct message_header header = message->header;
        message->offsets[0] = offset += sizeof header;
        if (header.bytes > NET_MESSAGE_MAX ||
            header.fragment_count > MIN((size_t)stripe_count, header.bytes))
            return false;
        if (!header.fragment_count && (offset += header.bytes) > stream.length) return false;
        for (uint32_t fragment = 0; fragment < header.fragment_count;
             fragment++, stripe = (stripe + 1) % stripe_count) {
            message->offsets[fragment] = stripe_ends[stripe];
            stripe_ends[stripe] += get_fragment_bytes(header, fragment);
        }
    }
    return true;
}

static const struct message *reference_match(const struct net_buffer *buffer) {
    for (struct message *message = messages; message < messages + message_count; message++) {
        if (message->is_matched || message->header.tag != buffer->tag) continue;
        message->is_matched = true;
        is_input_valid &= message->header.bytes <= buffer->bytes;
        return message->header.bytes <= buffer->bytes ? message : nullptr;
    }
    return nullptr;
}

/* Frees the buffers, as NCCL does after a receive completes or fails, so that ASan detects a later
 * write. */
static void release_receive(struct net_connection *conn, struct posted_recv *receive) {
    for (int i = 0; i < receive->buffer_count; i++) {
        net_connection_release_region(conn, receive->regions[i]);
        net_deregister_memory(receive->regions[i]);
        free(receive->buffers[i].data);
    }
    *receive = (struct posted_recv){};
}

static void post_receive(struct fuzz_input *input, struct net_connection *conn,
                         struct posted_recv *receive) {
    *receive = (struct posted_recv){.buffer_count =
                                        1 + consume_byte(input) % 16 % 9 % NET_RECV_BUFFERS_MAX};
    for (int i = 0; i < receive->buffer_count; i++) {
        uint8_t choice = consume_byte(input);
        size_t bytes = choice < 128 ? 36000 : consume_size(input);
        struct net_memory memory = {.base = malloc(bytes), .bytes = bytes, .access = NET_TARGET};
        CHECK_OK(net_register_memory(get_loopback_nic(), &memory, &receive->regions[i]));
        receive->buffers[i] =
            (struct net_buffer){memory.base, bytes, choice % TAG_COUNT, receive->regions[i]};
        receive->messages[i] = reference_match(&receive->buffers[i]);
    }
    CHECK(!net_receive(conn, receive->buffers, receive->buffer_count, &receive->request) ||
          !is_input_valid);
    if (!receive->request) release_receive(conn, receive);
}

static void check_payload(const struct message *message, const char *data) {
    struct message_header header = message->header;
    if (!header.fragment_count)
        CHECK_OK(memcmp(data, stream.data + message->offsets[0], header.bytes));
    for (uint32_t fragment = 0; fragment < header.fragment_count;
         data += get_fragment_bytes(header, fragment++))
        if (get_fragment_bytes(header, fragment))
            CHECK_OK(memcmp(data, stripe_stream.data + message->offsets[fragment],
                            get_fragment_bytes(header, fragment)));
}

/* Returns whether the receive is pending and expected to complete. */
static bool test_receive(struct net_connection *conn, struct posted_recv *receive) {
    bool is_done = false, is_satisfiable = true;
    int sizes[NET_RECV_BUFFERS_MAX];
    if (!receive->request) return false;
    ferryResult_t result = net_test(receive->request, &is_done, sizes);
    CHECK(!result || !is_input_valid);
    for (int i = 0; i < receive->buffer_count; i++) {
        const struct message *message = receive->messages[i];
        is_satisfiable &= message != nullptr;
        if (!is_done) continue;
        CHECK(message && (uint64_t)sizes[i] == message->header.bytes);
        check_payload(message, receive->buffers[i].data);
    }
    if (is_done || result) release_receive(conn, receive);
    return !is_done && is_satisfiable && is_input_valid;
}

static bool test_receives(struct net_connection *conn, struct posted_recv *receives, int count) {
    bool is_pending = false;
    for (int i = 0; i < count; i++) is_pending |= test_receive(conn, &receives[i]);
    return is_pending;
}

void run_fuzz_target(struct fuzz_input *input) {
    stripe_count = consume_byte(input) % (MAX_STRIPES + 1);
    stream.length = stream.sent_bytes = stripe_stream.length = 0;
    stream_append_filler(&stripe_stream, STREAM_CAPACITY);
    for (int count = consume_byte(input) % 24; count; count--) add_message(input);
    size_t stripe_ends[MAX_STRIPES] = {};
    is_input_valid = reference_parse(stripe_ends);

    int peer_fds[2 + MAX_STRIPES];
    struct net_connection *conn =
        open_socketpair_connection(nullptr, 1 + stripe_count, false, peer_fds);
    for (int i = 0; i < stripe_count; i++) {
        stripe_stream.sent_bytes = 0;
        stream_send(&stripe_stream, peer_fds[2 + i], stripe_ends[i]);
        is_input_valid &= stripe_stream.sent_bytes == stripe_ends[i];
    }
    struct posted_recv receives[MAX_RECEIVES];
    int count = consume_byte(input) % (MAX_RECEIVES + 1);
    for (int i = 0; i < count; i++) {
        post_receive(input, conn, &receives[i]);
        for (int burst_count = consume_byte(input) % 4; burst_count; burst_count--) {
            stream_send(&stream, peer_fds[1], consume_burst_size(input));
            test_receives(conn, receives, i + 1);
        }
    }
    do {
        stream_send(&stream, peer_fds[1], STREAM_CAPACITY);
        sched_yield();
    } while (test_receives(conn, receives, count)); /* libFuzzer's timeout detects a hang */

    for (int i = 0; i < count; i++) release_receive(conn, &receives[i]);
    close_socketpair_connection(conn, peer_fds);
}
