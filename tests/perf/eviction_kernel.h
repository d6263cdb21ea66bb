/* The GPU's implementation of evict_caches. */
#pragma once
#include "ferry.h"

#ifdef __cplusplus
extern "C"
#endif
    /* `words` must be zero, and `bytes` a multiple of 16. Returns a cudaError_t. */
    int launch_eviction_kernel(uint64_t *words, size_t bytes, int sm_count, ferryStream_t stream);
