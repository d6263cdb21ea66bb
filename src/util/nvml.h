/* The subset of the NVIDIA Management Library (NVML) that Ferry uses. It is loaded at run time, so
 * its declarations are repeated here. NVML creates no CUDA context, and ignores
 * CUDA_VISIBLE_DEVICES. */
#pragma once

/* nvmlGpuP2PCapsIndex_t */
enum nvml_p2p_capability { NVML_P2P_READ = 0, NVML_P2P_WRITE = 1, NVML_P2P_NVLINK = 2 };

/* nvmlPciInfo_t */
struct nvml_pci_info {
    char legacy_bus_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char bus_id[32];
};

/* nvmlGpuFabricInfo_v2_t */
struct nvml_fabric_info {
    unsigned version;
    unsigned char cluster_uuid[16];
    int status;
    unsigned clique_id;
    unsigned char state;
    unsigned health_mask;
};

enum {
    NVML_FABRIC_INFO_VERSION = sizeof(struct nvml_fabric_info) | 2 << 24,
    NVML_FABRIC_STATE_COMPLETED = 3,
};

/* Each function returns 0 on success. `gpu` is an nvmlDevice_t. */
struct nvml {
    int (*nvmlInit_v2)(void);
    int (*nvmlShutdown)(void);
    int (*nvmlSystemGetDriverVersion)(char *version, unsigned capacity);
    int (*nvmlDeviceGetCount_v2)(unsigned *count);
    int (*nvmlDeviceGetHandleByIndex_v2)(unsigned index, void **gpu);
    int (*nvmlDeviceGetHandleByPciBusId_v2)(const char *bus_id, void **gpu);
    int (*nvmlDeviceGetName)(void *gpu, char *name, unsigned capacity);
    int (*nvmlDeviceGetPciInfo_v3)(void *gpu, struct nvml_pci_info *pci_info);
    int (*nvmlDeviceGetCudaComputeCapability)(void *gpu, int *major, int *minor);
    int (*nvmlDeviceGetNvLinkState)(void *gpu, unsigned link, int *is_active);
    int (*nvmlDeviceGetP2PStatus)(void *gpu, void *peer_gpu, int capability, int *status);
    /* Null in a driver that is too old for NVLink between hosts. */
    int (*nvmlDeviceGetGpuFabricInfoV)(void *gpu, struct nvml_fabric_info *info);
};

/* Loads and initializes NVML. Returns nullptr if it is unavailable; otherwise the caller must call
 * nvml_close. Thread-safe. */
const struct nvml *nvml_open(void);
void nvml_close(const struct nvml *nvml);

bool nvml_has_p2p_capability(const struct nvml *nvml, void *gpu, void *peer_gpu,
                             enum nvml_p2p_capability capability);
