/* Host memory through which a running call and the host exchange errors and status. Each value is
 * one 64-bit word, so that it is never torn. */
#pragma once
#include "portable.h"

struct host_status {
    uint64_t failure; /* fatal; see pack_failure */

    /* Recoverable; the host resets them to 0. Every rank gets the first two in the same call. */
    uint64_t overflow;
    uint64_t invalid_index_rank; /* 1 + a rank that has an invalid index */
    uint64_t invalid_index;      /* the position of one on this rank, for the message */
    uint64_t mask_changed;       /* an elastic group has masked ranks itself, or discarded a call */

    int64_t capacity; /* not an error: the result of ferryCount */

    /* Written by the host. */
    uint64_t running_ms; /* the clock of timeouts, which stops while the process is suspended */
    uint64_t is_failure_logged;
    uint64_t disconnected[FERRY_MAX_RANKS / 64]; /* a bit for each network peer that is lost */
    uint64_t exited[FERRY_MAX_RANKS / 64]; /* a bit for each local rank that has left the group */
    int (*is_interrupted)(void);           /* polled by waits on the calling thread; may be NULL */
};

/* For the host, on host_status.disconnected or host_status.exited. */
static inline void set_rank_bit(uint64_t *bitmap, int rank) {
    __atomic_fetch_or(&bitmap[rank / 64], 1ull << rank % 64, __ATOMIC_RELEASE);
}

static inline void clear_rank_bits(uint64_t *bitmap) {
    for (int i = 0; i < FERRY_MAX_RANKS / 64; i++)
        __atomic_store_n(&bitmap[i], 0, __ATOMIC_RELAXED);
}

enum failure_kind {
    FAILURE_TIMEOUT = 1,
    FAILURE_ARGUMENT_MISMATCH,
    FAILURE_INVALID_ROUTE,
    FAILURE_SPLIT_MISMATCH, /* a finish launch met the send launch of another batch */
    FAILURE_DISCONNECTED,
    FAILURE_PEER_EXITED,
    FAILURE_INTERRUPTED,
    /* Of elastic groups. */
    FAILURE_MASK_CHANGING, /* ends the launches of the previous view */
    FAILURE_MASKED,
    FAILURE_MASK_CHANGE_FAILED,
};

/* What a wait is for. A rank in a later phase may be blocked by one that waits in the first two,
 * or in PHASE_READY. */
enum phase {
    PHASE_HEADER,
    PHASE_NOTIFY,
    PHASE_COUNTS,
    PHASE_OFFSETS,
    PHASE_READY,
    PHASE_CREDIT,
    PHASE_ROWS,
    PHASE_DONE,
    PHASE_OVERFLOW_STATUS,
    PHASE_MASK
};

struct __attribute__((aligned(8))) failure {
    uint8_t kind, op;
    uint16_t detail; /* the phase of a wait, or the header word of an argument mismatch */
    uint16_t reporting_rank, peer;
};

HOST_DEVICE_INLINE uint64_t pack_failure(struct failure failure) {
    uint64_t word;
    memcpy(&word, &failure, sizeof word);
    return word;
}

HOST_DEVICE_INLINE uint64_t pack_overflow(uint32_t rank, uint32_t required_capacity) {
    return (uint64_t)rank << 32 | required_capacity;
}

HOST_DEVICE_INLINE uint64_t pack_invalid_index(uint32_t token, uint32_t k) {
    return (uint64_t)token << 32 | (k + 1);
}
