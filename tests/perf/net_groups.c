/* Version-independent calls into the GIN and CollNet plugins. */
#include "net_groups.h"

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

bool group_plugin_find(struct group_plugin *plugin, void *library, const char *family,
                       int version) {
    static const int gin_versions[] = {17, 16, 15, 14, 13, 11, 0},
                     collnet_versions[] = {12, 11, 10, 8, 0};
    *plugin = (struct group_plugin){.is_gin = strcmp(family, "CollNet") != 0};
    for (const int *candidate = plugin->is_gin ? gin_versions : collnet_versions; *candidate;
         candidate++) {
        char symbol[32];
        snprintf(symbol, sizeof symbol, "nccl%sPlugin_v%d", family, *candidate);
        plugin->version = *candidate;
        plugin->ops = version && version != *candidate ? nullptr : dlsym(library, symbol);
        if (plugin->ops) return true;
    }
    return false;
}

/* In versions 11 and 12, init and listen have the same offsets and signatures in both families. */
nccl_status group_plugin_init(struct group_plugin *plugin, nccl_logger *logger) {
    if (plugin->version < 11) return plugin->collnet->init(logger);
    return plugin->gin_v11->init(&plugin->context, 0, logger);
}

nccl_status member_listen(struct group_member *member, const struct group_plugin *plugin,
                          int device) {
    *member = (struct group_member){.plugin = plugin};
    if (plugin->version < 11)
        return plugin->collnet->listen(device, member->handle, &member->listener);
    return (plugin->is_gin ? GET_GIN_OP(plugin, listen) : plugin->gin_v11->listen)(
        plugin->context, device, member->handle, &member->listener);
}

static nccl_status call_connect(struct group_member *self, void **handles, int rank_count,
                                int rank) {
    const struct group_plugin *plugin = self->plugin;
    if (!plugin->is_gin)
        return plugin->collnet->connect(handles, rank_count, rank, self->listener, &self->group);
    if (plugin->version == 17)
        return plugin->rma_v17->connect(plugin->context, handles, rank_count, rank, self->listener,
                                        &self->group, plugin->abort_flag);
    return (plugin->version == 16 ? plugin->rma_v16->connect : plugin->gin_v11->connect)(
        plugin->context, handles, rank_count, rank, self->listener, &self->group);
}

nccl_status member_connect(struct group_member *members, int rank_count, int rank) {
    struct group_member *self = &members[rank];
    const struct group_plugin *plugin = self->plugin;
    void *handles[MAX_GROUP_RANKS];
    for (int i = 0; i < rank_count; i++) handles[i] = members[i].handle;
    nccl_status status = call_connect(self, handles, rank_count, rank);
    if (status) return status;
    status = (plugin->is_gin ? GET_GIN_OP(plugin, close_listener)
                             : plugin->collnet->close_listener)(self->listener);
    self->queues = self->group;
    if (status || plugin->version < 13) return status;
    /* Two contexts and no traffic class; from version 17, an empty list of peers follows. */
    int rma_config[6] = {2, -1, plugin->version < 17};
    if (plugin->version > 13)
        return (plugin->version == 14 ? plugin->rma_v14->create_context
                                      : GET_RMA_V15_OP(plugin, create_context))(
            self->group, rma_config, &self->queues);
    struct nccl_gin_config config = {.context_count = 2, .traffic_class = -1};
    return plugin->gin_v13->create_context(self->group, &config, &self->queues, nullptr);
}

nccl_status member_close(struct group_member *member) {
    const struct group_plugin *plugin = member->plugin;
    void *group = member->group;
    member->group = nullptr;
    if (!group) return NCCL_OK;
    if (!plugin->is_gin) return plugin->collnet->close_group(group);
    nccl_status status =
        plugin->version < 13 ? NCCL_OK : GET_RMA_OP(plugin, destroy_context)(member->queues);
    return status ? status : GET_GIN_OP(plugin, close_group)(group);
}

struct group_args {
    struct group_member *members;
    int rank_count;
    struct gin_memory *memories;
};

static int connect_rank(int rank, void *argument) {
    const struct group_args *args = argument;
    return member_connect(args->members, args->rank_count, rank);
}

nccl_status connect_group(struct group_member *members, int rank_count,
                          const struct group_plugin *plugin, const int devices[2]) {
    for (int rank = 0; rank < rank_count; rank++) {
        nccl_status status = member_listen(&members[rank], plugin, devices[rank % 2]);
        if (status) return status;
    }
    return run_on_threads(rank_count, connect_rank,
                          &(struct group_args){members, rank_count, nullptr});
}

#define MEMORY_FIELDS \
    member->group, memory->base, memory->bytes, memory->kind, memory->flags, &memory->window

nccl_status gin_register_window(const struct group_member *member, struct gin_memory *memory) {
    const struct group_plugin *plugin = member->plugin;
    if (plugin->version > 13)
        return memory->status =
                   (plugin->version == 14 ? plugin->rma_v14->register_memory
                                          : GET_RMA_V15_OP(plugin, register_memory))(MEMORY_FIELDS);
    void *device_window;
    memory->status = plugin->gin_v11->register_memory(MEMORY_FIELDS, &device_window);
    return memory->status || device_window == memory->window ? memory->status : NCCL_SYSTEM_ERROR;
}

static int register_rank(int rank, void *argument) {
    const struct group_args *args = argument;
    return gin_register_window(&args->members[rank], &args->memories[rank]);
}

nccl_status gin_register_windows(struct group_member *members, int rank_count,
                                 struct gin_memory *memories) {
    return run_on_threads(rank_count, register_rank,
                          &(struct group_args){members, rank_count, memories});
}

#define PUT_FIELDS(put)                                                                     \
    (put)->source_offset, (put)->source, (put)->bytes, (put)->target_offset, (put)->target, \
        (put)->rank
#define SIGNAL_FIELDS put->signal_offset, put->signals, put->addend, put->operation

static nccl_status call_put_signal(const struct group_member *member, const struct gin_put *put,
                                   void **request) {
    const struct group_plugin *plugin = member->plugin;
    void *queues = member->queues;
    switch (plugin->version) {
    case 11: return plugin->gin_v11->put_signal(queues, PUT_FIELDS(put), SIGNAL_FIELDS, request);
    case 13: return plugin->gin_v13->put_signal(queues, 0, PUT_FIELDS(put), SIGNAL_FIELDS, request);
    case 14:
        return plugin->rma_v14->put_signal(queues, 0, PUT_FIELDS(put), SIGNAL_FIELDS, true,
                                           request);
    default:
        return GET_RMA_V15_OP(plugin, put_signal)(queues, 0, PUT_FIELDS(put), SIGNAL_FIELDS, true,
                                                  0, request);
    }
}

nccl_status gin_put(const struct group_member *member, const struct gin_put *put, void **request) {
    const struct group_plugin *plugin = member->plugin;
    void *queues = member->queues;
    if (put->operation) return call_put_signal(member, put, request);
    switch (plugin->version) {
    case 11: return plugin->gin_v11->put(queues, PUT_FIELDS(put), request);
    case 13: return plugin->gin_v13->put(queues, 0, PUT_FIELDS(put), request);
    case 14: return plugin->rma_v14->put(queues, 0, PUT_FIELDS(put), request);
    default:
        return GET_RMA_V15_OP(plugin, put)(queues, 0, PUT_FIELDS(put), NCCL_RMA_AGGREGATE, request);
    }
}

nccl_status gin_get(const struct group_member *member, const struct gin_put *get, void **request) {
    const struct group_plugin *plugin = member->plugin;
    if (plugin->version >= 15)
        return GET_RMA_V15_OP(plugin, get)(member->queues, 1, PUT_FIELDS(get), 0, request);
    return (plugin->version == 13 ? plugin->gin_v13->get : plugin->rma_v14->get)(
        member->queues, 1, PUT_FIELDS(get), request);
}

nccl_status gin_test(const struct group_member *member, void *request, int *done) {
    return GET_GIN_OP(member->plugin, test)(member->group, request, done);
}

nccl_status gin_progress(const struct group_member *member, int rank_count) {
    nccl_status status = NCCL_OK;
    for (int i = 0; i < (member->plugin->version == 11 ? rank_count : 1) && !status; i++)
        status = GET_GIN_OP(member->plugin, progress)(member->queues);
    return status;
}

static nccl_status collnet_start_v8(const struct group_member *member,
                                    const struct collnet_call *call, void **request) {
    const struct nccl_collnet_v8 *plugin = member->plugin->collnet_v8;
    if (call->kind == COLLNET_ALL_REDUCE)
        return plugin->all_reduce(member->group, call->input, call->output, (int)call->count,
                                  call->type, call->operation, call->input_region,
                                  call->output_region, request);
    if (call->kind == COLLNET_ALL_GATHER)
        return plugin->all_gather(
            member->group, call->input, 1,
            &(struct nccl_sge_v8){call->output_region, call->output, call->bytes}, call->rank_bytes,
            call->offset, call->bytes, call->input_region, request);
    return plugin->reduce_scatter(
        member->group, 1, &(struct nccl_sge_v8){call->input_region, call->input, call->bytes},
        call->output, call->rank_bytes, call->offset, call->bytes, call->type, call->operation,
        call->output_region, request);
}

nccl_status collnet_start(const struct group_member *member, const struct collnet_call *call,
                          void **request) {
    const struct nccl_collnet_v10 *plugin = member->plugin->collnet;
    if (member->plugin->version == 8) return collnet_start_v8(member, call, request);
    if (call->kind == COLLNET_ALL_REDUCE)
        return plugin->all_reduce(member->group, call->input, call->output, call->count, call->type,
                                  call->operation, call->input_region, call->output_region,
                                  request);
    if (call->kind == COLLNET_ALL_GATHER)
        return plugin->all_gather(
            member->group, call->input, 1,
            &(struct nccl_sge_v10){call->output_region, call->output, call->bytes},
            call->rank_bytes, call->offset, call->bytes, call->input_region, request);
    return plugin->reduce_scatter(
        member->group, 1, &(struct nccl_sge_v10){call->input_region, call->input, call->bytes},
        call->output, call->rank_bytes, call->offset, call->bytes, call->type, call->operation,
        call->output_region, request);
}
