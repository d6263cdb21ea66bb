/* The state of a CollNet group and its steps. collectives.h describes the protocol. */
#pragma once
#include "arguments.h"
#include "rma/mesh.h"

enum { MAX_STEPS_IN_FLIGHT = 4, SLOT_COUNT = 2 * MAX_STEPS_IN_FLIGHT };

struct collective_region {
    struct memory_region *net;
    struct net_window window; /* for loopback puts into GPU memory */
};

struct collective_request {
    struct collnet *collnet;
    struct collective args;
    size_t started_bytes, completed_bytes;
    TAILQ_ENTRY(collective_request) entry;
};

struct byte_range {
    size_t begin, end;
};

struct collnet_step {
    struct collective_request *request;
    uint64_t number;
    size_t offset, bytes;  /* a range of the request's bytes */
    uint64_t signal_value; /* (number + 1) << 32 | hash of the arguments */
    enum { FIRST_ROUND, SECOND_ROUND, WRITING_OUTPUT, COMPLETED } stage;
    int completed_rank_count;   /* ranks below this have finished the round */
    uint64_t *sequence_numbers; /* of the round's puts, by rank */
};

struct collnet {
    struct mesh *mesh;
    struct mesh_buffer buffer;
    size_t max_shard_bytes;
    ferryResult_t failure;
    TAILQ_HEAD(, collective_request) requests;
    uint64_t started_step_count, completed_step_count;
    struct collnet_step steps[MAX_STEPS_IN_FLIGHT];
    uint64_t *sequence_numbers;
    const char **reduce_inputs; /* scratch, indexed by rank */
};

/* The part of an allgather's or reduce-scatter's [offset, offset + bytes) that belongs to `rank`,
 * relative to `offset`. */
struct byte_range get_rank_range(const struct collective *args, int rank, size_t offset,
                                 size_t bytes);

/* Sets `max_shard_bytes`, and returns the number of bytes to allocate for slots and signals. */
size_t plan_step_buffers(struct collnet *collnet);

/* Starts steps and advances each as far as possible, without polling the network. */
ferryResult_t advance_steps(struct collnet *collnet);
