/* NCCL's CollNet interfaces. The functions implement the latest version; older ones are
 * adapters. */
#include "collnet/collectives.h"
#include "mesh_setup.h"
#include "util/check.h"

/* NCCL would add the devices to its topology even with CollNet disabled. */
static int count_enabled_devices(const struct transport *transport) {
    return transport->nccl_values[COLLNET_ENABLE] == 1 ? transport_get_nic_count(transport) : 0;
}

static nccl_status get_device_count(int *count) {
    return query_device_count(count_enabled_devices, count);
}

/* NCCL 2.28.3 discards an interface that has no devices, and then calls through the null pointer to
 * finalize any context that is not NULL. */
static nccl_status init_v11(void **context, uint64_t communicator, nccl_logger *logger) {
    int count = 0;
    nccl_status status = mesh_setup_init(context, communicator, logger);
    if (status == NCCL_OK) status = get_device_count(&count);
    if (!count) *context = nullptr;
    return status;
}

static nccl_status listen_v11(void *context, int device, void *handle, void **listener) {
    return mesh_setup_listen(context, device, nullptr, handle, listener);
}

static nccl_status connect_ranks(void *handles[], int rank_count, int rank, void *listener,
                                 void **group) {
    struct mesh *mesh;
    struct collnet *collnet = nullptr;
    ferryResult_t result = mesh_setup_connect(listener, handles, rank_count, rank, nullptr, &mesh);
    if (result == ferrySuccess) result = collnet_open_group(mesh, &collnet);
    if (result != ferrySuccess) pending_close(listener);
    *group = collnet;
    return to_nccl_status(result);
}

static nccl_status close_group(void *group) {
    if (group) collnet_close_group(group);
    return NCCL_OK;
}

static nccl_status can_reduce(int type, int operation, int *is_supported) {
    *is_supported = get_reduction_element_bytes((struct reduction){type, operation}) > 0;
    return NCCL_OK;
}

static nccl_status register_dma_buf(void *group, void *data, size_t bytes, int memory_type,
                                    uint64_t offset, int fd, void **region) {
    struct collective_region *registered = nullptr;
    ferryResult_t result = collnet_register_region(
        group, describe_memory(data, bytes, memory_type, offset, fd), &registered);
    *region = registered;
    return to_nccl_status(result);
}

static nccl_status register_memory(void *group, void *data, size_t bytes, int memory_type,
                                   void **region) {
    return register_dma_buf(group, data, bytes, memory_type, 0, -1, region);
}

/* A completed collective has already been flushed. */
static nccl_status flush_buffer(void *, void *, int, void *, void **request) {
    *request = nullptr;
    return NCCL_OK;
}

static nccl_status deregister_memory(void *group, void *region) {
    if (region) collnet_deregister_region(group, region);
    return NCCL_OK;
}

static nccl_status start_collective(void *group, const struct collective *collective,
                                    void **request) {
    struct collective_request *new_request;
    ferryResult_t result = collnet_start_collective(group, collective, &new_request);
    *request = new_request;
    return to_nccl_status(result);
}

static nccl_status all_reduce(void *group, void *input, void *output, size_t count, int type,
                              int operation, void *input_region, void *output_region,
                              void **request) {
    struct collective collective = {.kind = ALL_REDUCE,
                                    .reduction = {type, operation},
                                    .input = {input, input_region},
                                    .output = {output, output_region}};
    size_t element_bytes = get_reduction_element_bytes(collective.reduction);
    *request = nullptr;
    if (__builtin_mul_overflow(count, element_bytes, &collective.bytes))
        return to_nccl_status(FAIL(ferryInvalidArgument,
                                   "allreduce: count=%zu elements of %zu bytes overflows size_t",
                                   count, element_bytes));
    return start_collective(group, &collective, request);
}

/* No NCCL release passes more than one scatter-gather entry. */
static nccl_status start_with_sge(void *group, struct collective collective, int sge_count,
                                  const struct nccl_sge_v10 *sge, void **request) {
    *request = nullptr;
    if (sge_count != 1 || sge->bytes < collective.bytes)
        return to_nccl_status(
            FAIL(ferryInvalidArgument,
                 "the collective needs one scatter-gather entry of at least %zu bytes; "
                 "got nParts=%d, size=%zu",
                 collective.bytes, sge_count, sge_count == 1 ? sge->bytes : 0));
    *(collective.kind == ALL_GATHER ? &collective.output : &collective.input) =
        (struct collective_buffer){sge->data, sge->region};
    return start_collective(group, &collective, request);
}

static nccl_status all_gather(void *group, void *input, int sge_count, struct nccl_sge_v10 *outputs,
                              size_t rank_bytes, size_t offset, size_t bytes, void *input_region,
                              void **request) {
    struct collective collective = {.kind = ALL_GATHER,
                                    .bytes = bytes,
                                    .offset = offset,
                                    .rank_bytes = rank_bytes,
                                    .input = {input, input_region}};
    return start_with_sge(group, collective, sge_count, outputs, request);
}

static nccl_status reduce_scatter(void *group, int sge_count, struct nccl_sge_v10 *inputs,
                                  void *output, size_t rank_bytes, size_t offset, size_t bytes,
                                  int type, int operation, void *output_region, void **request) {
    struct collective collective = {.kind = REDUCE_SCATTER,
                                    .reduction = {type, operation},
                                    .bytes = bytes,
                                    .offset = offset,
                                    .rank_bytes = rank_bytes,
                                    .output = {output, output_region}};
    return start_with_sge(group, collective, sge_count, inputs, request);
}

static nccl_status test_request(void *request, int *done, int *result_bytes) {
    if (!request) return to_nccl_status(check_not_null("request", request));
    bool is_done;
    size_t bytes;
    ferryResult_t result = collnet_test_request(request, &is_done, &bytes);
    *done = is_done;
    if (is_done && result_bytes) *result_bytes = (int)MIN(bytes, INT32_MAX);
    return to_nccl_status(result);
}

#define COMMON_OPS                                                                                \
    .name = "ferry", .devices = get_device_count, .connect = connect_ranks,                       \
    .can_reduce = can_reduce, .register_memory = register_memory,                                 \
    .register_dma_buf = register_dma_buf, .deregister = deregister_memory, .flush = flush_buffer, \
    .test = test_request, .close_group = close_group, .close_listener = close_listener

#define OPS_SINCE_V10 \
    COMMON_OPS, .all_reduce = all_reduce, .all_gather = all_gather, .reduce_scatter = reduce_scatter

#define OPS_SINCE_V11 \
    OPS_SINCE_V10, .init = init_v11, .listen = listen_v11, .finalize = mesh_setup_finalize

const struct nccl_collnet_v12 ncclCollNetPlugin_v12 = {
    OPS_SINCE_V11, .get_properties = get_properties_v12, .make_vdevice = make_vdevice_v12};

const struct nccl_collnet_v11 ncclCollNetPlugin_v11 = {
    OPS_SINCE_V11, .get_properties = get_properties_v11, .make_vdevice = make_vdevice_v10};

/* Versions 10 and 8 */

static nccl_status init_v8(nccl_logger *logger) {
    return mesh_setup_init(&(void *){nullptr}, 0, logger);
}

static nccl_status listen_v8(int device, void *handle, void **listener) {
    return listen_v11(nullptr, device, handle, listener);
}

const struct nccl_collnet_v10 ncclCollNetPlugin_v10 = {
    OPS_SINCE_V10,
    .init = init_v8,
    .get_properties = get_properties_v10,
    .listen = listen_v8,
    .make_vdevice = make_vdevice_v10,
};

static nccl_status all_reduce_v8(void *group, void *input, void *output, int count, int type,
                                 int operation, void *input_region, void *output_region,
                                 void **request) {
    return all_reduce(group, input, output, (size_t)count, type, operation, input_region,
                      output_region, request);
}

static struct nccl_sge_v10 convert_first_sge(int count, const struct nccl_sge_v8 *sges) {
    if (count < 1) return (struct nccl_sge_v10){};
    return (struct nccl_sge_v10){sges->region, sges->data, sges->bytes};
}

static nccl_status all_gather_v8(void *group, void *input, int sge_count,
                                 struct nccl_sge_v8 *outputs, size_t rank_bytes, size_t offset,
                                 size_t bytes, void *input_region, void **request) {
    struct nccl_sge_v10 output = convert_first_sge(sge_count, outputs);
    return all_gather(group, input, sge_count, &output, rank_bytes, offset, bytes, input_region,
                      request);
}

static nccl_status reduce_scatter_v8(void *group, int sge_count, struct nccl_sge_v8 *inputs,
                                     void *output, size_t rank_bytes, size_t offset, size_t bytes,
                                     int type, int operation, void *output_region, void **request) {
    struct nccl_sge_v10 input = convert_first_sge(sge_count, inputs);
    return reduce_scatter(group, sge_count, &input, output, rank_bytes, offset, bytes, type,
                          operation, output_region, request);
}

const struct nccl_collnet_v8 ncclCollNetPlugin_v8 = {
    COMMON_OPS,
    .init = init_v8,
    .get_properties = get_properties_v8,
    .listen = listen_v8,
    .all_reduce = all_reduce_v8,
    .all_gather = all_gather_v8,
    .reduce_scatter = reduce_scatter_v8,
};
