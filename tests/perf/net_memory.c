/* Allocates and copies host or GPU memory; the CUDA driver is loaded at run time. */
#include "net_memory.h"

#include <dlfcn.h>
#include <err.h>
#include <stdlib.h>
#include <string.h>

#include "plugin/nccl/abi.h"
#include "util/dynamic_library.h"

struct gpu_functions gpu_functions;
static void *context;

void check_cuda(int error, const char *operation) {
    if (error) errx(1, "%s failed with CUDA error %d", operation, error);
}

bool gpu_init(void) {
    static const struct symbol_binding bindings[] = {
        BIND_MEMBER(gpu_functions, cuInit),
        BIND_MEMBER(gpu_functions, cuDevicePrimaryCtxRetain),
        BIND_MEMBER(gpu_functions, cuCtxSetCurrent),
        BIND_MEMBER(gpu_functions, cuStreamCreate),
        BIND_MEMBER(gpu_functions, cuStreamSynchronize),
        BIND_MEMBER(gpu_functions, cuMemAlloc_v2),
        BIND_MEMBER(gpu_functions, cuMemFree_v2),
        BIND_MEMBER(gpu_functions, cuMemsetD8_v2),
        BIND_MEMBER(gpu_functions, cuMemcpy),
        {},
    };
    if (context) return true;
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    if (!driver) return false;
    const char *missing_name = bind_symbols(dlsym, driver, bindings);
    if (missing_name) errx(1, "libcuda.so.1 does not export %s", missing_name);
    return !gpu_functions.cuInit(0) && !gpu_functions.cuDevicePrimaryCtxRetain(&context, 0);
}

void gpu_select(void) {
    check_cuda(gpu_functions.cuCtxSetCurrent(context), "cuCtxSetCurrent");
}

static void synchronize_default_stream(void) {
    GPU_CALL(cuStreamSynchronize, nullptr);
}

char *memory_allocate(size_t bytes, int kind) {
    char *memory = nullptr;
    if (kind == NCCL_HOST_MEMORY) {
        memory = calloc(1, bytes);
        if (!memory) errx(1, "cannot allocate %zu bytes of host memory", bytes);
        return memory;
    }
    GPU_CALL(cuMemAlloc_v2, &memory, bytes);
    GPU_CALL(cuMemsetD8_v2, memory, 0, bytes);
    synchronize_default_stream();
    return memory;
}

void memory_free(void *memory, int kind) {
    if (kind == NCCL_HOST_MEMORY)
        free(memory);
    else
        GPU_CALL(cuMemFree_v2, memory);
}

void memory_copy(void *dst, const void *src, size_t bytes, int kind) {
    if (kind == NCCL_HOST_MEMORY) {
        memcpy(dst, src, bytes);
        return;
    }
    GPU_CALL(cuMemcpy, dst, src, bytes);
    synchronize_default_stream();
}
