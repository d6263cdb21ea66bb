/* The GPU section of ferry-info. It queries NVML, and so creates no CUDA context. */
#include <stdio.h>
#include <stdlib.h>

#include "info.h"
#include "util/nvml.h"

enum { MAX_GPUS = 64, MAX_NVLINKS = 36 };

static void print_gpu(const struct nvml *nvml, int index, void *gpu) {
    char name[96] = "unknown";
    struct nvml_pci_info pci_info = {};
    int major = 0, minor = 0, link_count = 0;
    nvml->nvmlDeviceGetName(gpu, name, sizeof name);
    nvml->nvmlDeviceGetPciInfo_v3(gpu, &pci_info);
    nvml->nvmlDeviceGetCudaComputeCapability(gpu, &major, &minor);
    for (unsigned link = 0; link < MAX_NVLINKS; link++) {
        int is_active;
        link_count += !nvml->nvmlDeviceGetNvLinkState(gpu, link, &is_active) && is_active;
    }
    printf("  [%d] %s, SM%d%d, PCI %s, %d NVLinks up\n", index, name, major, minor, pci_info.bus_id,
           link_count);
    if (major && major < 8)
        add_recommendation("GPU %d is older than SM80, which Ferry's kernels need", index);
}

static char get_link_symbol(const struct nvml *nvml, void *gpu, void *peer_gpu) {
    if (nvml_has_p2p_capability(nvml, gpu, peer_gpu, NVML_P2P_NVLINK)) return 'N';
    return nvml_has_p2p_capability(nvml, gpu, peer_gpu, NVML_P2P_WRITE) ? 'P' : '-';
}

static void print_links(const struct nvml *nvml, void **gpus, int gpu_count) {
    printf("  links (N: NVLink, P: PCIe peer access, -: none)\n");
    for (int src = 0; src < gpu_count; src++) {
        printf("  [%d]", src);
        for (int dst = 0; dst < gpu_count; dst++)
            printf(" %c", src == dst ? '.' : get_link_symbol(nvml, gpus[src], gpus[dst]));
        putchar('\n');
    }
}

int print_gpus(void) {
    printf("GPUs\n");
    const struct nvml *nvml = nvml_open();
    if (!nvml) {
        printf("  none: no NVIDIA driver is available\n");
        return 0;
    }
    char driver_version[80] = "unknown";
    nvml->nvmlSystemGetDriverVersion(driver_version, sizeof driver_version);
    printf("  driver %s\n", driver_version);
    const char *visible_devices = getenv("CUDA_VISIBLE_DEVICES");
    if (visible_devices)
        printf("  CUDA_VISIBLE_DEVICES=%s; all are listed, in PCI order\n", visible_devices);

    void *gpus[MAX_GPUS];
    unsigned device_count = 0;
    int gpu_count = 0;
    nvml->nvmlDeviceGetCount_v2(&device_count);
    for (unsigned i = 0; i < device_count && gpu_count < MAX_GPUS; i++)
        if (!nvml->nvmlDeviceGetHandleByIndex_v2(i, &gpus[gpu_count])) {
            print_gpu(nvml, gpu_count, gpus[gpu_count]);
            gpu_count++;
        }
    if (gpu_count > 1) print_links(nvml, gpus, gpu_count);
    nvml_close(nvml);
    return gpu_count;
}
