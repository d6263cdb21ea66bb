/* Chooses between the CUDA backend and the host backend. */
#include "backend.h"
#include "util/log.h"
#include "util/settings.h"

ferryResult_t select_backend(ferryBackend_t *kind, const struct backend **backend) {
    if (*kind == ferryBackendAuto) *kind = setting_get_or_default(SETTING_BACKEND);
#if FERRY_CUDA
    if (*kind == ferryBackendCuda || (*kind == ferryBackendAuto && cuda_has_device())) {
        *kind = ferryBackendCuda;
        *backend = &cuda_backend;
        return ferrySuccess;
    }
#endif
    if (*kind == ferryBackendCuda)
        return FAIL(ferryUnsupported,
                    "the backend is CUDA, but Ferry was built without the CUDA toolkit");
    *kind = ferryBackendHost;
    *backend = &host_backend;
    return ferrySuccess;
}
