/* Helper kernels of the tests, and wrappers of CUDA's number conversions. */
#pragma once
#include <stdint.h>

#include "ferry.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Preloads the kernels: lazy loading could wait for a rank that is waiting for this one. */
void load_test_kernels(void);

/* Waits `delay_ms`, then copies `src`, or fills with `byte` if `src` is null. Returns whether the
 * launch succeeded. */
bool launch_delayed_copy(void *dst, const void *src, int byte, size_t bytes, int delay_ms,
                         ferryStream_t stream);

/* Launches the maximum number of resident blocks, which wait for each other for up to a second.
 * `counters` points to two zeros; the second stays zero only if all blocks ran concurrently. */
bool launch_grid_barrier(unsigned *counters, ferryStream_t stream);

enum { VERIFY_UNIT_BYTES = 16, MAX_VERIFY_RANGES = 24 };

/* `data` is compared with `expected`, if that is set, and then overwritten with `next_contents`, or
 * with poison if that is null. */
struct verify_range {
    char *data, *expected, *next_contents;
    size_t bytes;
};

struct verify_list {
    struct verify_range items[MAX_VERIFY_RANGES];
    int count;
};

struct verify_counters {
    unsigned long long pass_count, mismatch_count;
};

bool launch_verify_ranges(const struct verify_list *ranges, int poison,
                          struct verify_counters *counters, ferryStream_t stream);

/* Saturates this memory with stores for a few milliseconds. */
bool launch_store_stress(void *memory, size_t bytes, ferryStream_t stream);

/* Waits for the stream, and returns whether its CUDA context has failed. */
bool has_stream_failed(ferryStream_t stream);

size_t get_free_gpu_bytes(void);

/* Destroys the CUDA context of the current GPU. Returns whether that succeeded. */
bool reset_gpu(void);

struct cuda_conversions {
    uint16_t bf16, fp16;
    uint8_t e4m3, e2m1, ue8m0;
    float from_fp16;
};

/* Uses CUDA's host functions. Returns false if this toolkit lacks them. */
bool convert_with_cuda(float value, struct cuda_conversions *converted);

#ifdef __cplusplus
}
#endif
