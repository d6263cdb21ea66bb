/* The placement table, whose format ferry.h defines. A slot is what the rest of the kernels call an
 * expert; only steps/replicas.h sees logical experts. */
#pragma once
#include "portable.h"

struct placement_io {
    const uint32_t *table;
    uint32_t expert_count; /* logical */
    /* For ferryCopyToReplicas: there is one index per token, and entry k is its replica k. */
    uint32_t selects_all;
};

HOST_DEVICE_INLINE uint32_t pack_replica(uint32_t slot, uint32_t weight) {
    return weight << 16 | slot;
}

HOST_DEVICE_INLINE uint32_t get_replica_slot(uint32_t replica) {
    return replica & 0xFFFF;
}

HOST_DEVICE_INLINE uint32_t get_replica_weight(uint32_t replica) {
    return replica >> 16;
}
