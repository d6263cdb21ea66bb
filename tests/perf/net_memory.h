/* Host or GPU memory for the benchmark and the conformance suite. Failures terminate the
 * process. */
#pragma once
#include <stddef.h>

/* Loads the CUDA driver and retains the primary context of GPU 0. Returns false if there is no
 * driver or GPU. Must precede any use of the GPU. */
bool gpu_init(void);

/* Makes that context current on the calling thread. */
void gpu_select(void);

/* The CUDA driver functions that the benchmark and the tests call; set by gpu_init. */
extern struct gpu_functions {
    int (*cuInit)(unsigned flags);
    int (*cuDevicePrimaryCtxRetain)(void **context, int device);
    int (*cuCtxSetCurrent)(void *context);
    int (*cuStreamCreate)(void **stream, unsigned flags);
    int (*cuStreamSynchronize)(void *stream);
    int (*cuMemAlloc_v2)(char **memory, size_t bytes);
    int (*cuMemFree_v2)(void *memory);
    int (*cuMemsetD8_v2)(void *memory, unsigned char value, size_t bytes);
    int (*cuMemcpy)(void *dst, const void *src, size_t bytes);
} gpu_functions;

/* Makes the context current, calls the driver function `name`, and checks its result. */
#define GPU_CALL(name, ...) (gpu_select(), check_cuda(gpu_functions.name(__VA_ARGS__), #name))
void check_cuda(int error, const char *operation);

/* `kind` is NCCL_HOST_MEMORY or NCCL_GPU_MEMORY. The memory is zeroed. */
char *memory_allocate(size_t bytes, int kind);
void memory_free(void *memory, int kind);

/* Copies synchronously between memory of `kind` and host memory, in either direction. */
void memory_copy(void *dst, const void *src, size_t bytes, int kind);
