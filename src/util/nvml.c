/* Loads NVML once per process. */
#include "nvml.h"

#include <dlfcn.h>
#include <pthread.h>

#include "dynamic_library.h"

static struct nvml functions;
static bool is_loaded;

static void load_nvml(void) {
    const struct symbol_binding bindings[] = {
        BIND_MEMBER(functions, nvmlInit_v2),
        BIND_MEMBER(functions, nvmlShutdown),
        BIND_MEMBER(functions, nvmlSystemGetDriverVersion),
        BIND_MEMBER(functions, nvmlDeviceGetCount_v2),
        BIND_MEMBER(functions, nvmlDeviceGetHandleByIndex_v2),
        BIND_MEMBER(functions, nvmlDeviceGetHandleByPciBusId_v2),
        BIND_MEMBER(functions, nvmlDeviceGetName),
        BIND_MEMBER(functions, nvmlDeviceGetPciInfo_v3),
        BIND_MEMBER(functions, nvmlDeviceGetCudaComputeCapability),
        BIND_MEMBER(functions, nvmlDeviceGetNvLinkState),
        BIND_MEMBER(functions, nvmlDeviceGetP2PStatus),
        {},
    };
    void *library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_NODELETE);
    is_loaded = library && !bind_symbols(dlsym, library, bindings);
    if (is_loaded)
        functions.nvmlDeviceGetGpuFabricInfoV = dlsym(library, "nvmlDeviceGetGpuFabricInfoV");
}

const struct nvml *nvml_open(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_nvml);
    return is_loaded && !functions.nvmlInit_v2() ? &functions : nullptr;
}

void nvml_close(const struct nvml *nvml) {
    nvml->nvmlShutdown();
}

bool nvml_has_p2p_capability(const struct nvml *nvml, void *gpu, void *peer_gpu,
                             enum nvml_p2p_capability capability) {
    enum { P2P_STATUS_OK = 0 };
    int status;
    return !nvml->nvmlDeviceGetP2PStatus(gpu, peer_gpu, capability, &status) &&
           status == P2P_STATUS_OK;
}
