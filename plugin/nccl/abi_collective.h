/* The ABI of NCCL's CollNet, GIN and RMA plugin interfaces; see abi.h. */
#pragma once
#include "abi.h"

/* CollNet. `type` is an ncclDataType_t, and `operation` is an ncclRedOp_t. */

struct nccl_sge_v8 {
    void *region, *data;
    uint32_t bytes;
};

struct nccl_sge_v10 {
    void *region, *data;
    size_t bytes;
};

/* Allgather and reduce-scatter cover [offset, offset + bytes) of an array that has `rank_bytes` for
 * each rank. */
#define NCCL_COLLNET_OPS(count_type, part_type)                                                   \
    nccl_status (*connect)(void *handles[], int rank_count, int rank, void *listener,             \
                           void **group);                                                         \
    nccl_status (*can_reduce)(int type, int operation, int *is_supported);                        \
    nccl_status (*register_memory)(void *group, void *data, size_t bytes, int memory_type,        \
                                   void **region);                                                \
    nccl_status (*register_dma_buf)(void *group, void *data, size_t bytes, int memory_type,       \
                                    uint64_t offset, int fd, void **region);                      \
    nccl_status (*deregister)(void *group, void *region);                                         \
    nccl_status (*all_reduce)(void *group, void *input, void *output, count_type count, int type, \
                              int operation, void *input_region, void *output_region,             \
                              void **request);                                                    \
    nccl_status (*all_gather)(void *group, void *input, int sge_count, struct part_type *outputs, \
                              size_t rank_bytes, size_t offset, size_t bytes, void *input_region, \
                              void **request);                                                    \
    nccl_status (*reduce_scatter)(void *group, int sge_count, struct part_type *inputs,           \
                                  void *output, size_t rank_bytes, size_t offset, size_t bytes,   \
                                  int type, int operation, void *output_region, void **request);  \
    nccl_status (*flush)(void *group, void *data, int bytes, void *region, void **request);       \
    nccl_status (*test)(void *request, int *done, int *bytes);                                    \
    nccl_status (*close_group)(void *group);                                                      \
    nccl_status (*close_listener)(void *listener)

#define NCCL_SETUP_OPS_V8(properties_type)                                         \
    const char *name;                                                              \
    nccl_status (*init)(nccl_logger * logger);                                     \
    nccl_status (*devices)(int *count);                                            \
    nccl_status (*get_properties)(int device, struct properties_type *properties); \
    nccl_status (*listen)(int device, void *handle, void **listener)

#define NCCL_SETUP_OPS_V11(properties_type)                                          \
    const char *name;                                                                \
    nccl_status (*init)(void **context, uint64_t communicator, nccl_logger *logger); \
    nccl_status (*devices)(int *count);                                              \
    nccl_status (*get_properties)(int device, struct properties_type *properties);   \
    nccl_status (*listen)(void *context, int device, void *handle, void **listener)

/* NCCL loads the CollNet version that matches the net interface's version. */
struct nccl_collnet_v8 {
    NCCL_SETUP_OPS_V8(nccl_properties_v8);
    NCCL_COLLNET_OPS(int, nccl_sge_v8);
};

struct nccl_collnet_v10 {
    NCCL_SETUP_OPS_V8(nccl_properties_v10);
    NCCL_COLLNET_OPS(size_t, nccl_sge_v10);
    nccl_status (*make_vdevice)(int *device, struct nccl_vdevice_props_v10 *vdevice_props);
};

struct nccl_collnet_v11 {
    NCCL_SETUP_OPS_V11(nccl_properties_v11);
    NCCL_COLLNET_OPS(size_t, nccl_sge_v10);
    nccl_status (*make_vdevice)(int *device, struct nccl_vdevice_props_v10 *vdevice_props);
    nccl_status (*finalize)(void *context);
};

struct nccl_collnet_v12 {
    NCCL_SETUP_OPS_V11(nccl_properties_v12);
    NCCL_COLLNET_OPS(size_t, nccl_sge_v10);
    nccl_status (*make_vdevice)(int *device, struct nccl_vdevice_props_v12 *vdevice_props);
    nccl_status (*finalize)(void *context);
};

/* GIN in proxy mode: NCCL's proxy thread issues the operations that a kernel requests. */

enum { NCCL_NET_DEVICE_GIN_PROXY = 2 };
enum { NCCL_WINDOW_IS_ORDERED = 1 };
enum { NCCL_SIGNAL_INCREMENT = 1, NCCL_SIGNAL_ADD = 2 };

#define NCCL_GIN_CLOSE_OPS                                \
    nccl_status (*deregister)(void *group, void *window); \
    nccl_status (*destroy_context)(void *gin_context);    \
    nccl_status (*close_group)(void *group);              \
    nccl_status (*close_listener)(void *listener)

/* NCCL keeps `window` on the host and passes `device_window` to kernels, but then uses the two
 * interchangeably. */
#define NCCL_GIN_MEMORY_AND_CLOSE_OPS                                                       \
    nccl_status (*register_memory)(void *group, void *data, size_t bytes, int memory_type,  \
                                   uint64_t flags, void **window, void **device_window);    \
    nccl_status (*register_dma_buf)(void *group, void *data, size_t bytes, int memory_type, \
                                    uint64_t offset, int fd, uint64_t flags, void **window, \
                                    void **device_window);                                  \
    NCCL_GIN_CLOSE_OPS

#define NCCL_GIN_CONNECT_OP                                                          \
    nccl_status (*connect)(void *context, void *handles[], int rank_count, int rank, \
                           void *listener, void **group)

#define NCCL_PUT_ARGUMENTS                                                                    \
    uint64_t source_offset, void *source, size_t bytes, uint64_t target_offset, void *target, \
        uint32_t rank
#define NCCL_SIGNAL_ARGUMENTS \
    uint64_t signal_offset, void *signals, uint64_t addend, uint32_t operation

#define NCCL_GIN_PROGRESS_OPS                                   \
    nccl_status (*test)(void *group, void *request, int *done); \
    nccl_status (*progress)(void *gin_context);                 \
    nccl_status (*has_failed)(void *gin_context, bool *failed); \
    nccl_status (*finalize)(void *context)

/* NCCL 2.28.7 to 2.29.7. In proxy mode NCCL creates no GIN context, and passes the group
 * instead. */
struct nccl_gin_v11 {
    NCCL_SETUP_OPS_V11(nccl_properties_v11);
    NCCL_GIN_CONNECT_OP;
    void *create_context;
    NCCL_GIN_MEMORY_AND_CLOSE_OPS;
    nccl_status (*put)(void *group, NCCL_PUT_ARGUMENTS, void **request);
    nccl_status (*put_signal)(void *group, NCCL_PUT_ARGUMENTS, NCCL_SIGNAL_ARGUMENTS,
                              void **request);
    NCCL_GIN_PROGRESS_OPS;
};

struct nccl_gin_config {
    int signal_count, counter_count, context_count, queue_depth, traffic_class;
};

/* NCCL 2.30 and later, as both the GIN and the RMA interface. Later GIN versions have no puts: they
 * are for NICs that kernels drive, and NCCL runs its own proxy over the RMA interface. */
struct nccl_gin_v13 {
    NCCL_SETUP_OPS_V11(nccl_properties_v12);
    NCCL_GIN_CONNECT_OP;
    nccl_status (*create_context)(void *group, struct nccl_gin_config *config, void **gin_context,
                                  void **device_handle);
    NCCL_GIN_MEMORY_AND_CLOSE_OPS;
    nccl_status (*put)(void *gin_context, int context_index, NCCL_PUT_ARGUMENTS, void **request);
    nccl_status (*put_signal)(void *gin_context, int context_index, NCCL_PUT_ARGUMENTS,
                              NCCL_SIGNAL_ARGUMENTS, void **request);
    nccl_status (*get)(void *gin_context, int context_index, NCCL_PUT_ARGUMENTS, void **request);
    nccl_status (*flush)(void *gin_context, int context_index, void *window, uint32_t rank,
                         void **request);
    NCCL_GIN_PROGRESS_OPS;
};

/* RMA from version 14, which has no device handles. A weak signal may pass earlier puts. */

#define NCCL_RMA_MEMORY_AND_CLOSE_OPS                                                        \
    nccl_status (*create_context)(void *group, void *config, void **rma_context);            \
    nccl_status (*register_memory)(void *group, void *data, size_t bytes, int memory_type,   \
                                   uint64_t flags, void **window);                           \
    nccl_status (*register_dma_buf)(void *group, void *data, size_t bytes, int memory_type,  \
                                    uint64_t offset, int fd, uint64_t flags, void **window); \
    NCCL_GIN_CLOSE_OPS

/* The variadic arguments are the parameters that follow the operands. */
#define NCCL_RMA_TRANSFER_OPS(...)                                                             \
    nccl_status (*put)(void *rma_context, int context_index, NCCL_PUT_ARGUMENTS, __VA_ARGS__); \
    nccl_status (*put_signal)(void *rma_context, int context_index, NCCL_PUT_ARGUMENTS,        \
                              NCCL_SIGNAL_ARGUMENTS, bool is_strong, __VA_ARGS__);             \
    nccl_status (*get)(void *rma_context, int context_index, NCCL_PUT_ARGUMENTS, __VA_ARGS__); \
    nccl_status (*flush)(void *rma_context, int context_index, void *window, uint32_t rank,    \
                         void **request);                                                      \
    NCCL_GIN_PROGRESS_OPS

/* A hint in `options`: more operations follow at once. */
enum { NCCL_RMA_AGGREGATE = 1 };

struct nccl_rma_properties {
    bool any_signal_flushes_all_puts; /* including those of other peers */
};

#define NCCL_RMA_SETUP_OPS_V16                                                              \
    const char *name;                                                                       \
    nccl_status (*init)(void **context, uint64_t communicator, nccl_logger *logger);        \
    nccl_status (*devices)(int *count);                                                     \
    nccl_status (*get_rma_properties)(void *group, struct nccl_rma_properties *properties); \
    nccl_status (*get_properties)(int device, struct nccl_properties_v12 *properties);      \
    nccl_status (*listen)(void *context, int device, void *handle, void **listener)

/* NCCL 2.30.7. */
struct nccl_rma_v14 {
    NCCL_SETUP_OPS_V11(nccl_properties_v12);
    NCCL_GIN_CONNECT_OP;
    NCCL_RMA_MEMORY_AND_CLOSE_OPS;
    NCCL_RMA_TRANSFER_OPS(void **request);
};

/* NCCL 2.31. */
struct nccl_rma_v15 {
    NCCL_SETUP_OPS_V11(nccl_properties_v12);
    NCCL_GIN_CONNECT_OP;
    NCCL_RMA_MEMORY_AND_CLOSE_OPS;
    NCCL_RMA_TRANSFER_OPS(uint32_t options, void **request);
};

/* NCCL 2.32.3. */
struct nccl_rma_v16 {
    NCCL_RMA_SETUP_OPS_V16;
    NCCL_GIN_CONNECT_OP;
    NCCL_RMA_MEMORY_AND_CLOSE_OPS;
    NCCL_RMA_TRANSFER_OPS(uint32_t options, void **request);
};

/* NCCL 2.32.7. ncclCommAbort sets `*abort_flag`. */
struct nccl_rma_v17 {
    NCCL_RMA_SETUP_OPS_V16;
    nccl_status (*connect)(void *context, void *handles[], int rank_count, int rank, void *listener,
                           void **group, volatile uint32_t *abort_flag);
    NCCL_RMA_MEMORY_AND_CLOSE_OPS;
    NCCL_RMA_TRANSFER_OPS(uint32_t options, void **request);
};

static_assert(sizeof(struct nccl_rma_v14) == 168 && sizeof(struct nccl_rma_v15) == 168 &&
                  sizeof(struct nccl_rma_v16) == 176 && sizeof(struct nccl_rma_v17) == 176,
              "RMA");
static_assert(sizeof(struct nccl_collnet_v8) == 136 && sizeof(struct nccl_collnet_v10) == 144 &&
                  sizeof(struct nccl_collnet_v11) == 152 && sizeof(struct nccl_collnet_v12) == 152,
              "CollNet");
static_assert(sizeof(struct nccl_gin_v11) == 152 && sizeof(struct nccl_gin_v13) == 168, "GIN");
