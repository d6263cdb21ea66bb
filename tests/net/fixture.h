/* Fixture of the conformance suite: loads the built library and calls it as NCCL does.
 * FERRY_TRANSPORT selects the transport under test. Each test runs in its own process. */
#pragma once
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "tests/perf/net_plugin.h"
#include "tests/support/assertions.h"
#include "tests/support/directory.h"
#include "util/clock.h"

#ifdef __SANITIZE_THREAD__
#include "criterion_shim.h"
#else
#include <criterion/criterion.h>
#endif

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)

/* Defines a test for each version of the net plugin interface; the body opens the plugin. The
 * variadic arguments are Criterion's test options. */
#define TEST_ALL_VERSIONS(name, ...)      \
    static void name(int version);        \
    TEST_VERSION(8, name, ##__VA_ARGS__)  \
    TEST_VERSION(10, name, ##__VA_ARGS__) \
    TEST_VERSION(11, name, ##__VA_ARGS__) \
    TEST_VERSION(12, name, ##__VA_ARGS__) \
    static void name(int version)

#define TEST_VERSION(version_number, name, ...)                    \
    Test(v##version_number, name, .timeout = 120, ##__VA_ARGS__) { \
        name(version_number);                                      \
    }

/* Repeats the following statement until `condition` holds; fails the test after 60 s. */
#define POLL_UNTIL(condition)                                        \
    for (int64_t deadline_ms_ = get_time_ms() + 60000; !(condition); \
         yield_or_time_out(deadline_ms_, #condition, __FILE__, __LINE__))
void yield_or_time_out(int64_t deadline_ms, const char *condition, const char *file, int line);

extern struct net_plugin net_plugin;

bool is_verbs(void);
void require_verbs(void);
void require_tcp(void);

/* Tests that reconfigure the network run only in the VM, with `restore_network` as their .fini. */
void require_vm(void);
void run_command(const char *command);
void restore_network(void);

/* Returns the path of `name` in the build directory; valid until the next call. */
const char *get_build_path(const char *name);

void *load_plugin(int version); /* returns the dlopen handle */
nccl_status init_plugin(void);
void open_plugin(int version); /* load_plugin, then init_plugin */

/* The logger passed to the plugin, and the text that it has recorded since init_plugin. */
nccl_logger record_log_line;
const char *get_warning_log(void);
const char *get_info_log(void);

/* Returns the device that device 0 sends to: 1 for verbs in the VM, whose two devices share a veth
 * pair, and otherwise 0. */
int get_peer_device(void);

/* One endpoint of a connection, with a buffer registered on it. */
struct test_endpoint {
    void *connection, *region;
    char *memory;
    size_t bytes;
};

struct endpoint_pair {
    struct test_endpoint sender, receiver;
};

void set_up_buffer(struct test_endpoint *endpoint, size_t bytes, int memory_kind);
struct endpoint_pair open_pair_on_devices(int src_device, int dst_device, size_t bytes,
                                          int memory_kind);
struct endpoint_pair open_pair(size_t bytes);
void close_sender(struct test_endpoint *endpoint);
void close_receiver(struct test_endpoint *endpoint);
void close_pair(struct endpoint_pair *pair);

void fill_pattern(char *data, size_t bytes, unsigned seed);
bool has_pattern(const char *data, size_t bytes, unsigned seed);

/* try_send and try_receive return nullptr if the plugin cannot accept the request yet; post_send
 * retries. */
void *try_send(struct test_endpoint *endpoint, size_t offset, size_t bytes, int tag);
void *try_receive(struct test_endpoint *endpoint, size_t offset, size_t bytes, int tag);
void *post_send(struct test_endpoint *endpoint, size_t offset, size_t bytes, int tag);

/* Tests `*request` and sets it to nullptr on completion. Returns whether it has completed. */
bool test_request(void **request, int *sizes);

/* Polls both requests to completion, and stores the received byte count in `size` if not null. */
void wait_for_transfer(void *send, void *receive, int *size);

/* Polls `request` until it fails, and returns the error. Completion fails the test. */
nccl_status wait_for_error(void *request);

/* Sends `bytes` into a receive of `capacity` bytes. Checks the data and the reported sizes, and
 * that the bytes after the message are unchanged. */
void check_transfer(struct endpoint_pair *pair, size_t bytes, size_t capacity);

/* Sends messages of random sizes with three tags, interleaving sender and receiver at random. */
void exchange_random_messages(struct endpoint_pair *pair, int messages_per_tag);
