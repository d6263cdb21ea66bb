/* The state machine of a CollNet step. collectives.h describes the protocol. */
#include "steps.h"

/* A slot has two buffers, each with one shard for every rank. The slots are followed by the
 * received signals, the last signal values that this rank sent, and the destination byte of flush
 * reads. */
enum slot_buffer { RECV_BUFFER, RESULT_BUFFER, BUFFERS_PER_SLOT };

static size_t get_slot_buffer_bytes(const struct collnet *collnet) {
    return collnet->max_shard_bytes * collnet->mesh->rank_count;
}

size_t plan_step_buffers(struct collnet *collnet) {
    enum { STEP_BYTES = 512 << 10, SHARD_ALIGNMENT = 4 << 10 };
    int rank_count = collnet->mesh->rank_count;
    collnet->max_shard_bytes = roundup(STEP_BYTES / rank_count, SHARD_ALIGNMENT);
    return SLOT_COUNT * (BUFFERS_PER_SLOT * get_slot_buffer_bytes(collnet) +
                         sizeof(uint64_t) * 4 * rank_count) +
           1;
}

static char *get_slot_buffer(const struct collnet *collnet, const struct collnet_step *step,
                             enum slot_buffer buffer) {
    return collnet->buffer.base +
           (step->number % SLOT_COUNT * BUFFERS_PER_SLOT + buffer) * get_slot_buffer_bytes(collnet);
}

/* The current round's signals, indexed by sender. */
static uint64_t *get_recv_signals(const struct collnet *collnet, const struct collnet_step *step) {
    uint64_t *signals = (uint64_t *)(collnet->buffer.base + get_slot_buffer_bytes(collnet) *
                                                                SLOT_COUNT * BUFFERS_PER_SLOT);
    return signals + (step->number % SLOT_COUNT * 2 + (step->stage == SECOND_ROUND)) *
                         collnet->mesh->rank_count;
}

/* Indexed by receiver. */
static uint64_t *get_sent_signals(const struct collnet *collnet, const struct collnet_step *step) {
    return get_recv_signals(collnet, step) + SLOT_COUNT * 2 * collnet->mesh->rank_count;
}

/* A one-shot allreduce sends all data to every rank and saves a round. A round costs about as much
 * as sending ROUND_COST_BYTES more to each rank. */
static bool is_one_shot(const struct collective *args, int rank_count) {
    enum { ROUND_COST_BYTES = 16 << 10 };
    return args->kind == ALL_REDUCE &&
           (rank_count <= 2 ||
            args->bytes <= (size_t)ROUND_COST_BYTES * rank_count / (rank_count - 2));
}

static bool has_two_rounds(const struct collective *args, int rank_count) {
    return args->kind == ALL_REDUCE && !is_one_shot(args, rank_count);
}

struct byte_range get_rank_range(const struct collective *args, int rank, size_t offset,
                                 size_t bytes) {
    size_t start = args->offset + offset, rank_start = args->rank_bytes * rank;
    return (struct byte_range){MIN(MAX(rank_start, start) - start, bytes),
                               MIN(MAX(rank_start + args->rank_bytes, start) - start, bytes)};
}

static struct byte_range get_shard(const struct collnet *collnet, const struct collnet_step *step,
                                   int rank) {
    const struct collective *args = &step->request->args;
    int rank_count = collnet->mesh->rank_count;
    if (args->kind != ALL_REDUCE) return get_rank_range(args, rank, step->offset, step->bytes);
    if (is_one_shot(args, rank_count)) return (struct byte_range){0, step->bytes};
    return (struct byte_range){get_fragment_offset(step->bytes, rank_count, rank),
                               get_fragment_offset(step->bytes, rank_count, rank + 1)};
}

/* The step's offset in the buffer that holds only this rank's part. */
static size_t get_local_offset(const struct collnet *collnet, const struct collnet_step *step) {
    struct byte_range preceding =
        get_rank_range(&step->request->args, collnet->mesh->rank, 0, step->offset);
    return preceding.end - preceding.begin;
}

static bool is_on_gpu(struct collective_buffer buffer) {
    return buffer.region && buffer.region->net->memory.is_on_gpu;
}

static uint32_t hash_collective(const struct collective *args) {
    const uint64_t fields[] = {args->kind,  args->reduction.type, args->reduction.operation,
                               args->bytes, args->offset,         args->rank_bytes};
    uint64_t hash = 0;
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++)
        hash = (hash ^ hash >> 29 ^ fields[i]) * 0x9e3779b97f4a7c15;
    return hash >> 32;
}

/* The address of a shard of the step in the input buffer. */
static const char *get_shard_input(const struct collnet *collnet, const struct collnet_step *step,
                                   struct byte_range shard) {
    const struct collective *args = &step->request->args;
    if (shard.begin == shard.end) return nullptr;
    return args->input.data + (args->kind == ALL_GATHER ? get_local_offset(collnet, step)
                                                        : step->offset + shard.begin);
}

/* The CPU cannot read GPU memory, so with GPU input a rank also sends to itself through the NIC. */
static bool is_round_peer(const struct collnet *collnet, const struct collnet_step *step,
                          int rank) {
    return rank != collnet->mesh->rank ||
           (step->stage == FIRST_ROUND && is_on_gpu(step->request->args.input));
}

/* Round 1 or 2. Each rank starts with its successor, so that no rank is every sender's first
 * target. */
static void send_round(struct collnet *collnet, struct collnet_step *step, int stage) {
    struct mesh *mesh = collnet->mesh;
    const struct collective *args = &step->request->args;
    step->stage = stage;
    step->completed_rank_count = 0;
    bool is_scatter = stage == FIRST_ROUND && args->kind != ALL_GATHER;
    for (int rank_offset = 1; rank_offset <= mesh->rank_count; rank_offset++) {
        int rank = (mesh->rank + rank_offset) % mesh->rank_count;
        if (!is_round_peer(collnet, step, rank)) continue;
        struct byte_range shard = get_shard(collnet, step, is_scatter ? rank : mesh->rank);
        const char *target = is_scatter
                                 ? get_slot_buffer(collnet, step, RECV_BUFFER) +
                                       collnet->max_shard_bytes * mesh->rank
                                 : get_slot_buffer(collnet, step, RESULT_BUFFER) + shard.begin;
        uint64_t *last_sent = &get_sent_signals(collnet, step)[rank];
        struct net_put put =
            make_signal_put(&collnet->buffer, rank, get_recv_signals(collnet, step) + mesh->rank,
                            *last_sent, step->signal_value);
        *last_sent = step->signal_value;
        put.bytes = shard.end - shard.begin;
        put.offset = target - collnet->buffer.base;
        put.source = stage == FIRST_ROUND ? get_shard_input(collnet, step, shard) : target;
        put.region =
            stage == FIRST_ROUND && put.bytes ? args->input.region->net : collnet->buffer.region;
        step->sequence_numbers[rank] = mesh_put(mesh, rank, &put);
    }
    mesh_post_backlog(mesh);
}

static void start_step(struct collnet *collnet, struct collective_request *request) {
    const struct collective *args = &request->args;
    bool may_be_single_shard =
        is_one_shot(args, collnet->mesh->rank_count) ||
        (args->kind == REDUCE_SCATTER && args->rank_bytes > collnet->max_shard_bytes);
    size_t max_bytes =
        may_be_single_shard ? collnet->max_shard_bytes : get_slot_buffer_bytes(collnet);
    uint64_t number = collnet->started_step_count++;
    struct collnet_step *step = &collnet->steps[number % MAX_STEPS_IN_FLIGHT];
    *step = (struct collnet_step){.request = request,
                                  .number = number,
                                  .offset = request->started_bytes,
                                  .bytes = MIN(args->bytes - request->started_bytes, max_bytes),
                                  .signal_value = (number + 1) << 32 | hash_collective(args),
                                  .sequence_numbers =
                                      collnet->sequence_numbers +
                                      number % MAX_STEPS_IN_FLIGHT * collnet->mesh->rank_count};
    request->started_bytes += step->bytes;

    send_round(collnet, step, FIRST_ROUND);
    if (args->kind != ALL_GATHER || is_on_gpu(args->input)) return;
    struct byte_range self_shard = get_shard(collnet, step, collnet->mesh->rank);
    if (self_shard.begin < self_shard.end)
        memcpy(get_slot_buffer(collnet, step, RESULT_BUFFER) + self_shard.begin,
               get_shard_input(collnet, step, self_shard), self_shard.end - self_shard.begin);
}

/* A peer that has received all its data may disconnect before this rank's put completes. */
static ferryResult_t poll_round(struct collnet *collnet, struct collnet_step *step,
                                bool *is_complete) {
    struct mesh *mesh = collnet->mesh;
    const uint64_t *signals = get_recv_signals(collnet, step);
    *is_complete = false;
    for (; step->completed_rank_count < mesh->rank_count; step->completed_rank_count++) {
        int rank = step->completed_rank_count;
        if (!is_round_peer(collnet, step, rank)) continue;
        uint64_t signal_value = read_signal(&signals[rank]);
        if (signal_value >> 32 != step->signal_value >> 32) return mesh_get_peer_error(mesh, rank);
        if (signal_value != step->signal_value)
            return FAIL(ferryInvalidUsage,
                        "ranks %d and %d disagree on a collective's kind, size, type or operation",
                        mesh->rank, rank);
        if (!mesh_is_done(mesh, rank, step->sequence_numbers[rank]) && !mesh->peers[rank].failure)
            return ferrySuccess;
    }
    *is_complete = true;
    return ferrySuccess;
}

static void reduce_shard(struct collnet *collnet, const struct collnet_step *step,
                         struct byte_range self_shard, char *dst_ptr) {
    for (int rank = 0; rank < collnet->mesh->rank_count; rank++)
        collnet->reduce_inputs[rank] =
            get_slot_buffer(collnet, step, RECV_BUFFER) + collnet->max_shard_bytes * rank;
    if (!is_on_gpu(step->request->args.input))
        collnet->reduce_inputs[collnet->mesh->rank] = get_shard_input(collnet, step, self_shard);
    reduce_rows(dst_ptr, collnet->reduce_inputs, collnet->mesh->rank_count,
                self_shard.end - self_shard.begin, step->request->args.reduction);
}

/* For GPU output the NIC writes and then reads back: a PCIe read cannot pass earlier writes. */
static void write_output(struct collnet *collnet, struct collnet_step *step,
                         struct byte_range range, char *dst_ptr) {
    struct mesh *mesh = collnet->mesh;
    struct collective_buffer output = step->request->args.output;
    struct net_put put = {.source = get_slot_buffer(collnet, step, RESULT_BUFFER) + range.begin,
                          .bytes = range.end - range.begin,
                          .region = collnet->buffer.region,
                          .window = &output.region->window,
                          .offset = (uintptr_t)dst_ptr - output.region->window.address};
    if (!is_on_gpu(output)) {
        memcpy(dst_ptr, put.source, put.bytes);
        return;
    }
    mesh_put(mesh, mesh->rank, &put);
    put.source = collnet->buffer.base + collnet->buffer.bytes - 1;
    put.bytes = 1;
    step->sequence_numbers[mesh->rank] = mesh_get(mesh, mesh->rank, &put);
    mesh_post_backlog(mesh);
}

static void finish_round(struct collnet *collnet, struct collnet_step *step) {
    const struct collective *args = &step->request->args;
    struct byte_range self_shard = get_shard(collnet, step, collnet->mesh->rank);
    char *result = get_slot_buffer(collnet, step, RESULT_BUFFER) + self_shard.begin;
    if (args->kind == ALL_GATHER || step->stage == SECOND_ROUND) {
        write_output(collnet, step, (struct byte_range){0, step->bytes},
                     args->output.data + step->offset);
    } else if (has_two_rounds(args, collnet->mesh->rank_count)) {
        reduce_shard(collnet, step, self_shard, result);
        send_round(collnet, step, SECOND_ROUND);
        return;
    } else if (self_shard.begin < self_shard.end) {
        char *dst_ptr = args->output.data +
                        (args->kind == ALL_REDUCE ? step->offset : get_local_offset(collnet, step));
        reduce_shard(collnet, step, self_shard, is_on_gpu(args->output) ? result : dst_ptr);
        if (is_on_gpu(args->output)) write_output(collnet, step, self_shard, dst_ptr);
    }
    step->stage = WRITING_OUTPUT;
}

static ferryResult_t advance_step(struct collnet *collnet, struct collnet_step *step) {
    while (step->stage == FIRST_ROUND || step->stage == SECOND_ROUND) {
        bool is_complete;
        TRY(poll_round(collnet, step, &is_complete));
        if (!is_complete) return ferrySuccess;
        finish_round(collnet, step);
    }
    int self_rank = collnet->mesh->rank;
    if (!mesh_is_done(collnet->mesh, self_rank, step->sequence_numbers[self_rank]))
        return mesh_get_peer_error(collnet->mesh, self_rank);
    step->stage = COMPLETED;
    return ferrySuccess;
}

ferryResult_t advance_steps(struct collnet *collnet) {
    for (uint64_t number = collnet->completed_step_count; number < collnet->started_step_count;
         number++) {
        struct collnet_step *step = &collnet->steps[number % MAX_STEPS_IN_FLIGHT];
        TRY(advance_step(collnet, step));
        if (step->stage != COMPLETED || number != collnet->completed_step_count) continue;
        step->request->completed_bytes += step->bytes;
        collnet->completed_step_count++;
    }
    for (struct collective_request *request = TAILQ_FIRST(&collnet->requests); request;
         request = TAILQ_NEXT(request, entry))
        while (request->started_bytes < request->args.bytes) {
            if (collnet->started_step_count - collnet->completed_step_count == MAX_STEPS_IN_FLIGHT)
                return ferrySuccess;
            start_step(collnet, request);
            TRY(advance_step(
                collnet, &collnet->steps[(collnet->started_step_count - 1) % MAX_STEPS_IN_FLIGHT]));
        }
    return ferrySuccess;
}
