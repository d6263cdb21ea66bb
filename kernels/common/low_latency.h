/* Limits and launch parameters of the low-latency protocol (kernels/low_latency). */
#pragma once
#include "portable.h"

enum {
    /* Of a rank. Zeroing the received bytes grows with the batch, and the saved latency does not.
     */
    MAX_LOW_LATENCY_TOKENS = 32,
    IN_BAND_BATCH_SIZE = 8,        /* vectors that a lane has in flight */
    IN_BAND_CHUNK_BYTES_LOG2 = 12, /* one batch of a GPU's warp, and the maximum of a chunk */
    MIN_IN_BAND_SLICE_BYTES = 512, /* a vector for each lane of a GPU's warp */
};

/* The key and the unit of an in-band transfer; see steps/in_band.h. */
#define IN_BAND_KEY 0xFFEF7FFDu

struct __attribute__((aligned(16), may_alias)) vector {
    uint32_t words[3], mark;
};

struct low_latency_plan {
    bool is_enabled;       /* the launch runs a low-latency kernel */
    bool replaces_weights; /* the kernel is a combine that also takes launch.weights_params */
    bool overlaps_router;  /* a dispatch that starts while its router runs */

    /* Combine only. */
    uint32_t max_tokens;       /* of any rank; the same on all ranks */
    uint32_t slice_count_log2; /* of each token's sum */
    uint32_t prefetch_bytes;   /* of the route's receive records */
};
