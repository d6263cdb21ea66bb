/* Shares memory among the ranks of a host.
 *
 * The memory has no name in any file system, so it is freed when the last process unmaps it.
 * Other processes of the same user receive a descriptor over an abstract Unix socket.
 * Threads share the mapping itself, which is reference-counted. */
#pragma once
#include <sys/queue.h>

#include "backend.h"

struct shared_mapping {
    struct mapping mapping;
    unmap_function *unmap;
    uint64_t key; /* argument of mapping_retain */
    int reference_count;
    LIST_ENTRY(shared_mapping) list_entry;
};

/* Takes ownership of `mapping`, even on failure. */
ferryResult_t mapping_register(unmap_function *unmap, struct mapping mapping, uint64_t key,
                               struct shared_mapping **shared);

/* The argument for a backend function that is to map `bytes`: at the addresses of `shared`, which
 * is released, or anywhere if it is nullptr. */
struct mapping prepare_mapping(const struct shared_mapping *shared, size_t bytes);

/* Stores that function's result in *shared, or registers it if *shared is nullptr. */
ferryResult_t mapping_update(unmap_function *unmap, struct mapping mapping, uint64_t key,
                             struct shared_mapping **shared);

int mapping_get_reference_count(const struct shared_mapping *shared);

/* Returns nullptr unless a mapping with this key is registered in this process. */
struct shared_mapping *mapping_retain(uint64_t key);

void mapping_release(struct shared_mapping *shared);

/* The address of a rank's Unix socket. Both fields are random. Any process on the host can see the
 * name, but only the group knows the secret. */
struct ipc_socket {
    uint64_t name, secret;
};

ferryResult_t ipc_listen(struct ipc_socket ipc_socket, int *listener);

/* The file descriptors that a rank sends to each local peer in another process. */
struct rank_descriptors {
    int region, liveness;
};

ferryResult_t ipc_send_descriptors(struct ipc_socket ipc_socket, int dst_rank, int src_rank,
                                   struct rank_descriptors descriptors);

/* Receives the next message from a rank of the group. Never blocks: it must already be queued. */
ferryResult_t ipc_receive_descriptors(int listener, struct ipc_socket ipc_socket, int *src_rank,
                                      struct rank_descriptors *descriptors);
