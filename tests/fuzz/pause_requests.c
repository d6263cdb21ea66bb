/* Fuzzes a TCP sender with pause requests. It must accept a message unless its tag is paused. */
#include "fuzz.h"

static struct byte_stream stream;

static void add_pause_requests(struct fuzz_input *input) {
    uint8_t choice = consume_byte(input);
    uint32_t first_tag = consume_value_near(input, choice % 4),
             is_paused = consume_value_near(input, choice / 4 % 2);
    for (int i = 0, count = choice < 224 ? 1 : 100; i < count; i++)
        stream_append(&stream, &(struct pause_request){first_tag + i + i * choice, is_paused},
                      sizeof(struct pause_request));
}

/* A valid receiver pauses at most NET_SENDS_MAX tags, so further requests are ignored. */
static bool reference_is_paused(int tag) {
    int paused_tags[NET_SENDS_MAX], count = 0, index;
    struct pause_request request;
    for (size_t offset = 0; offset + sizeof request <= stream.sent_bytes;
         offset += sizeof request) {
        memcpy(&request, stream.data + offset, sizeof request);
        for (index = 0; index < count && paused_tags[index] != request.tag;) index++;
        if (index < count && !request.is_paused) paused_tags[index] = paused_tags[--count];
        if (index == count && request.is_paused && count < NET_SENDS_MAX)
            paused_tags[count++] = request.tag;
    }
    for (index = 0; index < count && paused_tags[index] != tag;) index++;
    return index < count;
}

void run_fuzz_target(struct fuzz_input *input) {
    stream.length = stream.sent_bytes = 0;
    for (int count = consume_byte(input) % 16; count; count--) add_pause_requests(input);
    int peer_fds[2];
    struct net_connection *conn = open_socketpair_connection(nullptr, 1, true, peer_fds);
    for (int send_count = 0;
         send_count < 32 && stream_send(&stream, peer_fds[0], consume_burst_size(input));
         send_count++) {
        struct net_request *request;
        int tag = consume_byte(input) % 4;
        get_tcp_connection(conn)->bytes_since_pause_poll =
            INT32_MAX; /* forces poll_pause_requests */
        CHECK_OK(net_send(conn, &(struct net_buffer){.tag = tag}, &request));
        CHECK(!request == reference_is_paused(tag));
    }
    close_socketpair_connection(conn, peer_fds);
}
