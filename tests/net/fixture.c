/* Plugin loading, connections, data patterns and transfers for the conformance suite. */
#include "fixture.h"

#include <dlfcn.h>
#include <libgen.h>
#include <pthread.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

struct net_plugin net_plugin;

/* Keeps traffic on the loopback interface, and suppresses the logs of expected failures. */
__attribute__((constructor)) static void set_environment(void) {
    setenv("NCCL_SOCKET_IFNAME", "lo", true);
    setenv("FERRY_DEBUG", "none", false);
    setenv("FERRY_TRANSPORT", "tcp", false);
}

static char log_buffers[2][8192];

const char *get_warning_log(void) {
    return log_buffers[0];
}

const char *get_info_log(void) {
    return log_buffers[1];
}

void record_log_line(int level, unsigned long subsystems, const char *file, int line,
                     const char *format, ...) {
    CHECK(subsystems && file && line >= 0);
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    char *text = log_buffers[level != NCCL_LEVEL_WARN];
    size_t used_bytes = strlen(text);
    va_list args;
    va_start(args, format);
    vsnprintf(text + used_bytes, sizeof *log_buffers - used_bytes, format, args);
    va_end(args);
    pthread_mutex_unlock(&lock);
}

void abort_test(void) {
    cr_assert_fail("%s", get_warning_log());
    abort();
}

void yield_or_time_out(int64_t deadline_ms, const char *condition, const char *file, int line) {
    if (get_time_ms() > deadline_ms) fail_check(condition, file, line);
    sched_yield();
}

bool is_verbs(void) {
    const char *transport = getenv("FERRY_TRANSPORT");
    return transport && !strcmp(transport, "verbs");
}

void require_verbs(void) {
    if (!is_verbs()) cr_skip_test("requires FERRY_TRANSPORT=verbs");
}

void require_tcp(void) {
    if (is_verbs()) cr_skip_test("requires FERRY_TRANSPORT=tcp");
}

static bool is_in_vm(void) {
    return !access("/run/softroce-job", F_OK);
}

void require_vm(void) {
    if (!is_in_vm()) cr_skip_test("reconfigures the network, so requires softroce-vm");
}

void run_command(const char *command) {
    cr_assert_eq(system(command), 0, "command '%s' failed", command);
}

void restore_network(void) {
    if (!is_in_vm()) return;
    run_command("for link in lo veth0 veth1; do"
                "    tc qdisc del dev $link root 2>/dev/null; ip link set $link up; "
                "done; "
                "ip address flush to 10.78.0.0/15; ip address flush to fd00::/8; "
                "until ! rdma link | grep -qv ACTIVE; do sleep 0.1; done");
}

int get_peer_device(void) {
    return is_verbs() && is_in_vm();
}

const char *get_build_path(const char *name) {
    static char path[4096];
    char program[2048] = "";
    cr_assert_gt(readlink("/proc/self/exe", program, sizeof program - 1), 0);
    snprintf(path, sizeof path, "%s/%s", dirname(program), name);
    return path;
}

void *load_plugin(int version) {
    void *library = dlopen(get_build_path("libnccl-net-ferry.so"), RTLD_NOW | RTLD_LOCAL);
    cr_assert_not_null(library, "%s", dlerror());
    cr_assert(plugin_find(&net_plugin, library, version));
    return library;
}

nccl_status init_plugin(void) {
    log_buffers[0][0] = log_buffers[1][0] = '\0';
    return plugin_init(&net_plugin, record_log_line);
}

void open_plugin(int version) {
    load_plugin(version);
    CHECK_OK(init_plugin());
}

void set_up_buffer(struct test_endpoint *endpoint, size_t bytes, int memory_kind) {
    endpoint->bytes = bytes;
    endpoint->memory = calloc(1, bytes);
    cr_assert_not_null(endpoint->memory);
    CHECK_OK(net_plugin.common->register_memory(endpoint->connection, endpoint->memory, bytes,
                                                memory_kind, &endpoint->region));
}

struct endpoint_pair open_pair_on_devices(int src_device, int dst_device, size_t bytes,
                                          int memory_kind) {
    struct endpoint_pair pair;
    CHECK_OK(plugin_connect_pair(&net_plugin, src_device, dst_device, &pair.sender.connection,
                                 &pair.receiver.connection));
    set_up_buffer(&pair.sender, bytes, memory_kind);
    set_up_buffer(&pair.receiver, bytes, memory_kind);
    return pair;
}

struct endpoint_pair open_pair(size_t bytes) {
    return open_pair_on_devices(0, get_peer_device(), bytes, NCCL_HOST_MEMORY);
}

/* In NCCL's order: deregister, free, close. */
static void close_endpoint(struct test_endpoint *endpoint,
                           nccl_status (*close_connection)(void *)) {
    CHECK_OK(net_plugin.common->deregister(endpoint->connection, endpoint->region));
    free(endpoint->memory);
    CHECK_OK(close_connection(endpoint->connection));
}

void close_sender(struct test_endpoint *endpoint) {
    close_endpoint(endpoint, net_plugin.common->close_sender);
}

void close_receiver(struct test_endpoint *endpoint) {
    close_endpoint(endpoint, net_plugin.common->close_receiver);
}

void close_pair(struct endpoint_pair *pair) {
    close_sender(&pair->sender);
    close_receiver(&pair->receiver);
}

/* The pattern repeats a pseudorandom block of prime length, so data at a wrong offset
 * mismatches. */
enum { PATTERN_BYTES = 65521 };

static const char *get_pattern_block(unsigned seed) {
    static char block[2 * PATTERN_BYTES];
    if (!block[0]) {
        unsigned state = 1;
        for (int i = 0; i < PATTERN_BYTES; i++)
            block[i] = block[i + PATTERN_BYTES] = (char)(1 + rand_r(&state) % 255);
    }
    return block + seed * 7919 % PATTERN_BYTES;
}

void fill_pattern(char *data, size_t bytes, unsigned seed) {
    for (size_t offset = 0; offset < bytes; offset += PATTERN_BYTES)
        memcpy(data + offset, get_pattern_block(seed), MIN(bytes - offset, PATTERN_BYTES));
}

bool has_pattern(const char *data, size_t bytes, unsigned seed) {
    for (size_t offset = 0; offset < bytes; offset += PATTERN_BYTES)
        if (memcmp(data + offset, get_pattern_block(seed), MIN(bytes - offset, PATTERN_BYTES)) != 0)
            return false;
    return true;
}

/* On entry, NCCL's request argument holds a stale request, or 1 if completion is optional. */
static void *const stale_request = (void *)1;

void *try_send(struct test_endpoint *endpoint, size_t offset, size_t bytes, int tag) {
    void *request = stale_request;
    CHECK_OK(plugin_send(&net_plugin, endpoint->connection, endpoint->memory + offset, bytes, tag,
                         endpoint->region, &request));
    CHECK(request != stale_request);
    return request;
}

void *try_receive(struct test_endpoint *endpoint, size_t offset, size_t bytes, int tag) {
    void *request = stale_request, *data = endpoint->memory + offset;
    CHECK_OK(plugin_receive(&net_plugin, endpoint->connection, 1, &data, &bytes, &tag,
                            &endpoint->region, &request));
    CHECK(request != stale_request);
    return request;
}

void *post_send(struct test_endpoint *endpoint, size_t offset, size_t bytes, int tag) {
    void *request = nullptr;
    POLL_UNTIL(request) request = try_send(endpoint, offset, bytes, tag);
    return request;
}

bool test_request(void **request, int *sizes) {
    int done = 0;
    if (*request) CHECK_OK(net_plugin.common->test(*request, &done, sizes));
    if (done) *request = nullptr;
    return !*request;
}

void wait_for_transfer(void *send, void *receive, int *size) {
    int sent_bytes = -1, received_bytes = -2;
    POLL_UNTIL(!send && !receive) {
        test_request(&send, &sent_bytes);
        test_request(&receive, &received_bytes);
    }
    CHECK(sent_bytes == received_bytes);
    if (size) *size = received_bytes;
}

nccl_status wait_for_error(void *request) {
    nccl_status status = NCCL_OK;
    POLL_UNTIL(status) {
        int done = 0;
        status = net_plugin.common->test(request, &done, nullptr);
        CHECK(!done);
    }
    return status;
}

void check_transfer(struct endpoint_pair *pair, size_t bytes, size_t capacity) {
    static unsigned seed;
    fill_pattern(pair->sender.memory, bytes, ++seed);
    size_t guard_bytes = MIN(pair->receiver.bytes - bytes, 256);
    memset(pair->receiver.memory + bytes, 0, guard_bytes);

    void *receive = try_receive(&pair->receiver, 0, capacity, 5);
    cr_assert_not_null(receive);
    void *send = post_send(&pair->sender, 0, bytes, 5);
    int size;
    wait_for_transfer(send, receive, &size);
    cr_assert_eq((size_t)size, bytes);
    cr_assert(has_pattern(pair->receiver.memory, bytes, seed),
              "data mismatch in a message of %zu bytes", bytes);
    for (size_t i = 0; i < guard_bytes; i++) CHECK(!pair->receiver.memory[bytes + i]);
}
