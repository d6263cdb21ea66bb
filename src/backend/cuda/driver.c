/* Binds the CUDA driver API, converts CUDA errors to results, and switches the current device. */
#include <pthread.h>

#include "gpu.h"
#include "util/dynamic_library.h"

struct driver driver;
static const char *missing_symbol;

static void *resolve_driver_symbol(void *, const char *name) {
    enum { API_VERSION = 12000 };
    void *function = nullptr;
    cudaError_t error =
        cudaGetDriverEntryPointByVersion(name, &function, API_VERSION, cudaEnableDefault, nullptr);
    return error ? nullptr : function;
}

/* The lookup takes the unversioned name. Passing `name` on to BIND_MEMBER would first expand the
 * macros of cuda.h that append _v2. */
#define BIND_DRIVER_CALL(name) {#name, (void **)&driver.name},

static void bind_driver_symbols(void) {
    const struct symbol_binding bindings[] = {DRIVER_CALLS(BIND_DRIVER_CALL){}};
    missing_symbol = bind_symbols(resolve_driver_symbol, nullptr, bindings);
}

ferryResult_t bind_driver(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, bind_driver_symbols);
    return missing_symbol ? FAIL(ferryUnsupported, "the CUDA driver lacks %s", missing_symbol)
                          : ferrySuccess;
}

ferryResult_t check_runtime_result(cudaError_t error, const char *function_name) {
    if (error == cudaSuccess) return ferrySuccess;
    return FAIL(error == cudaErrorMemoryAllocation ? ferryOutOfMemory : ferryCudaError, "%s: %s",
                function_name, cudaGetErrorString(error));
}

ferryResult_t check_driver_result(CUresult error, const char *function_name) {
    if (error == CUDA_SUCCESS) return ferrySuccess;
    const char *text = "unknown error";
    driver.cuGetErrorString(error, &text);
    return FAIL(error == CUDA_ERROR_OUT_OF_MEMORY ? ferryOutOfMemory : ferryCudaError, "%s: %s",
                function_name, text);
}

/* Later CUDA calls report any error from here. The scope restores the context, not the device:
 * otherwise a thread without a context would get one on GPU 0, which costs hundreds of MB. */
struct device_scope enter_device(int ordinal) {
    struct device_scope scope = {};
    int current = -1;
    driver.cuCtxGetCurrent(&scope.context);
    if (scope.context) cudaGetDevice(&current);
    scope.is_switched = current != ordinal;
    if (scope.is_switched) cudaSetDevice(ordinal);
    return scope;
}

void leave_device(const struct device_scope *scope) {
    if (scope->is_switched) driver.cuCtxSetCurrent(scope->context);
}
