/* The subset of the CUDA driver API that the copier uses, declared here so that the plugin can
 * access GPU memory even if it was built without the toolkit. Every function returns a CUresult. */
#pragma once
#include <stddef.h>
#include <stdint.h>

enum { DRIVER_NOT_READY = 600 };
enum { DRIVER_POINTER_DEVICE = 9, DRIVER_CAPTURE_RELAXED = 2, DRIVER_LIMIT_STACK = 0 };
enum { DRIVER_DEVICE_HAS_DMA_BUF = 124 };
enum { DRIVER_STREAM_NON_BLOCKING = 1, DRIVER_EVENT_DISABLE_TIMING = 2 };
enum { DRIVER_HOST_MEMORY = 1, DRIVER_GPU_MEMORY = 2 };

/* The source or destination fields of CUDA_MEMCPY2D. */
struct driver_memcpy2d_operand {
    size_t x_offset_bytes, y_offset;
    int memory_type;
    const void *host, *gpu, *array;
    size_t pitch;
};

struct driver_memcpy2d {
    struct driver_memcpy2d_operand src, dst;
    size_t row_bytes, row_count;
};
static_assert(sizeof(struct driver_memcpy2d) == 128, "CUDA_MEMCPY2D");

/* clang-format off */
#define DRIVER_FUNCTIONS(X)                                                                    \
    X(cuGetErrorString, int error, const char **text)                                      \
    X(cuPointerGetAttribute, void *value, int attribute, const void *memory)               \
    X(cuCtxGetDevice, int *device)                                                         \
    X(cuDeviceGetAttribute, int *value, int attribute, int device)                         \
    X(cuCtxCreate_v2, void **context, unsigned flags, int device)                          \
    X(cuCtxDestroy_v2, void *context)                                                      \
    X(cuCtxSetLimit, int limit, size_t value)                                              \
    X(cuCtxPushCurrent_v2, void *context)                                                  \
    X(cuCtxPopCurrent_v2, void **context)                                                  \
    X(cuThreadExchangeStreamCaptureMode, int *mode)                                        \
    X(cuMemHostRegister_v2, void *memory, size_t bytes, unsigned flags)                    \
    X(cuMemHostUnregister, void *memory)                                                   \
    X(cuStreamCreate, void **stream, unsigned flags)                                       \
    X(cuStreamDestroy_v2, void *stream)                                                    \
    X(cuStreamWriteValue64_v2, void *stream, void *address, uint64_t value, unsigned flags)   \
    X(cuEventCreate, void **event, unsigned flags)                                         \
    X(cuEventDestroy_v2, void *event)                                                      \
    X(cuEventRecord, void *event, void *stream)                                            \
    X(cuEventQuery, void *event)                                                           \
    X(cuMemcpyDtoHAsync_v2, void *dst, const void *src, size_t bytes, void *stream)        \
    X(cuMemcpyHtoDAsync_v2, void *dst, const void *src, size_t bytes, void *stream)        \
    X(cuMemcpy2DAsync_v2, const struct driver_memcpy2d *copy, void *stream)
/* clang-format on */
