/* Detects the link type between two GPUs. It queries NVML, since CUDA_VISIBLE_DEVICES may hide the
 * peer from CUDA. */
#include "gpu.h"
#include "util/nvml.h"
#include "util/settings.h"

static bool has_capability(const struct device *self, const struct device *peer,
                           enum nvml_p2p_capability capability) {
    const struct nvml *nvml = nvml_open();
    if (!nvml) return false;
    void *self_gpu, *peer_gpu;
    bool is_supported = !nvml->nvmlDeviceGetHandleByPciBusId_v2(self->bus_id, &self_gpu) &&
                        !nvml->nvmlDeviceGetHandleByPciBusId_v2(peer->bus_id, &peer_gpu) &&
                        nvml_has_p2p_capability(nvml, self_gpu, peer_gpu, capability);
    nvml_close(nvml);
    return is_supported;
}

void gpu_add_remote_peer(struct gpu *gpu) {
    gpu->uses_remote_domain = setting_get_or_default(SETTING_MEM_SYNC_DOMAIN);
}

ferryResult_t gpu_get_link(void *state, const struct device *peer, ferryLink_t *link) {
    const struct device *self = &((struct gpu *)state)->device;
    if (!memcmp(self->uuid, peer->uuid, sizeof self->uuid)) {
        *link = ferryLinkSameGpu;
        return ferrySuccess;
    }
    int ordinal, has_peer_access;
    if (cudaDeviceGetByPCIBusId(&ordinal, peer->bus_id) == cudaSuccess)
        TRY(CUDA(cudaDeviceCanAccessPeer, &has_peer_access, self->ordinal, ordinal));
    else
        has_peer_access =
            has_capability(self, peer, NVML_P2P_READ) && has_capability(self, peer, NVML_P2P_WRITE);
    if (!has_peer_access)
        log_info("GPU %s has no peer access to GPU %s", self->bus_id, peer->bus_id);
    *link = !has_peer_access                              ? ferryLinkNetwork
            : has_capability(self, peer, NVML_P2P_NVLINK) ? ferryLinkNvlink
                                                          : ferryLinkPcie;
    if (has_peer_access) gpu_add_remote_peer(state);
    return ferrySuccess;
}

/* An HGX board also completes its fabric registration, but has a cluster UUID of zero. */
struct clique gpu_get_clique(void *state) {
    struct clique clique = {};
    const struct nvml *nvml = nvml_open();
    if (!nvml) return clique;
    struct nvml_fabric_info info = {.version = NVML_FABRIC_INFO_VERSION};
    void *gpu;
    if (nvml->nvmlDeviceGetGpuFabricInfoV &&
        !nvml->nvmlDeviceGetHandleByPciBusId_v2(((struct gpu *)state)->device.bus_id, &gpu) &&
        !nvml->nvmlDeviceGetGpuFabricInfoV(gpu, &info) &&
        info.state == NVML_FABRIC_STATE_COMPLETED && !info.status) {
        memcpy(clique.cluster_uuid, info.cluster_uuid, sizeof clique.cluster_uuid);
        clique.id = info.clique_id;
    }
    nvml_close(nvml);
    return clique;
}
