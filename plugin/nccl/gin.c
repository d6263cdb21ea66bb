/* NCCL's GIN and RMA interfaces, in proxy mode. */
#include <stdlib.h>

#include "mesh_setup.h"
#include "rma/rma.h"
#include "util/check.h"

/* All GIN contexts of a group share its connections, so the group is also their handle. */
struct gin_group {
    struct gin_group *self; /* see has_failed */
    struct rma *rma;
    int rank_count;
    unsigned progress_call_count;
};

static struct rma *get_rma(void *group) {
    return ((struct gin_group *)group)->rma;
}

/* If the plugin reports no devices, NCCL 2.29.7 and later use their built-in GIN. They do not fuse
 * GIN devices. */
static int count_enabled_devices(const struct transport *transport) {
    int64_t type = transport->nccl_values[GIN_TYPE];
    return type < 0 || type == NCCL_NET_DEVICE_GIN_PROXY
               ? transport_get_physical_nic_count(transport)
               : 0;
}

static nccl_status get_device_count(int *count) {
    return query_device_count(count_enabled_devices, count);
}

static nccl_status listen_for_ranks(void *context, int device, void *handle, void **listener) {
    return mesh_setup_listen(context, device, rma_get_capabilities, handle, listener);
}

static nccl_status connect_ranks_v17(void *, void *handles[], int rank_count, int rank,
                                     void *listener, void **group_out,
                                     volatile uint32_t *abort_flag) {
    *group_out = nullptr;
    struct gin_group *group = malloc(sizeof *group);
    if (!group) return to_nccl_status(OUT_OF_MEMORY());
    *group = (struct gin_group){.self = group, .rank_count = rank_count};
    struct mesh *mesh;
    ferryResult_t result =
        mesh_setup_connect(listener, handles, rank_count, rank, abort_flag, &mesh);
    if (result == ferrySuccess) result = rma_open(mesh, &group->rma);
    if (result == ferrySuccess)
        *group_out = group;
    else
        free(group);
    return to_nccl_status(result);
}

static nccl_status connect_ranks(void *context, void *handles[], int rank_count, int rank,
                                 void *listener, void **group_out) {
    return connect_ranks_v17(context, handles, rank_count, rank, listener, group_out, nullptr);
}

static nccl_status close_group(void *group) {
    if (group) rma_close(get_rma(group));
    free(group);
    return NCCL_OK;
}

static nccl_status register_dma_buf(void *group, void *data, size_t bytes, int memory_type,
                                    uint64_t offset, int fd, uint64_t flags, void **window,
                                    void **device_window) {
    struct net_memory memory = describe_memory(data, bytes, memory_type, offset, fd);
    memory.access = flags & NCCL_WINDOW_IS_ORDERED ? NET_SIGNAL_TARGET : NET_TARGET;
    struct rma_window *registered = nullptr;
    ferryResult_t result = rma_register_window(get_rma(group), &memory, &registered);
    *window = *device_window = registered;
    return to_nccl_status(result);
}

static nccl_status register_memory(void *group, void *data, size_t bytes, int memory_type,
                                   uint64_t flags, void **window, void **device_window) {
    return register_dma_buf(group, data, bytes, memory_type, 0, -1, flags, window, device_window);
}

static nccl_status deregister_memory(void *group, void *window) {
    if (window) rma_deregister_window(get_rma(group), window);
    return NCCL_OK;
}

static nccl_status start_transfer(void *group, const struct rma_transfer *transfer,
                                  void **request) {
    struct rma_request *new_request;
    ferryResult_t result = rma_start_transfer(get_rma(group), transfer, &new_request);
    *request = new_request;
    return to_nccl_status(result);
}

#define PUT_FIELDS                                                  \
    .rank = rank, .bytes = bytes, .local = {source, source_offset}, \
    .remote = {target, target_offset}

static nccl_status put_v11(void *group, NCCL_PUT_ARGUMENTS, void **request) {
    return start_transfer(group, &(struct rma_transfer){PUT_FIELDS}, request);
}

static nccl_status put_signal_v11(void *group, NCCL_PUT_ARGUMENTS, NCCL_SIGNAL_ARGUMENTS,
                                  void **request) {
    *request = nullptr;
    if (operation != NCCL_SIGNAL_INCREMENT && operation != NCCL_SIGNAL_ADD)
        return to_nccl_status(FAIL(ferryInvalidArgument,
                                   "signalOp=%u is invalid; it must be 1 (increment) or 2 (add)",
                                   operation));
    struct rma_transfer put = {PUT_FIELDS, .has_signal = true, .signal = {signals, signal_offset},
                               .addend = operation == NCCL_SIGNAL_ADD ? addend : 1};
    return start_transfer(group, &put, request);
}

/* Up to 2.29.7, NCCL sees only the error that a put itself returns. Reporting a failed request as
 * done lets the kernel proceed to its next put. */
static nccl_status test_request(void *group, void *request, int *done) {
    if (!request) return to_nccl_status(check_not_null("request", request));
    bool is_done;
    ferryResult_t result = rma_test_request(get_rma(group), request, &is_done);
    *done = is_done;
    return to_nccl_status(result);
}

/* NCCL 2.30.3 and 2.30.4 pass an internal struct, whose first member is also the group. */
static nccl_status has_failed(void *gin_context, bool *failed) {
    *failed = rma_get_error(get_rma(*(void **)gin_context)) != ferrySuccess;
    return NCCL_OK;
}

#define COMMON_OPS                                                                           \
    .name = "ferry", .init = mesh_setup_init, .devices = get_device_count,                   \
    .listen = listen_for_ranks, .deregister = deregister_memory, .close_group = close_group, \
    .close_listener = close_listener, .test = test_request, .has_failed = has_failed,        \
    .finalize = mesh_setup_finalize

#define GIN_OPS                                                               \
    COMMON_OPS, .connect = connect_ranks, .register_memory = register_memory, \
        .register_dma_buf = register_dma_buf

/* Version 11 */

static nccl_status get_gin_properties_v11(int device, struct nccl_properties_v11 *properties) {
    nccl_status status = get_properties_v11(device, properties);
    properties->net_device_type = NCCL_NET_DEVICE_GIN_PROXY;
    return status;
}

/* NCCL calls this once for each rank's queue. One progress pass serves all ranks and batches their
 * puts. */
static nccl_status progress_v11(void *handle) {
    struct gin_group *group = handle;
    if (++group->progress_call_count % group->rank_count == 0) rma_progress(group->rma);
    return NCCL_OK;
}

const struct nccl_gin_v11 ncclGinPlugin_v11 = {
    GIN_OPS,
    .get_properties = get_gin_properties_v11,
    .put = put_v11,
    .put_signal = put_signal_v11,
    .progress = progress_v11,
};

/* Version 13 */

static nccl_status get_gin_properties_v13(int device, struct nccl_properties_v12 *properties) {
    nccl_status status = get_properties_v12(device, properties);
    properties->net_device_type = NCCL_NET_DEVICE_GIN_PROXY;
    return status;
}

/* The RMA proxy of NCCL 2.30.3 and 2.30.4 never calls progress, which a target on the staged path
 * needs. */
static nccl_status create_gin_context(void *group, struct nccl_gin_config *, void **gin_context,
                                      void **) {
    *gin_context = group;
    return to_nccl_status(rma_start_progress_thread(get_rma(group)));
}

static nccl_status destroy_gin_context(void *gin_context) {
    if (gin_context) rma_quiesce(get_rma(gin_context));
    return NCCL_OK;
}

#define PUT_OPERANDS source_offset, source, bytes, target_offset, target, rank
#define SIGNAL_OPERANDS signal_offset, signals, addend, operation

static nccl_status put_v13(void *gin_context, int, NCCL_PUT_ARGUMENTS, void **request) {
    return put_v11(gin_context, PUT_OPERANDS, request);
}

static nccl_status put_signal_v13(void *gin_context, int, NCCL_PUT_ARGUMENTS, NCCL_SIGNAL_ARGUMENTS,
                                  void **request) {
    return put_signal_v11(gin_context, PUT_OPERANDS, SIGNAL_OPERANDS, request);
}

static nccl_status start_get(void *gin_context, int, NCCL_PUT_ARGUMENTS, void **request) {
    struct rma_transfer transfer = {.rank = rank,
                                    .is_get = true,
                                    .bytes = bytes,
                                    .local = {target, target_offset},
                                    .remote = {source, source_offset}};
    return start_transfer(gin_context, &transfer, request);
}

static nccl_status flush_gets(void *gin_context, int, void *window, uint32_t, void **request) {
    struct rma_request *new_request;
    ferryResult_t result = rma_flush(get_rma(gin_context), window, &new_request);
    *request = new_request;
    return to_nccl_status(result);
}

static nccl_status progress_v13(void *gin_context) {
    rma_progress(get_rma(gin_context));
    return NCCL_OK;
}

#define OPS_V13                                                                               \
    GIN_OPS, .get_properties = get_gin_properties_v13, .create_context = create_gin_context,  \
        .destroy_context = destroy_gin_context, .put = put_v13, .put_signal = put_signal_v13, \
        .get = start_get, .flush = flush_gets, .progress = progress_v13

const struct nccl_gin_v13 ncclGinPlugin_v13 = {OPS_V13}, ncclRmaPlugin_v13 = {OPS_V13};

/* RMA version 14. The config may list a subset of the peers, but all are already connected. */

static nccl_status create_rma_context(void *group, void *, void **rma_context) {
    return create_gin_context(group, nullptr, rma_context, nullptr);
}

static nccl_status register_dma_buf_v14(void *group, void *data, size_t bytes, int memory_type,
                                        uint64_t offset, int fd, uint64_t flags, void **window) {
    return register_dma_buf(group, data, bytes, memory_type, offset, fd, flags, window, window);
}

static nccl_status register_memory_v14(void *group, void *data, size_t bytes, int memory_type,
                                       uint64_t flags, void **window) {
    return register_memory(group, data, bytes, memory_type, flags, window, window);
}

/* Every signal is strong. */
static nccl_status put_signal_v14(void *rma_context, int, NCCL_PUT_ARGUMENTS, NCCL_SIGNAL_ARGUMENTS,
                                  bool, void **request) {
    return put_signal_v11(rma_context, PUT_OPERANDS, SIGNAL_OPERANDS, request);
}

#define RMA_OPS                                                                                 \
    COMMON_OPS, .get_properties = get_gin_properties_v13, .create_context = create_rma_context, \
        .register_memory = register_memory_v14, .register_dma_buf = register_dma_buf_v14,       \
        .destroy_context = destroy_gin_context, .flush = flush_gets, .progress = progress_v13

const struct nccl_rma_v14 ncclRmaPlugin_v14 = {RMA_OPS, .connect = connect_ranks, .put = put_v13,
                                               .put_signal = put_signal_v14, .get = start_get};

/* RMA versions 15 to 17. NCCL_RMA_AGGREGATE is ignored: a progress pass already batches all
 * operations since the previous one. */

static nccl_status put_v15(void *rma_context, int, NCCL_PUT_ARGUMENTS, uint32_t, void **request) {
    return put_v11(rma_context, PUT_OPERANDS, request);
}

static nccl_status put_signal_v15(void *rma_context, int, NCCL_PUT_ARGUMENTS, NCCL_SIGNAL_ARGUMENTS,
                                  bool, uint32_t, void **request) {
    return put_signal_v11(rma_context, PUT_OPERANDS, SIGNAL_OPERANDS, request);
}

static nccl_status start_get_v15(void *rma_context, int context_index, NCCL_PUT_ARGUMENTS, uint32_t,
                                 void **request) {
    return start_get(rma_context, context_index, PUT_OPERANDS, request);
}

/* A signal orders only the puts of its own sender. */
static nccl_status get_rma_properties(void *, struct nccl_rma_properties *properties) {
    *properties = (struct nccl_rma_properties){.any_signal_flushes_all_puts = false};
    return NCCL_OK;
}

#define RMA_OPS_V15 RMA_OPS, .put = put_v15, .put_signal = put_signal_v15, .get = start_get_v15

const struct nccl_rma_v15 ncclRmaPlugin_v15 = {RMA_OPS_V15, .connect = connect_ranks};
const struct nccl_rma_v16 ncclRmaPlugin_v16 = {RMA_OPS_V15, .connect = connect_ranks,
                                               .get_rma_properties = get_rma_properties};
const struct nccl_rma_v17 ncclRmaPlugin_v17 = {RMA_OPS_V15, .connect = connect_ranks_v17,
                                               .get_rma_properties = get_rma_properties};
