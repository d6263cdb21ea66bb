/* Group setup and GPU-aware data patterns for the GIN and CollNet tests. */
#include "group_fixture.h"

#include <dlfcn.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

struct group_plugin group_plugin;
struct group_member members[MAX_GROUP_RANKS];
int group_size;

/* The fake driver's soname is libcuda.so.1, so later dlopen calls for that name return it. */
void *use_fake_gpu(void) {
    void *driver = dlopen(get_build_path("fake-gpu.so"), RTLD_NOW);
    CHECK(driver && gpu_init());
    return driver;
}

void use_gpu(void) {
    if (access("/dev/nvidiactl", F_OK) || !gpu_init()) use_fake_gpu();
}

void open_group_plugin(const char *family, int version) {
    void *library = load_plugin(MIN(version, 12));
    CHECK_OK(init_plugin());
    CHECK(group_plugin_find(&group_plugin, library, family, version));
    CHECK_OK(group_plugin_init(&group_plugin, record_log_line));
}

void open_group(int rank_count) {
    group_size = rank_count;
    CHECK_OK(connect_group(members, rank_count, &group_plugin, (int[]){0, get_peer_device()}));
}

void open_group_and_kill_peer(const char *family, int version, void (*prepare)(int rank)) {
    int sockets[2];
    CHECK_OK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets));
    pid_t peer_pid = fork();
    CHECK(peer_pid >= 0);
    int rank = !peer_pid;
    close(sockets[!rank]);
    if (!peer_pid) alarm(100);

    open_group_plugin(family, version);
    group_size = 2;
    CHECK_OK(member_listen(&members[rank], &group_plugin, rank ? get_peer_device() : 0));
    CHECK(write(sockets[rank], members[rank].handle, NCCL_HANDLE_BYTES) == NCCL_HANDLE_BYTES);
    CHECK(read(sockets[rank], members[!rank].handle, NCCL_HANDLE_BYTES) == NCCL_HANDLE_BYTES);
    CHECK_OK(member_connect(members, 2, rank));
    prepare(rank);
    if (!peer_pid) {
        if (write(sockets[rank], "", 1) == 1) pause();
        _exit(1);
    }
    CHECK(read(sockets[rank], &(char){0}, 1) == 1);
    CHECK_OK(kill(peer_pid, SIGKILL));
    CHECK(waitpid(peer_pid, nullptr, 0) == peer_pid);
}

void write_pattern(char *data, size_t bytes, unsigned seed, int memory_kind) {
    char *copy = malloc(bytes + 1);
    fill_pattern(copy, bytes, seed);
    memory_copy(data, copy, bytes, memory_kind);
    free(copy);
}

static char *copy_to_host(const char *data, size_t bytes, int memory_kind) {
    char *copy = calloc(1, bytes + 1);
    memory_copy(copy, data, bytes, memory_kind);
    return copy;
}

bool contains_pattern(const char *data, size_t bytes, unsigned seed, int memory_kind) {
    char *copy = copy_to_host(data, bytes, memory_kind);
    bool matches = has_pattern(copy, bytes, seed);
    free(copy);
    return matches;
}

bool contains_zeros(const char *data, size_t bytes, int memory_kind) {
    char *copy = copy_to_host(data, bytes, memory_kind);
    bool matches = !memcmp(copy, copy + 1, bytes);
    free(copy);
    return matches;
}
