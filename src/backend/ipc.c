/* Reference-counted mappings for threads, and SCM_RIGHTS descriptor passing for processes. */
#include "ipc.h"

#include <errno.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "util/log.h"

static pthread_mutex_t mappings_lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, shared_mapping) mappings = LIST_HEAD_INITIALIZER(mappings);

ferryResult_t mapping_register(unmap_function *unmap, struct mapping mapping, uint64_t key,
                               struct shared_mapping **shared) {
    if (!(*shared = malloc(sizeof **shared))) {
        unmap(&mapping);
        return FAIL(ferryOutOfMemory,
                    "cannot allocate %zu bytes of host memory for a shared mapping",
                    sizeof **shared);
    }
    **shared = (struct shared_mapping){
        .mapping = mapping, .unmap = unmap, .key = key, .reference_count = 1};
    pthread_mutex_lock(&mappings_lock);
    LIST_INSERT_HEAD(&mappings, *shared, list_entry);
    pthread_mutex_unlock(&mappings_lock);
    return ferrySuccess;
}

struct mapping prepare_mapping(const struct shared_mapping *shared, size_t bytes) {
    return shared ? shared->mapping : (struct mapping){.bytes = bytes};
}

ferryResult_t mapping_update(unmap_function *unmap, struct mapping mapping, uint64_t key,
                             struct shared_mapping **shared) {
    if (!*shared) return mapping_register(unmap, mapping, key, shared);
    (*shared)->mapping = mapping;
    return ferrySuccess;
}

int mapping_get_reference_count(const struct shared_mapping *shared) {
    pthread_mutex_lock(&mappings_lock);
    int reference_count = shared->reference_count;
    pthread_mutex_unlock(&mappings_lock);
    return reference_count;
}

struct shared_mapping *mapping_retain(uint64_t key) {
    pthread_mutex_lock(&mappings_lock);
    struct shared_mapping *shared = LIST_FIRST(&mappings);
    while (shared && shared->key != key) shared = LIST_NEXT(shared, list_entry);
    if (shared) shared->reference_count++;
    pthread_mutex_unlock(&mappings_lock);
    return shared;
}

void mapping_release(struct shared_mapping *shared) {
    if (!shared) return;
    pthread_mutex_lock(&mappings_lock);
    bool is_last_reference = !--shared->reference_count;
    if (is_last_reference) LIST_REMOVE(shared, list_entry);
    pthread_mutex_unlock(&mappings_lock);
    if (!is_last_reference) return;
    shared->unmap(&shared->mapping);
    free(shared);
}

static struct sockaddr_un get_socket_address(struct ipc_socket ipc_socket) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "ferry-%016" PRIx64,
             ipc_socket.name);
    return address;
}

static int open_socket(void) {
    return socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

static bool is_same_user(int connection) {
    struct ucred peer;
    socklen_t size = sizeof peer;
    if (getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &size)) return false;
    errno = EACCES;
    return peer.uid == geteuid();
}

ferryResult_t ipc_listen(struct ipc_socket ipc_socket, int *listener) {
    struct sockaddr_un address = get_socket_address(ipc_socket);
    *listener = open_socket();
    if (*listener >= 0 && !bind(*listener, (struct sockaddr *)&address, sizeof address) &&
        !listen(*listener, SOMAXCONN))
        return ferrySuccess;
    return FAIL(ferrySystemError, "cannot listen on a Unix socket: %m");
}

/* An SCM_RIGHTS message that carries a rank's descriptors. */
struct fd_message {
    struct {
        uint64_t secret, rank;
    } payload;
    struct iovec data;
    alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(struct rank_descriptors))];
    struct msghdr header;
};

static void init_fd_message(struct fd_message *message) {
    message->data = (struct iovec){&message->payload, sizeof message->payload};
    message->header = (struct msghdr){.msg_iov = &message->data,
                                      .msg_iovlen = 1,
                                      .msg_control = message->control,
                                      .msg_controllen = sizeof message->control};
}

/* Never blocks: the listen backlog queues the connection, and its socket buffer the message. */
ferryResult_t ipc_send_descriptors(struct ipc_socket ipc_socket, int dst_rank, int src_rank,
                                   struct rank_descriptors descriptors) {
    struct fd_message message = {.payload = {ipc_socket.secret, src_rank}};
    init_fd_message(&message);
    struct cmsghdr *rights = (struct cmsghdr *)message.control;
    *rights = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof descriptors),
                               .cmsg_level = SOL_SOCKET,
                               .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(rights), &descriptors, sizeof descriptors);

    struct sockaddr_un address = get_socket_address(ipc_socket);
    ferryResult_t result = ferrySuccess;
    int connection = open_socket();
    if (connection < 0 || connect(connection, (struct sockaddr *)&address, sizeof address) ||
        !is_same_user(connection) || sendmsg(connection, &message.header, MSG_NOSIGNAL) < 0)
        result =
            FAIL(ferrySystemError,
                 "cannot share memory with rank %d: %m; a node's ranks must have the same user and "
                 "network namespace",
                 dst_rank);
    if (connection >= 0) close(connection);
    return result;
}

/* Returns 0, an errno, or EAGAIN for a connection that is not from the group. */
static int receive_fd_message(int connection, struct ipc_socket ipc_socket, int *src_rank,
                              struct rank_descriptors *descriptors) {
    struct fd_message message = {};
    init_fd_message(&message);
    if (!is_same_user(connection)) return EAGAIN;
    if (recvmsg(connection, &message.header, MSG_CMSG_CLOEXEC) < 0) return errno;
    struct cmsghdr *rights = CMSG_FIRSTHDR(&message.header);
    bool is_from_group =
        message.payload.secret == ipc_socket.secret && message.payload.rank < MAX_RANKS;
    *src_rank = message.payload.rank;
    /* The kernel drops descriptors that would exceed this process's RLIMIT_NOFILE. */
    *descriptors = (struct rank_descriptors){-1, -1};
    if (rights && rights->cmsg_type == SCM_RIGHTS)
        memcpy(descriptors, CMSG_DATA(rights),
               min_u32(rights->cmsg_len - CMSG_LEN(0), sizeof *descriptors));
    if (is_from_group && descriptors->liveness >= 0) return 0;
    if (descriptors->region >= 0) close(descriptors->region);
    if (descriptors->liveness >= 0) close(descriptors->liveness);
    return is_from_group ? EMFILE : EAGAIN;
}

ferryResult_t ipc_receive_descriptors(int listener, struct ipc_socket ipc_socket, int *src_rank,
                                      struct rank_descriptors *descriptors) {
    int error = EAGAIN;
    for (int attempt = 0; error == EAGAIN && attempt <= SOMAXCONN; attempt++) {
        int connection = accept4(listener, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
        error = connection < 0 ? errno
                               : receive_fd_message(connection, ipc_socket, src_rank, descriptors);
        if (connection < 0) break;
        close(connection);
    }
    return error ? FAIL(ferrySystemError, "cannot receive a peer's memory descriptor: %s",
                        strerror(error))
                 : ferrySuccess;
}
