/* Fuzzes a TCP target with put frames. They must change exactly the bytes that their keys allow,
 * and the first put outside those must fail the connection. */
#include "fuzz.h"

enum { WINDOW_COUNT = 4 };

static const struct net_memory window_configs[WINDOW_COUNT] = {
    {.bytes = 40000, .access = NET_TARGET},
    {.bytes = 64, .access = NET_SIGNAL_TARGET},
    {.bytes = 64, .access = NET_ORDERED_TARGET},
    {.bytes = 64, .access = NET_SOURCE_ONLY}};

static struct net_window windows[WINDOW_COUNT];
static uint8_t *expected[WINDOW_COUNT];
static struct byte_stream stream;

static void add_put(struct fuzz_input *input) {
    uint8_t choice = consume_byte(input), offset_selector = consume_byte(input),
            size = consume_byte(input);
    const struct net_window *data = &windows[choice % 4], *signal = &windows[(choice / 4 + 1) % 4];
    uint64_t offset = data->bytes * (offset_selector % 17) / 16;
    struct put_header put = {.signal = choice / 16 % 4};
    put.address = consume_value_near(input, data->address + offset);
    put.bytes = consume_value_near(input, size < 224 ? size % 65 : data->bytes - offset);
    put.key = consume_value_near(input, data->key);
    if (put.signal) {
        put.signal_address =
            consume_value_near(input, signal->address + offset_selector / 17 % 9 * 8);
        put.signal_key = consume_value_near(input, signal->key);
        put.signal_value = consume_value_near(input, 1);
    }
    stream_append(&stream, &put, sizeof put);
    stream_append_filler(&stream, consume_value_near(input, put.bytes));
}

/* Returns the address in `expected` that the write targets, or nullptr if it is not permitted. */
static uint8_t *find_expected_address(uint32_t key, uint64_t address, uint32_t bytes,
                                      bool is_signal) {
    for (int i = 0; i < WINDOW_COUNT; i++) {
        const struct net_window *window = &windows[i];
        bool is_permitted = is_signal ? window->access == NET_SIGNAL_TARGET && address % 8 == 0
                                      : window->access != NET_SOURCE_ONLY;
        if (is_permitted && key == window->key && address >= window->address &&
            (__uint128_t)address + bytes <= window->address + window->bytes)
            return expected[i] + (address - window->address);
    }
    return nullptr;
}

/* Returns whether every put was allowed. */
static bool reference_apply_puts(void) {
    struct put_header put;
    for (size_t offset = 0; offset + sizeof put <= stream.length; offset += put.bytes) {
        memcpy(&put, stream.data + offset, sizeof put);
        offset += sizeof put;
        uint8_t *data = find_expected_address(put.key, put.address, put.bytes, false);
        uint64_t *word =
            (uint64_t *)find_expected_address(put.signal_key, put.signal_address, 8, true);
        if ((put.bytes && !data) || (put.signal && !word) || put.signal > NET_SIGNAL_ADD)
            return false;
        if (put.bytes) memcpy(data, stream.data + offset, MIN(put.bytes, stream.length - offset));
        if (put.signal && offset + put.bytes <= stream.length)
            *word = put.signal_value + (put.signal == NET_SIGNAL_ADD ? *word : 0);
    }
    return true;
}

/* Returns the connection's error, if any. */
static ferryResult_t poll_for_error(struct net_poller *poller) {
    struct net_completion completion = {};
    CHECK_OK(net_poll(poller, &completion, 1, &(int){0}));
    return completion.result;
}

void run_fuzz_target(struct fuzz_input *input) {
    struct memory_region *regions[WINDOW_COUNT];
    for (int i = 0; i < WINDOW_COUNT; i++) {
        struct net_memory memory = window_configs[i];
        memory.base = calloc(1, memory.bytes);
        expected[i] = calloc(1, memory.bytes);
        CHECK_OK(net_register_memory(get_loopback_nic(), &memory, &regions[i]));
        windows[i] = net_get_window(regions[i]);
    }
    stream.length = stream.sent_bytes = 0;
    for (int put_count = consume_byte(input) % 32; put_count; put_count--) add_put(input);

    struct net_poller *poller;
    int peer_fds[2];
    CHECK_OK(net_poller_open(get_loopback_nic(), &poller));
    struct net_connection *conn = open_socketpair_connection(poller, 1, false, peer_fds);
    ferryResult_t result = ferrySuccess;
    while (!result && stream_send(&stream, peer_fds[1], consume_burst_size(input)))
        result = poll_for_error(poller);
    shutdown(peer_fds[1], SHUT_WR);
    while (!result) result = poll_for_error(poller);

    CHECK(result == ferryRemoteError);
    CHECK(strstr(ferryGetLastError(), reference_apply_puts() ? "it closed" : "broke the protocol"));
    close_socketpair_connection(conn, peer_fds);
    net_poller_close(poller);
    for (int i = 0; i < WINDOW_COUNT; i++) {
        CHECK(!memcmp((void *)windows[i].address, expected[i], windows[i].bytes));
        net_deregister_memory(regions[i]);
        free((void *)windows[i].address);
        free(expected[i]);
    }
}
