/* What the launches of an elastic group share with its supervisor thread (src/group/supervisor.c).
 *
 * A graph freezes a launch's parameters, so they are planned for the group's limits, and the part
 * that depends on the rank mask is a *view* in device memory. Each launch follows a *gate* launch:
 *
 *  1. The gate stores LAUNCH_RUNNING in host memory, and then loads the gate word. The supervisor
 *     closes that word, and then loads the launch state. So either the gate blocks, or the
 *     supervisor waits for the launch. It changes the view only while no launch runs.
 *  2. If the view has a new version, the gate copies it to device memory.
 *  3. The gate selects the launch's first *pass*. All ranks select alike, since they have agreed on
 *     the view's first valid launch, and on whether earlier routes are still valid.
 *  4. Each block copies the pass's parameters to shared memory, applies the view and runs.
 *  5. If the pass has failed, the last block waits for the next view. In an automatic group it then
 *     repeats steps 1 to 3, while the other blocks wait to return to step 4.
 *
 * The supervisor makes no CUDA call, which could wait for the launch that waits for it. */
#pragma once
#include "region.h"
#include "topology_table.h"

/* A rank has so many copies of its peer-visible memory. Survivors move to another bank, where a
 * masked rank that still runs does not write. */
enum { BANK_COUNT = 2 };

struct elastic_view {
    uint64_t version;
    uint64_t failure;             /* if not 0, all launches are discarded and report it */
    uint64_t first_valid_launch;  /* among this rank's collective launches */
    uint64_t first_route_version; /* routes of earlier views are invalid */
    uint32_t first_call_count;    /* gives epochs that no flag in the banks has */
    uint32_t local_rank, local_rank_count;
    char *regions[MAX_LOCAL_RANKS];
    struct buffer_sets local, unsplit, split;
    uint64_t split_combine_ring_bytes;
    struct internode_params internode;
};

enum launch_state {
    LAUNCH_IDLE,
    LAUNCH_RUNNING,
    LAUNCH_BLOCKED,   /* at the closed gate */
    LAUNCH_FAILED,    /* and waits for the next view, in which it can run again */
    LAUNCH_ABANDONED, /* the same, but it cannot */
    LAUNCH_STATE_COUNT
};

enum { GATE_CLOSED = 1 };

/* In pinned host memory, followed by the view's topology table. */
struct __attribute__((aligned(LINE_BYTES))) elastic_status {
    /* Written by launches. The count is of the collective launches that have passed the gate. */
    uint64_t progress; /* launch count * LAUNCH_STATE_COUNT + launch state */
    uint64_t fatal_failure;

    uint64_t gate; /* view.version * 2, plus GATE_CLOSED */
    struct elastic_view view;
    int32_t mask[MAX_RANKS];
};

/* The two last use the launch's recovery parameters, which describe an unsplit dispatch. */
enum pass_kind {
    PASS_CALL,
    PASS_DISCARD, /* only invalidates the outputs */
    PASS_RESEND,  /* replaces a finish launch whose send launch ran in an earlier view */
    PASS_REPAIR,  /* precedes a combine along a route of an earlier view */
};

/* In the rank's private region. Zero is the initial state. */
struct elastic_state {
    struct elastic_view view;
    uint64_t launch_count;
    uint64_t pass_signal;     /* launches that have ended << 32, plus further passes of this one */
    uint32_t sent_batch_mask; /* bit batch % 32 is set if that send launch ran in this view */
    uint32_t pass_kind;       /* of the running or next pass */
    uint32_t retry_count;     /* of the running launch */
    bool has_lost_supervisor; /* a wait for it has failed, so peers may be at another launch */
};

/* All zero unless the launch is an elastic group's. */
struct elastic_params {
    struct elastic_state *state;
    struct elastic_status *status;
    uint32_t max_ring_count; /* of served sources times local ranks, in any view */
    uint32_t timeout_ms;     /* of a wait for the supervisor; 0 skips step 5 */
    bool is_gate;
    bool is_automatic, has_recovery_params;
};

/* In an elastic group's route table: the count records that its dispatch received. A later dispatch
 * along the route takes those of masked sources from here, so that no other row moves. */
struct saved_counts {
    uint32_t *words;       /* [word, source rank] */
    uint32_t *is_repaired; /* the route has been adapted to a later view */
};
