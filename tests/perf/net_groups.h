/* Calls a GIN or CollNet plugin of any version as NCCL does, with all ranks in one process. Shared
 * by the benchmark and the conformance suite. */
#pragma once
#include "plugin/nccl/abi_collective.h"
#include "tests/support/threads.h"

enum { MAX_GROUP_RANKS = 16 };

struct group_plugin {
    bool is_gin;
    int version;
    union {
        const void *ops;
        const struct nccl_gin_v11 *gin_v11;
        const struct nccl_gin_v13 *gin_v13;
        const struct nccl_rma_v14 *rma_v14;
        const struct nccl_rma_v15 *rma_v15;
        const struct nccl_rma_v16 *rma_v16;
        const struct nccl_rma_v17 *rma_v17;
        const struct nccl_collnet_v8 *collnet_v8;
        const struct nccl_collnet_v10 *collnet; /* for functions common to all versions */
    };
    void *context;
    volatile uint32_t *abort_flag; /* passed to connect from version 17; may be null */
};

/* A function that has the same type in every GIN and RMA version, but not the same offset. */
#define GET_GIN_OP(plugin, name) \
    ((plugin)->version == 11 ? (plugin)->gin_v11->name : GET_RMA_OP(plugin, name))

/* The same from version 13. */
#define GET_RMA_OP(plugin, name)                         \
    ((plugin)->version == 13   ? (plugin)->gin_v13->name \
     : (plugin)->version == 14 ? (plugin)->rma_v14->name \
                               : GET_RMA_V15_OP(plugin, name))

/* The same from version 15. */
#define GET_RMA_V15_OP(plugin, name)                     \
    ((plugin)->version == 15   ? (plugin)->rma_v15->name \
     : (plugin)->version == 16 ? (plugin)->rma_v16->name \
                               : (plugin)->rma_v17->name)

/* `family` is "Gin", "Rma" or "CollNet". `version` 0 selects the newest. */
bool group_plugin_find(struct group_plugin *plugin, void *library, const char *family, int version);
nccl_status group_plugin_init(struct group_plugin *plugin, nccl_logger *logger);

/* One rank's state in a group. */
struct group_member {
    const struct group_plugin *plugin;
    void *listener, *group;
    void *queues; /* GIN only */
    char handle[NCCL_HANDLE_BYTES];
};

nccl_status member_listen(struct group_member *member, const struct group_plugin *plugin,
                          int device);

/* Blocks until all ranks have connected. Reads only the handles of the other members. */
nccl_status member_connect(struct group_member *members, int rank_count, int rank);
nccl_status member_close(struct group_member *member);

/* Connects all ranks. Even ranks use devices[0], and odd ranks devices[1]. */
nccl_status connect_group(struct group_member *members, int rank_count,
                          const struct group_plugin *plugin, const int devices[2]);

/* GIN */

struct gin_memory {
    void *base;
    size_t bytes;
    int kind;
    uint64_t flags;
    void *window;
    nccl_status status;
};

/* One rank's part of a collective registration. */
nccl_status gin_register_window(const struct group_member *member, struct gin_memory *memory);

/* Registers memories[rank] on each rank, collectively. */
nccl_status gin_register_windows(struct group_member *members, int rank_count,
                                 struct gin_memory *memories);

/* The put carries a signal if `operation` is nonzero. */
struct gin_put {
    uint32_t rank, operation;
    size_t bytes;
    void *source, *target, *signals;
    uint64_t source_offset, target_offset, signal_offset, addend;
};

nccl_status gin_put(const struct group_member *member, const struct gin_put *put, void **request);

/* Reads from `get->source` on `get->rank` into the local `get->target`. From version 13. */
nccl_status gin_get(const struct group_member *member, const struct gin_put *get, void **request);
nccl_status gin_test(const struct group_member *member, void *request, int *done);

/* Calls progress as many times as one iteration of NCCL's proxy does for `rank_count` ranks. */
nccl_status gin_progress(const struct group_member *member, int rank_count);

/* CollNet */

enum collnet_kind { COLLNET_ALL_REDUCE, COLLNET_ALL_GATHER, COLLNET_REDUCE_SCATTER };

struct collnet_call {
    enum collnet_kind kind;
    int type, operation;
    size_t count;                     /* allreduce only */
    size_t rank_bytes, offset, bytes; /* allgather and reduce-scatter only */
    void *input, *output, *input_region, *output_region;
};

nccl_status collnet_start(const struct group_member *member, const struct collnet_call *call,
                          void **request);
